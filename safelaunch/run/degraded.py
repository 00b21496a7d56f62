"""What is left of a supervisor once its own code has failed: it waits, and forwards signals."""

from __future__ import annotations

import contextlib
import os

from ..base import procfs
from ..base.console import say
from ..base.errors import exit_code
from ..link.messages import StandOff
from ..model.verdict import Verdict
from . import relay
from .post import Ending, Post


def apologise(error: Exception, consequence: str) -> None:
    place = error.__traceback__
    while place and place.tb_next:
        place = place.tb_next
    file = place.tb_frame.f_code.co_filename.rpartition("/")[2] if place else ""
    where = f"{file}:{place.tb_lineno}" if place else "an unknown line"
    say(f"internal error ({type(error).__name__}: {error}, at {where}); {consequence}")


def stand_by(post: Post) -> Ending:
    """Any part may be the broken one, so none of them is trusted not to raise."""
    group, team, slots = post.group, post.team, post.group.roster.slots
    with contextlib.suppress(Exception):  # the others must not take our silence for a fault
        if team.hub:
            team.hub.order(StandOff())
        if team.uplink:
            team.uplink.say(StandOff())
    with contextlib.suppress(Exception):
        group.probes.close()
    while any(s.ended_at is None for s in slots) or any(map(procfs.is_alive, group.roster.found)):
        with contextlib.suppress(Exception):
            post.loop.step(0.1)
            for output in group.outputs:
                output.tend()
        try:
            relay.pass_on(post)
        except Exception:
            for slot in slots:
                if slot.ended_at is None and post.signals.last_taken:
                    os.kill(slot.top, post.signals.last_taken)
    failed = sorted((slot.ended_at, slot.code) for slot in slots if slot.code)
    code, outcome = (exit_code(failed[0][1]), "failed") if failed else (0, "succeeded")
    if post.signals.stopping:
        code, outcome = 128 + post.signals.stopping, "interrupted"
    return Ending(code, Verdict(outcome=outcome, exit_code=code))

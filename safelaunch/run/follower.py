"""The supervisor that reports to a leader and does as it says."""

from __future__ import annotations

from ..base import wire
from ..link.messages import Ask, Describe, End, Ended, Status, Watch
from ..link.uplink import Uplink
from ..plan.plan import TORCHRUN
from .group import State
from .post import Ending, Post

_LEADER_REPORTS_WITHIN = 15  # seconds, beyond --grace


def watch_of(uplink: Uplink) -> Watch:
    watch: Watch = uplink.orders.get(Watch) or Watch()
    return watch


def report(post: Post, uplink: Uplink) -> State:
    """Tell the leader how things stand, and answer what it has asked."""
    group, host = post.group, post.request.machine.host
    uplink.news = False
    asked: Describe | None = uplink.orders.pop(Describe, None)
    if asked:  # no new sample: the states must be those that the leader has judged
        state = group.last_words(group.latest, asked.culprits, asked.ending)
    else:
        state = group.look(watch_of(uplink).deep)
    state = state._replace(stopping=post.signals.stopping)
    uplink.report(state, host, asked.serial if asked else 0)
    if asked and asked.ending:  # nor may a newer one overtake these
        post.loop.until(lambda: End in uplink.orders or not uplink.is_linked, 5)
    _relay_status(post, uplink)
    return state


def is_bound(post: Post, uplink: Uplink, state: State) -> bool:
    return post.shares_a_fate_from_the_start or state.bound or watch_of(uplink).bound


def obey(post: Post, uplink: Uplink, state: State) -> Ending | None:
    end: End | None = uplink.orders.get(End)
    grace = post.request.settings.grace
    if end:
        post.group.end(end.patience, grace)
        uplink.say(Ended())
        # Our exit may make the launcher kill the leader, which has yet to write the report.
        post.loop.until(lambda: not uplink.is_linked, grace + _LEADER_REPORTS_WITHIN)
        return Ending(end.code, again=end.again)
    if state.code is None or (state.code and not post.signals.stopping):
        return None
    may_restart = post.request.settings.restarts and post.request.plan.via == TORCHRUN
    if may_restart and not post.signals.stopping:
        return None  # another node may yet fail, and then all must start again
    uplink.leave()
    return Ending(128 + post.signals.stopping if post.signals.stopping else 0)


def _relay_status(post: Post, uplink: Uplink) -> None:
    visitors = post.group.probes.visitors
    if visitors and uplink.is_linked and not uplink.is_asking:
        uplink.say(Ask(), standing=False)
        uplink.is_asking = True
    if status := uplink.orders.pop(Status, None):
        uplink.is_asking = False
        while visitors:
            visitors.pop().send(wire.encode(status.reply))

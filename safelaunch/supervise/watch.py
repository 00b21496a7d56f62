"""The supervisor's main loop, and what is left of it if our own code fails."""

from __future__ import annotations

import signal

from ..console import say
from ..judge.verdict import Verdict
from ..link.messages import End, Signal, StandOff
from ..plan.plan import SRUN
from .leader import Leader
from .post import Ending, Post
from .signals import STOPPING

_LINKS_WITHIN = 2  # seconds for which a copy whose rank ends at once tries to tell the leader


def watch(post: Post, leader: Leader) -> Ending:
    began = post.loop.now()
    while True:
        _pause(post, leader)
        _pass_on_signals(post)
        post.team.tend(post.group.roster)
        uplink = post.team.uplink
        if uplink and StandOff in uplink.orders:
            return stand_by(post)
        if uplink:
            from . import follower

            state = follower.report(post, uplink)
            if follower.is_bound(post, uplink, state):
                leader.bind()
                if uplink.is_linked or End in uplink.orders:
                    if ending := follower.obey(post, uplink, state):
                        return ending
                    continue
            if (
                not uplink.was_linked
                and state.code is not None
                and post.loop.now() - began < _LINKS_WITHIN
            ):
                continue
        if ending := leader.step():
            if uplink:
                follower.report(post, uplink)
                uplink.leave()
            return ending


def _pause(post: Post, leader: Leader) -> None:
    team, signals, seconds = post.team, post.signals, leader.pause
    if team.uplink and team.uplink.is_linked:
        from .follower import watch_of

        seconds = 0.5 if watch_of(team.uplink).hurry else 1
    link = team.hub or team.uplink
    undecided = signals.undecided

    def has_news() -> object:
        if team.chair:
            team.chair.step()
        return post.group.probes.news or (link and link.news) or signals.undecided != undecided

    post.loop.until(has_news, 0.05 if undecided else seconds)


def _pass_on_signals(post: Post) -> None:
    hub, plan, signals = post.team.hub, post.request.plan, post.signals
    for arrival in signals.take():
        linked = hub and sum(member.is_linked or member.is_done for member in hub.members.values())
        if (
            plan.via != SRUN
            or not linked
            or (linked < plan.copies and arrival.number not in STOPPING)
        ):
            post.group.forward(arrival)
        elif hub:
            hub.order(Signal(arrival.number), standing=False)
        if hub and plan.via != SRUN and arrival.number in STOPPING and post.group.latest.bound:
            hub.order(Signal(arrival.number), standing=False)
        if arrival.number == signal.SIGINT and post.group.is_being_debugged():
            signals.forgive_interrupt()


def stand_by(post: Post) -> Ending:
    """Only wait and forward signals. Other supervisors must not take our silence for a fault."""
    group, team = post.group, post.team
    group.probes.close()
    if team.hub:
        team.hub.order(StandOff())
    if team.uplink:
        team.uplink.say(StandOff())
    while any(slot.ended_at is None for slot in group.roster.slots):
        try:
            post.loop.step(0.1)
            for output in group.outputs:
                output.tend()
            while team.uplink and team.uplink.signals:
                post.signals.from_leader(team.uplink.signals.pop(0))
            for arrival in post.signals.take():
                if team.hub and team.hub.members and post.request.plan.via == SRUN:
                    team.hub.order(Signal(arrival.number), standing=False)
                else:
                    group.forward(arrival)
        except Exception:
            group.reap()
    code = 128 + post.signals.stopping if post.signals.stopping else group.code or 0
    outcome = "interrupted" if post.signals.stopping else "failed" if code else "succeeded"
    return Ending(
        code, Verdict(None, f"the job ended with code {code}", outcome=outcome, exit_code=code)
    )


def apologise(error: Exception, consequence: str) -> None:
    place = error.__traceback__
    while place and place.tb_next:
        place = place.tb_next
    file = place.tb_frame.f_code.co_filename.rpartition("/")[2] if place else ""
    where = f"{file}:{place.tb_lineno}" if place else "an unknown line"
    say(f"internal error ({type(error).__name__}: {error}, at {where}); {consequence}")

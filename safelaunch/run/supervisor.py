"""The supervisor's main loop."""

from __future__ import annotations

import time

from ..link.messages import End, StandOff
from . import relay
from .degraded import stand_by
from .leader import Leader
from .post import Ending, Post

_MANY = 100
_LINKS_WITHIN = 2  # seconds for which a copy whose rank ends at once tries to tell the leader


def watch(post: Post, leader: Leader) -> Ending:
    """`leader` judges whenever no other supervisor does it for us."""
    began = post.loop.now()
    while True:
        _pause(post, leader)
        relay.pass_on(post)
        post.team.tend(post.group.roster)
        if not (uplink := post.team.uplink):
            if ending := leader.step():
                return ending
            continue
        if StandOff in uplink.orders:
            return stand_by(post)
        from . import follower

        state = follower.report(post, uplink)
        is_bound = follower.is_bound(post, uplink, state)
        is_early = not uplink.was_linked and post.loop.now() - began < _LINKS_WITHIN
        if is_bound:
            leader.pool.is_bound = True
        if is_bound and (uplink.is_linked or End in uplink.orders):
            if ending := follower.obey(post, uplink, state):
                return ending
        elif not is_early and (ending := leader.step()):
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
        if team.hub and len(team.hub.members) > _MANY:
            time.sleep(0.02)  # to take their messages in batches
        return post.group.probes.news or (link and link.news) or signals.undecided != undecided

    post.loop.until(has_news, 0.02 if undecided else seconds)

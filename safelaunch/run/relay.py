"""Where a signal goes next: to our own ranks, or over the link."""

from __future__ import annotations

import signal

from ..link.messages import Signal
from ..plan.plan import SRUN
from ..process.signals import EVERYBODY, STOPPING
from .post import Post


def pass_on(post: Post) -> None:
    hub, uplink, plan = post.team.hub, post.team.uplink, post.request.plan
    while uplink and uplink.signals:
        post.signals.from_leader(*uplink.signals.pop(0))
    for arrival in post.signals.take():
        number, linked = arrival.number, len(hub.members) if hub else 0
        # srun turns SIGTERM into SIGKILL, so it gets a signal only for those that we cannot reach.
        if hub and plan.via == SRUN and linked >= (1 if number in STOPPING else plan.copies):
            only_we_got_it = arrival.reached != EVERYBODY and not arrival.from_leader
            hub.order(Signal(number, only_we_got_it), standing=False)
            continue
        post.group.forward(arrival)
        if hub and number in STOPPING and (plan.launch.ours or post.group.latest.bound):
            hub.order(Signal(number), standing=False)
        if number == signal.SIGINT and post.group.is_being_debugged():
            post.signals.forgive_interrupt()

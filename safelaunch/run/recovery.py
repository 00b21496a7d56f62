"""After a fault: whether the job is started again, on which nodes, or goes back to the queue."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from ..base import errors, timings, words
from ..base.checkpoints import may_be_a_checkpoint
from ..base.console import say
from ..base.loop import Loop
from ..plan import Request, spares
from ..plan.restarts import Attempt, is_futile, may_restart, replan
from ..sites import controller

_MOST_FOLDERS = 2000


class Sequel(NamedTuple):
    request: Request | None = None  # for the next attempt
    excluded: tuple[str, ...] = ()  # or else, the nodes without which to requeue the job


class Recovery:
    """It outlasts the attempts."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.history, self.began = loop, list[Attempt](), time.time()
        self._faulty: set[str] = set()  # as Slurm names them

    async def after(
        self, request: Request, attempt: Attempt, faulty: Collection[str], down: Collection[str]
    ) -> Sequel:
        plan, verdict = request.plan, attempt.verdict
        self.history.append(attempt)
        # The search for a checkpoint is slow, so it is made only where it can decide the matter.
        if may_restart(plan, verdict) and is_futile(self.history):
            if await self.loop.within(timings.CHECKPOINT_SEARCH, partial(_has_saved, self.began)):
                self.history[-1] = attempt._replace(saved=True)
            else:
                say("not restarting: the same fault at the same line, and no progress since")
        self.began, again = time.time(), replan(plan, self.history)
        if verdict.outcome not in ("failed", "stalled") or not (faulty or down):
            return Sequel(again and request._replace(plan=again))
        sequel = await self.around(request._replace(plan=again or plan), faulty, down, bool(again))
        if sequel.request or sequel.excluded or not again:
            return sequel
        if set(down) & set(plan.hosts or request.site.hosts[: plan.launch.nodes]):
            say(f"not restarting: Slurm has taken {words.some(down)} down, and no node is spare")
            return Sequel()
        return Sequel(request._replace(plan=again))

    async def around(
        self, request: Request, faulty: Collection[str], down: Collection[str], may_go_on: bool
    ) -> Sequel:
        self._faulty.update(faulty)
        if may_go_on and (narrowed := spares.without(request, {*self._faulty, *down})):
            return Sequel(narrowed)
        if not faulty or not request.settings.requeue or not request.slurm_job:
            return Sequel()
        try:
            if not spares.may_requeue(request):
                raise errors.Refusal("it has been requeued as often as --requeue allows")
            check = partial(controller.exclusions, request.slurm_job, self._faulty)
            return Sequel(excluded=tuple(await self.loop.in_thread(check)))
        except errors.Refusal as refusal:
            say(f"not requeueing the job: {refusal}")
            return Sequel()


def _has_saved(since: float) -> bool:
    """For any writer but torch.save and safetensors, of which the probes tell."""
    with contextlib.suppress(OSError):
        for _, (folder, inner, files) in zip(range(_MOST_FOLDERS), os.walk(".", followlinks=True)):
            inner[:] = [name for name in inner if name[0] != "." and name != "site-packages"]
            paths = filter(may_be_a_checkpoint, (os.path.join(folder, name) for name in files))
            if any(os.lstat(path).st_mtime > since for path in paths):
                return True
    return False

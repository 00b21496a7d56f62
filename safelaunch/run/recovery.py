"""After a fault: whether the job is started again, on which nodes, or goes back to the queue."""

from __future__ import annotations

import os
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from ..base import timings
from ..base.checkpoints import may_be_a_checkpoint
from ..base.console import say
from ..base.errors import Refusal
from ..base.loop import Loop
from ..base.words import some
from ..model import JobWarning
from ..plan import Request, spares
from ..plan.restarts import Attempt, is_futile, is_repeated_from_the_start, may_restart
from ..sites import controller

_MOST_FOLDERS = 2000


class NextAttempt(NamedTuple):
    request: Request | None = None  # for the next attempt
    excluded: tuple[str, ...] = ()  # or else, the nodes without which to requeue the job


class Recovery:
    """It outlasts the attempts."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.history, self.began = loop, list[Attempt](), time.time()
        self.warnings: list[JobWarning] = []  # Each is given once, whichever attempt it is from.
        self._faulty: set[str] = set()  # as Slurm names them

    async def after(
        self, request: Request, attempt: Attempt, faulty: Collection[str], down: Collection[str]
    ) -> NextAttempt:
        plan = request.plan
        verdict = attempt.verdict
        self.history.append(attempt)
        again = plan.again if may_restart(plan, verdict) else None
        # The search for a checkpoint is slow, so it is made only where it can decide the matter.
        search = partial(_has_saved, self.began)
        if again and not request.settings.resume_args and is_repeated_from_the_start(self.history):
            say(
                "not restarting: the same fault came at the same line and step, so the script "
                "seems to start from the beginning. If it needs a flag to resume, give that as "
                '--resume-args "..."'
            )
            again = None
        elif (
            again
            and is_futile(self.history)
            and not await self.loop.within(timings.CHECKPOINT_SEARCH, search)
        ):
            say("not restarting: the same fault at the same line, and no progress since")
            if request.settings.resume_args and not any(each.saved for each in self.history):
                say("note: --resume-args may have made the script look for a missing checkpoint")
            again = None
        self.began = time.time()
        if verdict.outcome not in ("failed", "stalled") or not (faulty or down):
            return NextAttempt(again and request._replace(plan=again))
        next_attempt = await self.around(
            request._replace(plan=again or plan), faulty, down, bool(again)
        )
        if next_attempt.request or next_attempt.excluded or not again:
            return next_attempt
        if set(down) & set(plan.hosts or request.site.hosts[: plan.launch.nodes]):
            say(f"not restarting: Slurm has taken {some(down)} down, and no node is spare")
            return NextAttempt()
        return NextAttempt(request._replace(plan=again))

    async def around(
        self, request: Request, faulty: Collection[str], down: Collection[str], may_go_on: bool
    ) -> NextAttempt:
        self._faulty.update(faulty)
        if may_go_on and (narrowed := spares.without(request, {*self._faulty, *down})):
            return NextAttempt(narrowed)
        if not faulty or not request.settings.requeue or not request.slurm_job:
            return NextAttempt()
        try:
            if not spares.may_requeue(request):
                raise Refusal("it has been requeued as often as --requeue allows")
            check = partial(controller.exclusions, request.slurm_job, self._faulty)
            return NextAttempt(excluded=tuple(await self.loop.in_thread(check)))
        except Refusal as refusal:
            say(f"not requeueing the job: {refusal}")
            return NextAttempt()


def _has_saved(since: float) -> bool:
    """For any writer but torch.save and safetensors, of which the probes tell."""
    with suppress(OSError):
        for folder, inner, files in islice(os.walk(".", followlinks=True), _MOST_FOLDERS):
            inner[:] = [name for name in inner if name[0] != "." and name != "site-packages"]
            paths = filter(may_be_a_checkpoint, (os.path.join(folder, name) for name in files))
            if any(_is_new(os.lstat(path), since) for path in paths):
                return True
    return False


def _is_new(file: os.stat_result, since: float) -> bool:
    """Return whether a file was written since then, and is not where the job's output goes."""
    return file.st_mtime > since and not any(os.path.samestat(file, os.fstat(fd)) for fd in (1, 2))

"""Decides what follows a failed or stalled attempt: a restart, a requeue in Slurm, or nothing.

An attempt is one start of the ranks. run/leader.py asks as it ends one, and run/refusal.py asks
when a job is refused because of some of its nodes. The rules are in plan/restarts.py and
plan/spares.py. The coroutines run in the main task.
"""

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

_MAX_FOLDERS_SEARCHED = 2000
_OUTPUT_FDS = (1, 2)


class NextAttempt(NamedTuple):
    """What follows an attempt. At most one field is set, and if neither is, the job is over."""

    request: Request | None = None  # The job is restarted with this request.
    excluded: tuple[str, ...] = ()  # The job is requeued, and is not to get these nodes.


class Recovery:
    """Decides whether to restart or requeue after each attempt. One serves the whole job."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        # The warnings so far. They are kept here so that a later attempt does not repeat them.
        self.warnings: list[JobWarning] = []
        self._history: list[Attempt] = []
        self._attempt_started_at = time.time()
        self._faulty: set[str] = set()  # the nodes blamed in any attempt, as Slurm names them

    async def decide_after(
        self, request: Request, attempt: Attempt, faulty: Collection[str], down: Collection[str]
    ) -> NextAttempt:
        """Record an attempt that is ending, and return what follows it.

        `faulty` are the nodes that its verdict blames, and `down` those that Slurm has taken down.
        This may wait for a search for new checkpoints, and for Slurm.
        """
        plan = request.plan
        resume_args = request.settings.resume_args
        self._history.append(attempt)
        restarts = may_restart(plan, attempt.verdict)
        if restarts and not resume_args and is_repeated_from_the_start(self._history):
            say(
                "not restarting: the same fault came at the same line and step, so the script "
                "seems to start from the beginning. If it needs a flag to resume, give that as "
                '--resume-args "..."'
            )
            restarts = False
        elif restarts and is_futile(self._history):
            # The search for a checkpoint is slow, so it is made only here, where it is decisive.
            search = partial(_has_new_checkpoint, self._attempt_started_at)
            if not await self.loop.within(timings.CHECKPOINT_SEARCH, search):
                self._say_restart_is_futile(request)
                restarts = False
        self._attempt_started_at = time.time()

        next_request = request._replace(plan=plan.again) if restarts else request
        on_same_nodes = NextAttempt(next_request) if restarts else NextAttempt()
        if attempt.verdict.outcome not in ("failed", "stalled") or not (faulty or down):
            return on_same_nodes
        on_other_nodes = await self.avoid_nodes(next_request, faulty, down, restarts)
        if on_other_nodes.request or on_other_nodes.excluded or not restarts:
            return on_other_nodes
        nodes_in_use = plan.hosts or request.site.hosts[: plan.launch.nodes]
        if set(down) & set(nodes_in_use):
            say(f"not restarting: Slurm has taken {some(down)} down, and no node is spare")
            return NextAttempt()
        return on_same_nodes

    def _say_restart_is_futile(self, request: Request) -> None:
        say("not restarting: the same fault at the same line, and no progress since")
        if request.settings.resume_args and not any(attempt.saved for attempt in self._history):
            say("note: --resume-args may have made the script look for a missing checkpoint")

    async def avoid_nodes(
        self, request: Request, faulty: Collection[str], down: Collection[str], restarts: bool
    ) -> NextAttempt:
        """Return a way to run without the bad nodes, or an empty `NextAttempt` if there is none.

        If `restarts` is set, the job's other nodes are tried first. Otherwise, or if those are too
        few, --requeue may send the job back to the queue. This waits for Slurm to allow that.
        """
        self._faulty.update(faulty)
        if restarts:
            on_other_nodes = spares.replan_without(request, {*self._faulty, *down})
            if on_other_nodes:
                return NextAttempt(on_other_nodes)
        if not faulty or not request.settings.requeue or not request.slurm_job:
            return NextAttempt()
        try:
            if not spares.may_requeue(request):
                raise Refusal("it has been requeued as often as --requeue allows")
            list_exclusions = partial(controller.exclusions, request.slurm_job, self._faulty)
            return NextAttempt(excluded=tuple(await self.loop.in_thread(list_exclusions)))
        except Refusal as refusal:
            say(f"not requeueing the job: {refusal}")
            return NextAttempt()


def _has_new_checkpoint(since: float) -> bool:
    """Return whether a likely checkpoint below the working folder is newer than `since`.

    The probes report saves by torch.save and safetensors, and this finds any others. It blocks.
    """
    with suppress(OSError):
        folders = islice(os.walk(".", followlinks=True), _MAX_FOLDERS_SEARCHED)
        for folder, subfolders, files in folders:
            # Assigning in place keeps os.walk out of hidden folders and installed packages.
            subfolders[:] = [
                name for name in subfolders if not name.startswith(".") and name != "site-packages"
            ]
            for name in files:
                path = os.path.join(folder, name)
                if may_be_a_checkpoint(path) and _is_new(os.lstat(path), since):
                    return True
    return False


def _is_new(file: os.stat_result, since: float) -> bool:
    """Return whether a file was written after `since`, and is not where the job's output goes."""
    if file.st_mtime <= since:
        return False
    return not any(os.path.samestat(file, os.fstat(fd)) for fd in _OUTPUT_FDS)

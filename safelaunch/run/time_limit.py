"""With --requeue: stops the ranks shortly before Slurm's time limit, and requeues the job.

Only the job's first supervisor watches the limit. run/supervisor.py runs `TimeLimit.watch` as a
side task, and the main task calls the other coroutines. Slurm's commands are run in threads.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from functools import partial

from ..base import debug_log, timings
from ..base.console import say
from ..base.errors import Refusal
from ..base.loop import Loop
from ..base.words import duration
from ..plan import Request, spares
from ..process.signals import Signals
from ..sites import controller


class TimeLimit:
    """Watches the time limit during one attempt, and records what has been done about it."""

    def __init__(self, loop: Loop, request: Request, signals: Signals) -> None:
        self.is_reached = False  # The job is being stopped because of its time limit.
        self.has_stopped_the_ranks = False  # The SIGTERM is ours, and not Slurm's.
        self.has_requeued = False  # We have requeued the job, or the script has.
        self._loop = loop
        self._request = request
        self._signals = signals
        self._job = request.slurm_job  # empty outside Slurm
        self._wants_requeue = False  # The limit is near, and --requeue allows one more requeue.

    async def watch(self, script_has_been_warned: Callable[[], bool]) -> None:
        """Wait until the limit is near, ask the ranks to stop, and requeue in time regardless.

        A script that has had its own warning, by `#SBATCH --signal=USR1`, may be saving and about
        to requeue itself. It gets no SIGTERM from us.

        `Supervisor._supervise` owns this task, and cancels it if the attempt ends first.
        """
        if not (self._job and self._request.settings.requeue and self._request.is_first_supervisor):
            return
        seconds_left = await self._wait_until_limit_is_near()
        requeue_at = self._loop.now() + seconds_left - timings.LAST_MOMENT_TO_REQUEUE
        details = await self._loop.in_thread(partial(controller.details, self._job))
        if self._signals.stopping:
            return
        if details.get("BatchFlag") == "0":
            say("the time limit is near, and only a job from sbatch can be requeued")
            return
        self.is_reached = True
        self._wants_requeue = spares.may_requeue(self._request)
        if not script_has_been_warned():
            self._stop_the_ranks(seconds_left)
        if self._wants_requeue:
            await self._loop.sleep(requeue_at - self._loop.now())
            await self.requeue()

    def _stop_the_ranks(self, seconds_left: float) -> None:
        """Tell the user, and have SIGTERM sent to the ranks without cutting a checkpoint short."""
        self.has_stopped_the_ranks = True
        if self._wants_requeue:
            what_next = "The job will be requeued"
        else:
            what_next = "The job has been requeued as often as --requeue allows, so it ends"
        left = duration(seconds_left)
        say(f"the time limit is in {left}, so the ranks get SIGTERM. {what_next}")
        self._signals.stop_after_saving(signal.SIGTERM)

    async def check_reason_for_sigterm(self) -> None:
        """Wait briefly for Slurm to say why it has sent SIGTERM. If for the time limit, requeue.

        This is needed because `watch` misses a limit that has just been shortened. After scancel,
        Slurm gives another reason.
        """
        if not self._job or self.is_reached or self._signals.stopping != signal.SIGTERM:
            return
        ask = partial(controller.details, self._job)
        details = await self._loop.within(timings.FILE_ANSWERS, ask) or {}
        requeues_before = self._request.environ.get("SLURM_RESTART_COUNT", "0")
        self.has_requeued = details.get("Restarts", requeues_before) != requeues_before
        self.is_reached = details.get("Reason") == "TimeLimit"
        if self.is_reached and spares.may_requeue(self._request):
            await self.requeue(has_timed_out=True)

    async def will_requeue(self) -> bool:
        """Return whether the job has gone back into the queue, or is about to.

        This may wait for Slurm, since the job may have been cancelled meanwhile.
        """
        if self.has_requeued:
            return True
        if not (self._wants_requeue and self._signals.stopping):
            return False
        return await self._is_running()

    async def requeue(self, has_timed_out: bool = False) -> None:
        """Requeue the job and wait for Slurm, unless it was cancelled or is requeued already."""
        if self.has_requeued or not (has_timed_out or await self._is_running()):
            return
        self.has_requeued = True
        say("requeueing the job")
        try:
            await self._loop.in_thread(partial(controller.requeue, self._job, has_timed_out))
        except Refusal as refusal:
            self.has_requeued = False
            say(f"the job could not be requeued: {refusal}")

    async def _is_running(self) -> bool:
        """Wait for Slurm to say whether it still runs the job. If it does not answer, assume so."""
        state = await self._loop.in_thread(partial(controller.field, self._job, "State"))
        debug_log.log("at the time limit, the job's state is %s", state or "unknown")
        return state in ("RUNNING", "")

    async def _wait_until_limit_is_near(self) -> float:
        """Wait until it is time to stop the ranks, and return the seconds that are then left.

        Slurm is asked repeatedly, since a limit can change. If it is silent, its last answer holds.
        """
        start_and_end = None
        while True:
            pause = timings.TIME_LEFT_ASKED_EVERY
            answer = await self._loop.in_thread(partial(controller.start_and_end, self._job))
            start_and_end = answer or start_and_end
            if start_and_end:
                start, end = start_and_end
                margin = self._request.settings.grace + timings.TIME_LIMIT_MARGIN
                margin = min(margin, (end - start) / 2)  # A short job still gets half of its time.
                seconds_left = end - time.time()
                if seconds_left <= margin:
                    return seconds_left
                pause = min(pause, seconds_left - margin)
            await self._loop.sleep(pause)

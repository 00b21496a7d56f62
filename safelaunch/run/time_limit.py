"""With --requeue: stop the ranks shortly before Slurm's time limit, and requeue the job."""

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
    """The leader's watch on the time limit, for one attempt."""

    def __init__(self, loop: Loop, request: Request, signals: Signals) -> None:
        self.is_reached = False  # The job is being stopped because of its time limit.
        self.will_requeue = False
        self._loop = loop
        self._request = request
        self._signals = signals
        self._job = request.slurm_job
        self._has_requeued = False

    async def watch(self, script_has_been_warned: Callable[[], bool]) -> None:
        """Wait until the limit is near, ask the ranks to stop, and requeue in time regardless.

        A script that has had its own warning, by `#SBATCH --signal=USR1`, may be saving and about
        to requeue itself. It gets no SIGTERM from us.
        """
        if not (self._job and self._request.settings.requeue and self._request.is_first_supervisor):
            return
        seconds_left = await self._until_it_is_near()
        deadline = self._loop.now() + seconds_left - timings.LAST_MOMENT_TO_REQUEUE
        if self._signals.stopping or not await self._may_requeue():
            return
        self.is_reached = True
        self.will_requeue = True
        if not script_has_been_warned():
            say(
                f"the time limit is in {duration(seconds_left)}, so the ranks get SIGTERM, and the "
                "job will be requeued"
            )
            self._signals.stop_after_saving(signal.SIGTERM)
        await self._loop.sleep(deadline - self._loop.now())
        await self.requeue()

    async def check_reason_for_sigterm(self) -> None:
        """Ask Slurm whether its SIGTERM was for the time limit, and if so, requeue at once.

        `watch` misses a limit that has just been shortened. scancel gives another reason.
        """
        if not self._job or self.is_reached or self._signals.stopping != signal.SIGTERM:
            return
        ask = partial(controller.field, self._job, "Reason")
        self.is_reached = await self._loop.within(timings.FILE_ANSWERS, ask) == "TimeLimit"
        if self.is_reached and spares.may_requeue(self._request):
            self.will_requeue = True
            await self.requeue(has_timed_out=True)

    async def requeue(self, has_timed_out: bool = False) -> None:
        """Requeue the job once, unless it has been cancelled or has requeued itself."""
        if self._has_requeued:
            return
        self._has_requeued = True
        state = await self._loop.in_thread(partial(controller.field, self._job, "State"))
        debug_log.log("at the time limit, the job's state is %s", state or "unknown")
        if state not in ("RUNNING", "") and not has_timed_out:
            return
        say("requeueing the job")
        try:
            await self._loop.in_thread(partial(controller.requeue, self._job, has_timed_out))
        except Refusal as refusal:
            say(f"the job could not be requeued: {refusal}")

    async def _until_it_is_near(self) -> float:
        """Return the seconds that are left. Slurm is asked repeatedly, as limits can change."""
        span = None
        while True:
            pause = timings.TIME_LEFT_ASKED_EVERY
            span = await self._loop.in_thread(partial(controller.start_and_end, self._job)) or span
            if span:
                start, end = span
                wanted = self._request.settings.grace + timings.TIME_LIMIT_MARGIN
                lead = min(wanted, (end - start) / 2)  # A short job still gets half of its time.
                left = end - time.time()
                if left <= lead:
                    return left
                pause = min(pause, left - lead)
            await self._loop.sleep(pause)

    async def _may_requeue(self) -> bool:
        details = await self._loop.in_thread(partial(controller.details, self._job))
        if details.get("BatchFlag") == "0":
            reason = "only a job from sbatch can be requeued"
        elif not spares.may_requeue(self._request):
            reason = "it has been requeued as often as --requeue allows"
        else:
            return True
        say(f"the time limit is near, and the job will not be requeued: {reason}")
        return False

"""Everything that is needed once the ranks have started, and so is loaded only then."""

from __future__ import annotations

from ..base.launch import Starts
from ..base.loop import Loop
from ..link.link import Link
from ..plan import Request, Run
from ..process.signals import Signals
from ..starters.starter import Starter
from ..watchers.local import LocalWatcher
from ..watchers.srun import SrunWatcher
from .recovery import Recovery
from .refusal import refuse as refuse
from .supervisor import Supervisor


class Attempts:
    def __init__(self, loop: Loop, signals: Signals) -> None:
        self.signals = signals
        self.recovery = Recovery(loop)

    async def watch(self, starter: Starter, link: Link | None, run: Run) -> int | Request:
        """Gives the job's exit code, or the request for its next attempt."""
        # With no peers at the start, a launcher below us may yet show that there are some.
        link = link or Link(starter.loop, starter.request, self.signals.from_leader)
        watcher = (SrunWatcher if starter.request.plan.starts is Starts.SRUN else LocalWatcher)(
            starter, link
        )
        outcome: int | Request | None = None
        try:
            outcome = await Supervisor(watcher, self.signals, run, self.recovery).run()
            return outcome
        finally:
            await watcher.close(has_succeeded=outcome == 0)
            await link.close()
            self.signals.on_child = None  # Its reaper must not take the next attempt's ranks.

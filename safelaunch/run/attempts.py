"""Sets up and cleans up the supervision of each attempt, which is one start of the ranks.

Importing this module loads all the code that is needed only once the ranks are running, so
run/job.py imports it after it has started them. `refuse` is exported from here for the same reason.

The starter spawns the processes of an attempt. The watcher samples, signals and ends the processes
that this supervisor has started.
"""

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
    """Supervises a job's attempts one after another, and holds the state that they share."""

    def __init__(self, loop: Loop, signals: Signals) -> None:
        self.signals = signals
        self.recovery = Recovery(loop)

    async def watch(self, starter: Starter, link: Link | None, run: Run) -> int | Request:
        """Wait, in the main task, until the attempt that `starter` has started is over.

        Return the job's exit code, or the request for its next attempt.
        """
        # A supervisor that starts alone needs a link too: a launcher below it may have other nodes.
        link = link or Link(starter.loop, starter.request, self.signals.from_leader)
        watcher_class = SrunWatcher if starter.request.plan.starts is Starts.SRUN else LocalWatcher
        watcher = watcher_class(starter, link)
        outcome: int | Request | None = None
        try:
            outcome = await Supervisor(watcher, self.signals, run, self.recovery).run()
            return outcome
        finally:
            await watcher.close(has_succeeded=outcome == 0)
            await link.close()
            self.signals.on_child = None  # The old watcher must not reap the next attempt's ranks.

"""Decide how long to wait for processes that are still running after the script has succeeded.

Such a leftover may be an upload, which should finish, or a monitor, which never will.
watchers/leftovers.py waits until the timer runs out. The processes are never killed.
"""

from __future__ import annotations

from .life import Usage, UsageMeter


class LeftoverTimer:
    """The timeout for leftover processes.

    It does not run out while they save files or send data. If they only compute or read, it runs
    out `stall` seconds after the last save. If they are idle, it runs out after `grace` seconds.
    """

    def __init__(self, now: float, grace: float, stall: float) -> None:
        self.grace = grace
        self.stall = stall
        self.has_seen_work = False
        self._saved_at = now  # when they last saved or sent data
        self._worked_at = now  # when they last did that or any other work
        self._work_meter = UsageMeter()
        self._write_meter = UsageMeter()

    def is_spent(self, now: float, usage: Usage, is_saving: bool) -> bool:
        """Take in a new sample of the processes, and return whether to stop waiting for them.

        Usage below `life.FLOORS` does not count, or a monitor would keep us waiting for ever.
        """
        if self._write_meter.works(now, Usage(written=usage.written)) or is_saving:
            self._saved_at = self._worked_at = now
        if self._work_meter.works(now, usage):
            self._worked_at = now
        if self._worked_at == now:
            self.has_seen_work = True
        if self._worked_at > self._saved_at and now - self._saved_at >= self.stall:
            return True
        return now - self._worked_at >= self.grace and now > self._saved_at

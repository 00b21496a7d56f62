"""How long the processes that outlive a successful script are waited for. None is killed."""

from __future__ import annotations

from .life import Usage, UsageMeter


class LeftoverTimer:
    """For as long as they save or send. Else for `stall`, of which they may idle for `grace`."""

    def __init__(self, now: float, grace: float, stall: float) -> None:
        self.grace, self.stall, self.has_seen_work = grace, stall, False
        self._saved_at = self._worked_at = now
        self._anything = UsageMeter()
        self._bulk = UsageMeter()

    def is_spent(self, now: float, usage: Usage, is_saving: bool) -> bool:
        """A trickle below the floors renews nothing, or a monitor would hold us for ever."""
        if self._bulk.works(now, Usage(written=usage.written)) or is_saving:
            self._saved_at = self._worked_at = now
        if self._anything.works(now, usage):
            self._worked_at = now
        self.has_seen_work |= self._worked_at == now
        if self._worked_at > self._saved_at and now - self._saved_at >= self.stall:
            return True
        return now - self._worked_at >= self.grace and now > self._saved_at

"""How long the processes that outlive a successful script are waited for."""

from __future__ import annotations

from ..model import Usage
from .work import Meter


class Patience:
    """For as long as they save or send; else for `stall`, of which they may idle for `grace`."""

    def __init__(self, now: float, grace: float, stall: float) -> None:
        self.grace, self.stall, self.has_seen_work = grace, stall, False
        self._saved_at = self._stirred_at = now
        self._anything, self._bulk = Meter(), Meter()
        self._last: tuple[float, int] | None = None

    def is_spent(self, now: float, usage: Usage, sent: int, is_saving: bool) -> bool:
        """A few bytes for a log are no saving, or a monitor would hold the allocation for ever."""
        written, sent_before = self._last or (usage.written, sent)
        self._last = usage.written, sent
        if self._bulk.works(now, Usage(written=usage.written)) or is_saving or sent != sent_before:
            self._saved_at = self._stirred_at = now
        if self._anything.works(now, usage) or usage.written != written:
            self._stirred_at = now
        self.has_seen_work |= self._stirred_at == now
        if self._stirred_at <= self._saved_at:  # They have done nothing since they last saved.
            return self.is_idle(now) and now > self._saved_at
        return self.is_idle(now) or now - self._saved_at >= self.stall

    def is_idle(self, now: float) -> bool:
        return now - self._stirred_at >= self.grace

"""How a job ends when it has not stalled: in success, in failure, or by a signal."""

from __future__ import annotations

from collections.abc import Iterable
from operator import itemgetter

from ..base import errors, timings
from ..base.iterables import first
from ..model import LOST, Detail, Evidence, Rank, Verdict, numbers


def failed(evidence: Evidence) -> list[Rank]:
    return [rank for rank in evidence.ranks if rank.code]


def first_failure(exits: Iterable[tuple[float, int]]) -> int:
    """The exit code for processes that have ended, from each one's time and status."""
    return errors.exit_code(first(status for _, status in sorted(exits, key=itemgetter(0))) or 0)


def finished(code: int, evidence: Evidence, signal: int = 0) -> Verdict:
    """All that we started has ended by itself, and the judge has found no rank to blame."""
    if signal:
        return Verdict(outcome="interrupted", exit_code=128 + signal)
    if lost := tuple(evidence.having(LOST)):
        return Verdict(
            "node-lost",
            culprits=numbers(lost),
            subjects=lost,
            outcome="failed",
            exit_code=code or 1,
        )
    return Verdict(outcome="failed" if code else "succeeded", exit_code=code)


def with_parents_code(verdict: Verdict, evidence: Evidence, code: int | None) -> Verdict:
    """A script whose own rank failed may choose its code. 1, and 128 and up, are no choice."""
    if code and 1 < code < 128 and verdict.outcome == "failed" and failed(evidence):
        return verdict._replace(exit_code=code)
    return verdict


def patience(verdict: Verdict) -> float:
    """From SIGTERM to SIGKILL. A stalled rank will not use it; an interrupted one has had it."""
    if verdict.outcome == "interrupted":
        return 0
    return timings.TERM_AFTER_FAILURE if verdict.outcome == "failed" else timings.TERM_AFTER_STALL


class Interruption:
    """The time after a signal that asks the job to stop. Ranks that die of it have not crashed."""

    def __init__(self, signal: int, grace: float, now: float) -> None:
        self.signal, self.grace, self._worked_at = signal, grace, now

    def consider(self, evidence: Evidence, busy: bool, over: bool, insists: bool) -> Verdict | None:
        """`insists` is a second Ctrl-C. Without one, ranks may take as long as they work."""
        if busy:
            self._worked_at = evidence.now
        if not (over or insists or evidence.now - self._worked_at >= self.grace):
            return None
        verdict = finished(0, evidence, self.signal)
        if over or not evidence.live:
            return verdict
        why = Detail.SECOND_CTRL_C if insists else Detail.GRACE_SPENT
        return verdict._replace(detail=why, subjects=tuple(evidence.live))

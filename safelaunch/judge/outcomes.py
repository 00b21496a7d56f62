"""Decide the outcome and exit code of a job that succeeds, fails or is stopped by a signal.

The result is a `Verdict`, the record of how a job ended and why. run/leader.py and
run/supervisor.py call these functions. Jobs that hang are handled by judge/rule.py.
"""

from __future__ import annotations

from collections.abc import Iterable
from operator import itemgetter

from ..base import errors, timings
from ..base.iterables import first
from ..model import LOST, Detail, Evidence, Rank, Verdict, numbers


def failed(evidence: Evidence) -> list[Rank]:
    """Return the ranks that have exited with a non-zero code or died of a signal."""
    return [rank for rank in evidence.ranks if rank.code]


def first_failure(exits: Iterable[tuple[float, int]]) -> int:
    """Return the exit code of the earliest failure among (time, status) pairs, or 0 if none.

    The job exits with this code, since later failures are often only consequences of the first.
    """
    statuses = (status for _, status in sorted(exits, key=itemgetter(0)))
    return errors.exit_code(first(statuses) or 0)


def finished(code: int, evidence: Evidence, signal: int = 0) -> Verdict:
    """Return the verdict for a job whose processes have all exited, with no rank to blame.

    `signal` is the signal that asked the job to stop, or 0 if none did.
    """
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
    """Return the verdict with the exit code of the ranks' parent, if that chose one on purpose.

    A script that starts its own ranks may pick its exit code when one of them fails. Code 1 (any
    uncaught exception) and codes from 128 up (signals) do not count as its choice.
    """
    if code and 1 < code < 128 and verdict.outcome == "failed" and failed(evidence):
        return verdict._replace(exit_code=code)
    return verdict


def seconds_until_sigkill(verdict: Verdict) -> float:
    """Return the seconds to wait between SIGTERM and SIGKILL when ending a job with this verdict.

    A stalled rank gets little time, since it will not use it. An interrupted rank gets none, since
    it has already had its grace period.
    """
    if verdict.outcome == "interrupted":
        return 0
    return (
        timings.KILL_DELAY_AFTER_FAILURE
        if verdict.outcome == "failed"
        else timings.KILL_DELAY_AFTER_STALL
    )


class Interruption:
    """The grace period after a signal that asks the job to stop.

    Ranks that die of the signal are not counted as crashed.
    """

    def __init__(self, signal: int, grace: float, now: float) -> None:
        self.signal = signal
        self.grace = grace
        self._worked_at = now

    def consider(
        self, evidence: Evidence, busy: bool, over: bool, has_second_ctrl_c: bool
    ) -> Verdict | None:
        """Return the verdict if the job is to be ended now, or None to keep waiting.

        `busy` means that the job is still working, `over` that all its processes have exited, and
        `has_second_ctrl_c` that the user has pressed Ctrl-C a second time. Until then, the ranks
        may take as long as they keep working: only `grace` seconds of idleness end them.
        """
        if busy:
            self._worked_at = evidence.now
        is_grace_spent = evidence.now - self._worked_at >= self.grace
        if not (over or has_second_ctrl_c or is_grace_spent):
            return None
        verdict = finished(0, evidence, self.signal)
        if over or not evidence.live:
            return verdict
        why = Detail.SECOND_CTRL_C if has_second_ctrl_c else Detail.GRACE_SPENT
        return verdict._replace(detail=why, subjects=tuple(evidence.live))

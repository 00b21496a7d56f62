"""Whether a job that has failed or stalled is started again, and by which plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..model import Verdict
from .commands import SRUN_FAILED
from .plan import Plan


class Attempt(NamedTuple):
    verdict: Verdict
    collectives: int  # the most that any rank issued
    saved: bool = False  # it wrote a checkpoint
    resumed: bool = False  # it loaded one that this job had written


def may_restart(plan: Plan, verdict: Verdict) -> bool:
    srun_failed = not verdict.cause and verdict.exit_code == SRUN_FAILED
    outcomes = ("stalled",) if plan.restarts_only_stalls else ("failed", "stalled")
    is_a_fault = verdict.outcome in outcomes and not srun_failed
    return is_a_fault and plan.attempt < plan.restarts


def is_futile(attempts: Sequence[Attempt]) -> bool:
    """The last attempt met the same fault at the same line as the one before, and got no further.

    A run that resumes counts its collectives from zero, so a checkpoint shows progress too.
    """
    if not _ended_alike(attempts):
        return False
    before, last = attempts[-2:]
    return last.collectives <= before.collectives and not last.saved


def is_repeated_from_the_start(attempts: Sequence[Attempt]) -> bool:
    """Return whether the last attempt did not resume, and failed at the same step again.

    Its checkpoints are then no progress. A run that does resume may also fail after the same
    number of steps each time, as with a memory leak, and is worth restarting.
    """
    if not _ended_alike(attempts) or attempts[-1].resumed:
        return False
    before, last = (_step_of(attempt.verdict) for attempt in attempts[-2:])
    return last is not None and last == before


def _ended_alike(attempts: Sequence[Attempt]) -> bool:
    """Return whether the last two attempts met the same fault at the same line."""
    return len(attempts) > 1 and _fault_of(attempts[-2].verdict) == _fault_of(attempts[-1].verdict)


def _fault_of(verdict: Verdict) -> object:
    place = verdict.where and (verdict.where.file, verdict.where.line)
    return verdict.cause, place, verdict.exit_code, verdict.hosts


def _step_of(verdict: Verdict) -> int | None:
    return verdict.subjects[0].step if verdict.subjects else None

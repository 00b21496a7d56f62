"""The rules for whether a job that has failed or stalled is restarted. `run/recovery.py` uses them.

An attempt is one start of the ranks. Its verdict says how it ended, and why.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..model import Verdict
from .commands import SRUN_FAILED
from .plan import Plan


class Attempt(NamedTuple):
    """How one attempt ended, and how far it got."""

    verdict: Verdict
    collectives: int  # the most that any rank issued
    saved: bool = False  # It wrote a checkpoint.
    resumed: bool = False  # It loaded a checkpoint that this job had written.


def may_restart(plan: Plan, verdict: Verdict) -> bool:
    """Return whether the ranks failed or stalled, and the plan has a restart left for that."""
    srun_failed = not verdict.cause and verdict.exit_code == SRUN_FAILED
    outcomes = ("stalled",) if plan.restarts_only_stalls else ("failed", "stalled")
    is_a_fault = verdict.outcome in outcomes and not srun_failed
    return is_a_fault and plan.attempt < plan.restarts


def is_futile(attempts: Sequence[Attempt]) -> bool:
    """Return whether the last attempt failed just as the one before it did, and got no further.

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
    """Return a value that is equal for two verdicts if they describe the same fault."""
    place = (verdict.where.file, verdict.where.line) if verdict.where else None
    return verdict.cause, place, verdict.exit_code, verdict.hosts


def _step_of(verdict: Verdict) -> int | None:
    """Return the training step of the first rank that a verdict is about, if that is known."""
    return verdict.subjects[0].step if verdict.subjects else None

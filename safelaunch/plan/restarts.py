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


def may_restart(plan: Plan, verdict: Verdict) -> bool:
    srun_failed = not verdict.cause and verdict.exit_code == SRUN_FAILED
    outcomes = ("stalled",) if plan.restarts_only_stalls else ("failed", "stalled")
    is_a_fault = verdict.outcome in outcomes and not srun_failed
    return is_a_fault and plan.attempt < plan.restarts


def is_futile(attempts: Sequence[Attempt]) -> bool:
    """The last attempt met the same fault at the same line as the one before, and got no further.

    A run that resumes counts its collectives from zero, so a checkpoint shows progress too.
    """
    if len(attempts) < 2:
        return False
    before, last = attempts[-2:]
    faults = {(v.cause, v.where and v.where[:2], v.exit_code, v.hosts) for v, *_ in (before, last)}
    return len(faults) == 1 and last.collectives <= before.collectives and not last.saved

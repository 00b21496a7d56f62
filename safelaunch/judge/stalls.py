"""Why a job stands still, when nothing is proven. The first rule that fits wins."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..base import words
from ..model.evidence import (
    GONE,
    IDLE,
    LOST,
    SPINNING,
    STOPPED,
    UNKNOWN,
    WAITING,
    WORKING,
    Evidence,
    Rank,
)
from . import collectives, joining, stacks
from .verdict import Verdict, blame, numbers


def _and_peers(evidence: Evidence, culprits: Sequence[Rank]) -> str:
    waiting = set(numbers(evidence.having(WAITING))) - set(numbers(culprits))
    return f", while {words.ranks_that(waiting, 'waits', 'wait')}" if waiting else ""


def node_lost(evidence: Evidence) -> Verdict | None:
    if not (lost := evidence.having(LOST)):
        return None
    hosts = words.some(rank.host for rank in lost)
    return blame("node-lost", f"{hosts} ({words.ranks(numbers(lost))}) stopped answering", lost)


def rank_stopped(evidence: Evidence) -> Verdict | None:
    if not (ranks := evidence.having(STOPPED)):
        return None
    how = "in uninterruptible sleep" if ranks[0].condition.uninterruptible else "stopped"
    summary = f"{words.ranks_that(numbers(ranks), 'is', 'are')} {how}{_and_peers(evidence, ranks)}"
    return blame("rank-stopped", summary, ranks, ranks[0].condition.stack)


def rank_died(evidence: Evidence) -> Verdict | None:
    """Under a launcher of the script's own, which has not ended the others."""
    if not (ranks := [rank for rank in evidence.having(GONE) if rank.condition.code]):
        return None
    error = ranks[0].condition.error
    summary = f"{words.ranks(numbers(ranks))} failed{_and_peers(evidence, ranks)}"
    return blame("rank-crashed", summary, ranks, error.stack if error else ())


def raised_and_stuck(evidence: Evidence) -> Verdict | None:
    ranks = sorted((r for r in evidence.live if r.condition.error), key=lambda rank: rank.left_at)
    if not ranks or not (error := ranks[0].condition.error):
        return None
    ranks = [r for r in ranks if r.condition.error and r.condition.error.type == error.type]
    stuck = "does" if len(ranks) == 1 else "do"
    summary = f"{words.ranks(numbers(ranks))} raised {error.type} and {stuck} not exit"
    summary += _and_peers(evidence, ranks)
    return blame("stuck-exiting", summary, ranks, error.stack, ranks[0].condition.stack)


def loader_stuck(evidence: Evidence) -> Verdict | None:
    ranks = [r for r in evidence.having(IDLE) if stacks.waits_for_loader(r.condition.stack)]
    if not ranks:
        return None
    summary = f"{words.ranks_that(numbers(ranks), 'waits', 'wait')} for a stuck DataLoader worker"
    condition = ranks[0].condition
    return blame("loader-stuck", summary, ranks, condition.worker, condition.stack)


def _is_exiting(rank: Rank) -> bool:
    return rank.condition.left in ("exit", "atexit") or stacks.shutting_down(rank.condition.stack)


def rank_blocked(evidence: Evidence) -> Verdict | None:
    ranks = [rank for rank in evidence.having(IDLE) if not _is_exiting(rank)]
    if not ranks:
        return None
    if not evidence.having(WAITING):
        # Most ranks at one line are likely waiting, by means of their own, for the rest.
        lines = [stacks.users_frame(rank.condition.stack) for rank in ranks]
        usual, count = Counter(lines).most_common(1)[0]
        if len(ranks) / 2 < count < len(ranks):
            ranks = [rank for rank, line in zip(ranks, lines) if line != usual]
    summary = f"{words.ranks_that(numbers(ranks), 'is', 'are')} idle outside any collective"
    summary += _and_peers(evidence, ranks)
    return blame("rank-blocked", summary, ranks, ranks[0].condition.stack)


def finished_and_stuck(evidence: Evidence) -> Verdict | None:
    ranks = evidence.having(IDLE)
    if not ranks and all(map(collectives.has_left, evidence.ranks)):
        ranks = evidence.live
    if not ranks:
        return None
    summary = f"{words.ranks(numbers(ranks))} finished, but Python does not exit"
    condition = ranks[0].condition
    summary += _and_peers(evidence, ranks)
    return blame("stuck-exiting", summary, ranks, condition.stack, condition.left_from)


def explain(evidence: Evidence) -> Verdict:
    if not evidence.launch.probed:
        return blame("unknown", "no process uses CPU or moves bytes; --no-probe hides why", [])
    rules = (
        *(node_lost, rank_stopped, rank_died, raised_and_stuck, joining.settings_differ),
        *(loader_stuck, rank_blocked, finished_and_stuck, joining.unreachable, joining.missing),
        collectives.explain,
    )
    verdict = next(filter(None, (rule(evidence) for rule in rules)), None)
    return verdict or blame("unknown", "no rank makes progress", [])


def no_progress(evidence: Evidence) -> Verdict:
    busy = evidence.having(WORKING, SPINNING, UNKNOWN)
    busy = busy or [rank for rank in evidence.ranks if rank.condition.helped] or evidence.live
    summary = f"{words.ranks_that(numbers(busy), 'is', 'are')} busy{_and_peers(evidence, busy)}"
    return blame("no-progress", summary, busy, busy[0].condition.stack)

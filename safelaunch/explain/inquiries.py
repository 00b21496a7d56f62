"""Choose the few ranks that are worth a closer look. In a large job, most ranks do alike."""

from __future__ import annotations

from itertools import chain, islice, zip_longest

from ..base import timings
from ..base.iterables import grouped
from ..model import SPINNING, WORKING, DetailRequest, Evidence, Verdict
from . import sides

MOST_COMPARED = 16  # records of lines
_MOST_INSPECTED = 16
_MOST_HISTORIES = 4
_MOST_BUSY = 4


def for_verdict(verdict: Verdict, evidence: Evidence, ending: bool) -> DetailRequest:
    """Return what to ask the ranks, given a first verdict."""
    if verdict.outcome == "failed" and not verdict.timed_out:
        return DetailRequest(with_digests=True)
    by_side = [[rank.number for rank in side] for side in sides.of(verdict, evidence)]
    # The first of each side, then the second of each, and so on.
    in_turns = (n for n in chain.from_iterable(zip_longest(*by_side)) if n is not None)
    still = tuple(islice(in_turns, _MOST_INSPECTED))
    busy = [r.number for r in evidence.having(WORKING, SPINNING) if r.number in verdict.culprits]
    is_a_deadlock = ending or verdict.proven or verdict.is_a_cycle
    return DetailRequest(
        inspected=(*still, *busy[:_MOST_BUSY]),
        with_history=still[:_MOST_HISTORIES] if is_a_deadlock else (),
        with_digests=True,
        ending=ending,
    )


def to_compare(verdict: Verdict, evidence: Evidence) -> tuple[int, ...]:
    """Return the ranks whose records of lines are wanted.

    In a large job that is one rank for each different digest: the commonest record, those of the
    culprits, and then the rarest.
    """
    if len(evidence.ranks) <= MOST_COMPARED:
        return tuple(rank.number for rank in evidence.ranks)
    known = (rank for rank in evidence.ranks if rank.details.lines_digest)
    groups = sorted(grouped(known, lambda rank: rank.details.lines_digest).values(), key=len)
    culprits = set(verdict.culprits)
    rest = sorted(groups[:-1], key=lambda group: group[0].number not in culprits)
    return tuple(group[0].number for group in (*groups[-1:], *rest))[:MOST_COMPARED]


def busy_without_progress(evidence: Evidence) -> tuple[int, ...]:
    """Return a few ranks that compute, and yet have got nowhere for some time."""
    busy = [rank for rank in evidence.having(WORKING, SPINNING) if not rank.details.main_is_idle]
    stuck = [
        rank.number for rank in busy if evidence.age(rank.last_progress_at) >= timings.NO_PROGRESS
    ]
    return tuple(stuck[:_MOST_BUSY])

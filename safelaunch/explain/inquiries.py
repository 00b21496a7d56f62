"""Choose the few ranks to inspect for a report. run/explainer.py calls this.

An inspection is a detailed reading of a rank's variables, threads and past calls, and is too costly
to make on every rank. In a large job most ranks do the same thing, so a few from each side (a group
of ranks that wait at the same place) are enough. A digest is a hash of the lines that a rank has
run, and shows cheaply which ranks took the same path through the script.
"""

from __future__ import annotations

from itertools import chain, islice, zip_longest

from ..base import timings
from ..base.iterables import grouped
from ..model import SPINNING, WORKING, DetailRequest, Evidence, Verdict
from . import sides

# Each of these is a number of ranks.
MOST_LINE_RECORDS = 16  # whose full records of the lines that they have run are fetched
_MOST_INSPECTED = 16  # that are inspected while they wait or are idle
_MOST_HISTORIES = 4  # whose past calls are read, which holds a rank's GIL for seconds
_MOST_BUSY = 4  # that are inspected while they compute


def for_verdict(verdict: Verdict, evidence: Evidence, ending: bool) -> DetailRequest:
    """Return what to ask the ranks, given a preliminary verdict.

    `ending` means that the job is about to be ended, so it does no harm to disturb the ranks.
    """
    if verdict.outcome == "failed" and not verdict.timed_out:
        return DetailRequest(with_digests=True)
    by_side = [[rank.number for rank in side] for side in sides.idle_sides(verdict, evidence)]
    # Take the first rank of each side, then the second of each, and so on.
    in_turns = (n for n in chain.from_iterable(zip_longest(*by_side)) if n is not None)
    idle = tuple(islice(in_turns, _MOST_INSPECTED))
    busy = [r.number for r in evidence.having(WORKING, SPINNING) if r.number in verdict.culprits]
    is_a_deadlock = ending or verdict.proven or verdict.is_a_cycle
    return DetailRequest(
        inspected=(*idle, *busy[:_MOST_BUSY]),
        with_history=idle[:_MOST_HISTORIES] if is_a_deadlock else (),
        with_digests=True,
        ending=ending,
    )


def to_compare(verdict: Verdict, evidence: Evidence) -> tuple[int, ...]:
    """Return the ranks whose full records of the lines that they have run are to be fetched.

    In a small job that is every rank. In a large job it is one rank for each digest, in this order:
    the commonest digest, those of the culprits, and then the rarest.
    """
    if len(evidence.ranks) <= MOST_LINE_RECORDS:
        return tuple(rank.number for rank in evidence.ranks)
    known = (rank for rank in evidence.ranks if rank.details.lines_digest)
    groups = sorted(grouped(known, lambda rank: rank.details.lines_digest).values(), key=len)
    culprits = set(verdict.culprits)
    rest = sorted(groups[:-1], key=lambda group: group[0].number not in culprits)
    return tuple(group[0].number for group in (*groups[-1:], *rest))[:MOST_LINE_RECORDS]


def busy_without_progress(evidence: Evidence) -> tuple[int, ...]:
    """Return a few ranks that are computing, but have made no progress for some time.

    `safelaunch status` inspects these, since they may be stuck in a loop although they look busy.
    """
    busy = [rank for rank in evidence.having(WORKING, SPINNING) if not rank.details.main_is_idle]
    stuck = [
        rank.number for rank in busy if evidence.age(rank.last_progress_at) >= timings.NO_PROGRESS
    ]
    return tuple(stuck[:_MOST_BUSY])

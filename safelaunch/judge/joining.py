"""Rules about ranks that wait in the rendezvous."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from ..base import words
from ..base.addresses import clean, is_loopback
from ..model.evidence import GONE, WAITING, Evidence, Join, Rank
from . import stacks
from .collectives import ranks_left
from .verdict import Verdict, blame, numbers

REFUSED = "connection refused"
_LONGEST_NAP = 90  # seconds between two of torch's attempts to connect
_Joined = list[tuple[Rank, Join]]


def _joins(ranks: Sequence[Rank]) -> _Joined:
    return [(rank, rank.condition.join) for rank in ranks if rank.condition.join]


def _joining(evidence: Evidence) -> _Joined:
    return [(rank, join) for rank, join in _joins(evidence.having(WAITING)) if not join.done]


def _dials(rank: Rank) -> bool:
    stack = rank.condition.stack
    return rank.condition.inside == stacks.RENDEZVOUS or bool(
        stack and "TCPStore(" in stack[0].text
    )


def may_be_napping(evidence: Evidence) -> bool:
    """A rank that came before rank 0 listened may not have tried again yet.

    torch backs off: a nap lasts up to one and a half times the wait so far.
    """
    came = {rank.number: rank.progressed for rank in evidence.live if _dials(rank)}
    if 0 not in came:
        return False
    head_start = evidence.age(min(came.values())) - evidence.age(came[0])
    return evidence.age(came[0]) < min(2 * head_start, _LONGEST_NAP) + 3


def is_private(evidence: Evidence, join: Join) -> bool:
    """No rank on a machine that we do not watch can be on its way to this endpoint."""
    if join.endpoint.startswith(("file:///tmp/", "file:///var/tmp/", "file:///dev/shm/")):
        return True
    return join.endpoint == evidence.launch.endpoint or is_loopback(clean(join.endpoint)[0])


def cannot_meet(evidence: Evidence) -> Verdict | None:
    """Proof that the rendezvous will never be complete."""
    joining, known = _joining(evidence), set(numbers(evidence.ranks))
    if len(joining) < len(evidence.live) or len(known) < len(evidence.ranks):
        return None
    if not evidence.shared_fate and any(rank.condition.code for rank in evidence.ranks):
        return None  # their launcher may be about to replace them
    if any(rank.condition.helped for rank, _ in joining):
        return None
    if any(rank.condition.inside == stacks.AGENT for rank, _ in joining):
        return None
    # Ranks of the script's own making may be followed by more, unless all have been seen.
    slots = evidence.launch.world or max(join.world for _, join in joining)
    if len(known) != slots or not all(is_private(evidence, join) for _, join in joining):
        return None
    return settings_differ(evidence) or missing(evidence)


def _minority(joins: _Joined, value: Callable[[Rank, Join], object], usual: object) -> _Joined:
    counts = Counter(value(*pair) for pair in joins)
    common = max(counts, key=lambda item: (counts[item], item == usual), default=None)
    return [pair for pair in joins if value(*pair) != common]


def _place(endpoint: str) -> object:
    """One host has many names, so only the port tells two rendezvous apart."""
    return clean(endpoint)[1] or endpoint


def settings_differ(evidence: Evidence) -> Verdict | None:
    # A rank that has destroyed its group has not yet said how it will join the next.
    joins = _joins([rank for rank in evidence.live if rank.condition.left != "destroy"])
    if odd := _minority(joins, lambda _, join: join.debug == "DETAIL", False):
        what = f"TORCH_DISTRIBUTED_DEBUG={odd[0][1].debug}"
    elif not _joining(evidence):
        return None
    elif odd := _minority(joins, lambda _, join: join.world, len(evidence.ranks)):
        what = f"world size {odd[0][1].world}"
    elif odd := _minority(joins, lambda _, j: _place(j.endpoint), _place(evidence.launch.endpoint)):
        if any(join.unreachable not in ("", REFUSED) for _, join in odd):
            return None
        what = f"the rendezvous at {odd[0][1].endpoint}"
    else:
        claims = Counter(rank.number + join.offset for rank, join in joins)
        odd = [(r, j) for r, j in joins if j.offset and claims[r.number + j.offset] > 1]
        if not odd:
            return None
        what = f"another's rank number ({odd[0][0].number + odd[0][1].offset})"
    culprits = [rank for rank, _ in odd]
    summary = f"{words.ranks_that(numbers(culprits), 'uses', 'use')} {what}, unlike the others"
    return blame("settings-differ", summary, culprits, odd[0][1].stack)


def unreachable(evidence: Evidence) -> Verdict | None:
    joining = _joining(evidence)
    # Until rank 0 has opened the store, being refused is normal.
    is_open = any(rank.number + join.offset == 0 for rank, join in joining)
    cut = [(r, j) for r, j in joining if j.unreachable and (is_open or j.unreachable != REFUSED)]
    if not cut:
        return None
    culprits, join = [rank for rank, _ in cut], cut[0][1]
    who = f"{words.some(rank.host for rank in culprits)} ({words.ranks(numbers(culprits))})"
    summary = f"{who} cannot reach {join.endpoint}: {join.unreachable}"
    return blame("unreachable-master", summary, culprits, join.stack)


def missing(evidence: Evidence) -> Verdict | None:
    joining = _joining(evidence)
    if not joining:
        return None
    waiting, join = [rank for rank, _ in joining], joining[0][1]
    if left := evidence.having(GONE):
        return ranks_left(left, waiting)
    if waiting[0].condition.inside == stacks.AGENT:
        summary = f"torchrun on {waiting[0].host} waits at {join.endpoint} for the other nodes"
        return blame("missing-ranks", summary, [])
    present = {rank.number + its.offset for rank, its in _joins(evidence.ranks)}
    absent = [n for n in range(min(join.world, len(present) + 100_000)) if n not in present]
    if not absent:
        return None
    summary = f"the rendezvous expects {words.count(join.world, 'rank')}, and "
    summary += f"{words.ranks_that(absent, 'has', 'have')} not come"
    if len(evidence.ranks) == evidence.launch.world:
        summary += f": {words.count(evidence.launch.world, 'rank')} started in all"
    return blame("missing-ranks", summary, [], join.stack)

"""Explain a job whose ranks are stuck in the rendezvous, that is, in init_process_group.

The ranks may disagree on its settings, be unable to reach its address, or be waiting for ranks that
never come. Each public function checks one of those causes for stalls.py and verdicts.py, and
returns None if it does not apply. A `Join` is one rank's call of init_process_group.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from ..judge.inputs import meeting
from ..model import GONE, Detail, Evidence, Join, Phase, Rank, Verdict
from ..model.torch_calls import AGENT
from .blame import blame, blameless
from .collectives import ranks_left

_Joined = list[tuple[Rank, Join]]
_MOST_ABSENT = 100_000  # This bounds the list of absent ranks if the world size is absurd.


def _joins(ranks: Sequence[Rank]) -> _Joined:
    """Return each rank that has called init_process_group, paired with that call."""
    return [(rank, rank.join) for rank in ranks if rank.join]


def _joining(evidence: Evidence) -> _Joined:
    """Return each rank that is still waiting in init_process_group, paired with that call."""
    return [(rank, join) for rank, join in _joins(evidence.waiting) if not join.done]


def _minority(joins: _Joined, setting: Callable[[Join], object], expected: object) -> _Joined:
    """Return the ranks whose setting differs from the commonest one. `expected` wins a tie."""
    counts = Counter(setting(join) for _, join in joins)
    all_differ = len(joins) > 2 and len(counts) == len(joins)
    if all_differ and expected not in counts:
        return joins  # No rank has the expected value or agrees with another, so all are wrong.
    common = max(counts, key=lambda value: (counts[value], value == expected), default=None)
    return [(rank, join) for rank, join in joins if setting(join) != common]


def _with_a_taken_number(joins: _Joined) -> _Joined:
    """Return the ranks that changed their rank number to one that another rank also passes."""
    # `offset` is the rank number that a rank claims, minus the one that it was launched as.
    claims = Counter(rank.number + join.offset for rank, join in joins)
    return [
        (rank, join)
        for rank, join in joins
        if join.offset and claims[rank.number + join.offset] > 1
    ]


def settings_differ(evidence: Evidence) -> Verdict | None:
    """Blame the ranks whose debug level, world size, endpoint or rank number does not fit."""
    # A rank that has destroyed its group has not yet said how it will join the next.
    joins = _joins([rank for rank in evidence.live if rank.condition.phase is not Phase.LEFT_GROUP])
    our_endpoint = meeting(evidence.launch.endpoint)
    if odd := _minority(joins, lambda join: join.debug == "DETAIL", expected=False):
        detail = Detail.DEBUG_LEVEL
    elif not _joining(evidence):
        return None  # The other settings matter only while some rank is still in the rendezvous.
    elif odd := _minority(joins, lambda join: join.world, expected=len(evidence.ranks)):
        detail = Detail.WORLD_SIZE
    elif odd := _minority(joins, lambda join: meeting(join.endpoint), expected=our_endpoint):
        if any(join.is_cut_off for _, join in odd):
            return None  # `unreachable` explains this.
        detail = Detail.ENDPOINT
    elif odd := _with_a_taken_number(joins):
        detail = Detail.RANK_NUMBER
    else:
        return None
    return _blame_joins("settings-differ", odd, detail)


def _blame_joins(cause: str, joins: _Joined, detail: Detail | None = None) -> Verdict:
    """Return a verdict that blames these ranks, at the first one's call of init_process_group."""
    _, first_join = joins[0]
    return blame(cause, [rank for rank, _ in joins], first_join.stack, detail=detail)


def unreachable(evidence: Evidence) -> Verdict | None:
    """Blame the ranks that cannot connect to the address of the rendezvous."""
    joining = _joining(evidence)
    # Until rank 0 has opened the store, a refused connection is normal.
    is_open = any(rank.number + join.offset == 0 for rank, join in joining)
    cut_off = [
        (rank, join) for rank, join in joining if join.is_cut_off or (is_open and join.obstacle)
    ]
    return _blame_joins("unreachable-master", cut_off) if cut_off else None


def missing(evidence: Evidence) -> Verdict | None:
    """Explain a rendezvous that waits for ranks that have exited or have never arrived."""
    joining = _joining(evidence)
    if not joining:
        return None
    waiting = [rank for rank, _ in joining]
    _, join = joining[0]
    # A rank whose number is beyond the world size is not needed, and so may exit.
    if left := [r for r in evidence.having(GONE) if r.number < join.world or not join.world]:
        return ranks_left(left, waiting)
    if waiting[0].inside == AGENT:
        return blameless("missing-ranks", waiting, detail=Detail.WHOLE_NODES)
    present = {rank.number + its.offset for rank, its in _joins(evidence.ranks)}
    absent = [n for n in range(min(join.world, len(present) + _MOST_ABSENT)) if n not in present]
    return blameless("missing-ranks", waiting, join.stack, absent=tuple(absent)) if absent else None

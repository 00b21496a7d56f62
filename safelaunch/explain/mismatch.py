"""Given that ranks' calls cannot pair up: which ranks strayed, and how the sides differ."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from ..model import IDLE, Call, Detail, Evidence, Rank, Side, Stack, Verdict, numbers, torch_calls
from .blame import blame
from .ledger import first_calls

_DIFFERENCES: dict[Detail | None, Callable[[Call], int | str | None]] = {
    None: lambda call: None,  # The operations alone may differ.
    Detail.CALL_SIZE: lambda call: call.size,
    Detail.CALL_GROUP: lambda call: call.group,
    Detail.CALL_SEQUENCE: lambda call: call.sequence,
}


def oldest_call(rank: Rank) -> Call | None:
    calls, unrecorded = first_calls(rank), rank.condition.inside in ("send", "recv", "new_group")
    return calls[0] if calls and (calls[0].backend == "nccl" or not unrecorded) else None


def path_of(rank: Rank) -> Stack:
    """A polling loop is sampled now at one of its lines, and now at another."""
    return rank.condition.stack[rank.condition.inside == torch_calls.POLL :]


def call_of(rank: Rank) -> str:
    call = oldest_call(rank)
    return call.label if call else rank.condition.inside or "a collective"


def verdict_on(evidence: Evidence, suspects: Sequence[Rank], calls: dict[int, Call]) -> Verdict:
    culprits = _strays(evidence.live, list({r.number: r for r in suspects}.values()), calls)
    blamed = set(numbers(culprits))
    detail, sides = _sides(culprits + [r for r in evidence.live if r.number not in blamed], calls)
    # With no odd one out, a barrier is more often where a loop's end is awaited than the fault.
    first = min(culprits, key=lambda rank: call_of(rank) == "barrier").condition
    verdict = blame("collective-mismatch", culprits, first.issued_at, first.stack)
    return verdict._replace(detail=detail, sides=sides, is_a_cycle=not evidence.having(IDLE))


def _sides(ranks: Sequence[Rank], calls: dict[int, Call]) -> tuple[Detail | None, tuple[Side, ...]]:
    """The ranks by their call, with no more detail than it takes to show that they differ."""
    for detail, value in _DIFFERENCES.items():
        sides: dict[tuple[str, int | str | None], list[int]] = defaultdict(list)
        for rank in ranks:
            call = calls.get(rank.number) or oldest_call(rank)
            key = (call.label, value(call)) if call else (call_of(rank), None)
            sides[key].append(rank.number)
        if len(sides) > 1:
            return detail, tuple(Side(tuple(alike), *key) for key, alike in sides.items())
    return None, (Side(numbers(ranks), call_of(ranks[0])),)


def _strays(live: Sequence[Rank], suspects: Sequence[Rank], calls: dict[int, Call]) -> list[Rank]:
    """The fewest that do alike; among equals, those on a line that only some ranks reach."""
    paths: dict[int, tuple[int, bool]] = {}  # by condition, since thousands of ranks share one

    def path(rank: Rank) -> tuple[int, bool]:
        if id(rank.condition) not in paths:
            frames = path_of(rank)
            guarded = any("guarded" in frame.marks for frame in frames)
            paths[id(rank.condition)] = hash(tuple(frames)), guarded
        return paths[id(rank.condition)]

    def doing(rank: Rank) -> object:
        call = calls.get(rank.number)
        return call.terms if call else rank.condition.inside

    def group(rank: Rank) -> object:
        return call.group if (call := oldest_call(rank)) else None

    def kind(rank: Rank) -> str:
        return call.terms[0] if (call := calls.get(rank.number)) else rank.condition.inside

    alike, of_a_kind = Counter(map(doing, suspects)), Counter(map(kind, suspects))
    on_path, in_group = Counter(path(rank)[0] for rank in live), Counter(map(group, live))

    # Only one rank on each side is asked where it issued its call.
    issued = ((rank, frame) for rank in suspects for frame in rank.condition.issued_at)
    behind_a_test = {doing(rank) for rank, frame in issued if "guarded" in frame.marks}

    def oddness(rank: Rank) -> tuple[int, ...]:
        place, guarded = path(rank)
        guarded |= bool(behind_a_test) and doing(rank) in behind_a_test
        return (
            of_a_kind[kind(rank)],
            alike[doing(rank)],
            on_path[place],
            not guarded,
            in_group[group(rank)],
        )

    scores = list(map(oddness, suspects))
    oddest = min(scores)
    return [rank for rank, score in zip(suspects, scores) if score == oddest]

"""Rules about ranks that wait in collectives: can they pair up, and who strayed."""

from __future__ import annotations

import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from ..model import Call, Detail, Evidence, Group, Rank, Record, Side, Verdict, numbers
from ..model.states import GONE, SPINNING, WAITING
from . import recorder, stacks
from .blame import blame, blameless

# On NCCL only these hold up the host until the peers arrive. Any other call returns once it is
# queued, so a rank that sits in it may be waiting for its own GPU.
_BLOCK_THE_HOST = ("barrier", "broadcast_object_list", "all_gather_object", "gather_object")
_NEED_EVERY_MEMBER = ("allreduce", "allgather", "reducescatter", "alltoall", "barrier")
_DIFFERENCES: dict[Detail | None, Callable[[Call], int | str | None]] = {
    None: lambda call: None,  # The operations alone may differ.
    Detail.CALL_SIZE: lambda call: call.size,
    Detail.CALL_GROUP: lambda call: call.group,
    Detail.CALL_SEQUENCE: lambda call: call.sequence,
}
_Key = tuple[str, str, object]  # backend, name and members: sibling groups may share a name


class Ledger:
    """Who has issued what, across the ranks.

    A rank's sequence numbers may be offset from its peers', by a batch of sends or a captured
    graph. So they are compared only between calls that are each their rank's oldest.
    """

    def __init__(self, evidence: Evidence) -> None:
        self.ranks = {rank.number: rank for rank in evidence.ranks}
        self.groups: dict[_Key, Group] = {}
        self.pending: dict[_Key, dict[int, list[Call]]] = defaultdict(lambda: defaultdict(list))
        for rank in evidence.ranks:
            for call in rank.record.pending if rank.record else ():
                self.pending[self.key(rank, call)][rank.number].append(call)

    def key(self, rank: Rank, call: Call) -> _Key:
        groups = rank.record.groups if rank.record else ()
        group = next((each for each in groups if each.name == call.group), Group(call.group, ()))
        key = call.backend, call.group, group.runs
        self.groups[key] = group
        return key

    def clash(self) -> dict[int, Call]:
        """Each member's call, where a group's calls cannot pair up."""
        for key, by_rank in self.pending.items():
            if len(by_rank) < len(list(self.groups[key].members())):
                continue
            for calls in zip(*by_rank.values()):
                if len({call.sequence for call in calls}) > 1:
                    break
                if not all(map(_is_plain, calls, by_rank.values())):
                    break
                if len(set(map(_terms, calls))) > 1:
                    return dict(zip(by_rank, calls))
        return {}

    def absent(self, key: _Key) -> list[int]:
        """The members that keep a group's oldest pending call from finishing."""
        oldest = min((calls[0] for calls in self.pending[key].values()), key=lambda c: c.sequence)
        if not recorder.family(oldest):
            return []
        # A root may send and go on, or leave, before its peers have received.
        needs_all = key[0] != "nccl" or recorder.family(oldest) in _NEED_EVERY_MEMBER
        absent = []
        for number in self.groups[key].members():
            rank = self.ranks.get(number)
            if not rank or number in self.pending[key]:
                continue
            if has_left(rank):
                absent += [number] if needs_all else []
            elif rank.record and _issued(rank.record, key) < oldest.sequence:
                absent.append(number)
        return absent


def _is_plain(call: Call, its_ranks: Sequence[Call]) -> bool:
    """It is neither coalesced nor point to point."""
    return bool(recorder.family(call)) and sum(c.sequence == call.sequence for c in its_ranks) == 1


def _issued(record: Record, key: _Key) -> int:
    """A member that knows the group by another name may have issued anything."""
    group = next((each for each in record.groups if (each.name, each.runs) == key[1:]), None)
    return dict(group.issued).get(key[0], 0) if group else sys.maxsize


def has_left(rank: Rank) -> bool:
    return rank.state == GONE or rank.condition.inside == "destroy_process_group"


@functools.lru_cache(maxsize=1024)
def _terms(call: Call) -> tuple[str, int]:
    family = recorder.family(call)
    return family, call.size if family in ("allreduce", "broadcast") else 0


def deadlock(evidence: Evidence) -> Verdict | None:
    """Given that every wait is closed: proof that the waiting will never end."""
    live = evidence.live
    if any(rank.state != WAITING or rank.condition.uncertain for rank in live):
        return None
    ledger = Ledger(evidence)
    if not _is_fully_known(evidence, ledger):
        return None
    if ledger.clash():
        return explain(evidence, ledger)
    waiting = [rank for rank in live if not has_left(rank)]
    if evidence.may_be_mended or not waiting:
        return None
    absent = {key: ledger.absent(key) for key in ledger.pending}
    if not all(absent.values()):
        return None  # That call has all its members, so it may yet finish.
    deserted = {key for key in absent if any(has_left(ledger.ranks[n]) for n in absent[key])}
    ahead = _some_make_a_group_alone(waiting)
    if all(_blocked(rank, ledger, deserted, ahead) for rank in waiting):
        return explain(evidence, ledger)
    return None


def _is_fully_known(evidence: Evidence, ledger: Ledger) -> bool:
    """Every live rank has joined under the number that we know it by, and has shown its record."""
    if len(ledger.ranks) < len(evidence.ranks):
        return False  # Several jobs run under one driver, and each has a rank 0.
    joins = [rank.condition.join for rank in evidence.live]
    has_joined = all(join and join.done and not join.offset for join in joins)
    return has_joined and all(rank.record or has_left(rank) for rank in evidence.live)


def _some_make_a_group_alone(waiting: Sequence[Rank]) -> bool:
    """new_group needs every rank, and those in it have counted a group that the rest have not."""
    most = max(rank.record.groups_made for rank in waiting if rank.record)
    makers = [rank for rank in waiting if rank.record and rank.record.groups_made == most]
    return len(makers) < len(waiting) and all(r.condition.inside == "new_group" for r in makers)


def _blocked(rank: Rank, ledger: Ledger, deserted: set[_Key], new_group_is_ahead: bool) -> bool:
    """The rank certainly cannot go on before a peer does."""
    assert rank.record
    inside, pending = rank.condition.inside, rank.record.pending
    if inside == stacks.POLL:
        return False  # The loop may give up at a deadline that we cannot see.
    if any(ledger.key(rank, call) in deserted for call in pending):
        return True
    if not pending:  # On NCCL this may be the slow set-up of a communicator, and prove nothing.
        unrecorded = inside in stacks.POINT_TO_POINT
        makes_group = inside == "new_group" and new_group_is_ahead
        return rank.record.only_gloo and (unrecorded or makes_group)
    if any(call.backend == "nccl" for call in pending):
        return inside in _BLOCK_THE_HOST
    return inside not in (stacks.LATER_CALL, "new_group")


def explain(evidence: Evidence, ledger: Ledger | None = None) -> Verdict | None:
    ledger = ledger or Ledger(evidence)
    waiting = [rank for rank in evidence.having(WAITING, SPINNING) if not has_left(rank)]
    if not waiting:
        return None
    if clash := ledger.clash():
        return _mismatch(evidence, [ledger.ranks[number] for number in clash], clash)
    absent = {key: ledger.absent(key) for key in ledger.pending}
    needed = [ledger.ranks[n] for n in sorted({n for group in absent.values() for n in group})]
    if left := [rank for rank in needed or evidence.ranks if has_left(rank)]:
        return ranks_left(left, waiting)
    oldest = {rank.number: call for rank in waiting if (call := oldest_call(rank))}
    recorded = any(recorder.family(call) for call in oldest.values())
    if needed and all(absent.values()):
        unrecorded = [rank for rank in waiting if rank.number not in oldest]
        return _mismatch(evidence, needed + unrecorded, oldest)
    if _issued_in_different_orders(waiting):
        return _mismatch(evidence, waiting, oldest)
    calls = {rank.condition.inside for rank in waiting}
    lines = {stacks.users_frame(r.condition.stack[1:]) for r in waiting if not r.record}
    stacks_differ = len(calls) > 1 or len(lines) > 1
    if not recorded and (stacks_differ or calls <= stacks.POINT_TO_POINT):
        return _mismatch(evidence, waiting, oldest)
    stuck = [r for r in waiting if (c := oldest.get(r.number)) and not absent[ledger.key(r, c)]]
    stuck = stuck or waiting
    condition = stuck[0].condition
    return blameless("transport-stuck", stuck, condition.issued_at, condition.stack)


def _issued_in_different_orders(ranks: Sequence[Rank]) -> bool:
    """NCCL runs a GPU's collectives in turn, also across groups."""
    every = (rank.record.pending for rank in ranks if rank.record)
    orders = {tuple((c.group, c.sequence) for c in queue if c.backend == "nccl") for queue in every}
    return len(orders) > len(set(map(frozenset, orders)))


def oldest_call(rank: Rank) -> Call | None:
    pending = rank.record.pending if rank.record else ()
    unrecorded = rank.condition.inside in ("send", "recv", "new_group")
    return pending[0] if pending and not unrecorded else None


def call_of(rank: Rank) -> str:
    call = oldest_call(rank)
    return recorder.label(call) if call else rank.condition.inside or "a collective"


def ranks_left(left: Sequence[Rank], waiting: Sequence[Rank]) -> Verdict:
    verdict = blame("rank-left", left, left[0].condition.left_from, waiting[0].condition.stack)
    return verdict._replace(waiting=numbers(waiting))


def _mismatch(evidence: Evidence, suspects: Sequence[Rank], calls: dict[int, Call]) -> Verdict:
    culprits = _strays(evidence.live, list({r.number: r for r in suspects}.values()), calls)
    blamed = set(numbers(culprits))
    detail, sides = _sides(culprits + [r for r in evidence.live if r.number not in blamed], calls)
    # With no odd one out, a barrier is more often where a loop's end is awaited than the fault.
    first = min(culprits, key=lambda rank: call_of(rank) == "barrier").condition
    verdict = blame("collective-mismatch", culprits, first.issued_at, first.stack)
    return verdict._replace(detail=detail, sides=sides)


def _sides(ranks: Sequence[Rank], calls: dict[int, Call]) -> tuple[Detail | None, tuple[Side, ...]]:
    """The ranks by their call, with no more detail than it takes to show that they differ."""
    for detail, value in _DIFFERENCES.items():
        sides: dict[tuple[str, int | str | None], list[int]] = defaultdict(list)
        for rank in ranks:
            call = calls.get(rank.number) or oldest_call(rank)
            key = (recorder.label(call), value(call)) if call else (call_of(rank), None)
            sides[key].append(rank.number)
        if len(sides) > 1:
            return detail, tuple(Side(tuple(alike), *key) for key, alike in sides.items())
    return None, (Side(numbers(ranks), call_of(ranks[0])),)


def _strays(live: Sequence[Rank], suspects: Sequence[Rank], calls: dict[int, Call]) -> list[Rank]:
    """The fewest that do alike; among equals, those on a line that only some ranks reach."""
    paths: dict[int, tuple[int, bool]] = {}  # by condition, since thousands of ranks share one

    def path(rank: Rank) -> tuple[int, bool]:
        if id(rank.condition) not in paths:
            # A polling loop is sampled now at one of its lines, and now at another.
            frames = rank.condition.stack[rank.condition.inside == stacks.POLL :]
            guarded = any("guarded" in frame.marks for frame in frames)
            paths[id(rank.condition)] = hash(tuple(frames)), guarded
        return paths[id(rank.condition)]

    def doing(rank: Rank) -> object:
        call = calls.get(rank.number)
        return _terms(call) if call else rank.condition.inside

    def group(rank: Rank) -> object:
        return call.group if (call := oldest_call(rank)) else None

    alike = Counter(map(doing, suspects))
    on_path, in_group = Counter(path(rank)[0] for rank in live), Counter(map(group, live))

    def oddness(rank: Rank) -> tuple[int, int, bool, int]:
        place, guarded = path(rank)
        return alike[doing(rank)], on_path[place], not guarded, in_group[group(rank)]

    scores = list(map(oddness, suspects))
    oddest = min(scores)
    return [rank for rank, score in zip(suspects, scores) if score == oddest]

"""Who has issued which call, across the ranks, and whom each pending call needs."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache

from ..judge import rule
from ..model import GONE, MOST_PENDING, Call, Evidence, Group, Phase, Rank, Record

Key = tuple[str, Group]  # a backend, and a group's name and members


class PendingCalls:
    def __init__(self, evidence: Evidence) -> None:
        self.ranks = {rank.number: rank for rank in evidence.ranks}
        self.pending = rule.pending_by_group({n: rank.record for n, rank in self.ranks.items()})
        self.absent = cache(self._absent)
        self._elsewhere = cache(self._elsewhere_first)

    def clash(self) -> dict[int, Call]:
        """Each rank's call in a group whose calls cannot pair up."""
        for key in self.pending:
            pending = self._from_the_oldest(key)
            if found := rule.find_clash(*key, pending):
                return {number: found.get(number, calls[0]) for number, calls in pending.items()}
        return {}

    def _from_the_oldest(self, key: Key) -> rule.Pending:
        """Where sizes clash, some members may finish the call, and wait in their next."""
        oldest = self.oldest(key)
        found = {}
        for number, calls in self.pending[key].items():
            last = self.ranks[number].record.last_finished
            found[number] = [last, *calls] if last and last[:3] == oldest[:3] else calls
        return found

    def _absent(self, key: Key) -> list[int]:
        """The members that keep a group's oldest pending call from finishing."""
        (backend, group) = key
        oldest = self.oldest(key)
        if backend != "nccl" and not oldest.family:
            return []
        # A root may send and go on, or leave, before its peers have received.
        needs_all = backend != "nccl" or oldest.needs_every_member
        absent = []
        for number in group.members():
            rank = self.ranks.get(number)
            if not rank or number in self.pending[key]:
                continue
            if has_left(rank):
                absent += [number] if needs_all else []
            elif rank.record.is_whole and _issued(rank.record, key) < oldest.sequence:
                absent.append(number)
        return absent

    def awaited(self) -> set[int]:
        """The ranks that some pending call lacks."""
        ranks = self.ranks.values()
        peers = {call.peer for rank in ranks for call in rank.record.pending}
        peers.update(*map(awaited_peer, ranks), *map(self.absent, self.pending))
        return peers & self.ranks.keys()

    def oldest(self, key: Key) -> Call:
        return min((calls[0] for calls in self.pending[key].values()), key=lambda c: c.sequence)

    def _elsewhere_first(self, key: Key) -> list[int]:
        """The members that have issued that call behind another, which their GPU runs first."""
        sequence = self.oldest(key).sequence
        theirs = ((n, calls[0]) for n, calls in self.pending[key].items() if key[0] == "nccl")
        issued = ((n, call) for n, call in theirs if call.sequence == sequence)
        return [n for n, call in issued if call not in self.ranks[n].first_calls]

    def holders(self, rank: Rank) -> Iterator[list[int]]:
        """For each of a rank's first calls, the ranks that are not in it with it."""
        yield list(awaited_peer(rank))
        for call in rank.first_calls:
            if not call.is_message:
                key = rule.key_of(rank.record, call)
                yield from (self.absent(key), self._elsewhere(key))
            elif peer := self.ranks.get(call.peer):
                if not any(_answers(each, call, rank.number) for each in peer.first_calls):
                    yield [peer.number]

    def has_a_stopped_gpu(self, rank: Rank) -> bool:
        """Its oldest pending call needs every member, and a peer has finished it all the same."""
        for call in rank.first_calls:
            if call.backend != "nccl" or not call.needs_every_member or any(self.holders(rank)):
                continue
            key = rule.key_of(rank.record, call)
            for peer in filter(None, map(self.ranks.get, key[1].members())):
                pending = [each.sequence - 1 for each in self.pending[key].get(peer.number, ())]
                is_all_told = peer.record.is_whole and len(peer.record.pending) < MOST_PENDING
                if is_all_told and call.sequence <= min([*pending, _issued(peer.record, key, 0)]):
                    return True
        return False


def awaited_peer(rank: Rank) -> tuple[int, ...]:
    """Of a send or receive on gloo, which records none. The probe has noted the last."""
    is_in_one = rank.inside in ("send", "recv") and not rank.record.pending
    return rank.record.last_peer if is_in_one else ()


def _answers(theirs: Call, ours: Call, number: int) -> bool:
    """A batch may run on another communicator than a lone message, and so never meet one."""
    is_opposite = (theirs.peer, theirs.group) == (number, ours.group)
    is_opposite &= theirs.operation != ours.operation
    same_size = theirs.size == ours.size or not (theirs.size and ours.size)
    return is_opposite and same_size and bool(theirs.batch) == bool(ours.batch)


def _issued(record: Record, key: Key, if_unknown: int = sys.maxsize) -> int:
    """A member that knows the group by another name may have issued anything."""
    group = next((each for each in record.groups if each[:2] == key[1][:2]), None)
    return dict(group.issued).get(key[0], 0) if group else if_unknown


def has_left(rank: Rank) -> bool:
    """On NCCL, destroy_process_group also waits for the calls that the rank has queued."""
    is_in_a_call = any(call.backend == "nccl" for call in rank.first_calls)
    return rank.state == GONE or (rank.condition.phase is Phase.LEFT_GROUP and not is_in_a_call)

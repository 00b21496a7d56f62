"""Compare the ranks' pending calls, to find which ranks each unfinished call is waiting for.

The calls come from each rank's Flight Recorder. Within a process group, the collectives that belong
together have the same sequence number on every member. A "message" is a send or a receive.
collectives.py and stalls.py use this to choose whom to blame.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache

from ..judge import rule
from ..model import GONE, MOST_PENDING, Call, Evidence, Group, Phase, Rank, Record

Key = tuple[str, Group]  # a backend, and a group's name and members


class PendingCalls:
    """The pending calls of all the ranks in one snapshot of a job."""

    def __init__(self, evidence: Evidence) -> None:
        self.ranks = {rank.number: rank for rank in evidence.ranks}
        self.pending = rule.pending_by_group({n: rank.record for n, rank in self.ranks.items()})
        # Every member of a group needs the same two lists, so compute them once for each group.
        self._absent = cache(self._find_absent)
        self._queued_behind = cache(self._find_queued_behind)

    def clash(self) -> dict[int, Call]:
        """Return each rank's call in the first group whose calls cannot pair up, or {}.

        Such calls, as of different kinds or sizes, show that the hang is a collective mismatch.
        """
        for backend, group in self.pending:
            pending = self._from_the_oldest((backend, group))
            if found := rule.find_clash(backend, group, pending):
                return {number: found.get(number, calls[0]) for number, calls in pending.items()}
        return {}

    def _from_the_oldest(self, key: Key) -> rule.Pending:
        """Return a group's pending calls, with its oldest put back for ranks that just finished it.

        When sizes differ, some members may finish the faulty call and wait in their next one.
        """
        oldest = self.oldest(key)
        found = {}
        for number, calls in self.pending[key].items():
            last = self.ranks[number].record.last_finished
            found[number] = [last, *calls] if last and _belong_together(last, oldest) else calls
        return found

    def _find_absent(self, key: Key) -> list[int]:
        """Return the members that hold up a group's oldest pending call by not having issued it."""
        backend, group = key
        oldest = self.oldest(key)
        if backend != "nccl" and not oldest.family:
            return []
        # On NCCL, a root may send and then continue or exit before the others have received.
        needs_all = backend != "nccl" or oldest.needs_every_member
        # Only a record that `is_whole` (the Flight Recorder is on) shows that a call is missing.
        absent = []
        for number in group.members():
            rank = self.ranks.get(number)
            if not rank or number in self.pending[key]:
                continue
            if has_left(rank):
                if needs_all:
                    absent.append(number)
            elif rank.record.is_whole and _last_issued(rank.record, key) < oldest.sequence:
                absent.append(number)
        return absent

    def awaited(self) -> set[int]:
        """Return the ranks that are absent from a pending collective, or are a message's peer."""
        awaited: set[int] = set()
        for rank in self.ranks.values():
            awaited.update(call.peer for call in rank.record.pending)
            awaited.update(awaited_peer(rank))
        for key in self.pending:
            awaited.update(self._absent(key))
        return awaited & self.ranks.keys()

    def oldest(self, key: Key) -> Call:
        """Return the pending call with the lowest sequence number in a group."""
        return min((calls[0] for calls in self.pending[key].values()), key=lambda c: c.sequence)

    def _find_queued_behind(self, key: Key) -> list[int]:
        """Return the members that have queued a group's oldest NCCL call behind another call.

        Their GPUs run that other call first, so they are not yet taking part in this one.
        """
        backend, _ = key
        if backend != "nccl":
            return []
        sequence = self.oldest(key).sequence
        return [
            number
            for number, calls in self.pending[key].items()
            if calls[0].sequence == sequence and calls[0] not in self.ranks[number].first_calls
        ]

    def blockers(self, rank: Rank) -> Iterator[list[int]]:
        """Yield lists of the ranks that have not joined the calls in which this rank waits.

        A list may be empty. Ranks in the same collective get the very same list objects.
        """
        yield list(awaited_peer(rank))
        for call in rank.first_calls:
            if not call.is_message:
                key = rule.key_of(rank.record, call)
                yield self._absent(key)
                yield self._queued_behind(key)
            elif peer := self.ranks.get(call.peer):
                if not any(_is_counterpart(each, call, rank.number) for each in peer.first_calls):
                    yield [peer.number]

    def has_a_stopped_gpu(self, rank: Rank) -> bool:
        """Return whether a rank is stuck in an NCCL call that another member has finished.

        If that call needs every member, this rank has done its part, so its GPU must have stopped.
        """
        for call in rank.first_calls:
            if call.backend != "nccl" or not call.needs_every_member or any(self.blockers(rank)):
                continue
            key = rule.key_of(rank.record, call)
            _, group = key
            members = (self.ranks[number] for number in group.members() if number in self.ranks)
            if any(self._has_finished(member, key, call.sequence) for member in members):
                return True
        return False

    def _has_finished(self, rank: Rank, key: Key, sequence: int) -> bool:
        """Return whether a rank is known to have finished that call of a group."""
        record = rank.record
        if not record.is_whole or len(record.pending) >= MOST_PENDING:
            return False  # The call may be pending, but missing from the record.
        has_issued_it = _last_issued(record, key, if_unknown=0) >= sequence
        pending = self.pending[key].get(rank.number, ())
        return has_issued_it and all(call.sequence > sequence for call in pending)


def group_id(group: Group) -> object:
    """Return a group's name and members, which together identify it across ranks."""
    return group.name, group.runs


def _belong_together(one: Call, other: Call) -> bool:
    """Return whether two calls have the same backend, group and sequence number."""
    is_same_group = one.backend == other.backend and one.group == other.group
    return is_same_group and one.sequence == other.sequence


def awaited_peer(rank: Rank) -> tuple[int, ...]:
    """Return the peer of the gloo send or receive that a rank waits in, or () if it is in none.

    gloo does not record these calls, so the probe inside the rank notes the peer of the last one.
    """
    is_in_one = rank.inside in ("send", "recv") and not rank.record.pending
    return rank.record.last_peer if is_in_one else ()


def _is_counterpart(theirs: Call, ours: Call, our_number: int) -> bool:
    """Return whether another rank's call is the receive for our send, or the reverse.

    A batched message may run on a different communicator than a single one, so they never match.
    """
    is_addressed_to_us = theirs.peer == our_number and theirs.group == ours.group
    is_opposite = theirs.operation != ours.operation
    sizes_agree = theirs.size == ours.size or not (theirs.size and ours.size)
    batching_agrees = bool(theirs.batch) == bool(ours.batch)
    return is_addressed_to_us and is_opposite and sizes_agree and batching_agrees


def _last_issued(record: Record, key: Key, if_unknown: int = sys.maxsize) -> int:
    """Return the sequence number of the last call that a rank has issued on a group.

    Return `if_unknown` if its record lacks the group. The rank may know the group by another name,
    and may then have issued anything.
    """
    backend, wanted = key
    for group in record.groups:
        if group_id(group) == group_id(wanted):
            return dict(group.issued).get(backend, 0)
    return if_unknown


def has_left(rank: Rank) -> bool:
    """Return whether a rank has exited or has destroyed its process group.

    On NCCL, destroy_process_group waits for the rank's queued calls. A rank that still has one
    pending has therefore not left.
    """
    is_in_a_call = any(call.backend == "nccl" for call in rank.first_calls)
    return rank.state == GONE or (rank.condition.phase is Phase.LEFT_GROUP and not is_in_a_call)

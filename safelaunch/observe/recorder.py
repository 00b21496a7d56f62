"""Work out which calls a rank has pending, from dumps of torch's Flight Recorder.

The Flight Recorder is torch's ring buffer of recent calls, with one "entry" for each. An entry does
not say whether the script waits for the call, so the probe (safelaunch's code inside the rank)
sends its own "notes" on the calls along with the dumps. Notes and entries are matched by time.

A "message" is a send or a receive. A "batch" is several calls that were issued together, which
torch calls coalesced. probes.py calls `read` on each answer, and history.py shares the helpers.
"""

from collections.abc import Iterable, Iterator, Sequence
from math import inf, prod
from typing import NamedTuple, Optional

from ..base.types import Json
from ..model import MOST_PENDING, Call, Group, Record

Entry = Json  # one entry of a dump, with torch's own keys

# What reading a dump may raise if its format is not the one that we know.
UNREADABLE = (LookupError, TypeError, ValueError, AttributeError, OverflowError)

# The size of an element, by the name that an entry has for its dtype.
_BYTES_BY_DTYPE = {
    "Byte": 1,
    "Char": 1,
    "Bool": 1,
    "Half": 2,
    "BFloat16": 2,
    "Short": 2,
    "Float": 4,
    "Int": 4,
    "Double": 8,
    "Long": 8,
}
_NCCL_BARRIER_BYTES = 4  # On NCCL, a barrier is an all-reduce of one float.
_BATCH_KEYS = ("process_group", "collective_seq_id", "p2p_seq_id")  # equal throughout a batch


class IssuedCall(NamedTuple):
    """The probe's note on a call. The call's entry was made between `began` and `returned`."""

    began: int = 0  # in nanoseconds on the wall clock
    returned: Optional[int] = None  # the same; None while torch's method has not returned
    is_awaited: bool = True  # The main thread waits for the call, or its CUDA stream does.
    was_polled: bool = False  # The main thread has called is_completed() on it and got False.
    group: str = ""  # torch's name for the process group
    name: str = ""  # torch's method; given only for a message, and for the start or end of a batch
    peer: int = -1  # the global rank at the other end of a message; -1 if not known


class Reply(NamedTuple):
    """The probe's answer to ASK_RECORDER."""

    dumps: tuple[Json, ...] = ()  # one for each Flight Recorder that this version of torch has
    # These three are as in `Record`.
    groups: tuple[Group, ...] = ()
    making: Optional[Group] = None
    made: int = 0
    notes: tuple[IssuedCall, ...] = ()  # on messages, batches and unawaited calls; oldest first
    on_gpu: tuple[str, ...] = ()  # the names of the groups that use only NCCL
    has_collectives: bool = False  # The rank has issued calls other than messages.
    is_partial: bool = False  # NCCL's recorder was left out, because it was not safe to dump.


def read(reply: Reply, joined_ns: int) -> Record:
    """Return the rank's groups and pending calls. `joined_ns` is when it last began to join.

    The record has only the groups if the dumps leave calls out, as when torch has no Flight
    Recorder, or if they are in a format that we cannot read.
    """
    only_groups = Record(groups=reply.groups, making=reply.making, made=reply.made)
    try:
        entries = entries_in(reply.dumps)
        if _leaves_calls_out(reply, entries):
            return only_groups
        entries = since(entries, joined_ns)
        group_names = {group.name for group in reply.groups}
        pending = [call for call in _pending_calls(entries, reply) if call.group in group_names]
        groups = tuple(_with_issued(group, entries, reply) for group in reply.groups)
        last_finished = _last_finished_call(entries)
    except UNREADABLE:
        return only_groups
    last_peer = reply.notes[-1].peer if reply.notes else -1
    return only_groups._replace(
        pending=tuple(pending[:MOST_PENDING]),
        groups=groups,
        is_whole=True,
        last_peer=(last_peer,) if last_peer >= 0 else (),
        last_finished=last_finished,
    )


def entries_in(dumps: Iterable[Json]) -> list[Entry]:
    """Return the entries of all those dumps."""
    return [entry for dump in dumps for entry in dump.get("entries", ())]


def _leaves_calls_out(reply: Reply, entries: list[Entry]) -> bool:
    """Return whether the rank may have made collectives that the Flight Recorder did not record."""
    if not reply.dumps or reply.is_partial or any(group.calls is None for group in reply.groups):
        return True
    has_used_nccl = any(group.calls for group in reply.groups if group.name in reply.on_gpu)
    if has_used_nccl:
        return not any(call_of(entry).backend == "nccl" for entry in entries)
    return reply.has_collectives and not entries


def since(entries: list[Entry], joined_ns: int) -> list[Entry]:
    """Return the entries that were made since the rank last began to join, oldest first.

    Older entries would be mistaken for new ones, since a group that is made again reuses its name.
    """
    return sorted((entry for entry in entries if _time_of(entry) >= joined_ns), key=_time_of)


def _time_of(entry: Entry) -> int:
    """Return when an entry was made, in nanoseconds on the wall clock."""
    return int(entry["time_created_ns"])


def call_of(entry: Entry) -> Call:
    """Return an entry's backend, group, sequence number and operation.

    The backends nccl2 and nccl-lazy are named "nccl" too, since every rule on NCCL holds for them.
    """
    backend, _, operation = str(entry["profiling_name"]).partition(":")
    return Call(
        backend="nccl" if backend.startswith("nccl") else backend,
        group=str(entry["process_group"][0]),
        sequence=int(entry["collective_seq_id"]),
        operation=operation,
    )


def _with_issued(group: Group, entries: list[Entry], reply: Reply) -> Group:
    """Return the group with the sequence number of the rank's last collective on each backend."""
    last_sequence = {}
    for entry in entries:
        if entry["process_group"][0] == group.name and not entry.get("is_p2p"):
            call = call_of(entry)
            last_sequence[call.backend] = call.sequence
    if group.name in reply.on_gpu:
        # A call that is still setting up its NCCL communicator is counted, but has no entry yet.
        last_sequence["nccl"] = max(last_sequence.get("nccl", 0), group.calls or 0)
    return group._replace(issued=tuple(last_sequence.items()))


def _is_finished(entry: Entry) -> bool:
    """Return whether an entry's call has finished.

    `retired` alone is not enough: during destroy_process_group, nothing is left to retire an entry.
    """
    return bool(entry["retired"] or entry.get("state") == "completed")


def _last_finished_call(entries: list[Entry]) -> Optional[Call]:
    for entry in reversed(entries):
        if _is_finished(entry):
            return _call_with_size(entry)
    return None


def _resolve_batches(entries: list[Entry]) -> list[Entry]:
    """Return the entries, with the parts of each batch marked as finished if the batch has.

    torch makes an entry for each part of a batch, and then a closing entry. The parts have no CUDA
    events, so only the closing entry shows whether they have finished. A batch of messages is
    replaced by its parts, each with the closing entry's time as "closed_at". Any other batch is
    replaced by its closing entry.
    """
    resolved: list[Entry] = []
    for entry in entries:
        closes_a_batch = entry["profiling_name"].endswith("coalesced") and not entry["input_sizes"]
        if not closes_a_batch:
            resolved.append(entry)
            continue
        parts = _pop_parts_of_batch(resolved, closing=entry)
        outcome = {"retired": _is_finished(entry), "state": "", "closed_at": _time_of(entry)}
        messages = [{**part, **outcome} for part in parts if part.get("is_p2p")]
        resolved += messages or [entry]
    return resolved


def _pop_parts_of_batch(entries: list[Entry], closing: Entry) -> list[Entry]:
    """Remove the parts of a batch from the end of `entries`, and return them in their order."""
    parts: list[Entry] = []
    while entries:
        last = entries[-1]
        if _is_finished(last) or any(last[key] != closing[key] for key in _BATCH_KEYS):
            break
        if parts and last.get("is_p2p") != parts[0].get("is_p2p"):
            break
        parts.insert(0, entries.pop())
    return parts


def _pending_calls(entries: list[Entry], reply: Reply) -> Iterator[Call]:
    """Yield the calls that have not finished, oldest first.

    Every entry is checked. A group's calls need not finish in order, since its messages may have
    CUDA streams of their own.
    """
    for entry in _resolve_batches(entries):
        if _is_finished(entry):
            continue
        call = _call_with_size(entry)
        is_message = entry.get("is_p2p")
        if is_message and call.backend != "nccl":
            continue  # Newer torch records gloo's messages, but retires one only at its wait.
        if is_message and "closed_at" not in entry:
            closed_at = _end_of_batch(_time_of(entry), reply.notes)
            if closed_at is not None:
                entry = {**entry, "closed_at": closed_at}
        # The script waits for a batch as a whole, so the note that counts is on the batch's end.
        note = _note_at(entry.get("closed_at", _time_of(entry)), call, reply.notes)
        call = call._replace(
            record=int(entry["record_id"]),
            in_backward=entry.get("thread_name", "").startswith("pt_autograd"),
            is_awaited=note.is_awaited,
            was_polled=note.was_polled,
        )
        yield _as_message(call, entry, reply.notes) if is_message else call
    if message := _unrecorded_message(entries, reply):
        yield message


def _unrecorded_message(entries: list[Entry], reply: Reply) -> Optional[Call]:
    """Return the NCCL send or receive that the rank is blocked in, if that has no entry yet.

    The first message between two ranks blocks the host before its entry is made.
    """
    if not reply.notes:
        return None
    note = reply.notes[-1]
    is_recorded = any(entry.get("is_p2p") and _time_of(entry) >= note.began for entry in entries)
    is_message = note.name.startswith(("send", "recv"))
    if is_message and note.returned is None and note.group in reply.on_gpu and not is_recorded:
        operation = _send_or_recv(note.name)
        return Call("nccl", note.group, sequence=0, operation=operation, peer=note.peer)
    return None


def _end_of_batch(time: int, notes: Sequence[IssuedCall]) -> Optional[int]:
    """Return when the batch that was open at `time` was closed, or None if none was open.

    This is for nccl2, which makes no closing entry, although the script waits for the batch.
    """
    for note in notes:
        if note.began > time and note.name.endswith("_coalescing"):
            return note.began if note.name == "_end_coalescing" else None
    return None


def _note_at(time: int, call: Call, notes: Sequence[IssuedCall]) -> IssuedCall:
    """Return the note on the call that was being issued on that call's group at `time`.

    If there is none, return a default note, which says that the call is waited for. That is true
    of DDP's calls and of a plain all_reduce, which have no notes.
    """
    for note in reversed(notes):
        if note.group == call.group and note.began <= time <= (note.returned or inf):
            return note
    return IssuedCall()


def _as_message(call: Call, entry: Entry, notes: Sequence[IssuedCall]) -> Call:
    """Return the call with the fields of a send or receive filled in.

    The peer comes from the probe's note. The ranks in the entry's name may be numbered within a
    communicator that was made for one pair.
    """
    return call._replace(
        operation=_send_or_recv(call.operation),
        sequence=int(entry["p2p_seq_id"]),
        peer=_note_at(_time_of(entry), call, notes).peer,
        batch=entry.get("closed_at", 0),
    )


def _send_or_recv(name: str) -> str:
    """Return "send" or "recv", from a name such as "send 0->1" or "recv_anysource"."""
    return name[: len("send")]


def _call_with_size(entry: Entry) -> Call:
    """Return an entry's call with its size in bytes. A tensor of an unknown dtype counts as 0."""
    call = call_of(entry)
    is_nccl = call.backend == "nccl"
    is_scattered = is_nccl and "reduce_scatter" in call.operation
    side = "output" if is_scattered or call.operation.startswith("recv") else "input"
    tensors = list(zip(entry.get(f"{side}_sizes", ()), entry.get(f"{side}_dtypes", ())))
    if is_nccl and "barrier" in call.operation:
        return call._replace(size=_NCCL_BARRIER_BYTES)
    if is_nccl:
        # Only the first tensor counts, since a batch's parts can also pair up with plain calls.
        tensors = tensors[:1]
    size = sum(int(prod(shape)) * _BYTES_BY_DTYPE.get(dtype, 0) for shape, dtype in tensors)
    return call._replace(size=size)

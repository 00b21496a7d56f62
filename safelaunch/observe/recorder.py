"""torch's Flight Recorder dumps, reduced to the calls that are pending."""

from collections.abc import Iterator, Sequence
from math import inf, prod
from typing import NamedTuple, Optional

from ..base.iterables import first
from ..base.types import Json
from ..model import MOST_PENDING, Call, Group, Record

Entry = Json

UNREADABLE = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
_TYPES = {1: "Byte Char Bool", 2: "Half BFloat16 Short", 4: "Float Int", 8: "Double Long"}
_BYTES = {name: size for size, names in _TYPES.items() for name in names.split()}
_BARRIERS_BYTES = 4  # On NCCL it is an all-reduce of one float.


class IssuedCall(NamedTuple):
    """What the probe saw of a call as it was issued. Its entry was made between the two times."""

    began: int = 0
    returned: Optional[int] = None
    is_awaited: bool = True
    was_polled: bool = False
    group: str = ""
    name: str = ""  # This is told only of a send, a receive, and the start or end of a batch.
    peer: int = -1


class Reply(NamedTuple):
    dumps: tuple[Json, ...] = ()
    groups: tuple[Group, ...] = ()
    making: Optional[Group] = None
    made: int = 0
    notes: tuple[IssuedCall, ...] = ()
    on_gpu: tuple[str, ...] = ()  # the names of the groups that use only NCCL
    has_collectives: bool = False
    is_partial: bool = False


def read(reply: Reply, joined_ns: int) -> Record:
    """It has only the groups where torch has no recorder, or writes what we cannot read."""
    unrecorded = Record(groups=reply.groups, making=reply.making, made=reply.made)
    try:
        entries = [entry for dump in reply.dumps for entry in dump.get("entries", ())]
        if _leaves_calls_out(reply, entries):
            return unrecorded
        entries = since(entries, joined_ns)
        names = {group.name for group in reply.groups}
        pending = [call for call in _pending(entries, reply) if call.group in names]
        groups = tuple(_with_issued(group, entries, reply) for group in reply.groups)
        last_finished = first(map(_with_size, filter(_is_finished, reversed(entries))))
    except UNREADABLE:
        return unrecorded
    peers = tuple(note.peer for note in reply.notes[-1:] if note.peer >= 0)
    return unrecorded._replace(
        pending=tuple(pending[:MOST_PENDING]),
        groups=groups,
        is_whole=True,
        last_peer=peers,
        last_finished=last_finished,
    )


def _leaves_calls_out(reply: Reply, entries: list[Entry]) -> bool:
    if not reply.dumps or reply.is_partial or any(group.calls is None for group in reply.groups):
        return True
    if any(group.calls for group in reply.groups if group.name in reply.on_gpu):
        return not any(call_of(entry).backend == "nccl" for entry in entries)
    return reply.has_collectives and not entries


def since(entries: list[Entry], joined_ns: int) -> list[Entry]:
    """A group that is made again has the old one's name."""
    return sorted((entry for entry in entries if _time(entry) >= joined_ns), key=_time)


def _time(entry: Entry) -> int:
    return int(entry["time_created_ns"])


def call_of(entry: Entry) -> Call:
    """Every rule on NCCL holds for nccl2 and nccl-lazy too."""
    backend, _, operation = str(entry["profiling_name"]).partition(":")
    backend = "nccl" if backend.startswith("nccl") else backend
    return Call(backend, str(entry["process_group"][0]), int(entry["collective_seq_id"]), operation)


def _with_issued(group: Group, entries: list[Entry], reply: Reply) -> Group:
    own = (e for e in entries if e["process_group"][0] == group.name and not e.get("is_p2p"))
    issued = {call.backend: call.sequence for call in map(call_of, own)}
    if group.name in reply.on_gpu:  # A call that sets its communicator up has no entry yet.
        issued["nccl"] = max(issued.get("nccl", 0), group.calls or 0)
    return group._replace(issued=tuple(issued.items()))


def _is_finished(entry: Entry) -> bool:
    """In destroy_process_group, nothing is left to retire an entry."""
    return bool(entry["retired"] or entry.get("state") == "completed")


def _with_parts_settled(entries: list[Entry]) -> list[Entry]:
    """The parts of a coalesced call have no events: they stand or fall with its closing entry."""
    settled: list[Entry] = []
    for entry in entries:
        if not entry["profiling_name"].endswith("coalesced") or entry["input_sizes"]:
            settled.append(entry)
            continue
        keys = ("process_group", "collective_seq_id", "p2p_seq_id")
        parts = list[Entry]()
        while settled and not _is_finished(last := settled[-1]):
            if any(last[key] != entry[key] for key in keys):
                break
            if parts and last.get("is_p2p") != parts[0].get("is_p2p"):
                break
            parts.insert(0, settled.pop())
        fate = {"retired": _is_finished(entry), "state": "", "closed_at": _time(entry)}
        settled += [{**part, **fate} for part in parts if part.get("is_p2p")] or [entry]
    return settled


def _pending(entries: list[Entry], reply: Reply) -> Iterator[Call]:
    """A group's calls need not finish in order, since its messages may have their own streams."""
    for entry in _with_parts_settled(entries):
        if _is_finished(entry):
            continue
        call = _with_size(entry)
        is_message = entry.get("is_p2p")
        if is_message and call.backend != "nccl":
            continue  # Newer torch records gloo's messages, but retires one only at its wait.
        if is_message and "closed_at" not in entry:
            entry = {**entry, **_end_of_batch(_time(entry), reply.notes)}
        note = _note_at(entry.get("closed_at", _time(entry)), call, reply.notes)
        call = call._replace(
            record=int(entry["record_id"]),
            in_backward=entry.get("thread_name", "").startswith("pt_autograd"),
            is_awaited=note.is_awaited,
            was_polled=note.was_polled,
        )
        yield _as_message(call, entry, reply.notes) if is_message else call
    # The first message to a peer holds up the host, before it has any entry.
    for note in reply.notes[-1:]:
        is_recorded = any(entry.get("is_p2p") and _time(entry) >= note.began for entry in entries)
        is_message = note.name.startswith(("send", "recv"))
        if is_message and note.returned is None and note.group in reply.on_gpu and not is_recorded:
            yield Call("nccl", note.group, 0, note.name[:4], peer=note.peer)


def _end_of_batch(time: int, notes: Sequence[IssuedCall]) -> Entry:
    """nccl2 makes no entry for a batch, although that is what the script waits for."""
    ends = next(
        (n for n in notes if n.began > time and n.name.endswith("_coalescing")), IssuedCall()
    )
    return {"closed_at": ends.began} if ends.name == "_end_coalescing" else {}


def _note_at(time: int, call: Call, notes: Sequence[IssuedCall]) -> IssuedCall:
    """A call of which the probe has no note is waited for, as DDP's and a plain all_reduce are."""
    groups = (note for note in reversed(notes) if note.group == call.group)
    return next((n for n in groups if n.began <= time <= (n.returned or inf)), IssuedCall())


def _as_message(call: Call, entry: Entry, notes: Sequence[IssuedCall]) -> Call:
    """The peers in an entry's name may be those of a communicator that was made for one pair."""
    return call._replace(
        operation=call.operation[:4],
        sequence=int(entry["p2p_seq_id"]),
        peer=_note_at(_time(entry), call, notes).peer,
        batch=entry.get("closed_at", 0),
    )


def _with_size(entry: Entry) -> Call:
    """On NCCL, of the first tensor: the parts of a coalesced call pair up with plain calls too."""
    call = call_of(entry)
    is_scattered = call.backend == "nccl" and "reduce_scatter" in call.operation
    side = "output" if is_scattered or call.operation.startswith("recv") else "input"
    tensors = list(zip(entry.get(f"{side}_sizes", ()), entry.get(f"{side}_dtypes", ())))
    if call.backend == "nccl":
        if "barrier" in call.operation:
            return call._replace(size=_BARRIERS_BYTES)
        del tensors[1:]
    return call._replace(
        size=sum(int(prod(shape)) * _BYTES.get(kind, 0) for shape, kind in tensors)
    )

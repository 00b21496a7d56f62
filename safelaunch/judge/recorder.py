"""torch's Flight Recorder dumps, reduced to the calls that are pending."""

from __future__ import annotations

import bisect
import functools
import io
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from ..base import wire
from ..model import Call, Group, Message, Record

Entry = dict[str, Any]

_MOST_PENDING = 64
UNREADABLE = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
_TYPES = {1: "Byte Char Bool", 2: "Half BFloat16 Short", 4: "Float Int", 8: "Double Long"}
_BYTES = {name: size for size, names in _TYPES.items() for name in names.split()}
_FAMILIES = "allreduce allgather alltoall reducescatter broadcast reduce gather scatter barrier"
_BARRIERS_BYTES = 4  # On NCCL it is an all-reduce of one float.


def gloo_is_behind(status: Mapping[str, Any]) -> bool:
    """A cheap hint. NCCL's counters give none, since they mix messages with collectives."""
    groups = status["gloo"].values() if isinstance(status.get("gloo"), dict) else ()
    counters = (group for group in groups if isinstance(group, dict))
    ends = "last_enqueued_collective", "last_completed_collective"
    return any(each.get(ends[0]) != each.get(ends[1]) for each in counters)


def unpickled(dumps: list[Any]) -> Iterator[Entry]:
    """The entries of dumps that came as pickles, in hexadecimal. Only plain data is taken."""
    import pickle

    class PlainData(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> NoReturn:
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")

    for dump in dumps:
        try:
            yield from PlainData(io.BytesIO(bytes.fromhex(dump))).load().get("entries", ())
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(error) from None


def read(reply: Mapping[str, Any], joined_ns: int) -> Record | None:
    """None where torch has no recorder, has it turned off, or writes what we cannot read."""
    try:
        entries = [entry for dump in reply["dumps"].values() for entry in dump.get("entries", ())]
        entries += unpickled(reply["pickles"]) if "pickles" in reply else ()
        if _leaves_calls_out(reply, entries):
            return None
        # A group that is made again has the old one's name.
        entries = [entry for entry in entries if _time(entry) >= joined_ns]
        entries.sort(key=_time)
        known = {group.name: group for group in _groups(reply)}
        messages = wire.decode(tuple[Message, ...], reply.get("messages", []))
        pending = _pending(entries, messages, reply.get("on_gpu", ()))
        issued: dict[str, dict[str, int]] = {name: {} for name in known}
        for entry in entries:
            if _group(entry) in known and not entry.get("is_p2p"):
                issued[_group(entry)][_name(entry)[0]] = int(entry["collective_seq_id"])
        for name in reply.get("on_gpu", ()):  # A call that sets its communicator up has no entry.
            issued[name]["nccl"] = max(issued[name].get("nccl", 0), known[name].calls)
        ours = [call for call in pending if call.group in known]
        return Record(
            pending=tuple(ours[:_MOST_PENDING]),
            groups=tuple(g._replace(issued=tuple(issued[g.name].items())) for g in known.values()),
            groups_made=int(reply["groups_made"]),
            only_gloo=reply["backends"] == ["gloo"],
            has_strangers=len(ours) < len(pending),
            making=wire.decode(Group, reply["making"]) if reply.get("making") else None,
        )
    except UNREADABLE:
        return None


def _leaves_calls_out(reply: Mapping[str, Any], entries: list[Entry]) -> bool:
    if not (reply["dumps"] or entries) or reply.get("is_partial"):
        return True
    if any(reply["counts"][name] for name in reply.get("on_gpu", ())):
        return not any(_name(entry)[0] == "nccl" for entry in entries)
    return bool(reply["used"] and not entries)


def groups(reply: Mapping[str, Any]) -> tuple[Group, ...]:
    try:
        return _groups(reply)
    except UNREADABLE:
        return ()


def _groups(reply: Mapping[str, Any]) -> tuple[Group, ...]:
    found = []
    for name, runs in reply["members"].items():
        timeout, is_foreign = reply.get("terms", {}).get(name, (0, False))
        members = tuple((int(first), int(last), int(step)) for first, last, step in runs)
        group = Group(name, members, timeout=float(timeout), is_foreign=bool(is_foreign))
        found.append(group._replace(calls=int(reply.get("counts", {}).get(name, 0))))
    return tuple(found)


def _time(entry: Entry) -> int:
    return int(entry["time_created_ns"])


def _group(entry: Entry) -> str:
    return str(entry["process_group"][0])


def _name(entry: Entry) -> tuple[str, str]:
    """The backend and the operation. Every rule on NCCL holds for nccl2 and nccl-lazy too."""
    backend, _, operation = str(entry["profiling_name"]).partition(":")
    return "nccl" if backend.startswith("nccl") else backend, operation


def call_of(entry: Entry) -> Call:
    backend, operation = _name(entry)
    return Call(backend, _group(entry), int(entry["collective_seq_id"]), operation)


def _is_finished(entry: Entry) -> bool:
    """In destroy_process_group, nothing is left to retire an entry."""
    return bool(entry["retired"] or entry.get("state") == "completed")


def _with_parts_settled(entries: list[Entry]) -> list[Entry]:
    """The parts of a coalesced call have no events: they stand or fall with its closing entry."""
    settled: list[Entry] = []
    for entry in entries:
        if not _name(entry)[1].endswith("coalesced") or entry["input_sizes"]:
            settled.append(entry)
            continue
        keys, parts = ("process_group", "collective_seq_id", "p2p_seq_id"), list[Entry]()
        while settled and not _is_finished(last := settled[-1]):
            if any(last[key] != entry[key] for key in keys):
                break
            if parts and last.get("is_p2p") != parts[0].get("is_p2p"):
                break
            parts.insert(0, settled.pop())
        fate = {key: entry.get(key) for key in ("retired", "state", "time_discovered_started_ns")}
        settled += [{**part, **fate} for part in parts if part.get("is_p2p")] or [entry]
    return settled


def _pending(entries: list[Entry], messages: tuple[Message, ...], on_gpu: list[str]) -> list[Call]:
    """A group's calls need not finish in order, since its messages may have their own streams."""
    # nccl2 has no start events, and dates a call's start by its end.
    older = (entry for entry in entries if entry["profiling_name"].startswith("nccl:"))
    is_timed = any(entry.get("time_discovered_started_ns") for entry in older)
    pending, times = [], [message.at for message in messages]
    for entry in _with_parts_settled(entries):
        backend = _name(entry)[0]
        # Newer torch records gloo's messages, but retires one only once it is waited for.
        if _is_finished(entry) or (backend == "gloo" and entry.get("is_p2p")):
            continue
        call = call_of(entry)
        call = call._replace(size=_size(entry, call), record=int(entry["record_id"]))
        if backend == "nccl":
            call = call._replace(queued=is_timed and not entry.get("time_discovered_started_ns"))
            call = call._replace(in_backward=entry.get("thread_name", "").startswith("pt_autograd"))
        if backend == "nccl" and entry.get("is_p2p"):
            told = messages[: bisect.bisect(times, _time(entry))][-1:]
            call = _as_message(call._replace(sequence=int(entry["p2p_seq_id"])), told)
        pending.append(call)
    last = messages[-1] if messages else Message()
    is_recorded = any(entry.get("is_p2p") and _time(entry) >= last.at for entry in entries)
    if not last.has_returned and not is_recorded and last.group in on_gpu:
        pending.append(Call("nccl", last.group, 0, "send" if last.sends else "recv", message=last))
    return pending


def _as_message(call: Call, told: tuple[Message, ...]) -> Call:
    """The peers in an entry's name may be those of a communicator that was made for one pair."""
    sends = call.operation.startswith("send")
    is_it = [each for each in told if (each.group, each.sends) == (call.group, sends)]
    message = is_it[0] if is_it else Message(group=call.group, sends=sends)
    return call._replace(operation="send" if sends else "recv", message=message)


def _size(entry: Entry, call: Call) -> int:
    """On NCCL, of the first tensor: the parts of a coalesced call pair up with plain calls too."""
    is_scattered = call.backend == "nccl" and "reduce_scatter" in call.operation
    side = "output" if is_scattered or call.operation.startswith("recv") else "input"
    tensors = list(zip(entry.get(f"{side}_sizes", ()), entry.get(f"{side}_dtypes", ())))
    if call.backend == "nccl" and label(call) == "barrier":
        return _BARRIERS_BYTES
    tensors = tensors[:1] if call.backend == "nccl" else tensors
    return sum(int(math.prod(shape)) * _BYTES.get(kind, 0) for shape, kind in tensors)


@functools.lru_cache(maxsize=1024)
def family(call: Call) -> str:
    """Calls of different families never pair up. Empty where that cannot be told."""
    name = call.operation.removesuffix("_coalesced") if call.backend == "nccl" else call.operation
    name = re.sub(r"^sparse|_|(base|single|(into_)?tensor)$", "", name)
    if call.backend == "nccl" and name in ("allreducebarrier", "barrier"):
        return "allreduce"
    return name if name in _FAMILIES.split() else ""


def label(call: Call) -> str:
    if call.message and call.message.peer >= 0:
        return f"{'send to' if call.message.sends else 'recv from'} rank {call.message.peer}"
    return "barrier" if "barrier" in call.operation else call.operation.strip("_")

"""torch's Flight Recorder dumps, reduced to the calls that are pending."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

from ..model import Call, Group, Record

_MOST_PENDING = 64
_UNREADABLE = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
_TYPES = {1: "Byte Char Bool", 2: "Half BFloat16 Short", 4: "Float Int", 8: "Double Long"}
_BYTES = {name: size for size, names in _TYPES.items() for name in names.split()}
_FAMILIES = "allreduce allgather alltoall reducescatter broadcast reduce gather scatter barrier"


def pending_backends(status: Mapping[str, Any]) -> set[str]:
    """A cheap hint from the counters. A destroyed group may leave them unequal for ever."""
    tables = {name: groups.values() for name, groups in status.items() if isinstance(groups, dict)}
    return {backend for backend, groups in tables.items() if any(map(_is_behind, groups))}


def _is_behind(group: object) -> bool:
    counters = group if isinstance(group, dict) else {}
    return counters.get("last_enqueued_collective") != counters.get("last_completed_collective")


def read(reply: Mapping[str, Any], joined_ns: int) -> Record | None:
    """None where torch has no recorder, has it turned off, or writes what we cannot read."""
    try:
        entries = [entry for dump in reply["dumps"].values() for entry in dump.get("entries", ())]
        if not reply["dumps"] or (reply["used"] and not entries):
            return None
        # A group that is made again has the old one's name.
        entries = [entry for entry in entries if int(entry["time_created_ns"]) >= joined_ns]
        issued, pending = _scan([e for e in entries if e["process_group"][0] in reply["members"]])
        known = tuple(
            g._replace(issued=tuple(issued.get(g.name, {}).items())) for g in _groups(reply)
        )
        others = _scan([e for e in entries if e["process_group"][0] not in reply["members"]])[1]
        made, only_gloo = int(reply["groups_made"]), reply["backends"] == ["gloo"]
        return Record(tuple(pending[:_MOST_PENDING]), known, made, only_gloo, bool(others))
    except _UNREADABLE:
        return None


def groups(reply: Mapping[str, Any]) -> tuple[Group, ...]:
    try:
        return _groups(reply)
    except _UNREADABLE:
        return ()


def _groups(reply: Mapping[str, Any]) -> tuple[Group, ...]:
    found = []
    for name, runs in reply["members"].items():
        timeout, is_foreign = reply.get("terms", {}).get(name, (0, False))
        members = tuple((int(first), int(last), int(step)) for first, last, step in runs)
        found.append(Group(name, members, timeout=float(timeout), is_foreign=bool(is_foreign)))
    return tuple(found)


def _scan(entries: list[dict[str, Any]]) -> tuple[dict[str, dict[str, int]], list[Call]]:
    issued: dict[str, dict[str, int]] = {}
    pending: list[Call] = []
    timed = any(entry.get("time_discovered_started_ns") for entry in entries)
    for entry in entries:
        backend, _, operation = str(entry["profiling_name"]).partition(":")
        group, sequence = str(entry["process_group"][0]), int(entry["collective_seq_id"])
        if not entry.get("is_p2p"):
            issued.setdefault(group, {})[backend] = sequence
        elif backend == "gloo":
            continue  # Newer torch records these, but retires one only once it is waited for.
        if not entry["retired"]:
            queued = backend == "nccl" and timed and not entry.get("time_discovered_started_ns")
            record = int(entry["record_id"])
            pending.append(Call(backend, group, sequence, operation, _size(entry), queued, record))
        elif backend == "nccl" and pending:
            # The parts of a coalesced call never retire, but a group's calls finish in order.
            pending = [call for call in pending if call[:2] != (backend, group)]
    return issued, pending


def _size(entry: dict[str, Any]) -> int:
    tensors = zip(entry["input_sizes"], entry.get("input_dtypes", ()))
    return sum(int(math.prod(shape)) * _BYTES.get(kind, 0) for shape, kind in tensors)


@functools.lru_cache(maxsize=1024)
def family(call: Call) -> str:
    """Calls of different families never pair up. Empty where that cannot be told."""
    name = re.sub(r"^sparse|_|base$|into_tensor$", "", call.operation)
    if call.backend == "nccl" and name in ("allreducebarrier", "barrier"):
        return "allreduce"
    return name if name in _FAMILIES.split() else ""


def label(call: Call) -> str:
    return "barrier" if "barrier" in call.operation else call.operation.strip("_")

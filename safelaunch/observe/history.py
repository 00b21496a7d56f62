"""A Flight Recorder's dump with its frames, reduced to where each collective was issued."""

from __future__ import annotations

import io
import pickle
from typing import NoReturn

from ..model import Call, CallSite, Frame, History, Stack
from . import recorder

_MOST_SITES = 100
_MOST_FRAMES = 120


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def read(pickles: tuple[str, ...], joined_ns: int, pending: Call | None) -> tuple[History, Stack]:
    """The past calls, and where the pending one was issued. The dumps come in hexadecimal."""
    try:
        dumps = [_PlainData(io.BytesIO(bytes.fromhex(each))).load() for each in pickles]
        entries = recorder.since([e for dump in dumps for e in dump.get("entries", ())], joined_ns)
        # On NCCL the host has run on past the call that is pending, and has issued more.
        ends = (at for at, entry in enumerate(entries) if pending and _is_of(entry, pending))
        if (end := next(ends, None)) is None:
            return _history(entries), ()
        return _history(entries[: end + 1]), _stack_of(entries[end])
    except (*recorder.UNREADABLE, pickle.UnpicklingError, EOFError):
        return History(), ()


def _is_of(entry: recorder.Entry, call: Call) -> bool:
    return entry["record_id"] == call.record and recorder.call_of(entry).backend == call.backend


def _stack_of(entry: recorder.Entry) -> Stack:
    frames = (
        Frame(str(f["filename"]), int(f["line"]), str(f["name"])) for f in entry.get("frames", ())
    )
    return tuple(each for each in frames if "/safelaunch/probe/" not in each.file)[:_MOST_FRAMES]


def _history(entries: list[recorder.Entry]) -> History:
    pairs = [(recorder.call_of(entry), entry) for entry in entries]
    # A batch of messages on NCCL offsets a group's sequence numbers from its peers'.
    offset = {call.group for call, entry in pairs if entry.get("is_p2p") and call.backend == "nccl"}
    kept = [(c, entry) for c, entry in pairs if not entry.get("is_p2p") and c.group not in offset]
    sites: dict[CallSite, int] = {}
    known: dict[object, int] = {}  # Entries share their frames, so each stack is read once.
    rows = []
    times = []
    for call, entry in reversed(kept):
        key = call.operation, *map(id, entry.get("frames", ()))
        if key not in known:
            site = CallSite(call.label, _stack_of(entry))
            if site not in sites and len(sites) == _MOST_SITES:
                break
            known[key] = sites.setdefault(site, len(sites))
        rows.append((call.group, call.sequence, known[key]))
        times.append(int(entry["time_created_ns"]) // 1000)
    is_whole = len(rows) == len(kept) and bool(kept) and kept[0][0].sequence <= 1
    return History(tuple(sites), tuple(reversed(rows)), is_whole, tuple(reversed(times)))

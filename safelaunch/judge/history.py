"""A Flight Recorder's dump with its frames, reduced to where each collective was issued."""

from __future__ import annotations

from typing import Any

from ..model import Call, CallSite, Frame, History, Stack
from . import recorder

_MOST_SITES, _MOST_FRAMES = 100, 120


def stack_of(entry: recorder.Entry) -> Stack:
    places = ((f["filename"], f["line"], f["name"]) for f in entry.get("frames", ()))
    frames = (Frame(str(file), int(line), str(name)) for file, line, name in places)
    return tuple(each for each in frames if "/safelaunch/probe/" not in each.file)[:_MOST_FRAMES]


def read(pickles: list[Any], joined_ns: int, pending: Call | None) -> History | None:
    """Up to the call that is pending: on NCCL the host has run on, and issued more."""
    try:
        return _read(list(recorder.unpickled(pickles)), joined_ns, pending)
    except recorder.UNREADABLE:
        return None


def _read(entries: list[recorder.Entry], joined_ns: int, pending: Call | None) -> History:
    entries = sorted(entries, key=lambda entry: entry["time_created_ns"])
    entries = [entry for entry in entries if entry["time_created_ns"] >= joined_ns]
    calls = list(map(recorder.call_of, entries))
    last = [at for at, call in enumerate(calls) if pending and call[:4] == pending[:4]]
    # A batch of messages on NCCL offsets a group's sequence numbers from its peers'.
    offset = {c.group for c, e in zip(calls, entries) if e.get("is_p2p") and c.backend == "nccl"}
    kept = list(zip(calls, entries))[: last[0] + 1 if last else None]
    kept = [(c, e) for c, e in kept if not e.get("is_p2p") and c.group not in offset]
    sites: dict[CallSite, int] = {}
    known: dict[object, int] = {}  # Entries share their frames, so each stack is read once.
    rows = []
    for call, entry in reversed(kept):
        key = call.operation, *map(id, entry.get("frames", ()))
        if key not in known:
            site = CallSite(recorder.label(call), stack_of(entry))
            if site not in sites and len(sites) == _MOST_SITES:
                break
            known[key] = sites.setdefault(site, len(sites))
        rows.append((call.group, call.sequence, known[key]))
    is_whole = len(rows) == len(kept) and bool(kept) and kept[0][0].sequence <= 1
    return History(tuple(sites), tuple(reversed(rows)), is_whole)

"""Read a rank's past collectives, with the stack of each, from its Flight Recorder.

The Flight Recorder is torch's ring buffer of recent collectives. A dump that includes stacks is
slow to make, so inspection_source.py asks for one only for a report. recorder.py reads the cheaper
dump without stacks.
"""

from __future__ import annotations

import io
import pickle
from typing import NoReturn

from ..model import Call, CallSite, Frame, History, Stack
from . import recorder

_MOST_SITES = 100  # A history goes back only as far as it has this many different call sites.
_MOST_FRAMES = 120  # in each stack


class _PlainDataUnpickler(pickle.Unpickler):
    """An unpickler that loads no class or function, so that a dump cannot run code here."""

    def find_class(self, module: str, name: str) -> NoReturn:
        """Refuse every class and function. `pickle` calls this for each that a dump names."""
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def read(pickles: tuple[str, ...], joined_ns: int, pending: Call | None) -> tuple[History, Stack]:
    """Return the rank's calls up to the `pending` one, and the stack from which that was issued.

    `pickles` are the dumps, in hexadecimal. Calls from before `joined_ns`, when the rank began its
    latest rendezvous, are left out. Both results are empty if a dump cannot be read.
    """
    try:
        dumps = [_PlainDataUnpickler(io.BytesIO(bytes.fromhex(text))).load() for text in pickles]
        entries = recorder.since(recorder.entries_in(dumps), joined_ns)
        for index, entry in enumerate(entries):
            if pending and _is_entry_of(entry, pending):
                # On NCCL the host has run past the pending call, and has issued more since.
                return _history_of(entries[: index + 1]), _stack_of(entry)
        return _history_of(entries), ()
    except (*recorder.UNREADABLE, pickle.UnpicklingError, EOFError):
        return History(), ()


def _is_entry_of(entry: recorder.Entry, call: Call) -> bool:
    return entry["record_id"] == call.record and recorder.call_of(entry).backend == call.backend


def _stack_of(entry: recorder.Entry) -> Stack:
    """Return the stack from which an entry's call was issued, without safelaunch's own frames."""
    frames = [
        Frame(str(frame["filename"]), int(frame["line"]), str(frame["name"]))
        for frame in entry.get("frames", ())
    ]
    return tuple(frame for frame in frames if "/safelaunch/probe/" not in frame.file)[:_MOST_FRAMES]


def _comparable_collectives(entries: list[recorder.Entry]) -> list[tuple[Call, recorder.Entry]]:
    """Return the calls whose sequence numbers can be compared between ranks, with their entries.

    That leaves out sends and receives. It also leaves out any NCCL group that has had those, since
    a batch of them shifts the group's sequence numbers against those of its other members.
    """
    calls = [(recorder.call_of(entry), entry) for entry in entries]
    shifted_groups = {
        call.group for call, entry in calls if entry.get("is_p2p") and call.backend == "nccl"
    }
    return [
        (call, entry)
        for call, entry in calls
        if not entry.get("is_p2p") and call.group not in shifted_groups
    ]


def _history_of(entries: list[recorder.Entry]) -> History:
    """Return a History of the newest of those entries, which must be sorted by time."""
    collectives = _comparable_collectives(entries)
    index_by_site: dict[CallSite, int] = {}
    # Entries share their frame objects. Looking those up by identity converts each stack only once.
    index_by_frames: dict[object, int] = {}
    calls = []  # newest first, as is `times`
    times = []
    for call, entry in reversed(collectives):
        key = (call.operation, *map(id, entry.get("frames", ())))
        if key not in index_by_frames:
            site = CallSite(call.label, _stack_of(entry))
            if site not in index_by_site and len(index_by_site) == _MOST_SITES:
                break
            index_by_frames[key] = index_by_site.setdefault(site, len(index_by_site))
        calls.append((call.group, call.sequence, index_by_frames[key]))
        times.append(int(entry["time_created_ns"]) // 1000)

    is_whole = False
    if collectives and len(calls) == len(collectives):
        oldest_call, _ = collectives[0]
        is_whole = oldest_call.sequence <= 1
    return History(
        sites=tuple(index_by_site),
        calls=tuple(reversed(calls)),
        is_whole=is_whole,
        times=tuple(reversed(times)),
    )

"""torch's process groups: their counters, their members, and their Flight Recorders."""

from __future__ import annotations

import sys

from . import calls, nccl
from .frames import stack_here
from .hints import Any, Json

_NEWER_NCCLS = ("nccl2", "nccl-lazy")  # From torch 2.15 on, "nccl" means the first.
_MOST_MADE = 100

making: list[Any] | None = None  # the one that the main thread connects, as model.Group has it
_made: list[list[Any]] = []  # the first calls that made groups, on members and on others
is_torn_down = False  # This is set at exit, after which torch must not be touched.


def seconds(timeout: Any) -> float:
    """0 for none."""
    if type(timeout) is getattr(sys.modules.get("datetime"), "timedelta", None):
        return float(timeout.total_seconds())
    return timeout if type(timeout) is float else 0


def world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def begin_making(members: list[int], name: str, timeout: Any) -> None:
    global making
    if not members:  # The world's group is the first.
        _made.clear()
        return
    making = [str(name), _runs(members), seconds(timeout)]
    if len(_made) < _MOST_MADE:
        _made.append([f"new_group({members[:8]}{'...' if members[8:] else ''})", stack_here()])


def made_so_far() -> list[Any]:
    """As model.History has it."""
    return [list(_made), [["", at, at] for at in range(len(_made))]]


def every() -> list[Any]:
    return [] if is_torn_down else list(getattr(world(), "pg_map", ()))


def sequences() -> list[int]:
    """A number for each process group, which rises with every call on it."""
    return [count for count in map(_count_of, every()) if count is not None]


def _count_of(group: Any) -> int | None:
    # A backend written in Python would run its own code here.
    if not type(group).__module__.startswith("torch."):
        return None
    try:
        return int(group._get_sequence_number_for_group())
    except Exception:
        return None


def _dumps(suffix: str, *arguments: bool, with_older_nccl: bool) -> list[bytes]:
    # A dump before the first group would fix the recorder's size before the script sets it.
    native = sys.modules.get("torch._C._distributed_c10d") if every() else None
    found = []
    if dump := getattr(native, "_dump_fr_trace" + suffix, None):
        found.append(dump(*arguments))
        if nccl.in_use and "backend" in dump.__doc__:
            found += [dump(*arguments, backend=name) for name in _NEWER_NCCLS]
    if with_older_nccl and (dump := getattr(native, "_dump_nccl_trace" + suffix, None)):
        found.append(dump(*arguments))
    return found


def with_frames() -> list[str]:
    """This holds the GIL for seconds, so it is asked only of a rank that waits in vain."""
    # To name the frames, torch would first import its compiler, which takes seconds.
    torch = vars(sys.modules["torch"])
    torch.setdefault("_inductor", None)
    try:
        return [dump.hex() for dump in _dumps("", with_older_nccl=nccl.may_be_dumped())]
    finally:
        if torch["_inductor"] is None:
            del torch["_inductor"]


def status() -> str:
    """The recorders' counters. They come with each group's members, which are many, so cut."""
    try:
        # On ROCm even this may call into RCCL, which can hang.
        is_safe = nccl.in_use and not sys.modules["torch"].version.hip
        dumps = _dumps("_json", False, with_older_nccl=is_safe)
    except Exception:
        return ""
    return b"".join(
        dump.partition(b'"pg_status":{"')[2].partition(b"}}")[0] for dump in dumps
    ).decode()


def in_full() -> Json:
    """As observe.recorder.Reply has it."""
    may_dump_nccl = nccl.in_use and nccl.may_be_dumped()
    dumps = _dumps("_json", True, with_older_nccl=may_dump_nccl)
    known = world()
    configs = {known.pg_names[g]: known.pg_backend_config.get(g, "") for g in every()}
    return {
        "dumps": [dump.decode(errors="replace") for dump in dumps],
        "groups": described(),
        "making": making,
        "made": len(_made),
        "notes": _notes(),
        "on_gpu": [name for name, text in configs.items() if "nccl" in text and "gloo" not in text],
        "has_collectives": sum(sequences()) > calls.messages,  # gloo records no sends.
        "is_partial": nccl.in_use and not may_dump_nccl,
    }


def described() -> list[Json]:
    """As model.Group has them."""
    known = world()
    return [
        {
            "name": known.pg_names[group],
            "runs": _runs(known.pg_group_ranks[group]),
            "timeout": _timeout_of(group),
            "is_foreign": _root_store(known, group) is not _root_store(known, known.default_pg),
            "calls": _count_of(group),
        }
        for group in every()
    ]


def _notes() -> list[Json]:
    """Of messages, batches and the calls that were only posted, with each peer's global rank."""
    known = world()
    names = {id(group): known.pg_names[group] for group in every()}
    members = {id(group): dict(enumerate(known.pg_group_ranks[group])) for group in every()}
    notes = [dict(note) for note in list(calls.issued) if "name" in note or not note["is_awaited"]]
    for note in notes:
        note["peer"] = members.get(note["group"], {}).get(note.get("peer", -1), -1)
        note["group"] = names.get(note["group"], "")
    return notes


def _timeout_of(group: Any) -> float:
    try:
        return seconds(group._get_backend(group._device_types[0]).options._timeout)
    except Exception:
        return 0


def _root_store(world: Any, group: Any) -> Any:
    store = world.pg_map.get(group, (None, None))[1]
    while type(store).__name__ == "PrefixStore":
        store = getattr(store, "underlying_store", None)
    return store


def _runs(members: Any) -> list[list[int]]:
    """[first, last, step] triples: a group of thousands is usually one."""
    ranks = sorted(members)
    step = ranks[1] - ranks[0] if ranks[1:] else 1
    if ranks == [*range(ranks[0], ranks[-1] + 1, step)]:
        return [[ranks[0], ranks[-1], step]]
    return [[rank, rank, 1] for rank in ranks]

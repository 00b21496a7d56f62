"""Read torch's process groups: their counters, their members and their Flight Recorders.

The Flight Recorder is torch's own log of recent collectives. `answers.py` calls the readers here
from the probe's thread, to answer the supervisor (the safelaunch process that watches the ranks).
`hooks.py` calls `begin_creating` when the script creates a group.
"""

from __future__ import annotations

import sys

from . import calls, nccl
from .frames import stack_here
from .hints import Any, Json

# The newer NCCL backends, whose recorders are dumped by name. From torch 2.15 on, a script that
# asks for "nccl" gets "nccl2".
_NEWER_NCCL_BACKENDS = ("nccl2", "nccl-lazy")
_MAX_CREATIONS = 100
_MAX_MEMBERS_SHOWN = 8

# The group that the main thread is now connecting, as [name, member ranges, timeout], or None.
# These are the first fields of `Group` in model/calls.py.
being_created: list[Any] | None = None
# A [description, stack] for each of the first calls that created a group. torch makes every rank
# take part in such a call, so these include the groups of which this rank is not a member.
_creations: list[list[Any]] = []
is_torn_down = False  # This is set at exit, after which torch must not be touched.


def timeout_seconds(timeout: Any) -> float:
    """Return a timedelta or a float as seconds. Anything else, such as None, gives 0."""
    if type(timeout) is getattr(sys.modules.get("datetime"), "timedelta", None):
        return float(timeout.total_seconds())
    return timeout if type(timeout) is float else 0


def registry() -> Any:
    """Return `_world`, which is torch's table of process groups, or None if it is not imported."""
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def begin_creating(members: list[int], name: str, timeout: Any) -> None:
    """Record that the main thread has begun to create a process group."""
    global being_created
    if not members:
        # torch lists no members for the default group. That is created first, so start afresh.
        _creations.clear()
        return
    being_created = [str(name), _as_ranges(members), timeout_seconds(timeout)]
    if len(_creations) < _MAX_CREATIONS:
        ellipsis = "..." if len(members) > _MAX_MEMBERS_SHOWN else ""
        _creations.append([f"new_group({members[:_MAX_MEMBERS_SHOWN]}{ellipsis})", stack_here()])


def creation_history() -> list[Any]:
    """Return the calls that created groups, as the first fields of `History` in model/.

    When a rank waits in `new_group`, a report compares these between ranks to show where they
    differ.
    """
    sites = list(_creations)
    # Each call is [group, sequence number, index of its site], and has a site of its own.
    calls_made = [["", index, index] for index in range(len(_creations))]
    return [sites, calls_made]


def all_groups() -> list[Any]:
    """Return this rank's process groups, or an empty list once the process is exiting."""
    return [] if is_torn_down else list(getattr(registry(), "pg_map", ()))


def sequence_numbers() -> list[int]:
    """Return the counter of each process group that has one. It rises with every call."""
    return [number for number in map(_sequence_number_of, all_groups()) if number is not None]


def _sequence_number_of(group: Any) -> int | None:
    """Return the number of calls on a group, or None if that cannot be read."""
    # For a backend that is written in Python, the call below would run the user's code.
    if not type(group).__module__.startswith("torch."):
        return None
    try:
        return int(group._get_sequence_number_for_group())
    except Exception:
        return None


def _dump_recorders(suffix: str, *arguments: bool, with_older_nccl: bool) -> list[bytes]:
    """Return a dump of each Flight Recorder.

    `suffix` selects torch's dump function: "_json" for JSON, or "" for a pickle. `arguments` are
    passed to it. The older NCCL backend has a recorder and a dump function of its own, which is
    not always safe to call (see `nccl.may_be_dumped`).
    """
    # A dump before the first group exists would fix the recorder's size before the script sets it.
    if not all_groups():
        return []
    native = sys.modules.get("torch._C._distributed_c10d")
    dumps = []
    dump = getattr(native, "_dump_fr_trace" + suffix, None)
    if dump:
        dumps.append(dump(*arguments))
        # The docstring has pybind's signature, and so shows whether this torch takes `backend`.
        if nccl.in_use and "backend" in dump.__doc__:
            dumps += [dump(*arguments, backend=name) for name in _NEWER_NCCL_BACKENDS]
    if with_older_nccl:
        dump_nccl = getattr(native, "_dump_nccl_trace" + suffix, None)
        if dump_nccl:
            dumps.append(dump_nccl(*arguments))
    return dumps


def recorder_pickles() -> list[str]:
    """Return the recorders' pickle dumps in hexadecimal. Only these have each call's stack.

    This can hold the GIL for seconds, so the supervisor asks it only of a rank that is stuck.
    """
    # To name the frames, torch would first import its compiler, which takes seconds. A temporary
    # `torch._inductor = None` prevents that import.
    torch_globals = vars(sys.modules["torch"])
    torch_globals.setdefault("_inductor", None)
    try:
        return [dump.hex() for dump in _dump_recorders("", with_older_nccl=nccl.may_be_dumped())]
    finally:
        if torch_globals["_inductor"] is None:
            del torch_globals["_inductor"]


def recorder_status() -> str:
    """Return the recorders' `pg_status` counters as raw text, or an empty string on an error.

    The dump also lists every group's members, which can be many, so the counters are cut out of it.
    """
    include_collectives = False
    try:
        # On ROCm, even a dump without collectives may call into RCCL, which can hang.
        is_safe = nccl.in_use and not sys.modules["torch"].version.hip
        dumps = _dump_recorders("_json", include_collectives, with_older_nccl=is_safe)
    except Exception:
        return ""
    status = b""
    for dump in dumps:
        _, _, after_key = dump.partition(b'"pg_status":{"')
        counters, _, _ = after_key.partition(b"}}")
        status += counters
    return status.decode()


def recorder_reply() -> Json:
    """Return the recorders' full dumps, with what the probe knows of the groups and calls.

    The keys are the fields of `Reply` in observe/recorder.py.
    """
    include_collectives = True
    may_dump_nccl = nccl.in_use and nccl.may_be_dumped()
    dumps = _dump_recorders("_json", include_collectives, with_older_nccl=may_dump_nccl)
    world = registry()
    backends_by_name = {
        world.pg_names[group]: world.pg_backend_config.get(group, "") for group in all_groups()
    }
    nccl_only_groups = [
        name
        for name, backends in backends_by_name.items()
        if "nccl" in backends and "gloo" not in backends
    ]
    return {
        "dumps": [dump.decode(errors="replace") for dump in dumps],
        "groups": describe_groups(),
        "making": being_created,
        "made": len(_creations),
        "notes": _issued_calls(),
        "on_gpu": nccl_only_groups,
        # Sends and receives are left out of this, because gloo's recorder does not record them.
        "has_collectives": sum(sequence_numbers()) > calls.messages,
        "is_partial": nccl.in_use and not may_dump_nccl,
    }


def describe_groups() -> list[Json]:
    """Describe each process group. The keys are fields of `Group` in model/calls.py."""
    world = registry()
    return [
        {
            "name": world.pg_names[group],
            "runs": _as_ranges(world.pg_group_ranks[group]),
            "timeout": _timeout_of(group),
            "is_foreign": _root_store(world, group) is not _root_store(world, world.default_pg),
            "calls": _sequence_number_of(group),
        }
        for group in all_groups()
    ]


def _issued_calls() -> list[Json]:
    """Return the records from calls.py that add something to what the Flight Recorder shows.

    Those are the sends and receives, the starts and ends of batches, and the calls that the main
    thread has not waited for. In the copies, `group` is a name and `peer` is a global rank or -1.
    """
    world = registry()
    names = {id(group): world.pg_names[group] for group in all_groups()}
    # For each group: the global rank of each member, by its rank within the group.
    members = {id(group): dict(enumerate(world.pg_group_ranks[group])) for group in all_groups()}
    records = [
        dict(record)
        for record in list(calls.issued)
        if "name" in record or not record["is_awaited"]
    ]
    for record in records:
        global_ranks = members.get(record["group"], {})
        record["peer"] = global_ranks.get(record.get("peer", -1), -1)
        record["group"] = names.get(record["group"], "")
    return records


def _timeout_of(group: Any) -> float:
    """Return a group's timeout in seconds, or 0 if its backend does not expose it."""
    try:
        backend = group._get_backend(group._device_types[0])
        return timeout_seconds(backend.options._timeout)
    except Exception:
        return 0


def _root_store(world: Any, group: Any) -> Any:
    """Return the store that a group uses, below any `PrefixStore` wrappers."""
    store = world.pg_map.get(group, (None, None))[1]  # Each entry is (backend, store).
    while type(store).__name__ == "PrefixStore":
        store = getattr(store, "underlying_store", None)
    return store


def _as_ranges(members: Any) -> list[list[int]]:
    """Return ranks as [first, last, step] triples. Even a group of thousands usually needs one."""
    ranks = sorted(members)
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    if ranks == list(range(ranks[0], ranks[-1] + 1, step)):
        return [[ranks[0], ranks[-1], step]]
    return [[rank, rank, 1] for rank in ranks]

"""Moments that polling would miss: a rendezvous, a rank that leaves, a child's exit code."""

from __future__ import annotations

import os
import sys
from time import monotonic_ns, time_ns

from . import (
    answers,
    calls,
    connection,
    failed_reads,
    frames,
    groups,
    imports,
    lines,
    local_rank,
    nccl,
    steps,
    stores,
    streams,
    threads,
)
from .frames import stack_here
from .hints import Any, Callable, Json, NoReturn
from .safely import quietly
from .unpatched import get_ident

_DEBUG = "TORCH_DISTRIBUTED_DEBUG"
complaint = ""  # with which argparse is about to exit
_joined_before = False
_store_host = ""  # of the rendezvous that is under way, if it has other ranks


def leaving(how: str, code: object = None) -> None:
    quietly(_tell_of_leaving, how, code)
    if how == "atexit":
        answers.finish()


def _tell_of_leaving(how: str, code: object) -> None:
    counts = groups.sequences()
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if error is None or isinstance(error, SystemExit):
        steps.check_once_more()
    message = {
        "kind": "leaving",
        "step": steps.count,
        "how": how,
        "at": monotonic_ns(),
        "stack": stack_here(),
        "code": code if type(code) is int else None,
        "error": frames.describe(error, is_own_thread=True),
        "sequences": counts,
        "has_called_nothing": bool(counts) and not (any(counts) or calls.issued),
        "groups": quietly(groups.described) or [],
    }
    if type(code) is str:
        message.update(code=1, message=code[:2000])
    elif message["code"] == 2:
        message["message"] = complaint[:2000]
    if error is not None:
        quietly(failed_reads.tell, error)
    connection.tell(message)


class Exit:
    """`sys.exit`, which is where Hydra and mp.spawn turn an exception into an exit code.

    An object, because a function would bind `self` where the built-in does not.
    """

    __name__ = __qualname__ = "exit"

    def __init__(self, original: Callable[..., NoReturn]) -> None:
        self.__wrapped__ = original

    def __call__(self, status: object = None, /) -> NoReturn:
        if get_ident() == connection.first_thread:
            leaving("exit", status)
        self.__wrapped__(status)

    def __reduce__(self) -> tuple[object, ...]:
        return eval, ("__import__('sys').exit",)


def tell_exit_code(original: Any, child: Any, /, *args: Any, **kwargs: Any) -> Any:
    running = child.returncode is None
    result = original(child, *args, **kwargs)
    if running and child.returncode is not None and connection is not None:  # None late in shutdown
        quietly(connection.tell, {"kind": "reaped", "pid": child.pid, "status": child.returncode})
    return result


def spawned(original: Any, function: Any, index: int, /, *args: Any, **kwargs: Any) -> Any:
    quietly(connection.tell, {"kind": "spawned", "index": index}, True)
    quietly(streams.become, index)
    local_rank.drop()
    return original(function, index, *args, **kwargs)


def joins_by_rpc(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    quietly(connection.tell, {"kind": "uses_rpc"}, True)
    return original(*args, **kwargs)


def patch_c10d(module: Any) -> None:
    imports.wrap(module, "init_process_group", _init_process_group)
    imports.wrap(module, "destroy_process_group", _destroy_process_group)
    if connection.address:
        calls.patch_torch(module)
        imports.wrap(module, "_new_process_group_helper", _new_group)


def _new_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    global _store_host
    host = _store_host
    _store_host = ""
    if host and len(args) > 4:
        quietly(stores.share_a_secret, args[4], host, readers=args[0])
    if len(args) > 5 and get_ident() == connection.main_thread:
        quietly(groups.begin_making, args[2], args[5], kwargs.get("timeout"))
    try:
        result = local_rank.hidden_during(original, *args, **kwargs)
    finally:
        groups.making = None
    quietly(nccl.notice, groups.world())
    return result


def _init_process_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip(("backend", "init_method", "timeout", "world_size", "rank", "store"), args))
    join = quietly(_begin_join, {**named, **kwargs})
    outcome = "has_failed"
    try:
        result = original(*args, **kwargs)
        outcome = "done"
        return result
    finally:
        if join:
            quietly(connection.tell, {**join, outcome: True}, True)


def _begin_join(arguments: Json) -> Json | None:
    global _store_host
    if arguments.get("backend") == "fake" or sys.modules["torch.distributed"].is_initialized():
        return None
    threads.take_over(has_joined=True)
    if connection.connect(answers.answer, is_a_rank=True):
        quietly(nccl.switch_the_recorder_on)
    method, _, query = (arguments.get("init_method") or "env://").partition("?")
    in_url = dict(item.split("=", 1) for item in query.split("&") if "=" in item)

    def number(name: str) -> int:
        given = int(arguments.get(name, -1))
        return given if given >= 0 else int(in_url.get(name) or os.environ[name.upper()])

    if arguments.get("store") is not None:
        method = "a store"
    elif method == "env://":
        method = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    endpoint = method.replace("tcp://", "", 1)
    join = {
        "kind": "join",
        "done": False,
        "endpoint": endpoint,
        "rank": number("rank"),
        "world": number("world_size"),
        "began": time_ns(),
        "timeout": groups.seconds(arguments.get("timeout")),
        "backend": "nccl" if "nccl" in str(arguments.get("backend")).lower() else "gloo",
        "stack": stack_here(),
        "file_written_at": quietly(_time_of_store_file, endpoint) or 0,
        **_settle_debug_level(),
    }
    connection.tell(join, standing=True)
    if join["world"] != 1:
        quietly(lines.share)
        streams.become(number("rank"))
        _store_host = (
            "" if endpoint.startswith("file:") else endpoint.rpartition(":")[0].strip("[]")
        )
    return join


def _time_of_store_file(endpoint: str) -> float:
    """Return when the file of a `file://` rendezvous was last written, before we write to it."""
    if not endpoint.startswith("file://"):
        return 0
    status = os.stat(endpoint[len("file://") :])
    return status.st_mtime if status.st_size else 0


def _settle_debug_level() -> dict[str, str]:
    """torch reads the level once, at import. Ranks that disagree on DETAIL hang.

    A process that set it later and then started its peers, as Lightning does, must catch up with
    them. Any other must not: its peers may not have set it.
    """
    global _joined_before
    first = not _joined_before
    _joined_before = True
    dist = sys.modules["torch.distributed"]
    wanted = os.environ.get(_DEBUG, "OFF").upper()
    late = ""
    if first and wanted != dist.get_debug_level().name:
        late = wanted
        if _started_its_peers():
            dist.set_debug_level_from_env()
    return {"debug": dist.get_debug_level().name, "late_debug": late}


def _started_its_peers() -> bool:
    library = sys.modules.get("multiprocessing")
    if "LOCAL_RANK" in connection.variables or (library and library.parent_process()):
        return False
    try:
        if hasattr(os, "waitid"):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _destroy_process_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    group = args[0] if args else kwargs.get("group")
    if group is None or group is sys.modules["torch.distributed"].group.WORLD:
        leaving("destroy")
    del group
    return original(*args, **kwargs)

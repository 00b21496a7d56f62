"""Report the events that polling would miss: a rendezvous, a rank's exit, a child's exit code.

These wrappers run in the script's own threads, and send messages to the supervisor (the safelaunch
process that watches the ranks). `start.py` installs them. A wrapper's first argument is the
function that it replaces; see `imports.wrap`.

A rank "joins" when it calls `init_process_group`. It is "leaving" when it destroys the default
process group or begins to exit.
"""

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

USAGE_ERROR_CODE = 2  # argparse's exit code
_MAX_MESSAGE_LENGTH = 2000
# The first positional parameters of torch's `init_process_group` and `_new_process_group_helper`.
_INIT_PARAMETERS = ("backend", "init_method", "timeout", "world_size", "rank", "store")
_NEW_GROUP_PARAMETERS = ("size", "rank", "members", "backend", "store", "name")

usage_error = ""  # the message with which argparse is about to exit; crashes.py sets it
_has_joined_before = False
# The host of the store for the rendezvous that is under way. It is empty if there is no such
# rendezvous, if there are no other ranks, or if the store is a file.
_store_host = ""


def report_leaving(how: str, code: object = None) -> None:
    """Report that this process is leaving the job.

    `how` is "exit" (`sys.exit`, whose argument is `code`), "raise" (an uncaught exception),
    "destroy" (`destroy_process_group`) or "atexit". One process may report several of these.
    """
    quietly(_send_leaving_message, how, code)
    if how == "atexit":
        answers.stop_before_exit()


def _send_leaving_message(how: str, code: object) -> None:
    """Send this process's last state. The keys are fields of `Leaving` in observe/messages.py."""
    sequences = groups.sequence_numbers()
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if error is None or isinstance(error, SystemExit):
        steps.check_weights_now()
    message = {
        "kind": "leaving",
        "step": steps.count,
        "how": how,
        "at": monotonic_ns(),
        "stack": stack_here(),
        "code": code if type(code) is int else None,
        "error": frames.describe_exception(error, is_own_thread=True),
        "sequences": sequences,
        "has_called_nothing": bool(sequences) and not any(sequences) and not calls.issued,
        "groups": quietly(groups.describe_groups) or [],
    }
    if type(code) is str:  # `sys.exit("text")` prints the text and exits with code 1.
        message.update(code=1, message=code[:_MAX_MESSAGE_LENGTH])
    elif message["code"] == USAGE_ERROR_CODE:
        message["message"] = usage_error[:_MAX_MESSAGE_LENGTH]
    if error is not None:
        quietly(failed_reads.report, error)
    connection.send_message(message)


class Exit:
    """Replaces `sys.exit`, and reports the exit before it happens.

    Hydra and mp.spawn catch an exception and call `sys.exit`, so `sys.excepthook` never sees it.

    This is an object and not a function. A function that is stored on a class would be bound as a
    method, and the built-in `sys.exit` is not.
    """

    __name__ = __qualname__ = "exit"

    def __init__(self, original: Callable[..., NoReturn]) -> None:
        self.__wrapped__ = original

    def __call__(self, status: object = None, /) -> NoReturn:
        # In any other thread, `sys.exit` ends only that thread.
        if get_ident() == connection.first_thread:
            report_leaving("exit", status)
        self.__wrapped__(status)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle this as a reference to `sys.exit`, which a process without the probe can load."""
        return eval, ("__import__('sys').exit",)


def report_exit_code(original: Any, child: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap the `Popen` method that records a child's exit, to report the exit code.

    Only a process's parent gets its exit code, so the supervisor could not learn it otherwise.
    """
    was_running = child.returncode is None
    result = original(child, *args, **kwargs)
    # Late in Python's shutdown, this module's globals, such as `connection`, are set to None.
    if was_running and child.returncode is not None and connection is not None:
        quietly(
            connection.send_message,
            {"kind": "reaped", "pid": child.pid, "status": child.returncode},
        )
    return result


def run_spawned_child(
    original: Any, function: Any, index: int, /, *args: Any, **kwargs: Any
) -> Any:
    """Wrap the entry point of a child of `torch.multiprocessing.spawn`, to set it up as a rank."""
    quietly(connection.send_message, {"kind": "spawned", "index": index}, resend=True)
    quietly(streams.set_rank, index)
    local_rank.remove()
    return original(function, index, *args, **kwargs)


def report_rpc(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap `init_rpc`, to report that this process uses torch's RPC.

    Such a process works with others even without a process group, so it must not be taken for one
    that runs alone.
    """
    quietly(connection.send_message, {"kind": "uses_rpc"}, resend=True)
    return original(*args, **kwargs)


def patch_c10d(module: Any) -> None:
    """Wrap the functions of `torch.distributed.distributed_c10d`, once that has been imported."""
    imports.wrap(module, "init_process_group", _init_process_group)
    imports.wrap(module, "destroy_process_group", _destroy_process_group)
    if connection.address:
        calls.patch_torch(module)
        imports.wrap(module, "_new_process_group_helper", _new_process_group)


def _new_process_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap `_new_process_group_helper`, which creates every group, including the default one."""
    global _store_host
    host = _store_host
    _store_host = ""
    given = dict(zip(_NEW_GROUP_PARAMETERS, args))
    if host and "store" in given:  # This is the default group of a new rendezvous.
        quietly(stores.share_a_secret, given["store"], host, readers=given["size"])
    if "name" in given and get_ident() == connection.main_thread:
        quietly(groups.begin_creating, given["members"], given["name"], kwargs.get("timeout"))
    try:
        result = local_rank.call_without_local_rank(original, *args, **kwargs)
    finally:
        groups.being_created = None
    quietly(nccl.detect, groups.registry())
    return result


def _init_process_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap `init_process_group`, to report when the rendezvous begins and how it ends."""
    positional = dict(zip(_INIT_PARAMETERS, args))
    join = quietly(_begin_join, {**positional, **kwargs})
    outcome_key = "has_failed"
    try:
        result = original(*args, **kwargs)
        outcome_key = "done"
        return result
    finally:
        if join:
            quietly(connection.send_message, {**join, outcome_key: True}, resend=True)


def _begin_join(arguments: Json) -> Json | None:
    """Set this process up as a rank, and report the rendezvous that it is about to enter.

    `arguments` are those of `init_process_group`, by name. Return the message that was sent, or
    None if there will be no rendezvous: the backend is torch's fake one, or the group exists.
    """
    global _store_host
    if arguments.get("backend") == "fake" or sys.modules["torch.distributed"].is_initialized():
        return None
    threads.consider_as_main(is_joining=True)
    if connection.connect(answers.answer, is_a_rank=True):
        quietly(nccl.enable_flight_recorder)
    join = _join_message(arguments)
    connection.send_message(join, resend=True)
    if join["world"] != 1:
        quietly(lines.share_with_supervisor)
        streams.set_rank(join["rank"])
        endpoint = join["endpoint"]
        if endpoint.startswith("file:"):
            _store_host = ""
        else:
            host, _, _ = endpoint.rpartition(":")
            _store_host = host.strip("[]")  # An IPv6 address is written in brackets.
    return join


def _join_message(arguments: Json) -> Json:
    """Describe the rendezvous for these arguments. The keys are the fields of `Join` in model/.

    This may also update torch's debug level, since the message has the level that is in effect.
    """
    method, _, query = (arguments.get("init_method") or "env://").partition("?")
    url_parameters = dict(item.split("=", 1) for item in query.split("&") if "=" in item)

    def number(name: str) -> int:
        """Return "rank" or "world_size": from the arguments, the URL or else the environment."""
        given = int(arguments.get(name, -1))
        if given >= 0:
            return given
        return int(url_parameters.get(name) or os.environ[name.upper()])

    if arguments.get("store") is not None:
        method = "a store"
    elif method == "env://":
        method = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    endpoint = method.replace("tcp://", "", 1)
    return {
        "kind": "join",
        "done": False,
        "endpoint": endpoint,
        "rank": number("rank"),
        "world": number("world_size"),
        "began": time_ns(),
        "timeout": groups.timeout_seconds(arguments.get("timeout")),
        "backend": "nccl" if "nccl" in str(arguments.get("backend")).lower() else "gloo",
        "stack": stack_here(),
        "file_written_at": quietly(_time_of_store_file, endpoint) or 0,
        **_update_debug_level(),
    }


def _time_of_store_file(endpoint: str) -> float:
    """Return when the file of a `file://` rendezvous was last written, before we write to it.

    The result is 0 for an empty file, and for any other kind of rendezvous.
    """
    if not endpoint.startswith("file://"):
        return 0
    status = os.stat(endpoint[len("file://") :])
    return status.st_mtime if status.st_size else 0


def _update_debug_level() -> dict[str, str]:
    """Apply a TORCH_DISTRIBUTED_DEBUG that was set after torch's import, where that is needed.

    torch reads the variable once, at import, and ranks that disagree on DETAIL hang. If a process
    sets it later and then starts the other ranks, as Lightning does, they get the new level, so
    this process must switch to it too. Any other process must not, because the other ranks may not
    have set the variable.

    Return two fields for the join message: the level in effect, and the level that was set late
    (empty if none was).
    """
    global _has_joined_before
    is_first_join = not _has_joined_before
    _has_joined_before = True
    dist = sys.modules["torch.distributed"]
    wanted_level = os.environ.get("TORCH_DISTRIBUTED_DEBUG", "OFF").upper()
    late_level = ""
    if is_first_join and wanted_level != dist.get_debug_level().name:
        late_level = wanted_level
        if _has_started_other_ranks():
            dist.set_debug_level_from_env()
    return {"debug": dist.get_debug_level().name, "late_debug": late_level}


def _has_started_other_ranks() -> bool:
    """Return whether this process seems to have started the other ranks.

    That is assumed if it has a child, and was not itself started by a launcher or multiprocessing.
    """
    if "LOCAL_RANK" in connection.launch_variables:
        return False
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        return False
    try:
        if hasattr(os, "waitid"):
            # This neither blocks nor reaps. It only raises an error if there are no children.
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _destroy_process_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap `destroy_process_group`, to report when the default group is destroyed."""
    group = args[0] if args else kwargs.get("group")
    if group is None or group is sys.modules["torch.distributed"].group.WORLD:
        report_leaving("destroy")
    del group  # Hold no extra reference to the group while torch destroys it.
    return original(*args, **kwargs)

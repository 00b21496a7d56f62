"""Record which lines of the user's code have ever run in this process. Needs Python 3.12.

A rank that goes astray usually does so on a line that no other rank has run. `sys.monitoring`
reports each line once and then switches itself off for that line, so a running job pays nothing.

Once the process joins a group, the record lives in a file in memory that the supervisor holds too.
The supervisor reads it only for a report, and can do so even if the rank has been killed.
observe/line_log.py describes the format.
"""

from __future__ import annotations

import os
import sys
from itertools import count
from time import time_ns

from . import connection, imports
from .hints import Any
from .safely import quietly

TOOL_ID = 4  # Python reserves 0, 1, 2 and 5 for debuggers, coverage, profilers and optimizers.
_NOT_THE_USERS = ("/site-packages/", "/dist-packages/", "/torchinductor", "/safelaunch/probe/")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_MOST_LINES = 1 << 24  # in one file

monitoring: Any = getattr(sys, "monitoring", None)
is_recording = False
_file_numbers: dict[str, int] = {}
_next_number = count()
_seen: set[int] = set()  # Other tools may switch a line's event on again.
_log = bytearray()
_shared_file: tuple[int, int] | None = None  # its descriptor and inode


def start() -> None:
    """Begin to record, if this Python can and no other tool has our id."""
    global is_recording
    if not monitoring or monitoring.get_tool(TOOL_ID):
        return
    monitoring.use_tool_id(TOOL_ID, "safelaunch")
    is_recording = True
    imports.wrap(monitoring, "use_tool_id", _give_way_to_other_tools)
    imports.after("torch._dynamo.eval_frame", _hide_from_dynamo)
    monitoring.register_callback(TOOL_ID, monitoring.events.PY_START, _on_first_call)
    monitoring.register_callback(TOOL_ID, monitoring.events.LINE, _on_first_run)
    monitoring.set_events(TOOL_ID, monitoring.events.PY_START)
    frame: Any = sys._getframe()
    while frame:  # These have started already.
        _watch_if_the_users(frame)
        frame = frame.f_back


def share() -> None:
    """Give the record to the supervisor, as the process joins a group."""
    global _shared_file
    if not is_recording or _shared_file:
        return
    path = f"/dev/shm/safelaunch-lines-{os.urandom(8).hex()}"  # conda's Python has no memfd_create.
    low = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
    try:
        os.unlink(path)
        fd = connection.high_copy(low)
    finally:
        os.close(low)
    _shared_file = fd, os.fstat(fd).st_ino
    _write(bytes(_log))
    connection.hand_over({"kind": "line_log"}, fd)


def forget_shared_file() -> None:
    """Stop writing to the parent's file, in a forked child."""
    global _shared_file
    shared, _shared_file = _shared_file, None
    if shared and os.fstat(shared[0]).st_ino == shared[1]:
        os.close(shared[0])


def _on_first_call(code: Any, offset: int) -> Any:
    _watch_if_the_users(sys._getframe(1))
    return monitoring.DISABLE


def _watch_if_the_users(frame: Any) -> None:
    code = frame.f_code
    path = code.co_filename
    if path.startswith(("<", _STANDARD_LIBRARY)) or "\n" in path:
        return
    for part in _NOT_THE_USERS:
        if part in path:
            return
    # Under torch.compile a line runs as Python only on a rank that has fallen back to eager code.
    while frame := frame.f_back:
        if frame.f_code.co_filename.endswith("/torch/_dynamo/eval_frame.py"):
            return
    if path not in _file_numbers:
        number = _file_numbers.setdefault(path, next(_next_number))
        _append(b"F %d %s\n" % (number, path.encode(errors="surrogateescape")))
    monitoring.set_local_events(TOOL_ID, code, monitoring.events.LINE)


def _on_first_run(code: Any, line: int) -> Any:
    number = _file_numbers[code.co_filename]
    if number * _MOST_LINES + line not in _seen:
        _seen.add(number * _MOST_LINES + line)
        _append(b"L %d %d %d\n" % (number, line, time_ns() // 1000))
    return monitoring.DISABLE


def _append(entry: bytes) -> None:
    _log.extend(entry)
    _write(entry)


def _write(data: bytes) -> None:
    global _shared_file
    if not _shared_file:
        return
    fd, inode = _shared_file
    is_ours = is_written = False
    try:
        is_ours = os.fstat(fd).st_ino == inode  # The script may have reused the number.
        is_written = is_ours and os.write(fd, data) == len(data)
    except OSError as error:
        if error.errno is None:  # The script's own signal handler has raised a TimeoutError.
            raise
    if not is_written:
        _shared_file = None
        if is_ours:  # There is no room. An empty record says nothing, and a partial one would lie.
            os.ftruncate(fd, 0)


def _hide_from_dynamo(eval_frame: Any) -> None:
    """Before torch 2.9, Dynamo traces monitoring callbacks, and that breaks `fullgraph=True`."""
    for function in (_on_first_call, _watch_if_the_users, _on_first_run, _append, _write):
        eval_frame.skip_code(function.__code__)


def _give_way_to_other_tools(use_tool_id: Any, tool_id: int, name: str, /) -> Any:
    if tool_id == TOOL_ID and is_recording:
        quietly(_stop)
    return use_tool_id(tool_id, name)


def _stop() -> None:
    global is_recording
    is_recording = False
    _append(b"STOPPED\n")
    monitoring.set_events(TOOL_ID, 0)
    for event in (monitoring.events.PY_START, monitoring.events.LINE):
        monitoring.register_callback(TOOL_ID, event, None)
    monitoring.free_tool_id(TOOL_ID)

"""Record which lines of the user's code have ever run in this process. Needs Python 3.12.

When one rank diverges from the others, it usually does so on a line that no other rank has run.
`sys.monitoring` reports each line once and is then disabled for that line, so the record costs a
running job nothing.

Once the process joins a process group, the record is also written to an in-memory file that the
supervisor (the safelaunch process that watches the ranks) holds open. The supervisor reads it only
for a report, and can do so even if the rank has been killed. observe/line_log.py describes the
format.

Any function that the two callbacks call must be listed in `_hide_from_dynamo`.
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
# A file with one of these in its path is not the user's code.
_LIBRARY_PATH_PARTS = ("/site-packages/", "/dist-packages/", "/torchinductor", "/safelaunch/probe/")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_MAX_LINES_PER_FILE = 1 << 24  # for packing a file's number and a line into one integer

monitoring: Any = getattr(sys, "monitoring", None)
is_recording = False
_file_numbers: dict[str, int] = {}  # by path
_next_file_number = count()
# The lines that are recorded. A line may be reported twice, since another monitoring tool can
# enable the disabled events again.
_recorded_lines: set[int] = set()
_log = bytearray()  # the whole record
_shared_file: tuple[int, int] | None = None  # the file's descriptor and inode, once it is shared


def start() -> None:
    """Begin to record, if this Python has `sys.monitoring` and no other tool uses our id."""
    global is_recording
    if not monitoring or monitoring.get_tool(TOOL_ID):
        return
    monitoring.use_tool_id(TOOL_ID, "safelaunch")
    is_recording = True
    imports.wrap(monitoring, "use_tool_id", _release_id_to_other_tool)
    imports.after("torch._dynamo.eval_frame", _hide_from_dynamo)
    monitoring.register_callback(TOOL_ID, monitoring.events.PY_START, _on_first_call)
    monitoring.register_callback(TOOL_ID, monitoring.events.LINE, _on_first_run_of_line)
    monitoring.set_events(TOOL_ID, monitoring.events.PY_START)
    # The functions on the stack have started already, so they will get no PY_START event.
    frame: Any = sys._getframe()
    while frame:
        _watch_if_user_code(frame)
        frame = frame.f_back


def share_with_supervisor() -> None:
    """Copy the record to an in-memory file, and send that file's descriptor to the supervisor.

    This is done when the process joins a group, so that the record outlasts a rank that is killed.
    """
    global _shared_file
    if not is_recording or _shared_file:
        return
    # Use an unlinked file in /dev/shm, because conda's Python has no `os.memfd_create`.
    path = f"/dev/shm/safelaunch-lines-{os.urandom(8).hex()}"
    low_fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
    try:
        os.unlink(path)
        fd = connection.duplicate_high(low_fd)
    finally:
        os.close(low_fd)
    _shared_file = fd, os.fstat(fd).st_ino
    _write_to_shared_file(bytes(_log))
    connection.send_descriptor({"kind": "line_log"}, fd)


def reset_after_fork() -> None:
    """Stop writing to the parent's file, in a forked child."""
    global _shared_file
    if not _shared_file:
        return
    fd, inode = _shared_file
    _shared_file = None
    if os.fstat(fd).st_ino == inode:  # The script may have reused the descriptor's number.
        os.close(fd)


def _on_first_call(code: Any, offset: int) -> Any:
    """Handle the PY_START event, which comes when a function or module first runs."""
    _watch_if_user_code(sys._getframe(1))
    return monitoring.DISABLE


def _watch_if_user_code(frame: Any) -> None:
    """Enable LINE events for a frame's code, unless it is a library's or is under torch.compile."""
    code = frame.f_code
    path = code.co_filename
    # A path with a newline in it would break the record's format.
    if path.startswith(("<", _STANDARD_LIBRARY)) or "\n" in path:
        return
    for part in _LIBRARY_PATH_PARTS:
        if part in path:
            return
    # Under torch.compile, a line runs as Python only on a rank that has fallen back to eager code.
    # That would look like a divergence between the ranks.
    caller = frame.f_back
    while caller:
        if caller.f_code.co_filename.endswith("/torch/_dynamo/eval_frame.py"):
            return
        caller = caller.f_back
    if path not in _file_numbers:
        number = _file_numbers.setdefault(path, next(_next_file_number))
        _append(b"F %d %s\n" % (number, path.encode(errors="surrogateescape")))
    monitoring.set_local_events(TOOL_ID, code, monitoring.events.LINE)


def _on_first_run_of_line(code: Any, line: int) -> Any:
    """Handle the LINE event: record the line, with the time in microseconds."""
    file_number = _file_numbers[code.co_filename]
    key = file_number * _MAX_LINES_PER_FILE + line
    if key not in _recorded_lines:
        _recorded_lines.add(key)
        _append(b"L %d %d %d\n" % (file_number, line, time_ns() // 1000))
    return monitoring.DISABLE


def _append(entry: bytes) -> None:
    """Add an entry to the record, both in this process and in the shared file."""
    _log.extend(entry)
    _write_to_shared_file(entry)


def _write_to_shared_file(data: bytes) -> None:
    """Append to the shared file, if there is one. After a failure, stop using the file."""
    global _shared_file
    if not _shared_file:
        return
    fd, inode = _shared_file
    is_ours = is_written = False
    try:
        is_ours = os.fstat(fd).st_ino == inode  # The script may have reused the number.
        is_written = is_ours and os.write(fd, data) == len(data)
    except OSError as error:
        # An OSError without an errno is not from our calls. It is a TimeoutError, say, that the
        # script's own signal handler has raised, and it must reach the script.
        if error.errno is None:
            raise
    if not is_written:
        _shared_file = None
        if is_ours:
            # There is no room left. Empty the file, because a partial record would wrongly show
            # that some lines have never run.
            os.ftruncate(fd, 0)


def _hide_from_dynamo(eval_frame: Any) -> None:
    """Make Dynamo skip the callbacks, and the functions that they call.

    Before torch 2.9, Dynamo traces monitoring callbacks, and that breaks `fullgraph=True`.
    """
    callbacks = (_on_first_call, _on_first_run_of_line)
    for function in (*callbacks, _watch_if_user_code, _append, _write_to_shared_file):
        eval_frame.skip_code(function.__code__)


def _release_id_to_other_tool(use_tool_id: Any, tool_id: int, name: str, /) -> Any:
    """Wrap `sys.monitoring.use_tool_id`, to stop recording if another tool asks for our id."""
    if tool_id == TOOL_ID and is_recording:
        quietly(_stop)
    return use_tool_id(tool_id, name)


def _stop() -> None:
    """Stop recording for good, mark the record as incomplete, and free the tool id."""
    global is_recording
    is_recording = False
    _append(b"STOPPED\n")
    monitoring.set_events(TOOL_ID, monitoring.events.NO_EVENTS)
    for event in (monitoring.events.PY_START, monitoring.events.LINE):
        monitoring.register_callback(TOOL_ID, event, None)
    monitoring.free_tool_id(TOOL_ID)

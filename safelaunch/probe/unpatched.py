"""Python's thread functions and `sleep`, as they were when the interpreter started.

The probe (the part of safelaunch inside the job's processes) may start late, when torch is
imported. By then gevent or eventlet may have replaced these functions with versions that run
greenlets, and a blocking read in a greenlet would stop the whole script. So `boot/sitecustomize.py`
saves the originals on the probe's package, and the probe's modules import them from here.
"""

from __future__ import annotations

import sys

from .hints import Callable, Function

_package_name = __name__.rpartition(".")[0]
_saved = sys.modules[_package_name].UNPATCHED

allocate_lock: Function = _saved["allocate_lock"]
get_ident: Callable[[], int] = _saved["get_ident"]
get_native_id: Callable[[], int] = _saved["get_native_id"]
start_new_thread: Function = _saved["start_new_thread"]
sleep: Callable[[float], None] = _saved["sleep"]

# The ident of the thread that the process started with. torch may be imported in any thread, so
# the thread that starts the probe need not be this one.
FIRST_THREAD: int = _saved["first_thread"]

"""Split safelaunch into two processes, each of which cleans up if the other is killed.

The guard is the process that the user started, and so the one that the user signals. It forks the
supervisor, which starts and watches the ranks. Both adopt orphans, so no process of the job escapes
by a double fork or by starting a session of its own. main.py calls `run`.

After the fork, the guard only waits for signals. It writes each to a pipe as one byte, which holds
the signal's number and flags for who sent it. The supervisor reads the pipe in signals.py.
"""

from __future__ import annotations

import gc
import os
import signal
import time
from collections.abc import Callable
from math import inf

from ..base import procfs, timings
from ..base.debug_log import report_internal_error
from ..base.errors import REFUSED
from ..base.procfs import ancestors
from . import children
from .children import kill_all

SUPERVISOR_NAME = "supervisor"  # the name under which `ps` shows that process

# The parts of a byte on the pipe.
SIGNAL_NUMBER_MASK = 0x3F
FROM_THE_JOB = 0x40  # set if one of the job's own processes sent the signal
FROM_SLURM = 0x80  # set if Slurm's slurmstepd sent it


def run(supervise: Callable[[int], int]) -> int:
    """Fork the supervisor, and guard it. Return its exit code, which is negative for a signal.

    The child calls `supervise`, and exits with the result. The argument is the read end of the pipe
    that brings the guard's signals. That pipe reaches its end of file if the guard dies.
    """
    # If SIGCHLD were inherited as ignored, the kernel would discard our children's exit codes.
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, children.CAUGHT)
    # A shell that `exec`s safelaunch may leave it children, such as a `tee`. We must not kill them.
    inherited_children = frozenset(procfs.children(os.getpid()))
    children.prctl(children.SUBREAPER, 1)
    # A garbage collection would copy the pages that the two processes share, and slow their exit.
    gc.freeze()
    from_guard, to_supervisor = os.pipe()
    supervisor = os.fork()
    if supervisor == 0:
        _run_supervisor(supervise, from_guard, to_supervisor)
    status = _forward_signals_until_exit(supervisor, to_supervisor)
    if status < 0:  # The supervisor was killed, so it could not end the job's processes itself.
        kill_all(spared=inherited_children)
    return status


def _run_supervisor(supervise: Callable[[int], int], from_guard: int, to_supervisor: int) -> None:
    """Set the forked child up as the supervisor, run it, and exit. This never returns."""
    code = REFUSED
    try:
        os.close(to_supervisor)
        children.prctl(children.SUBREAPER, 1)
        # The title must not contain "safelaunch". `pkill -f safelaunch` would otherwise signal both
        # processes, which signals.py takes to mean that the ranks have had the signal too.
        children.rename(f"{SUPERVISOR_NAME} of the training job in pid {os.getppid()}")
        # If the guard dies while the supervisor is stopped, the supervisor must wake to clean up.
        children.prctl(children.PARENT_DEATH_SIGNAL, signal.SIGCONT)
        code = supervise(from_guard)
    except Exception as error:
        report_internal_error(error, "the job could not be started")
    finally:
        os._exit(code)


def _forward_signals_until_exit(supervisor: int, to_supervisor: int) -> int:
    """Write each signal to the pipe until the supervisor exits, and return its exit code."""
    ctrl_c_filter = _CtrlCFilter()
    while True:
        byte = _next_signal(ctrl_c_filter)
        if (byte & SIGNAL_NUMBER_MASK) == signal.SIGCHLD:
            status = children.reap().get(supervisor)
            if status is not None:
                return status
        else:
            # The guard keeps the read end open too, so this write cannot fail with a broken pipe.
            os.write(to_supervisor, bytes([byte]))


class _CtrlCFilter:
    """Distinguishes a second Ctrl-C from a duplicate of the first.

    A wrapper such as `timeout` gets the terminal's SIGINT as we do, and then forwards it to us.
    """

    def __init__(self) -> None:
        self._sender = 0  # the pid that sent the last SIGINT that counted; 0 for the terminal
        self._sent_at = -inf

    def is_duplicate(self, sender: int) -> bool:
        """Return whether a SIGINT closely follows one from another sender. If not, record it."""
        now = time.monotonic()
        if sender != self._sender and now - self._sent_at < timings.CTRL_C_IS_PASSED_ON:
            return True
        self._sender = sender
        self._sent_at = now
        return False


def _next_signal(ctrl_c_filter: _CtrlCFilter) -> int:
    """Wait for a signal, and return its number with FROM_SLURM or FROM_THE_JOB added if it fits."""
    if not hasattr(signal, "sigwaitinfo"):  # On macOS, the sender cannot be known.
        return signal.sigwait(children.CAUGHT)
    while True:
        info = signal.sigwaitinfo(children.CAUGHT)
        number = info.si_signo
        sender = info.si_pid  # 0 if the kernel sent the signal, as it does for a terminal
        if sender and procfs.stat(sender).name == "slurmstepd":
            return number | FROM_SLURM
        if sender and os.getpid() in ancestors(sender):
            return number | FROM_THE_JOB
        if number != signal.SIGINT or not ctrl_c_filter.is_duplicate(sender):
            return number

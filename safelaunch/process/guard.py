"""Two processes, each of which clears up if the other is killed.

The guard is the one that the user started and signals. It forks the supervisor, which does the
rest. Both adopt orphans, so nothing escapes by a double fork or a session of its own.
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

SUPERVISOR_NAME = "supervisor"  # as `ps` shows that process
FROM_SLURM, FROM_THE_JOB = 0x80, 0x40  # flags beside the signal's number


def run(supervise: Callable[[int], int]) -> int:
    """Gives the supervisor's exit code, which is negative for a signal.

    `supervise` gets a pipe that brings each signal's number, and closes if we die.
    """
    signal.signal(signal.SIGCHLD, lambda *_: None)  # If ignored, children would vanish unreaped.
    signal.pthread_sigmask(signal.SIG_BLOCK, children.CAUGHT)
    inherited = frozenset(procfs.children(os.getpid()))  # A shell that `exec`s may leave a `tee`.
    children.prctl(children.SUBREAPER, 1)
    gc.freeze()  # A collection would copy the pages that we share, and would slow our exit.
    from_guard, to_supervisor = os.pipe()
    if not (supervisor := os.fork()):
        code = REFUSED
        try:
            os.close(to_supervisor)
            children.prctl(children.SUBREAPER, 1)
            # With our own name in it, `pkill -f safelaunch` would look like a killpg.
            children.rename(f"{SUPERVISOR_NAME} of the training job in pid {os.getppid()}")
            children.prctl(children.PARENT_DEATH_SIGNAL, signal.SIGCONT)  # It may be stopped.
            code = supervise(from_guard)
        except Exception as error:
            report_internal_error(error, "the job could not be started")
        finally:
            os._exit(code)
    ctrl_c = _CtrlC()
    while True:
        if (number := _next_signal(ctrl_c)) % FROM_THE_JOB != signal.SIGCHLD:
            os.write(to_supervisor, bytes([number]))  # We hold both ends, so this cannot fail.
        elif (status := children.reap().get(supervisor)) is not None:
            break
    if status < 0:
        kill_all(inherited)
    return status


class _CtrlC:
    """Tells a second Ctrl-C from a copy of the first that a wrapper such as `timeout` sends."""

    def __init__(self) -> None:
        self._sender = 0
        self._sent_at = -inf

    def is_a_copy(self, sender: int) -> bool:
        now = time.monotonic()
        if sender != self._sender and now - self._sent_at < timings.CTRL_C_IS_PASSED_ON:
            return True
        self._sender = sender
        self._sent_at = now
        return False


def _next_signal(ctrl_c: _CtrlC) -> int:
    if not hasattr(signal, "sigwaitinfo"):
        return signal.sigwait(children.CAUGHT)
    info = signal.sigwaitinfo(children.CAUGHT)
    if info.si_pid and procfs.stat(info.si_pid).name == "slurmstepd":
        return info.si_signo | FROM_SLURM
    is_the_jobs = info.si_pid and os.getpid() in ancestors(info.si_pid)
    if is_the_jobs:
        return info.si_signo | FROM_THE_JOB
    if info.si_signo == signal.SIGINT and ctrl_c.is_a_copy(info.si_pid):
        return _next_signal(ctrl_c)
    return info.si_signo

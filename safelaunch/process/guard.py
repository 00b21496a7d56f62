"""Two processes, each of which clears up if the other is killed.

The guard is the one that the user started and signals. It forks the supervisor, which does the
rest. Both adopt orphans, so nothing escapes by a double fork or a session of its own.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable

from ..base import procfs
from ..base.console import say
from ..base.errors import REFUSED, exit_code
from . import children
from .signals import FROM_SLURM, relayed


def run(supervise: Callable[[int], int]) -> int:
    """`supervise` gets a pipe that brings each signal's number, and closes if we die."""
    signals = {*relayed(), signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, lambda *_: None)  # if ignored, children would vanish unreaped
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    inherited = frozenset(procfs.children(os.getpid()))  # a shell's `tee`, from before its `exec`
    children.prctl(children.SUBREAPER, 1)
    from_guard, to_supervisor = os.pipe()
    if not (supervisor := os.fork()):
        code = REFUSED
        try:
            os.close(to_supervisor)
            children.prctl(children.SUBREAPER, 1)
            children.rename(b"supervisor")  # or `pkill -f safelaunch` would look like a killpg
            children.prctl(children.PARENT_DEATH_SIGNAL, signal.SIGCONT)  # in case it is stopped
            code = supervise(from_guard)
        finally:
            os._exit(code)
    while True:
        if (number := _next_signal(signals)) & ~FROM_SLURM != signal.SIGCHLD:
            os.write(to_supervisor, bytes([number]))  # we hold both ends, so this cannot fail
        elif (status := children.reap().get(supervisor)) is not None:
            break
    if status < 0:
        say(f"the supervisor was killed by signal {-status}; ending the job")
        children.kill_all(inherited)
    return exit_code(status)


def _next_signal(signals: set[signal.Signals]) -> int:
    if not hasattr(signal, "sigwaitinfo"):
        return signal.sigwait(signals)
    info = signal.sigwaitinfo(signals)
    from_slurm = info.si_pid and procfs.stat(info.si_pid).name == "slurmstepd"
    return info.si_signo | (FROM_SLURM if from_slurm else 0)

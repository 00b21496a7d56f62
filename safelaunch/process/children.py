"""Starting and reaping processes, and leaving none behind."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from ..base import console, errors, procfs, timings

Env = Mapping[str, str]
Fds = Mapping[int, int]
PARENT_DEATH_SIGNAL, NAME, SUBREAPER = 1, 15, 36  # prctl's options

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_RELAYED = (*STOPPING, signal.SIGUSR1, signal.SIGUSR2)  # unless inherited ignored, as from nohup
CAUGHT = {signal.SIGCHLD, *(n for n in _RELAYED if signal.getsignal(n) != signal.SIG_IGN)}

helpers: set[int] = set()  # children of our own, which are no part of the job
couriers: set[int] = set()  # those of them that outlast an attempt

# What a child of the user's own shell would have had.
_MASK = signal.pthread_sigmask(signal.SIG_BLOCK, ())
_FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)


_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


def prctl(option: int, value: int | bytes) -> None:
    if _LIBC:
        _LIBC.prctl(option, value, 0, 0, 0)


def rename(name: bytes) -> None:
    """This process's name, and its command line, of which Python has long had its own copy."""
    prctl(NAME, name)
    start, end = procfs.stat(os.getpid()).arguments
    if _LIBC and start and end - start > len(name):
        ctypes.memmove(start, name.ljust(end - start, b"\0"), end - start)


def allow_many_files() -> None:
    """One for each Python process below us, and for each linked supervisor."""
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (_FILE_LIMIT[1], _FILE_LIMIT[1]))


def fork_a_courier(deliver: Callable[[], None]) -> None:
    """A fork needs no file of ours, which may be gone. It ignores the signals that stop the job."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, CAUGHT)
    try:
        if not (pid := os.fork()):
            _be_a_courier(deliver)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    helpers.add(pid)
    couriers.add(pid)


def _be_a_courier(deliver: Callable[[], None]) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        for number in (*_RELAYED, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, _MASK)
        os.setpgid(0, 0)
        os.closerange(3, max(procfs.descriptors(os.getpid()), default=0) + 1)
        console.stderr = console.Stream(2)  # The supervisor's may be locked, or have a backlog.
        deliver()
    finally:
        os._exit(0)


def spawn(argv: Sequence[str], env: Env, streams: Fds, launcher: bool) -> int:
    """srun and torchrun get a process group of their own, so that only we signal them."""
    parent = os.getpid()
    # Until exec, a signal would run our handlers in the child and be lost.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, CAUGHT)
    try:
        if pid := os.fork():
            return pid
        _become(argv, env, streams, launcher, parent)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _become(argv: Sequence[str], env: Env, streams: Fds, launcher: bool, parent: int) -> NoReturn:
    code = errors.CANNOT_RUN
    try:
        signal.set_wakeup_fd(-1)
        for number in (*CAUGHT, signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores the last two.
            signal.signal(number, signal.SIG_DFL)
        prctl(PARENT_DEATH_SIGNAL, signal.SIGTERM if launcher else signal.SIGKILL)
        if launcher:
            os.setpgid(0, 0)
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It writes to our terminal.
        for fd, source in streams.items():
            os.dup2(source, fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, _FILE_LIMIT)
        signal.pthread_sigmask(signal.SIG_SETMASK, _MASK)
        if os.getppid() == parent:
            os.execvpe(argv[0], list(argv), env)
    except OSError as error:
        code = errors.NOT_FOUND if isinstance(error, FileNotFoundError) else errors.CANNOT_RUN
        console.say(f"{argv[0]} cannot be run: {error.strerror}; check its first line (#!)")
    finally:
        os._exit(code)


def reap() -> dict[int, int]:
    """The exit code of each child that has ended; negative for a signal."""
    codes = {}
    with suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            helpers.discard(found[0])
            couriers.discard(found[0])
            codes[found[0]] = os.waitstatus_to_exitcode(found[1])
    return codes


def alive(spared: frozenset[int] = frozenset()) -> list[int]:
    return [pid for pid in procfs.descendants(os.getpid(), spared) if procfs.is_alive(pid)]


def of_the_job() -> list[int]:
    return alive(frozenset(helpers))


def send(pids: Iterable[int], number: int) -> None:
    """Only to processes that are below us now: a remembered pid may have been reused."""
    ours = set(procfs.descendants(os.getpid()))
    for pid in (pid for pid in pids if pid in ours):
        with suppress(OSError):
            os.kill(pid, number)


def send_to_main_thread(pid: int, number: int) -> None:
    if hasattr(_LIBC, "tgkill") and pid in procfs.descendants(os.getpid()):
        _LIBC.tgkill(pid, pid, number)
    else:
        send([pid], number)


def kill_all(spared: frozenset[int] = frozenset(), reaps: bool = True) -> None:
    """This blocks. In a thread, it must leave the reaping to the loop."""
    # Killed outright, srun would leave its step running on the other nodes.
    sruns = [pid for pid in alive(spared) if procfs.stat(pid).name == "srun"]
    # Each has a child of the same name, which cancels the step if its parent is killed.
    send([pid for pid in sruns if procfs.stat(pid).parent not in sruns], signal.SIGTERM)
    _wait(lambda: not any(map(procfs.is_alive, sruns)), timings.SRUN_CANCELS)

    def all_dead() -> bool:
        send(left := alive(spared), signal.SIGKILL)
        if reaps:
            reap()
        return not left and not alive(spared)

    if not _wait(all_dead, timings.UNKILLABLE_AFTER):
        for name in map(procfs.name_of, alive(spared)):
            console.say(f"{name} cannot be killed, and is left: it is stuck in a driver or a mount")


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(timings.POLL)
    return met

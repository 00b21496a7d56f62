"""Starting and reaping processes, and leaving none behind."""

from __future__ import annotations

import ctypes
import os
import resource
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ..base import blocking, console, debug_log, procfs, redact, timings, words
from ..base.console import say
from ..base.errors import CANNOT_RUN, NOT_FOUND, Refusal
from ..base.procfs import descendants, descriptors, is_alive
from ..base.types import Callback, Environ

PARENT_DEATH_SIGNAL, NAME, SUBREAPER = 1, 15, 36  # prctl's options

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_RELAYED = (*STOPPING, signal.SIGUSR1, signal.SIGUSR2)  # unless inherited ignored, as from nohup
CAUGHT = {signal.SIGCHLD, *(n for n in _RELAYED if signal.getsignal(n) != signal.SIG_IGN)}

helpers: set[int] = set()  # children of our own, which are no part of the job
notification_senders: set[int] = set()  # those of them that outlast an attempt
_slow_to_exit: set[int] = (
    set()
)  # They have had SIGKILL, and we have said that they are still there.

# What a child of the user's own shell would have had.
_MASK = signal.pthread_sigmask(signal.SIG_BLOCK, ())
_FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)


_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


def prctl(option: int, value: int | bytes) -> None:
    if _LIBC:
        _LIBC.prctl(option, value, 0, 0, 0)


def rename(title: str) -> None:
    """Set what `ps` shows: the first word as this process's name, and all as its command line.

    Python has its own copy of the arguments, so their memory may be overwritten.
    """
    prctl(NAME, title.split()[0].encode())
    start, end = procfs.stat(os.getpid()).arguments
    if _LIBC and start:
        room = end - start
        ctypes.memmove(start, title.encode()[: room - 1].ljust(room, b"\0"), room)


def allow_many_files() -> None:
    """One for each Python process below us, and for each linked supervisor."""
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (_FILE_LIMIT[1], _FILE_LIMIT[1]))


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block signals around a fork, so that none runs our handler in the child and is lost."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, CAUGHT)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def fork_a_sender(deliver: Callback) -> None:
    """A fork needs no file of ours, which may be gone. It ignores the signals that stop the job."""

    def run_in_child() -> None:
        try:
            signal.set_wakeup_fd(-1)
            for number in (*_RELAYED, signal.SIGTTOU):
                signal.signal(number, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_SETMASK, _MASK)
            os.setpgid(0, 0)
            os.closerange(3, max(descriptors(os.getpid()), default=0) + 1)
            console.stderr = console.Stream(2)  # The supervisor's may be locked, or have a backlog.
            deliver()
        finally:
            os._exit(0)

    with _signals_blocked():
        if not (pid := os.fork()):
            run_in_child()
    helpers.add(pid)
    notification_senders.add(pid)
    debug_log.log("started pid %d, which sends a notification", pid)


def spawn(
    argv: Sequence[str],
    env: Environ,
    streams: Mapping[int, int],
    launcher: bool,
    pid_variable: str = "",
) -> int:
    """Start a program, and return its pid.

    A `launcher`, such as srun or torchrun, gets a process group of its own, so that only we signal
    it. If `pid_variable` is given, the program finds its own pid in that variable.

    This uses Popen, not fork and exec, because that is how an IDE's debugger follows a child.
    """
    parent = os.getpid()

    def prepare_child() -> None:
        signal.set_wakeup_fd(-1)
        for number in CAUGHT:
            signal.signal(number, signal.SIG_DFL)
        prctl(PARENT_DEATH_SIGNAL, signal.SIGTERM if launcher else signal.SIGKILL)
        if os.getppid() != parent:  # We died before the line above took effect.
            os._exit(CANNOT_RUN)
        if launcher:
            os.setpgid(0, 0)
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It writes to our terminal.
        resource.setrlimit(resource.RLIMIT_NOFILE, _FILE_LIMIT)
        _set_environment({**env, pid_variable: str(os.getpid())} if pid_variable else env)
        signal.pthread_sigmask(signal.SIG_SETMASK, _MASK)

    try:
        with _signals_blocked():
            child = subprocess.Popen(
                argv,
                stdin=streams.get(0),
                stdout=streams.get(1),
                stderr=streams.get(2),
                close_fds=False,  # The script may need one that we inherited, as from <(...).
                preexec_fn=prepare_child,
            )
    except OSError as error:
        if error.filename is None:  # The fork has failed, and not the program.
            raise
        code = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
        problem = f"{argv[0]} cannot be run: {error.strerror}"
        raise Refusal(problem, code, fix="check its first line (#!)") from None
    rank = f" as rank {env['RANK']}" if "RANK" in env and not launcher else ""
    debug_log.log("started pid %d%s: %s", child.pid, rank, shlex.join(redact.words(argv)))
    child.returncode = 0  # Only `reap` may wait for it. This keeps Popen from doing so.
    return child.pid


def _set_environment(env: Environ) -> None:
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update({name: text for name, text in env.items() if os.environ.get(name) != text})


def reap() -> dict[int, int]:
    """The exit code of each child that has ended; negative for a signal."""
    codes = dict(iter(blocking.reap_any, None))
    for pid, code in codes.items():
        debug_log.log("pid %d has ended with status %d", pid, code)
    helpers.difference_update(codes)
    notification_senders.difference_update(codes)
    return codes


def alive(spared: frozenset[int] = frozenset()) -> list[int]:
    return [pid for pid in descendants(os.getpid(), spared) if is_alive(pid)]


def of_the_job() -> list[int]:
    return alive(frozenset(helpers))


def send(pids: Iterable[int], number: int) -> None:
    """Only to processes that are below us now: a remembered pid may have been reused."""
    ours = set(descendants(os.getpid()))
    for pid in (pid for pid in pids if pid in ours):
        if number != signal.SIGKILL:  # That is repeated until the process has gone; see kill_all.
            debug_log.log("sending %s to pid %d", words.signal_name(number), pid)
        with suppress(OSError):
            os.kill(pid, number)


def send_to_main_thread(pid: int, number: int) -> None:
    if hasattr(_LIBC, "tgkill") and pid in descendants(os.getpid()):
        _LIBC.tgkill(pid, pid, number)
    else:
        send([pid], number)


def kill_all(spared: frozenset[int] = frozenset(), reaps: bool = True) -> None:
    """This blocks. In a thread, it must leave the reaping to the loop."""
    # Killed outright, srun would leave its step running on the other nodes.
    sruns = [pid for pid in alive(spared) if procfs.stat(pid).name == "srun"]
    # Each has a child of the same name, which cancels the step if its parent is killed.
    send([pid for pid in sruns if procfs.stat(pid).parent not in sruns], signal.SIGTERM)
    blocking.wait_for(lambda: not any(map(is_alive, sruns)), timings.SRUN_CANCELS)

    if doomed := alive(spared):
        debug_log.log("sending SIGKILL to pids %s", doomed)

    def all_dead() -> bool:
        send(left := alive(spared), signal.SIGKILL)
        if reaps:
            reap()
        return not left and not alive(spared)

    if set(alive(spared)) <= _slow_to_exit:
        all_dead()
    elif not blocking.wait_for(all_dead, timings.KILLED_EXITS):
        _slow_to_exit.update(left := alive(spared))
        say(
            f"{words.some(map(procfs.name_of, left))} did not exit at SIGKILL. It may be releasing "
            "much memory, or be stuck in a driver or a mount"
        )

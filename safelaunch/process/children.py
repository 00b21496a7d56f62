"""Start, signal and reap child processes, and leave none of them behind.

The supervisor (the safelaunch process that watches the ranks) and the guard (its parent, which
cleans up if it is killed) both use this module. Both are subreapers: the kernel makes them the
parent of any orphan below them. So "descendants" includes processes that have daemonized.
"""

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

# Options of prctl(2).
PARENT_DEATH_SIGNAL = 1  # PR_SET_PDEATHSIG
_SET_NAME = 15  # PR_SET_NAME
SUBREAPER = 36  # PR_SET_CHILD_SUBREAPER

# The signals that ask the job to stop.
STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# The signals that safelaunch forwards to the ranks.
_FORWARDED = (*STOPPING, signal.SIGUSR1, signal.SIGUSR2)
# The signals that safelaunch handles. One that was ignored at its start, as under nohup, stays so.
CAUGHT = {signal.SIGCHLD, *(n for n in _FORWARDED if signal.getsignal(n) != signal.SIG_IGN)}

helpers: set[int] = (
    set()
)  # pids of safelaunch's own helper processes, which are not part of the job
# The helpers that send notifications. They are left running when an attempt's ranks are killed.
notification_senders: set[int] = set()
# The pids that have survived SIGKILL for a while, and that the user has been warned about.
_slow_to_exit: set[int] = set()

# The settings that safelaunch has inherited. Children get them back, so that they start as they
# would from the user's own shell.
_ORIGINAL_SIGNAL_MASK = signal.pthread_sigmask(signal.SIG_BLOCK, ())
_ORIGINAL_FILE_LIMITS = resource.getrlimit(resource.RLIMIT_NOFILE)

_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


def prctl(option: int, value: int | bytes) -> None:
    """Call prctl(2), and ignore any failure. Do nothing on a system other than Linux."""
    if _LIBC:
        _LIBC.prctl(option, value, 0, 0, 0)


def rename(title: str) -> None:
    """Set what `ps` shows: the title's first word as the name, and all of it as the command line.

    The title overwrites the original arguments in memory, and is cut to fit. That is safe because
    Python has its own copy of them.
    """
    prctl(_SET_NAME, title.split()[0].encode())
    start, end = procfs.stat(os.getpid()).arguments
    if _LIBC and start:
        size = end - start
        padded_title = title.encode()[: size - 1].ljust(size, b"\0")
        ctypes.memmove(start, padded_title, size)


def allow_many_files() -> None:
    """Raise this process's limit on open files as far as is allowed.

    The supervisor needs a descriptor for each Python process below it, and for each other
    supervisor that links to it.
    """
    _, hard_limit = _ORIGINAL_FILE_LIMITS
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block signals around a fork, so that none runs our handler in the child and is lost."""
    old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, CAUGHT)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)


def fork_notification_sender(deliver: Callback) -> None:
    """Fork a helper process that calls `deliver` to send a notification, and then exits.

    It is a fork and not a new program, because safelaunch's files may have been deleted since the
    job began. The helper ignores the signals that stop the job.
    """
    with _signals_blocked():
        pid = os.fork()
        if pid == 0:
            _run_sender(deliver)
    helpers.add(pid)
    notification_senders.add(pid)
    debug_log.log("started pid %d, which sends a notification", pid)


def _run_sender(deliver: Callback) -> None:
    """Detach a forked child from the supervisor, call `deliver`, and exit. This never returns."""
    try:
        signal.set_wakeup_fd(-1)
        for number in (*_FORWARDED, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, _ORIGINAL_SIGNAL_MASK)
        os.setpgid(0, 0)
        os.closerange(3, max(descriptors(os.getpid()), default=0) + 1)
        # The supervisor's stream object may have been locked at the fork, or hold unwritten output.
        console.stderr = console.Stream(2)
        deliver()
    finally:
        os._exit(0)


def spawn(
    argv: Sequence[str],
    env: Environ,
    streams: Mapping[int, int],
    launcher: bool,
    pid_variable: str = "",
) -> int:
    """Start a program, and return its pid. Raise `Refusal` if the program cannot be run.

    `streams` maps 0, 1 and 2 to the descriptors that the program gets as those. It inherits any
    that are left out. A `launcher`, such as srun or torchrun, gets a process group of its own, so
    that only we signal it. If `pid_variable` is given, the program finds its own pid in that
    variable. If we die, the kernel sends SIGTERM to a launcher, and SIGKILL to any other child.

    This uses Popen, not fork and exec, because that is how an IDE's debugger follows a child.
    """
    parent = os.getpid()

    def prepare_child() -> None:
        """Set the child up, between the fork and the exec."""
        signal.set_wakeup_fd(-1)
        for number in CAUGHT:
            signal.signal(number, signal.SIG_DFL)
        prctl(PARENT_DEATH_SIGNAL, signal.SIGTERM if launcher else signal.SIGKILL)
        if os.getppid() != parent:  # The parent died before the line above took effect.
            os._exit(CANNOT_RUN)
        if launcher:
            os.setpgid(0, 0)
            # The launcher is now in the background, where a write to the terminal could stop it.
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_NOFILE, _ORIGINAL_FILE_LIMITS)
        # The environment is set here, and not by Popen's `env`, since only now is the pid known.
        _set_environment({**env, pid_variable: str(os.getpid())} if pid_variable else env)
        signal.pthread_sigmask(signal.SIG_SETMASK, _ORIGINAL_SIGNAL_MASK)

    try:
        with _signals_blocked():
            child = subprocess.Popen(
                argv,
                stdin=streams.get(0),
                stdout=streams.get(1),
                stderr=streams.get(2),
                close_fds=False,  # The script may need an inherited descriptor, as from <(...).
                preexec_fn=prepare_child,
            )
    except OSError as error:
        if error.filename is None:  # The fork has failed, and not the exec of the program.
            raise
        code = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
        problem = f"{argv[0]} cannot be run: {error.strerror}"
        raise Refusal(problem, code, fix="check its first line (#!)") from None
    as_rank = f" as rank {env['RANK']}" if "RANK" in env and not launcher else ""
    debug_log.log("started pid %d%s: %s", child.pid, as_rank, shlex.join(redact.words(argv)))
    # Only `reap` may wait for the child. With a return code set, Popen never does so itself.
    child.returncode = 0
    return child.pid


def _set_environment(env: Environ) -> None:
    """Make this process's environment equal to `env`."""
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update({name: text for name, text in env.items() if os.environ.get(name) != text})


def reap() -> dict[int, int]:
    """Reap every child that has ended. Return the exit codes by pid, negative for a signal."""
    codes = {}
    while ended := blocking.reap_any():
        pid, code = ended
        codes[pid] = code
    for pid, code in codes.items():
        debug_log.log("pid %d has ended with status %d", pid, code)
    helpers.difference_update(codes)
    notification_senders.difference_update(codes)
    return codes


def alive(spared: frozenset[int] = frozenset()) -> list[int]:
    """Return the pids of our live descendants, apart from `spared` and their own descendants."""
    return [pid for pid in descendants(os.getpid(), spared) if is_alive(pid)]


def job_pids() -> list[int]:
    """Return the pids of the job's live processes: our descendants, apart from our helpers.

    These are the processes that must be gone before the job has ended.
    """
    return alive(frozenset(helpers))


def send(pids: Iterable[int], number: int) -> None:
    """Send a signal to those of the pids that are our descendants now.

    The others are skipped, because a pid that the caller has remembered may have been reused.
    """
    ours = set(descendants(os.getpid()))
    for pid in pids:
        if pid not in ours:
            continue
        if number != signal.SIGKILL:  # `kill_all` sends SIGKILL repeatedly, and logs it once.
            debug_log.log("sending %s to pid %d", words.signal_name(number), pid)
        with suppress(OSError):
            os.kill(pid, number)


def send_to_main_thread(pid: int, number: int) -> None:
    """Send a signal to a descendant's first thread, or to the whole process without `tgkill`.

    It is used for the signal on which faulthandler dumps the stack of a rank that does not answer.
    """
    if hasattr(_LIBC, "tgkill") and pid in descendants(os.getpid()):
        _LIBC.tgkill(pid, pid, number)  # The first thread's id equals the pid.
    else:
        send([pid], number)


def kill_all(spared: frozenset[int] = frozenset(), reaps: bool = True) -> None:
    """Kill all our descendants, apart from `spared` and theirs, and block until they have gone.

    If some outlast the timeout, warn and return. A caller in a thread must pass `reaps=False`, and
    so leave the reaping to the event loop.
    """
    _cancel_srun_steps(spared)
    if targets := alive(spared):
        debug_log.log("sending SIGKILL to pids %s", targets)

    def kill_and_check() -> bool:
        """Send SIGKILL to whatever is left, and return whether nothing was."""
        remaining = alive(spared)
        send(remaining, signal.SIGKILL)
        if reaps:
            reap()
        return not remaining and not alive(spared)

    if set(alive(spared)) <= _slow_to_exit:
        kill_and_check()  # Do not wait, or warn, a second time for the same processes.
    elif not blocking.wait_for(kill_and_check, timings.KILLED_EXITS):
        survivors = alive(spared)
        _slow_to_exit.update(survivors)
        names = words.some(map(procfs.name_of, survivors))
        say(
            f"{names} did not exit at SIGKILL. It may still be freeing a lot of memory, or be "
            "stuck in a device driver or on a hung file system"
        )


def _cancel_srun_steps(spared: frozenset[int]) -> None:
    """Send SIGTERM to each srun below us, and give it time to cancel its step.

    If srun were killed outright, it would leave its step running on the other nodes.
    """
    sruns = [pid for pid in alive(spared) if procfs.stat(pid).name == "srun"]
    # Each srun has a child of the same name, which cancels the step if its parent is killed. So
    # only the parents get the signal.
    send([pid for pid in sruns if procfs.stat(pid).parent not in sruns], signal.SIGTERM)
    blocking.wait_for(lambda: not any(map(is_alive, sruns)), timings.SRUN_CANCELS)

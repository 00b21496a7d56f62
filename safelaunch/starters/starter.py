"""The base class of the starters, with the code that spawns the processes of one attempt.

An attempt is one start of the ranks, and run/job.py makes a new starter for each. The probe is the
code inside each rank that answers the supervisor over a Unix socket, which is opened here. The
endpoint is the address and port at which the ranks meet.
"""

from __future__ import annotations

import os
import socket
from contextlib import ExitStack

from ..base import procfs
from ..base.launch import Starts
from ..base.loop import Loop
from ..base.types import Environ
from ..plan import PROBE, PROBE_PID, Endpoint, Invocation, Request, Run
from ..process import children
from ..process.keyboard import pump_terminal
from ..process.logs import Logs

_STDIN, _STDOUT, _STDERR = 0, 1, 2
_LISTEN_BACKLOG = 4096


class Starter:
    """Starts the processes of one attempt, and holds what their watcher needs to take over."""

    run_id = ""  # set by `spawn`
    agent_endpoint = ""  # where our torchrun meets those of the other nodes; empty without torchrun

    def __init__(self, loop: Loop, request: Request) -> None:
        self.loop = loop
        self.request = request
        self.launch = request.plan.launch._replace(
            probed=not request.settings.no_probe,
            port_was_given=bool(request.settings.master_port or request.variable("MASTER_PORT")),
        )
        self.variables: Environ = request.environ  # the environment that the report shows
        self.started_at = loop.now()
        self.listener = socket.socket(socket.AF_UNIX)  # The probes connect to this.
        self.pids: list[int] = []  # of the processes that we have started, in order of rank
        self.logs = Logs(loop, request.settings.log_ranks, request.settings.show_ranks)
        self._resources = ExitStack()  # the descriptors that last as long as the attempt

    @staticmethod
    def find_endpoint(request: Request) -> Endpoint:
        """Return the endpoint to use if none has been negotiated with others. This blocks."""
        return Endpoint()

    @staticmethod
    def invocation(request: Request, run: Run) -> Invocation:
        """Return the command and each process's environment. --dry-run calls this too."""
        raise NotImplementedError

    async def start(self, run: Run) -> None:
        """Print any notes and start the processes. The main task calls this; it does not wait."""
        raise NotImplementedError

    async def spawn(self, invocation: Invocation, run: Run) -> None:
        """Listen for the probes, and start one process for each environment. This does not wait."""
        self.started_at = self.loop.now()
        self.listener.setblocking(False)
        if procfs.AVAILABLE:
            # We must listen first, because a probe that finds nobody listening does not try again.
            self.listener.bind("\0" + run.socket)
            self.listener.listen(_LISTEN_BACKLOG)
        self.logs.files.folder = run.folder
        self.run_id = run.id
        for rank, env in enumerate(invocation.envs, self.request.plan.first_rank):
            self._spawn_one(invocation.argv, env, rank)

    def _spawn_one(self, argv: list[str], env: dict[str, str], rank: int) -> None:
        """Start one process, with its standard streams and the options for its probe."""
        plan = self.request.plan
        is_our_launcher = plan.starts.is_our_launcher
        streams: dict[int, int] = {}  # the descriptors that replace its standard ones
        probe_options = ["terminal=1"] if os.isatty(_STDIN) else []
        if self._captures_output_of(rank):
            probe_options.append(f"routed_as={rank}")
            for fd in (_STDOUT, _STDERR):
                read_end, streams[fd] = os.pipe()
                self.logs.take(rank, fd, read_end)
        stdout_inode = os.fstat(streams.get(_STDOUT, _STDOUT)).st_ino
        stderr_inode = os.fstat(streams.get(_STDERR, _STDERR)).st_ino
        probe_options.append(f"streams={stdout_inode},{stderr_inode}")

        # Only our first process gets standard input. If we chose to start the ranks, only rank 0.
        if rank > plan.first_rank or (rank != 0 and plan.launch.ours):
            streams[_STDIN] = os.open(os.devnull, os.O_RDONLY)
        elif is_our_launcher and os.isatty(_STDIN):
            # srun and torchrun run in a process group of their own, which cannot read the terminal.
            streams[_STDIN] = pump_terminal(self.loop, self._resources)

        pid_variable = ""
        if PROBE in env and plan.starts is not Starts.SRUN:
            env[PROBE] = " ".join([env[PROBE], *probe_options])
            pid_variable = PROBE_PID
        self.pids.append(children.spawn(argv, env, streams, is_our_launcher, pid_variable))
        for fd in streams.values():
            os.close(fd)

    def _captures_output_of(self, rank: int) -> bool:
        """Return whether this process's output is to come to us through pipes.

        A launcher's output does not, because the probes of the ranks below it hand us their pipes.
        """
        starts = self.request.plan.starts
        is_launcher = starts.is_our_launcher or (
            self.launch.probed and starts is Starts.USERS_LAUNCHER
        )
        return self.logs.is_piped(rank) and not is_launcher

    def close(self) -> None:
        """Close the logs and the attempt's other descriptors. This may be called more than once."""
        self.logs.close()
        self._resources.close()

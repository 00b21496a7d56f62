"""What the three ways to start one attempt's ranks have in common."""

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


class Starter:
    run_id = ""
    agent_endpoint = ""  # where our torchrun meets the other nodes'

    def __init__(self, loop: Loop, request: Request) -> None:
        self.loop = loop
        self.request = request
        self.launch = request.plan.launch._replace(
            probed=not request.settings.no_probe,
            port_was_given=bool(request.settings.master_port or request.variable("MASTER_PORT")),
        )
        self.variables: Environ = request.environ  # for the report
        self.began = loop.now()
        self.listener = socket.socket(socket.AF_UNIX)  # for the probes
        self.pids: list[int] = []
        self.logs = Logs(loop, request.settings.log_ranks, request.settings.show_ranks)
        self._held = ExitStack()  # the descriptors that last as long as the attempt

    @staticmethod
    def find_endpoint(request: Request) -> Endpoint:
        """Where the ranks are to meet, if no other supervisor has a say. This blocks."""
        return Endpoint()

    @staticmethod
    def invocation(request: Request, run: Run) -> Invocation:
        raise NotImplementedError

    async def start(self, run: Run) -> None:
        raise NotImplementedError

    async def spawn(self, invocation: Invocation, run: Run) -> None:
        plan = self.request.plan
        self.began = self.loop.now()
        self.listener.setblocking(False)
        if procfs.AVAILABLE:  # A probe that finds nobody listening does not try again.
            self.listener.bind("\0" + run.socket)
            self.listener.listen(4096)
        self.logs.files.folder = run.folder
        self.run_id = run.id
        for number, env in enumerate(invocation.envs, plan.first_rank):
            given = {}
            config = ["terminal=1"] if os.isatty(0) else []
            # The ranks below a launcher hand us their own pipes, by their probes.
            is_a_launcher = plan.starts.is_our_launcher or (
                self.launch.probed and plan.starts is Starts.USERS_LAUNCHER
            )
            if self.logs.carries(number) and not is_a_launcher:
                config.append(f"routed_as={number}")
                for fd in (1, 2):
                    read_end, given[fd] = os.pipe()
                    self.logs.take(number, fd, read_end)
            out, err = (os.fstat(given.get(fd, fd)).st_ino for fd in (1, 2))
            config.append(f"streams={out},{err}")
            if number > plan.first_rank or (number and plan.launch.ours):
                given[0] = os.open(os.devnull, os.O_RDONLY)
            elif plan.starts.is_our_launcher and os.isatty(0):
                given[0] = pump_terminal(self.loop, self._held)
            pid_variable = ""
            if PROBE in env and plan.starts is not Starts.SRUN:
                env[PROBE] = " ".join([env[PROBE], *config])
                pid_variable = PROBE_PID
            pid = children.spawn(
                invocation.argv, env, given, plan.starts.is_our_launcher, pid_variable
            )
            self.pids.append(pid)
            for fd in given.values():
                os.close(fd)

    def close(self) -> None:
        self.logs.close()
        self._held.close()

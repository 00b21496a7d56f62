"""What the three ways to start one attempt's ranks have in common."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Mapping
from functools import partial

from ..base import console, procfs
from ..base.loop import Loop
from ..plan import Endpoint, Invocation, Request, Run
from ..process import children, streams


class Starter:
    is_launcher = False  # What it starts is no rank, and gets a process group of its own.
    agent_endpoint = ""  # where our torchrun meets the other nodes'

    def __init__(self, loop: Loop, request: Request) -> None:
        self.loop, self.request = loop, request
        self.launch = request.plan.launch._replace(
            probed=not request.settings.no_probe,
            port_was_given=bool(request.settings.master_port or request.variable("MASTER_PORT")),
        )
        self.variables: Mapping[str, str] = request.environ  # for the report
        self.began, self.listener = loop.now(), socket.socket(socket.AF_UNIX)  # for the probes
        self.pids: list[int] = []
        self._outputs: list[streams.Output] = []
        self._held = contextlib.ExitStack()  # the descriptors that last as long as the attempt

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
        plan, self.began = self.request.plan, self.loop.now()
        self.listener.setblocking(False)
        if procfs.AVAILABLE:  # A probe that finds nobody listening does not try again.
            self.listener.bind("\0" + run.socket)
            self.listener.listen(4096)
        for number, env in enumerate(invocation.envs, plan.first_rank):
            given = {}
            if self.request.settings.log_ranks and not self.is_launcher:
                log = await self.loop.in_thread(partial(streams.open_log, number, run.folder))
                if log is not None:
                    self._held.callback(os.close, log)
                for stream in (console.stdout, console.stderr):
                    self._outputs.append(output := streams.Output(self.loop, number, stream, log))
                    given[stream.fd] = output.write_end
            if number > plan.first_rank or (number and plan.launch.ours):
                given[0] = os.open(os.devnull, os.O_RDONLY)
            elif self.is_launcher and os.isatty(0):
                given[0] = streams.pump_terminal(self.loop, self._held)
            self.pids.append(children.spawn(invocation.argv, env, given, self.is_launcher))
            for fd in given.values():
                os.close(fd)

    def close(self) -> None:
        while self._outputs:
            self._outputs.pop(0).close()
        self._held.close()

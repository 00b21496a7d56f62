"""Our own srun starts a supervisor for each task. They start the ranks, and we lead them."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Mapping

from ..base import procfs, timings, wire
from ..base.console import say
from ..base.errors import Refusal
from ..base.loop import Loop
from ..link.link import Link
from ..link.negotiation import Negotiator
from ..model.evidence import LOST, Evidence, Launch, NodeState
from ..observe.probes import Probes
from ..plan import commands
from ..plan.request import Request
from ..plan.variables import LEADER, Endpoint, Run
from ..process import children
from ..process.signals import EVERYBODY, STOPPING, Arrival
from .starter import Invocation, Starter


class Srun(Starter):
    is_launcher = True

    def __init__(self, loop: Loop, request: Request, link: Link, probes: Probes) -> None:
        super().__init__(loop, request, link, probes)
        self._hub, self._began = link.lead(request.site.job), loop.now()
        # The socket's name tells this job's other launches of this one.
        self._mark, self._marks = (
            socket.socket(socket.AF_UNIX),
            f"safelaunch-step-{request.environ['SLURM_JOB_ID'][:20]}-",
        )
        self._mark.bind(f"\0{self._marks}{os.urandom(8).hex()}")
        self._had_company = self._has_company()

    def _has_company(self) -> bool:
        return len(procfs.abstract_sockets(self._marks)) > 1

    @staticmethod
    def find_endpoint(request: Request) -> Endpoint:
        return Endpoint()  # The supervisors below srun negotiate it.

    @staticmethod
    def invocation(request: Request, run: Run) -> Invocation:
        argv, env = commands.srun(request)
        env.update(SAFELAUNCH_RUN_ID=run.id, SAFELAUNCH_RESTART_COUNT=str(run.attempt))
        return Invocation(argv, [env])

    async def prepare(self, run: Run, stop: Callable[[], object]) -> tuple[Endpoint, str]:
        return Endpoint(), ""

    async def start(self, run: Run) -> Mapping[str, str]:
        self.loop.start(Negotiator(self._hub, run.id, self.request.plan.supervisors).run())
        invocation = self.invocation(self.request, run)
        invocation.envs[0][LEADER] = wire.encode(self._hub.invitation).decode().strip()
        await self.spawn(invocation)
        return self.request.environ

    async def look(self, deep: bool) -> NodeState:
        self.roster.probes.forget_the_dead(except_for=())
        return NodeState(code=self.code)

    def launched(self) -> Launch:
        """As our peers have found it, since --srun-args may have changed it."""
        if not (peer := next(iter(self._hub.peers.values()), None)):
            return self.launch
        theirs, start = peer.hello.launch, self._hub.start
        endpoint = f"{start.host}:{start.port}" if start else ""
        return self.launch._replace(world=theirs.world, nodes=theirs.nodes, endpoint=endpoint)

    async def forward(self, arrival: Arrival) -> bool:
        # srun turns SIGTERM into SIGKILL, so it gets a signal only for those that we cannot reach.
        enough = 1 if arrival.number in STOPPING else self.request.plan.supervisors
        if len(self.link.peers) >= enough:
            self._hub.signal(
                arrival.number, arrival.reached != EVERYBODY and not arrival.from_leader
            )
        elif arrival.reached != EVERYBODY:
            children.send([srun.top for srun in self.roster.live], arrival.number)
        return False

    def peers_are_done(self) -> bool:
        """Their last words may still be on their way when srun has exited."""
        long_ago = self.loop.now() - (self.roster.started[0].ended_at or 0) > timings.TICK
        return long_ago or not any(peer.channel.open for peer in self.link.peers)

    async def after_peers_have_ended(self, evidence: Evidence) -> None:
        await self.link.close()  # They exit at this, and then srun does; not if a node is lost.
        seconds = timings.TICK if evidence.having(LOST) else timings.SRUN_EXITS
        await self.loop.wait_for(lambda: self.code is not None, seconds)

    def retry(self, code: int) -> Request | None:
        request, launch = self.request, self.launch
        if code != commands.SRUN_FAILED or self._hub.peers:
            return None
        was_busy = self.loop.now() - self._began >= timings.SRUN_QUEUES  # All faults have one code.
        if was_busy and (self._had_company or self._has_company()) and not request.site.overlap:
            say("another safelaunch in this job holds its CPUs and GPUs; sharing them (--overlap)")
            return request._replace(site=request.site._replace(overlap=True))
        header = f"\n  #SBATCH --nodes={launch.nodes}\n  #SBATCH --ntasks-per-node={launch.devices}"
        if was_busy:
            raise Refusal(
                "another step holds this job's resources, so the ranks cannot start. Let it end, "
                f'share them with --srun-args "--overlap", or ask for more than:{header}'
            )
        raise Refusal(
            "srun could not start the ranks; its reason is above. Correct --srun-args, or ask for "
            f"what the step needs, which is at least:{header}"
        )

    async def close(self) -> None:
        self._mark.close()
        await super().close()

"""The supervisors that our own srun has started. They watch the ranks, and we lead them."""

from __future__ import annotations

import os
import re
import socket
from functools import partial

from ..base import blocking, timings
from ..base.console import say
from ..base.errors import Refusal
from ..base.iterables import first
from ..base.procfs import abstract_sockets
from ..base.words import duration
from ..link.link import Link
from ..link.messages import Signal
from ..model import LOST, Evidence, NodeState
from ..plan import Request, commands
from ..process import children
from ..process.children import STOPPING
from ..process.signals import EVERYBODY, Arrival
from ..sites import controller
from ..starters.starter import Starter
from .watcher import Watcher


class SrunWatcher(Watcher):
    def __init__(self, starter: Starter, link: Link) -> None:
        super().__init__(starter, link)
        assert link.hub
        self._hub = link.hub
        # The socket's name tells this job's other launches of this one.
        self._marks = f"safelaunch-step-{self.request.environ['SLURM_JOB_ID'][:20]}-"
        self._mark = socket.socket(socket.AF_UNIX)
        self._mark.bind(f"\0{self._marks}{os.urandom(8).hex()}")
        self._had_company = self._has_company()

    def _has_company(self) -> bool:
        return len(abstract_sockets(self._marks)) > 1

    async def look(self) -> NodeState:
        self.roster.probes.forget_the_dead(except_for=())
        if peer := first(self._hub.peers.values()):  # --srun-args may change the shape.
            theirs = peer.hello.launch
            self.launch = self.launch._replace(world=theirs.world, nodes=theirs.nodes)
        if start := self._hub.start:
            self.launch = self.launch._replace(endpoint=f"{start.host}:{start.port}")
        return NodeState(code=self.code)

    async def forward(self, arrival: Arrival) -> bool:
        # srun turns SIGTERM into SIGKILL, so it gets a signal only for those that we cannot reach.
        enough = 1 if arrival.number in STOPPING else self.request.plan.supervisors
        if len(self.link.peers) >= enough:
            only_we_got_it = arrival.reached != EVERYBODY and not arrival.from_leader
            self._hub.order(Signal(arrival.number, only_we_got_it, arrival.waits_for_saves))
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

    async def retry(self, code: int) -> Request | None:
        request, plan, took = self.request, self.request.plan, self.loop.now() - self.starter.began
        if code != commands.SRUN_FAILED or self._hub.peers:
            return None
        await self.loop.sleep(timings.TICK)
        # All of srun's faults have one code.
        if not await self.loop.in_thread(partial(controller.field, request.slurm_job, "State")):
            if not plan.queued_for:
                say("Slurm's controller does not answer; the ranks will start once it does")
            return request._replace(plan=plan._replace(queued_for=plan.queued_for or took))
        # srun counts whole seconds, so it may leave the queue up to one early.
        if took < timings.SRUN_QUEUES - 1 and not (plan.attempt or plan.queued_for):
            raise self._refusal(
                "srun could not start the ranks; its reason is above",
                "Correct --srun-args, or ask for what the step needs, which is at least",
            )
        if (self._had_company or self._has_company()) and not request.site.overlap:
            say("another safelaunch in this job holds its CPUs and GPUs; sharing them (--overlap)")
            return request._replace(site=request.site._replace(overlap=True))
        # After a restart, the holder may be our own last step, which is still freeing its GPUs.
        if not plan.attempt and await self.loop.in_thread(self._has_other_steps):
            raise self._refusal(
                "another step holds this job's resources",
                'Let it end, share them with --srun-args "--overlap", or ask for more than',
            )
        if plan.queued_for + took > timings.SRUN_RETRIES:
            waited = duration(plan.queued_for + took)
            fix = "see srun's reason above, and whether Slurm's controller answers (scontrol ping)"
            raise Refusal(f"srun has not started the ranks in {waited}", fix=fix)
        if not plan.queued_for:
            limit = duration(timings.SRUN_RETRIES)
            say(f"Slurm is slow to start the ranks; trying again for up to {limit}")
        return request._replace(
            plan=plan._replace(queued_for=plan.queued_for + took + timings.TICK)
        )

    def _has_other_steps(self) -> bool:
        environ = self.request.environ
        steps = blocking.ask("squeue", "-hs", "-o%i", "-j", environ["SLURM_JOB_ID"])
        running = re.findall(r"(?m)\.([0-9]+)$", steps)
        return any(step != environ.get("SLURM_STEP_ID") for step in running)

    def _refusal(self, problem: str, fix: str) -> Refusal:
        tasks = self.launch.devices or 1
        header = f"  #SBATCH --nodes={self.launch.nodes}\n  #SBATCH --ntasks-per-node={tasks}"
        return Refusal(f"{problem}. {fix}:\n{header}")

    async def close(self, has_succeeded: bool) -> None:
        self._mark.close()
        await super().close(has_succeeded)

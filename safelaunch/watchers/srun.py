"""The watcher for our own srun, which starts another supervisor as each Slurm task.

This supervisor has no ranks. The supervisors under srun are its peers: they watch the ranks and
report over the link, and this one, the leader, decides for the job. So signals go to the peers,
and not to srun. `Watcher` documents the shared methods.

The roster lists which of this supervisor's processes are ranks. The starter spawns the processes of
an attempt.
"""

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
    """Watches srun, passes signals on to the peers, and retries if srun cannot start them."""

    def __init__(self, starter: Starter, link: Link) -> None:
        super().__init__(starter, link)
        assert link.hub
        self._hub = link.hub
        # Each safelaunch that runs srun in this Slurm job binds a socket whose name begins alike.
        # Nothing connects to it. It lets those on one host see that they compete for resources.
        self._marker_prefix = f"safelaunch-step-{self.request.environ['SLURM_JOB_ID'][:20]}-"
        self._marker = socket.socket(socket.AF_UNIX)
        self._marker.bind(f"\0{self._marker_prefix}{os.urandom(8).hex()}")
        self._had_another_launch_at_start = self._has_another_launch()

    def _has_another_launch(self) -> bool:
        """Return whether another safelaunch on this host is running srun in the same Slurm job."""
        return len(abstract_sockets(self._marker_prefix)) > 1

    async def sample(self) -> NodeState:
        """Update `launch` from the link, and return srun's state. This does not wait."""
        self.probes.forget_disconnected(except_for=())
        if peer := first(self._hub.peers.values()):
            # --srun-args can change the numbers of ranks and nodes from those that we planned.
            actual = peer.hello.launch
            self.launch = self.launch._replace(world=actual.world, nodes=actual.nodes)
        if start := self._hub.start:
            self.launch = self.launch._replace(endpoint=f"{start.host}:{start.port}")
        return NodeState(code=self.code)

    async def forward(self, arrival: Arrival) -> bool:
        """Send a signal to the peers, or to srun if too few have linked. This does not wait.

        srun turns SIGTERM into SIGKILL, so it gets a signal only for ranks that we cannot reach.
        """
        peers_needed = 1 if arrival.number in STOPPING else self.request.plan.supervisors
        if len(self.link.peers) >= peers_needed:
            only_we_got_it = arrival.reached != EVERYBODY and not arrival.from_leader
            self._hub.broadcast(Signal(arrival.number, only_we_got_it, arrival.waits_for_saves))
        elif arrival.reached != EVERYBODY:
            children.send([srun.top for srun in self.roster.live], arrival.number)
        return False

    def peers_are_done(self) -> bool:
        """Return whether the peers have disconnected, or srun exited more than a tick ago.

        Their last messages may still be on their way when srun exits.
        """
        srun = self.roster.started[0]
        has_waited_enough = self.loop.now() - (srun.ended_at or 0) > timings.TICK
        return has_waited_enough or not any(peer.channel.open for peer in self.link.peers)

    async def after_peers_have_ended(self, evidence: Evidence) -> None:
        """Close the link, at which the peers exit, and wait for srun to exit after them.

        srun does not exit if a node is lost, so then the wait is short.
        """
        await self.link.close()
        seconds = timings.TICK if evidence.having(LOST) else timings.SRUN_EXITS
        await self.loop.wait_for(lambda: self.code is not None, seconds)

    async def retry(self, code: int) -> Request | None:
        """If srun has failed before any peer linked, find out why, and retry or raise `Refusal`.

        srun has one exit code for all of its errors, so the reason is inferred from how long it
        ran and from what Slurm says. This waits for a tick, and for Slurm's commands.
        """
        request = self.request
        plan = request.plan
        ran_for = self.loop.now() - self.starter.started_at
        if code != commands.SRUN_FAILED or self._hub.peers:
            return None
        await self.loop.sleep(timings.TICK)

        job_state = await self.loop.in_thread(partial(controller.field, request.slurm_job, "State"))
        if not job_state:
            if not plan.queued_for:
                say("Slurm's controller does not answer; the ranks will start once it does")
            return request._replace(plan=plan._replace(queued_for=plan.queued_for or ran_for))

        # srun counts whole seconds, so it may give up waiting in the queue up to one second early.
        failed_without_queueing = ran_for < timings.SRUN_QUEUES - 1
        if failed_without_queueing and not plan.attempt and not plan.queued_for:
            raise self._refusal_with_sbatch_lines(
                "srun could not start the ranks; its reason is above",
                "Correct --srun-args, or ask for what the step needs, which is at least",
            )

        has_competitor = self._had_another_launch_at_start or self._has_another_launch()
        if has_competitor and not request.site.overlap:
            say("another safelaunch is using this job's CPUs and GPUs, so the two will share them")
            return request._replace(site=request.site._replace(overlap=True))

        # After a restart, the other step may be our own last one, which is still freeing its GPUs.
        if not plan.attempt and await self.loop.in_thread(self._has_other_steps):
            raise self._refusal_with_sbatch_lines(
                "another srun step holds this job's resources",
                'Wait for it to end, or share the resources with --srun-args "--overlap". '
                "To run both side by side, ask Slurm for more than this launch needs",
            )
        return self._retry_while_slurm_is_slow(ran_for)

    def _retry_while_slurm_is_slow(self, ran_for: float) -> Request:
        """Return the request for one more try. Raise `Refusal` if the tries have taken too long."""
        plan = self.request.plan
        waited = plan.queued_for + ran_for
        if waited > timings.SRUN_RETRIES:
            fix = "see srun's reason above, and whether Slurm's controller answers (scontrol ping)"
            raise Refusal(f"srun has not started the ranks in {duration(waited)}", fix=fix)
        if not plan.queued_for:
            limit = duration(timings.SRUN_RETRIES)
            say(f"Slurm is slow to start the ranks; trying again for up to {limit}")
        return self.request._replace(plan=plan._replace(queued_for=waited + timings.TICK))

    def _has_other_steps(self) -> bool:
        """Return whether the job has a numbered step besides the one we are in. This blocks."""
        environ = self.request.environ
        listing = blocking.ask("squeue", "-hs", "-o%i", "-j", environ["SLURM_JOB_ID"])
        step_ids = re.findall(r"(?m)\.([0-9]+)$", listing)
        return any(step_id != environ.get("SLURM_STEP_ID") for step_id in step_ids)

    def _refusal_with_sbatch_lines(self, problem: str, fix: str) -> Refusal:
        """Return a refusal whose advice ends with the #SBATCH lines that this launch needs."""
        tasks = self.launch.devices or 1
        header = f"  #SBATCH --nodes={self.launch.nodes}\n  #SBATCH --ntasks-per-node={tasks}"
        return Refusal(f"{problem}. {fix}:\n{header}")

    async def close(self, has_succeeded: bool) -> None:
        self._marker.close()
        await super().close(has_succeeded)

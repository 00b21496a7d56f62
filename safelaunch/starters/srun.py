"""Starts srun, which runs another safelaunch supervisor as each Slurm task.

Those supervisors start the ranks, and link to this one. It is their leader: it decides for the job.
"""

from __future__ import annotations

from ..base.console import say
from ..plan import LEADER_VARIABLE, Invocation, Note, Request, Run, commands
from .starter import Starter

_GPUS_ARE_UNBOUND = Note(
    "each rank sees all of its node's GPUs, and must pick its own by LOCAL_RANK. If the script "
    "always takes the first, add --srun-args=--gpu-bind=per_task:1"
)


class Srun(Starter):
    """Runs one srun for the whole job."""

    @staticmethod
    def invocation(request: Request, run: Run) -> Invocation:
        argv, env = commands.srun(request)
        env.update(SAFELAUNCH_RUN_ID=run.id, SAFELAUNCH_RESTART_COUNT=str(run.attempt))
        notes = [_GPUS_ARE_UNBOUND] if commands.unbinds_gpus(request) else []
        return Invocation(argv, [env], notes)

    async def start(self, run: Run) -> None:
        invocation = self.invocation(self.request, run)
        invocation.envs[0][LEADER_VARIABLE] = run.invitation  # how the supervisors find us
        if not run.attempt:
            for note in invocation.notes:
                say(note.text)
        await self.spawn(invocation, run)

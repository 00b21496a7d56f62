"""Our own srun starts a supervisor for each task. They start the ranks, and we lead them."""

from __future__ import annotations

from ..base.console import say
from ..plan import LEADER_VARIABLE, Invocation, Note, Request, Run, commands
from .starter import Starter

_UNBOUND = Note(
    "each rank sees all of its node's GPUs, and is to pick its own by LOCAL_RANK. If the script "
    "always takes the first, add --srun-args=--gpu-bind=per_task:1"
)


class Srun(Starter):
    @staticmethod
    def invocation(request: Request, run: Run) -> Invocation:
        argv, env = commands.srun(request)
        env.update(SAFELAUNCH_RUN_ID=run.id, SAFELAUNCH_RESTART_COUNT=str(run.attempt))
        return Invocation(argv, [env], [_UNBOUND] if commands.unbinds_gpus(request) else [])

    async def start(self, run: Run) -> None:
        invocation = self.invocation(self.request, run)
        invocation.envs[0][LEADER_VARIABLE] = run.invitation
        for note in invocation.notes if not run.attempt else ():
            say(note.text)
        await self.spawn(invocation, run)

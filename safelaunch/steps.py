"""What it means when our srun could not create its step."""

from __future__ import annotations

import os
import socket

from .console import say
from .errors import Refusal
from .plan.commands import SRUN_BUSY, SRUN_FAILED
from .request import Request
from .supervise import procfs
from .supervise.post import Post


class Step:
    def __init__(self, request: Request) -> None:
        self._prefix = f"safelaunch-step-{request.environ['SLURM_JOB_ID'][:20]}-"
        self._mark = socket.socket(socket.AF_UNIX)  # tells the job's other launches of this one
        self._mark.bind(f"\0{self._prefix}{os.urandom(8).hex()}")
        self._has_company = self._others()

    def _others(self) -> bool:
        return len(procfs.abstract_sockets(self._prefix)) > 1

    def found_no_room(self, post: Post) -> bool:
        """Say whether to try again, sharing the resources; refuse if that cannot help."""
        code, request = post.group.code, post.request
        if post.team.has_had_members or code not in (SRUN_BUSY, SRUN_FAILED):
            return False
        if code == SRUN_BUSY and not request.site.overlap and (self._has_company or self._others()):
            say("another safelaunch in this job holds its CPUs and GPUs; sharing them (--overlap)")
            return True
        launch = request.plan.launch
        header = f"\n  #SBATCH --nodes={launch.nodes}\n  #SBATCH --ntasks-per-node={launch.devices}"
        if code == SRUN_BUSY:
            raise Refusal(
                "another step holds this job's resources, so the ranks cannot start. Let it end, "
                f'share them with --srun-args "--overlap", or ask for more than:{header}'
            )
        raise Refusal(
            "srun could not start the ranks; its reason is above. Correct --srun-args, or ask for "
            f"what the step needs, which is at least:{header}"
        )

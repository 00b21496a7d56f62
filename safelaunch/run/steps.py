"""What it means when our srun could not create its step."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable

from ..base import procfs
from ..base.console import say
from ..base.errors import Refusal
from ..plan.commands import SRUN_FAILED, SRUN_WAITS
from .post import Ending, Post


def in_a_step(post: Post, run_once: Callable[[Post], Ending]) -> Ending:
    request, began = post.request, post.loop.now()
    prefix = f"safelaunch-step-{request.environ['SLURM_JOB_ID'][:20]}-"
    with socket.socket(socket.AF_UNIX) as mark:  # tells this job's other launches of this one
        mark.bind(f"\0{prefix}{os.urandom(8).hex()}")
        had_company = len(procfs.abstract_sockets(prefix)) > 1
        ending = run_once(post)
        has_company = had_company or len(procfs.abstract_sockets(prefix)) > 1
    if ending.code != SRUN_FAILED or post.team.has_had_members:
        return ending
    was_busy = post.loop.now() - began >= SRUN_WAITS  # it gives one code for all its faults
    if was_busy and has_company and not request.site.overlap:
        say("another safelaunch in this job holds its CPUs and GPUs; sharing them (--overlap)")
        post.team.reopen()
        post.group.roster.slots.clear()
        sharing = request._replace(site=request.site._replace(overlap=True))
        return in_a_step(post._replace(request=sharing), run_once)
    launch = request.plan.launch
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

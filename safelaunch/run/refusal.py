"""Reports a job that safelaunch has refused to run, or whose guard or supervisor was killed.

Nobody may be watching such a job, so besides the message it gets a report and notifications, as
any other ending does. run/job.py calls this. The supervisor is the safelaunch process that watches
the ranks, and the guard is its parent.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial

from ..base.console import safe, say
from ..base.errors import Refusal
from ..base.loop import Loop
from ..config.cli import Arguments
from ..config.settings import load
from ..plan import LEADER_VARIABLE, Request, Run
from ..report import delivery, files, text
from ..report.notifier import deliver
from .recovery import Recovery

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


async def refuse(
    loop: Loop,
    refusal: Refusal,
    request: Request | None,
    arguments: Arguments,
    environ: dict[str, str],
    run: Run | None = None,
) -> int:
    """Print the refusal, write its report, send the notifications, and return the exit code.

    `request` is None if the refusal came before the launch was planned. `run` is given for a job
    that had started, which gets a report even without --run-dir. If the refusal blames some nodes,
    --requeue may requeue the job without them.

    This runs as the loop's main task, and waits for files, for Slurm and for the notifications.
    """
    settings = request.settings if request else None
    if not settings:
        with suppress(Refusal):  # The settings may be the very thing that was refused.
            settings = await loop.in_thread(
                partial(load, arguments.flags, environ, arguments.script)
            )
    folder = settings.run_dir if settings else arguments.run_dir(environ)
    is_first = _is_first_supervisor(environ)
    say(str(refusal))

    if run:
        folder = (folder or run.folder) if is_first else None
        if folder and not await loop.in_thread(
            partial(files.prepare_for_final_report, folder, run.started)
        ):
            return refusal.code  # The run has written its final report already.
    report = files.report_of_refusal(refusal, request.job_id if request else "")
    if folder:
        folder = await loop.in_thread(partial(files.write, folder, report, environ))
    if not settings or settings.dry_run or not is_first:
        return refusal.code

    screen = text.screen(report)
    report_path = os.path.abspath(f"{folder}/report.txt") if folder else ""
    notification = delivery.Notification(
        "ended", safe(text.headline(report)), screen, screen, report=report_path
    )
    if request and refusal.hosts:
        recovery = Recovery(loop)
        next_attempt = await recovery.avoid_nodes(request, refusal.hosts, down=(), restarts=False)
        if next_attempt.excluded:  # Delivering this notification also requeues the job.
            notification = notification._replace(
                event="restarted",
                comment="refused",
                slurm_job=request.slurm_job,
                excluded=next_attempt.excluded,
            )
    delivery.send(notification, settings.notify)
    await deliver(loop)
    return refusal.code


def _is_first_supervisor(environ: dict[str, str]) -> bool:
    """Return whether this is the one supervisor of the job that notifies the user.

    It goes by the variables alone, since a refused launch may have no plan.
    """
    if LEADER_VARIABLE in environ:  # Another safelaunch has started us through srun.
        return False
    return all(environ.get(name, "0") == "0" for name in _RANK_VARIABLES)

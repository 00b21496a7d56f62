"""A job that is refused, or whose supervisor is killed, may have nobody watching it either."""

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

_PLACES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


async def refuse(
    loop: Loop,
    refusal: Refusal,
    request: Request | None,
    arguments: Arguments,
    environ: dict[str, str],
    run: Run | None = None,
) -> int:
    """`run` is that of a job which had started, and so is owed a report even with no --run-dir."""
    settings = request and request.settings
    with suppress(Refusal):
        settings = settings or await loop.in_thread(
            partial(load, arguments.flags, environ, arguments.script)
        )
    folder = settings.run_dir if settings else arguments.run_dir(environ)
    is_first = LEADER_VARIABLE not in environ and all(
        environ.get(name, "0") == "0" for name in _PLACES
    )
    say(str(refusal))
    if run:
        folder = (folder or run.folder) if is_first else None
        if folder and not await loop.in_thread(partial(files.make_way, folder, run.started)):
            return refusal.code
    account = files.report_of_refusal(refusal, request.job_id if request else "")
    if folder:
        folder = await loop.in_thread(partial(files.write, folder, account, environ))
    if not settings or settings.dry_run or not is_first:
        return refusal.code
    screen = text.screen(account)
    report = os.path.abspath(f"{folder}/report.txt") if folder else ""
    notification = delivery.Notification(
        "ended", safe(text.headline(account)), screen, screen, report=report
    )
    if request and refusal.hosts:
        next_attempt = await Recovery(loop).around(request, refusal.hosts, (), may_go_on=False)
        if next_attempt.excluded:
            notification = notification._replace(
                event="restarted",
                comment="refused",
                slurm_job=request.slurm_job,
                excluded=next_attempt.excluded,
            )
    delivery.send(notification, settings.notify)
    await deliver(loop)
    return refusal.code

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
from ..plan import LEADER, Request, Run
from ..report import courier, files, text
from ..report.notifier import deliver
from .recovery import Recovery, Sequel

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
    settings, sequel = request and request.settings, Sequel()
    with suppress(Refusal):
        settings = settings or await loop.in_thread(
            partial(load, arguments.flags, environ, arguments.script)
        )
    folder = settings.run_dir if settings else arguments.run_dir(environ)
    is_first = LEADER not in environ and all(environ.get(name, "0") == "0" for name in _PLACES)
    say(str(refusal))
    if run:
        folder = (folder or run.folder) if is_first else None
        if folder and not await loop.in_thread(partial(files.make_way, folder, run.started)):
            return refusal.code
    account = files.account_of(refusal, request.job_id if request else "")
    if folder:
        folder = await loop.in_thread(partial(files.write, folder, account, environ))
    if not settings or settings.dry_run or not is_first:
        return refusal.code
    if request and refusal.hosts:
        sequel = await Recovery(loop).around(request, refusal.hosts, (), may_go_on=False)
    screen, event = text.screen(account), "restarted" if sequel.excluded else "ended"
    report = os.path.abspath(f"{folder}/report.txt") if folder else ""
    parcel = courier.Parcel(event, safe(text.headline(account)), screen, screen, report=report)
    parcels = [parcel._replace(recipient=each) for each in settings.notify]
    if request and sequel.excluded:
        parcels.append(
            courier.Parcel(summary="refused", slurm_job=request.slurm_job, excluded=sequel.excluded)
        )
    courier.send(parcels)
    await deliver(loop)
    return refusal.code

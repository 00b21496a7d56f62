"""A job that is refused may have nobody watching it either."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial

from ..base.errors import Refusal
from ..base.loop import Loop
from ..config.cli import Arguments
from ..config.settings import load
from ..plan import LEADER, Request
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
) -> int:
    settings, sequel = request and request.settings, Sequel()
    with suppress(Refusal):
        settings = settings or await loop.in_thread(partial(load, arguments.flags, environ))
    folder = settings.run_dir if settings else arguments.run_dir(environ)
    await loop.in_thread(partial(files.refuse, refusal, folder))
    is_first = LEADER not in environ and all(environ.get(name, "0") == "0" for name in _PLACES)
    if not settings or settings.dry_run or not is_first:
        return refusal.code
    if request and refusal.hosts:
        sequel = await Recovery(loop).around(request, refusal.hosts, (), may_go_on=False)
    if not settings.notify and not sequel.excluded:
        return refusal.code
    account = files.account_of(refusal)
    screen, event = text.screen(account), "restarted" if sequel.excluded else "ended"
    report = os.path.abspath(f"{folder}/report.txt") if folder else ""
    parcel = courier.Parcel("", event, text.headline(account), screen, screen, report=report)
    parcels = [parcel._replace(recipient=each) for each in settings.notify]
    if request and sequel.excluded:
        parcels.append(parcel._replace(slurm_job=request.slurm_job, excluded=sequel.excluded))
    courier.send(parcels)
    await deliver(loop)
    return refusal.code

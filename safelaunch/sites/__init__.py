"""Variables to a `Site`. The innermost launcher wins, since the outer ones' variables leak in."""

from __future__ import annotations

from functools import partial

from ..base.iterables import first
from ..base.types import Environ
from . import slurm, table
from .machine import Machine
from .site import TASK, Site


def detect(environ: Environ, machine: Machine) -> Site:
    def in_slurm(environ: Environ) -> Site | None:
        """SkyPilot runs us on each node in a step, of which it has unset the variables."""
        site = slurm.detect(environ, machine)
        return None if site and site.kind != TASK and "SKYPILOT_NODE_RANK" in environ else site

    rows = (
        *table.LAUNCHERS,
        in_slurm,
        table.kubeflow,
        table.sagemaker,
        table.skypilot,
        table.by_hand,
        table.unknown_launcher,
        partial(table.batch_shell, machine=machine),
        table.one_cloud_host,
    )
    site = first(row(environ) for row in rows) or Site()
    if site.kind == TASK and not site.job:
        name = machine.hydra or (machine.starter if site.nodes == 1 else "")
        return site._replace(job=name and f"{site.name} {name}")
    return site

"""Variables to a `Site`. The innermost launcher wins, since the outer ones' variables leak in."""

from __future__ import annotations

from functools import partial

from . import slurm, table
from .machine import Machine
from .site import TASK, Environ, Site


def detect(environ: Environ, machine: Machine) -> Site:
    def in_slurm(environ: Environ) -> Site | None:
        """SkyPilot runs us on each node in a step, of which it has unset the variables."""
        site = slurm.detect(environ, machine)
        return None if site and site.kind != TASK and "SKYPILOT_NODE_RANK" in environ else site

    in_batch = partial(table.batch_shell, machine=machine)
    clouds = (table.kubeflow, table.sagemaker, table.skypilot)
    rest = (table.by_hand, table.unknown_launcher, in_batch, table.one_cloud_host)
    rows = (*table.LAUNCHERS, in_slurm, *clouds, *rest)
    site = next(filter(None, (row(environ) for row in rows)), Site())
    if site.kind == TASK and not site.job:
        name = machine.hydra or (machine.starter if site.nodes == 1 else "")
        return site._replace(job=name and f"{site.name} {name}")
    return site

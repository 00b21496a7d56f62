"""Detects where safelaunch runs: on a plain machine, in a scheduler's job, or under a launcher.

`detect` turns environment variables into a `Site`, from which `plan/` decides what to start.
"""

from __future__ import annotations

from functools import partial

from ..base.iterables import first
from ..base.types import Environ
from . import slurm, table
from .machine import Machine
from .site import TASK, Site


def detect(environ: Environ, machine: Machine) -> Site:
    """Return the site that the variables describe, or a plain machine if they describe none.

    The detectors are tried from the innermost launcher outwards, and the first match wins, because
    a process also inherits the variables of the launchers and schedulers further out.
    """
    detectors = (
        *table.LAUNCHERS,
        partial(_slurm_unless_skypilot, machine=machine),
        table.kubeflow,
        table.sagemaker,
        table.skypilot,
        table.from_rank_variables,
        table.unknown_launcher,
        partial(table.batch_shell, machine=machine),
        table.one_cloud_host,
    )
    site = first(detector(environ) for detector in detectors) or Site()
    if site.kind == TASK and not site.job:
        # No variable identifies this launch, so the processes above us have to.
        launch = machine.hydra or (machine.starter if site.nodes == 1 else "")
        if launch:
            return site._replace(job=f"{site.name} {launch}")
    return site


def _slurm_unless_skypilot(environ: Environ, machine: Machine) -> Site | None:
    """Return the Slurm site, unless SkyPilot has started us inside the Slurm job.

    SkyPilot runs us on each node in a Slurm step, but unsets the step's variables. Each node would
    then look like a batch shell that has yet to start its tasks.
    """
    site = slurm.detect(environ, machine)
    if site and site.kind != TASK and "SKYPILOT_NODE_RANK" in environ:
        return None
    return site

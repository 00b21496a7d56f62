"""Variables to a `Site`. The innermost launcher wins, since the outer ones' variables leak in."""

from functools import partial

from . import slurm, table
from .machine import Machine
from .site import Environ, Site


def detect(environ: Environ, machine: Machine) -> Site:
    in_slurm = partial(slurm.detect, machine=machine)
    in_batch = partial(table.batch_shell, machine=machine)
    clouds = (table.kubeflow, table.sagemaker, table.skypilot)
    rows = (*table.LAUNCHERS, in_slurm, *clouds, table.by_hand, in_batch)
    return next(filter(None, (row(environ) for row in rows)), Site())

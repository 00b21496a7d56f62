"""Variables to a `Site`. The innermost launcher wins, since the outer ones' variables leak in."""

from __future__ import annotations

from . import slurm, table
from .machine import Machine
from .site import Environ, Site


def detect(environ: Environ, machine: Machine) -> Site:
    for launcher in table.LAUNCHERS:
        if site := launcher(environ):
            return site
    return (
        slurm.detect(environ, machine)
        or table.kubeflow(environ)
        or table.sagemaker(environ)
        or table.skypilot(environ)
        or table.by_hand(environ)
        or table.batch_shell(environ, machine)
        or Site()
    )

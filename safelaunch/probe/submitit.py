"""submitit, which Hydra uses to reach Slurm: its tasks run under safelaunch too."""

from __future__ import annotations

import os
import sys

from . import connection, imports
from .hints import Any


def install(launcher: str) -> None:
    """`launcher` is safelaunch's command, with zeros between its words, in hexadecimal."""

    def construct(original: Any, executor: Any, /, *args: Any, **kwargs: Any) -> None:
        original(executor, *args, **kwargs)
        shlex = sys.modules["shlex"]
        if getattr(executor, "python", "") == shlex.quote(sys.executable):  # The user chose none.
            words = os.fsdecode(bytes.fromhex(launcher)).split("\0")
            executor.python = shlex.join([*words, sys.executable])
        # To wait for those jobs is no stall.
        connection.tell({"kind": "submits_jobs"}, standing=True)

    imports.patch("submitit.helpers", "TorchDistributedEnvironment.export", _export_ranks)
    if launcher:
        imports.patch("submitit.slurm.slurm", "SlurmExecutor.__init__", construct)


def _export_ranks(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """This helper refuses to set the rank variables if anybody else has."""
    return original(self, *args[:1], **{**kwargs, "overwrite": True})

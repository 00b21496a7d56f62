"""Make the Slurm jobs that a script submits through submitit run under safelaunch too.

Hydra uses submitit to reach Slurm. One patch acts in the script that submits the jobs, and the
other in the submitted tasks.
"""

from __future__ import annotations

import os
import sys

from . import connection, imports
from .hints import Any


def install(encoded_command: str) -> None:
    """Patch submitit when it is imported.

    `encoded_command` is the safelaunch command for the submitted jobs, in hexadecimal, with NUL
    bytes between its words. If it is empty, the jobs are submitted unchanged.
    """

    def construct_executor(original: Any, executor: Any, /, *args: Any, **kwargs: Any) -> None:
        """Wrap `SlurmExecutor.__init__`, to put safelaunch before the Python that its jobs run."""
        original(executor, *args, **kwargs)
        shlex = sys.modules["shlex"]  # submitit has imported it.
        uses_default_python = getattr(executor, "python", "") == shlex.quote(sys.executable)
        if uses_default_python:
            words = os.fsdecode(bytes.fromhex(encoded_command)).split("\0")
            executor.python = shlex.join([*words, sys.executable])
        # The script may now wait for its jobs for a long time, which must not count as a stall.
        connection.send_message({"kind": "submits_jobs"}, resend=True)

    imports.patch("submitit.helpers", "TorchDistributedEnvironment.export", _export_with_overwrite)
    if encoded_command:
        imports.patch("submitit.slurm.slurm", "SlurmExecutor.__init__", construct_executor)


def _export_with_overwrite(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap `TorchDistributedEnvironment.export`, to call it with `overwrite=True`.

    It otherwise refuses to set RANK and the like, because safelaunch has set them already.
    """
    # A second positional argument would be `overwrite` itself, so it is dropped.
    return original(self, *args[:1], **{**kwargs, "overwrite": True})

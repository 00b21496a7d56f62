"""Warn when a wrapper script overwrites PYTHONPATH, which takes the probe out of the ranks.

The probe is safelaunch's code inside each rank. Python loads it through an entry of PYTHONPATH, and
without it we see neither a rank's stack nor its collectives.

The roster lists which of this supervisor's processes are ranks.
"""

from __future__ import annotations

import os

from ..base import procfs, timings
from ..base.console import say
from ..process.children import job_pids
from .roster import Roster

_BOOT_FOLDER = "/safelaunch/probe/boot"  # how the probe's entry of PYTHONPATH ends


class LostProbes:
    """Looks for a process that runs torch without the probe, until some rank has joined a group."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.is_lost = False  # Such a process has been found, and the user has been warned.

    async def check(self) -> None:
        """Warn once if there is such a process. The watcher calls this after each sample."""
        roster = self._roster
        if self.is_lost or any(probe.join for probe in roster.probes.by_pid.values()):
            return
        # If every rank runs torch with its probe, a process without one is only a helper, and may
        # well have been given a PYTHONPATH of its own.
        if all(rank.probe and rank.probe.answer.has_torch for rank in roster.live):
            return
        pid = await roster.loop.within(timings.FILE_ANSWERS, _find_torch_without_probe)
        if pid:
            self.is_lost = True
            say(
                f"warning: PYTHONPATH was overwritten for {procfs.describe_command(pid)}, so "
                "safelaunch cannot see its lines or its collectives, or give a Lightning Trainer "
                "the launched number of devices. In the script that sets it, keep the old "
                "value: export PYTHONPATH=/your/folder:$PYTHONPATH"
            )


def _find_torch_without_probe() -> int:
    """Return the pid of a process of the job that runs torch without the probe, or 0."""
    for pid in job_pids():
        folders = procfs.environ(pid).get("PYTHONPATH", "").split(os.pathsep)
        if not any(folder.endswith(_BOOT_FOLDER) for folder in folders) and _runs_torch(pid):
            return pid
    return 0


def _runs_torch(pid: int) -> bool:
    return b"/libtorch_python.so" in procfs.read(f"/proc/{pid}/maps")

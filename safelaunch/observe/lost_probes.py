"""Notice when a wrapper script overwrites PYTHONPATH, which takes the probe out of the ranks."""

from __future__ import annotations

import os

from ..base import procfs, timings
from ..base.console import say
from ..process.children import of_the_job
from .roster import Roster

_BOOT_FOLDER = "/safelaunch/probe/boot"  # how its entry of PYTHONPATH ends


class LostProbes:
    """Looks for a process that runs torch without the probe, until some rank has joined a group."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.is_lost = False

    async def check(self) -> None:
        """Warn once if there is such a process."""
        probes = self._roster.probes
        if self.is_lost or any(probe.join for probe in probes.by_pid.values()):
            return
        # A helper of a script that has its probe may well get a PYTHONPATH of its own.
        if all(rank.probe and rank.probe.answer.has_torch for rank in self._roster.live):
            return
        pid = await probes.loop.within(timings.FILE_ANSWERS, self._find)
        if pid:
            self.is_lost = True
            say(
                f"warning: PYTHONPATH was overwritten for {procfs.command_of(pid)}, so safelaunch "
                "cannot see its lines or its collectives, or give a Lightning Trainer the launched "
                "number of devices. In the script that sets it, keep the old "
                "value: export PYTHONPATH=/your/folder:$PYTHONPATH"
            )

    def _find(self) -> int:
        """Return the pid of such a process, or 0."""
        for pid in of_the_job():
            folders = procfs.environ(pid).get("PYTHONPATH", "").split(os.pathsep)
            if not any(folder.endswith(_BOOT_FOLDER) for folder in folders) and _runs_torch(pid):
                return pid
        return 0


def _runs_torch(pid: int) -> bool:
    return b"/libtorch_python.so" in procfs.read(f"/proc/{pid}/maps")

"""Whether a job that has failed or stalled is worth starting again."""

from __future__ import annotations

import os
import re
import time

from ..base.console import say
from ..base.timeouts import within
from ..model.verdict import Verdict
from ..plan.commands import SRUN_FAILED, is_elastic
from ..plan.request import Request
from ..plan.variables import LEADER
from ..sites.site import TASK

_CHECKPOINT = r"(?i)\.(ckpt|pth?|safetensors|distcp|bin|pkl|npz)$|checkpoint|ckpt|state|step"
_MOST_FOLDERS = 2000
_IGNORED = "--restarts is ignored: another launcher started these copies; leave that one out"


class Restarts:
    def __init__(self, request: Request) -> None:
        self.attempt = 0
        wrapped = request.site.kind == TASK and LEADER not in request.environ
        asked = request.settings.restarts
        # Under an elastic torchrun they are torchrun's; under our srun, the outer safelaunch's.
        ours = request.site.kind != TASK and not is_elastic(request.environ, request.settings)
        alone = wrapped and request.plan.copies == 1 and not request.site.owns_rendezvous
        self._most = asked if ours or alone else 0
        self.notes = [_IGNORED] * bool(wrapped and asked and not self._most)
        self._began = time.time()
        self._last: tuple[object, int] | None = None

    def allows(self, verdict: Verdict, collectives: int) -> bool:
        if self.attempt >= self._most or verdict.outcome not in ("failed", "stalled"):
            return False
        if not verdict.cause and verdict.exit_code == SRUN_FAILED:
            return False
        fault = verdict.cause, verdict.where and verdict.where[:2], verdict.exit_code
        last, self._last = self._last, (fault, collectives)
        # A run that resumes counts its collectives from zero, so a checkpoint shows progress too.
        if last and last[0] == fault and collectives <= last[1] and not within(3, self._saved):
            say("not restarting: the same fault at the same line, and no progress since")
            return False
        return True

    def _saved(self) -> bool:
        for _, (folder, inner, files) in zip(range(_MOST_FOLDERS), os.walk(".")):
            inner[:] = [name for name in inner if name[0] != "." and name != "site-packages"]
            paths = (os.path.join(folder, name) for name in files if re.search(_CHECKPOINT, name))
            if any(os.lstat(path).st_mtime > self._began for path in paths):
                return True
        return False

    def begin_next(self, speaks: bool) -> None:
        self.attempt, self._began = self.attempt + 1, time.time()
        if speaks:
            say(f"starting the ranks again (restart {self.attempt} of {self._most})")

"""The attempts so far, for `plan/restarts.py` to decide on."""

from __future__ import annotations

import contextlib
import os
import re
import time
from typing import NamedTuple

from ..base import timings
from ..base.console import say
from ..base.loop import Loop
from ..model.evidence import Evidence
from ..model.verdict import Verdict
from ..plan import restarts
from ..plan.plan import Plan

_CHECKPOINT = r"(?i)\.(ckpt|pth?|safetensors|distcp|bin|pkl|npz)$|checkpoint|ckpt|state|step"
_MOST_FOLDERS = 2000


class Ending(NamedTuple):
    code: int
    verdict: Verdict | None = None  # None leaves the report to another supervisor
    evidence: Evidence = Evidence(0, ())
    again: bool = False


class Attempts:
    def __init__(self, loop: Loop, plan: Plan) -> None:
        self.loop, self.plan = loop, plan
        self._history: list[restarts.Attempt] = []
        self._began = time.time()

    async def add(self, verdict: Verdict, collectives: int) -> bool:
        """Says whether another is to follow."""
        history = self._history
        history.append(restarts.Attempt(verdict, collectives))
        if restarts.may_restart(self.plan, verdict) and restarts.is_futile(history):
            if await self.loop.within(timings.CHECKPOINT_SEARCH, self._has_saved):
                history[-1] = history[-1]._replace(saved=True)
            else:
                say("not restarting: the same fault at the same line, and no progress since")
        return restarts.replan(self.plan, history) is not None

    def begin_next(self) -> Plan:
        # A follower has no verdicts of its own, and starts again because its leader says so.
        replanned = restarts.replan(self.plan, self._history) if self._history else None
        self.plan = replanned or self.plan._replace(attempt=self.plan.attempt + 1)
        self._began = time.time()
        return self.plan

    def _has_saved(self) -> bool:
        with contextlib.suppress(OSError):
            for _, (folder, inner, files) in zip(range(_MOST_FOLDERS), os.walk(".")):
                inner[:] = [name for name in inner if name[0] != "." and name != "site-packages"]
                paths = (os.path.join(folder, n) for n in files if re.search(_CHECKPOINT, n))
                if any(os.lstat(path).st_mtime > self._began for path in paths):
                    return True
        return False

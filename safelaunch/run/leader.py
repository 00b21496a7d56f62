"""The part of a supervisor that puts the evidence to the judge, and acts on what it decides."""

from __future__ import annotations

import contextlib
import os
import re
import time
from typing import NamedTuple

from ..base import timings
from ..base.console import say
from ..judge import outcomes, timeouts
from ..judge.judge import Judge, Limits, reconsider
from ..model import DEBUGGER, END, LOST, NOTE, RECOVERED, WARN, Decision, Evidence, Verdict
from ..plan import Plan
from ..plan.restarts import Attempt, is_futile, may_restart, replan
from ..process.signals import Signals
from ..report.remarks import remark_on
from ..report.reporter import Event, Reporter
from .cluster import ClusterView

_CHECKPOINT = r"(?i)\.(ckpt|pth?|safetensors|distcp|bin|pkl|npz)$|checkpoint|ckpt|state|step"
_MOST_FOLDERS = 2000


class Ending(NamedTuple):
    code: int
    verdict: Verdict | None = None  # None leaves the report to another supervisor
    evidence: Evidence = Evidence(0, ())
    next_plan: Plan | None = None


class Leader:
    def __init__(
        self, view: ClusterView, signals: Signals, reporter: Reporter, history: list[Attempt]
    ) -> None:
        self.view, self.signals, self.reporter, self.history = view, signals, reporter, history
        self.starter, settings = view.starter, view.starter.request.settings
        self.plan, self.grace, self._began = view.starter.request.plan, settings.grace, time.time()
        kill, was_set = settings.on_stall == "kill", "stall-timeout" in settings.given
        limits = settings.stall_timeout, settings.progress_timeout
        self.judge = Judge(Limits(*limits, kill, was_set, step=settings.step_timeout))
        self._watched_from = view.loop.now()
        self._interruption: outcomes.Interruption | None = None

    @property
    def interval(self) -> float:
        if self.judge.failed_at is not None:
            return timings.FAILURE_TICK
        if self.judge.may_doze and not self.signals.stopping and not self.view.link.uplink:
            return timings.DOZING_TICK
        return timings.HURRIED_TICK if self.judge.attention.hurry else timings.TICK

    async def step(self) -> Ending | None:
        view, signals, evidence = self.view, self.signals, self.view.evidence()
        remark_on(evidence, evidence.now - self._watched_from)
        number = next((peer.node.stopping for peer in view.peers if peer.node.stopping), 0)
        if number and not signals.stopping and not evidence.having(DEBUGGER):
            signals.from_leader(number)  # A signal to one supervisor is meant for all.
        if signals.stopping:
            return await self._wind_down(evidence)
        self._interruption = None
        if decision := self.judge.consider(evidence):
            if decision.action == END:
                return await self._end(decision.verdict, evidence)
            await self._remark(decision, evidence)
        is_settling = self.judge.failed_at is not None and evidence.live
        if view.own.code is None or is_settling or not self.starter.peers_are_done():
            return None
        if not view.own.code and (view.link.uplink or self.starter.vouches_for_peers):
            evidence = evidence._replace(ranks=tuple(r for r in evidence.ranks if r.state != LOST))
        verdict = outcomes.finished(view.own.code, evidence)
        if verdict.exit_code:
            return await self._end(verdict, evidence)
        remark_on(evidence, evidence.now - self._watched_from, has_succeeded=True)
        return Ending(0, verdict, evidence)

    async def _wind_down(self, evidence: Evidence) -> Ending | None:
        view, signals = self.view, self.signals
        if not signals.undecided and not view.own.ranks and evidence.having(DEBUGGER):
            signals.forgive_interrupt()  # We have no rank, and that rank's own supervisor has.
        if signals.undecided or not signals.stopping:
            return None
        if not self._interruption:
            self._interruption = outcomes.Interruption(signals.stopping, self.grace, evidence.now)
        over = view.own.code is not None and all(peer.is_done for peer in view.peers)
        over |= self.starter.may_outlast_its_ranks and not evidence.live
        busy = any(state.busy for state in view.states)
        verdict = self._interruption.consider(evidence, busy, over, signals.insists)
        return await self._end(verdict, evidence) if verdict else None

    async def _remark(self, decision: Decision, evidence: Evidence) -> None:
        if decision.action != RECOVERED:
            evidence = await self.view.describe(decision.verdict.culprits)
        if decision.action in (NOTE, WARN):
            decision = decision._replace(verdict=reconsider(decision.verdict, evidence))
        await self.reporter.publish(Event(decision, evidence, leads=not self.view.link.uplink))

    async def _end(self, verdict: Verdict, evidence: Evidence) -> Ending:
        if verdict.outcome == "stalled" or verdict.timed_out:
            evidence = await self.view.describe(verdict.culprits, ending=True)
            verdict = reconsider(verdict, evidence)
            evidence = timeouts.where_they_waited(evidence, verdict)
        verdict = outcomes.with_parents_code(verdict, evidence, self.starter.parents_code)
        plan = await self._replan(Attempt(verdict, max(s.collectives for s in self.view.states)))
        await self.view.end(verdict.exit_code, outcomes.patience(verdict), self.grace, bool(plan))
        return Ending(verdict.exit_code, verdict, evidence, plan)

    async def _replan(self, attempt: Attempt) -> Plan | None:
        self.history.append(attempt)
        # The search for a checkpoint is slow, so it is made only where it can decide the matter.
        if may_restart(self.plan, attempt.verdict) and is_futile(self.history):
            if await self.view.loop.within(timings.CHECKPOINT_SEARCH, self._has_saved):
                self.history[-1] = attempt._replace(saved=True)
            else:
                say("not restarting: the same fault at the same line, and no progress since")
        return replan(self.plan, self.history)

    def _has_saved(self) -> bool:
        with contextlib.suppress(OSError):
            for _, (folder, inner, files) in zip(range(_MOST_FOLDERS), os.walk(".")):
                inner[:] = [name for name in inner if name[0] != "." and name != "site-packages"]
                paths = (os.path.join(folder, n) for n in files if re.search(_CHECKPOINT, n))
                if any(os.lstat(path).st_mtime > self._began for path in paths):
                    return True
        return False

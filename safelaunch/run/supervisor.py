"""One attempt at a job: start the ranks, and watch them in whichever role falls to us."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from .. import starters
from ..base import procfs, timings
from ..base.console import report_internal_error
from ..base.loop import Loop
from ..judge import outcomes
from ..judge.fate import Role
from ..link.link import Link
from ..model.evidence import Evidence
from ..observe.probes import Probes, Visitors
from ..plan.request import Request
from ..plan.variables import LEADER, Run
from ..process.signals import Arrival, Signals
from ..report.reporter import Reporter
from .attempts import Attempts, Ending
from .cluster import ClusterView
from .leader import Leader


class Supervisor:
    def __init__(
        self, loop: Loop, request: Request, signals: Signals, reporter: Reporter, attempts: Attempts
    ) -> None:
        self.loop, self.request, self.signals, self.reporter = loop, request, signals, reporter
        self.link, self.visitors = Link(loop, request, signals.from_leader), Visitors()
        self.probes = Probes(loop, self.visitors)
        self.starter = starters.starter_for(request.plan)(loop, request, self.link, self.probes)
        self.view = ClusterView(loop, request, self.starter, self.link)
        self.leader = Leader(self.view, request.settings, signals, reporter, attempts)
        signals.on_child = self.starter.reap

    async def run(self, env_fixes: Mapping[str, str]) -> Ending:
        run = await self._prepare(env_fixes)
        await self.loop.sleep(0)  # A signal may be waiting.
        if self.signals.stopping:
            return Ending(128 + self.signals.stopping)
        self.reporter.files.variables = await self.starter.start(run)
        try:
            with self.loop.beside(self.signals.relay(self._pass_on)):
                if ending := await self._watch():
                    return ending
        except Exception as error:
            consequence = "from now on it only waits for the job and forwards signals"
            report_internal_error(error, consequence)
        with self.loop.beside(self.signals.relay(self._pass_on_somehow)):
            return await self._only_wait()

    async def _prepare(self, env_fixes: Mapping[str, str]) -> Run:
        request, reporter = self.request, self.reporter
        run = Run(reporter.files.name, request.plan.attempt, self.probes.name, env_fixes=env_fixes)
        if LEADER in request.environ:  # The restarts are then the leader's to count.
            run = run._replace(attempt=int(request.environ["SAFELAUNCH_RESTART_COUNT"]))
        endpoint, leaders_id = await self.starter.prepare(run, lambda: self.signals.stopping)
        reporter.adopt(leaders_id)
        self.visitors.identity.update(
            run=reporter.run_id, pid=os.getppid(), command=request.command.typed
        )
        logs = reporter.files.folder if request.settings.log_ranks else ""
        return run._replace(id=reporter.run_id, endpoint=endpoint, logs=logs)

    async def _watch(self) -> Ending | None:
        """Gives None if the leader's own code has failed."""
        self.view.begin()
        while True:
            await self.loop.tick(self._interval())
            await self._look()
            role, uplink, ending = self.view.update_role(), self.link.uplink, None
            if role is Role.DEGRADED:
                return None
            if role is Role.FOLLOWER:
                ending = await self._follow()
            elif role is not Role.DIALLING:
                ending = await self._judge()
                if ending and uplink:
                    await self._look()
                    await uplink.leave()
            if ending:
                return ending

    def _interval(self) -> float:
        if (uplink := self.link.uplink) and uplink.is_linked:
            return timings.HURRIED_TICK if uplink.watch.hurry else timings.TICK
        return self.leader.interval

    async def _look(self) -> None:
        view, uplink = self.view, self.link.uplink
        if uplink and uplink.describe:
            from . import follower

            view.own = await follower.describe(uplink, self.starter, view.own)
            return
        state = await self.starter.look(
            self.leader.judge.attention.deep or bool(uplink and uplink.watch.deep)
        )
        view.own = state._replace(stopping=self.signals.stopping)
        if self.link.uplink:  # The look may have opened another.
            self.link.uplink.report(view.own, self.request.machine.host)

    async def _follow(self) -> Ending | None:
        from . import follower

        assert self.link.uplink
        if self.visitors.waiting and (reply := self.link.uplink.status()):
            self.visitors.answer(reply)
        return await follower.obey(self.link.uplink, self.starter, self.view.own)

    async def _judge(self) -> Ending | None:
        if hub := self.link.hub:
            hub.watch(*self.leader.judge.attention, self.view.shares_fate)
        if self.visitors.waiting or (hub and hub.askers):
            from ..report.live import status

            reply = status(self.reporter.run_id, await self.view.describe())
            self.visitors.answer(reply)
            if hub:
                hub.answer(reply)
        return await self.leader.step()

    async def _pass_on(self, arrival: Arrival) -> None:
        if await self.starter.forward(arrival):
            self.signals.forgive_interrupt()

    async def _pass_on_somehow(self, arrival: Arrival) -> None:
        try:
            await self._pass_on(arrival)
        except Exception:
            for started in self.starter.roster.started:
                if started.ended_at is None:
                    os.kill(started.top, arrival.number)

    async def _only_wait(self) -> Ending:
        """The role of DEGRADED. Any part may be the broken one, so none is trusted not to raise."""
        started, found = self.starter.roster.started, self.starter.roster.found
        with contextlib.suppress(Exception):  # The others must not take our silence for a fault.
            if end := self.link.hub or self.link.uplink:
                end.degrade()
        with contextlib.suppress(Exception):
            self.probes.close()
        while any(each.ended_at is None for each in started) or any(map(procfs.is_alive, found)):
            with contextlib.suppress(Exception):
                await self.loop.sleep(timings.FAILURE_TICK)
        code = outcomes.first_failure((each.ended_at or 0, each.code or 0) for each in started)
        verdict = outcomes.finished(code, Evidence(0, ()), self.signals.stopping)
        return Ending(verdict.exit_code, verdict)

"""Watching one attempt's ranks, in whichever role falls to this supervisor."""

from __future__ import annotations

import os
import random
from contextlib import suppress

from ..base import console, debug_log, redact, timings
from ..base.console import say
from ..base.debug_log import report_internal_error
from ..base.launch import StartedBy, Starts
from ..base.procfs import is_alive
from ..judge import outcomes
from ..link.messages import Degraded, Profiles, Watch
from ..link.uplink import Uplink
from ..model import END, GONE, RESTART, Evidence, NodeState, Role
from ..plan import Request, Run
from ..process.signals import Arrival, Signals
from ..report import live
from ..report.events import Context, Event
from ..report.notifier import deliver
from ..report.reporter import Reporter
from ..sites.site import TASK
from ..watchers.watcher import Watcher
from . import lost_leader
from .cluster import ClusterView
from .endings import AttemptResult, EndedBy
from .explainer import guarded
from .leader import Leader
from .recovery import NextAttempt, Recovery
from .tracebacks import Tracebacks

_ONLY_WAITS = "from now on it only waits, forwards signals, and ends the job if a rank fails"


class Supervisor:
    def __init__(self, watcher: Watcher, signals: Signals, run: Run, recovery: Recovery) -> None:
        self.watcher, self.link, self.signals, self.run_id = watcher, watcher.link, signals, run.id
        self.loop, self.request, self.probes = watcher.loop, watcher.request, watcher.roster.probes
        command = redact.words(self.request.command.typed)
        self.probes.identity = {"run": run.id, "pid": os.getppid(), "command": command}
        if self.request.job_id:
            self.probes.identity["job_id"] = self.request.job_id
        if self.request.slurm_job:
            self.probes.identity["scheduler"] = "slurm"
        self.reporter = Reporter(
            self.loop,
            Context(self.request, run, dict(watcher.starter.variables), recovery.warnings),
        )
        self._undisturbed = NodeState()  # our own ranks, before any signal
        self._sampled_at = self.loop.now()
        self._pace_told: object = None  # in which minute, and whether the job was ending
        self._has_taken_over = False  # from a leader that the signal has killed
        self.view = ClusterView(watcher)
        self.leader = Leader(self.view, signals, self.reporter, recovery)
        signals.on_child = watcher.reap
        self.probes.on_traceback = Tracebacks(self.view).answer
        watcher.reap()  # A short script has come and gone while we were loaded.

    async def run(self) -> int | Request:
        """Gives the job's exit code, or the request for its next attempt."""
        ending = await self._supervise()
        debug_log.log("the attempt has ended with code %d: %s", ending.code, ending.ended_by.value)
        if retry := await self.watcher.retry(ending.code):
            return retry
        # The report must come after all that the ranks wrote.
        await self.watcher.close(has_succeeded=not ending.code)
        ending = _with_lost_output(ending)
        again = ending.next_attempt.request
        requeues = await self.leader.time_limit.will_requeue()
        try:
            if ending.verdict:
                event = Event(
                    END,
                    ending.verdict,
                    await self.leader.explainer.with_source(
                        self.view.with_profiles(ending.evidence)
                    ),
                    next_plan=again and again.plan,
                    excluded=ending.next_attempt.excluded,
                    requeues=requeues,
                    leads=not self.link.uplink or self._has_taken_over,
                )
                await self.reporter.publish(event)
        except Exception as error:
            report_internal_error(error, "the report is incomplete")
        if not again or self.signals.stopping:
            await deliver(self.loop)  # Before our peers leave, at which a launcher may kill us.
            if requeues:
                await self.leader.time_limit.requeue()
            return 128 + self.signals.stopping if again else ending.code
        await self.reporter.publish(Event(RESTART, next_plan=again.plan))
        return again

    async def _supervise(self) -> AttemptResult:
        try:
            time_limit = guarded(self.leader.time_limit.watch(self._script_has_been_warned), None)
            with self.loop.beside(self.signals.relay(self._pass_on)), self.loop.beside(time_limit):
                if ending := await self._watch():
                    return ending
        except Exception as error:
            report_internal_error(error, _ONLY_WAITS)
        with self.loop.beside(self.signals.relay(self._pass_on_somehow)):
            return await self._only_wait()

    def _script_has_been_warned(self) -> bool:
        return any(state.has_heard_user_signal for state in self.view.states)

    async def _watch(self) -> AttemptResult | None:
        """Gives None if the leader's own code has failed."""
        began = self.loop.now()
        self.probes.catch_up()
        while True:
            await self.loop.tick(self._interval())
            await self._look()
            await self._outlive_the_leader()
            role = self.view.update_role(self.loop.now() - began)
            ending = None
            if role is Role.DEGRADED:
                return None
            if role is Role.FOLLOWER:
                ending = await self._follow()
            elif role is not Role.DIALLING:
                ending = await self._judge()
                if ending and (uplink := self.link.uplink):
                    await self._look()
                    is_stalled = bool(ending.verdict and ending.verdict.outcome == "stalled")
                    await uplink.leave((lambda: True) if is_stalled else self.signals.is_stopping)
            if ending:
                return ending

    async def _outlive_the_leader(self) -> None:
        signals = self.signals
        if not signals.stopping:
            self._undisturbed = self.view.own
        elif (
            signals.came_directly
            and self.request.plan.started_by is StartedBy.OUR_SRUN
            and self._undisturbed.ranks
        ):
            before = self._undisturbed
            self._undisturbed = NodeState()
            if evidence := await lost_leader.gather(self.link, before, self.watcher.launch):
                self._has_taken_over = True
                await self.leader.report_signal(evidence)

    def _interval(self) -> float:
        if self.leader.decider.failed_at is not None:
            return timings.FAILURE_TICK
        if self.leader.decider.rule.quiet > timings.EXPLAIN_A_CYCLE and not self.signals.stopping:
            return timings.DOZING_TICK
        return timings.TICK * (1 + random.uniform(-1, 1) * timings.TICKS_VARY_BY)

    async def _look(self) -> None:
        uplink = self.link.uplink
        asked = uplink and uplink.describe
        # `status` may ask without pause. That must not put off a sample that is due.
        if not asked or self.loop.now() - self._sampled_at > timings.TICK:
            await self._sample()
        if uplink and uplink.describe:
            await self._describe(uplink)

    async def _describe(self, uplink: Uplink) -> None:
        """Answer the leader's latest request. If that fails, it gets the plain state."""
        asked, uplink.describe = uplink.describe, None
        assert asked
        state = self.view.own
        try:
            state = await self.watcher.describe(state, asked.inquiry)
            uplink.say(Profiles(self.watcher.profiles()))
        except Exception as error:
            report_internal_error(error, "the report says less")
        uplink.send_description(asked.serial, state)

    async def _sample(self) -> None:
        view = self.view
        self._sampled_at = self.loop.now()
        state = await self.watcher.look()
        await self.signals.settle()
        view.own = state._replace(
            stopping=self.signals.stopping, has_heard_user_signal=self.signals.has_heard_user_signal
        )
        if not self.signals.stopping and not self.signals.undecided:
            # Afterwards is too late to ask, since a handler may begin by ignoring its signal.
            self.signals.ignored = view.ignored_signals()
        if uplink := self.link.uplink:  # The look may have opened it.
            is_over = self.signals.stopping or any(rank.state == GONE for rank in state.ranks)
            if (is_over, minute := self.loop.now() // timings.PACE_TOLD_EVERY) != self._pace_told:
                self._pace_told = is_over, minute
                uplink.say(Profiles(self.watcher.profiles(with_lines=bool(is_over))))
            if view.role is Role.FOLLOWER and any(checks := self.probes.take_weight_checks()):
                uplink.say(checks)
            uplink.report(view.own)

    async def _follow(self) -> AttemptResult | None:
        uplink, own, settings = self.link.uplink, self.view.own, self.request.settings
        assert uplink
        if self.probes.visitors and (
            reply := uplink.ask_for_status(any(self.probes.visitors.values()))
        ):
            self.probes.answer_visitors(reply)
        if end := uplink.end:
            debug_log.log("the leader ends the job with code %d: %s", end.code, end.headline)
            await self.watcher.end(end.patience, settings.grace)
            if end.again:
                await self.watcher.await_killed_ranks(self.signals.is_stopping)
            # Under srun or mpirun, the leader's report comes to the same place as our words.
            site = self.request.site
            if end.headline and (site.kind != TASK or site.owns_rendezvous) and not site.local_task:
                say(end.headline)
            await uplink.confirm_end(settings.grace)
            # Under our own srun, the leader starts new supervisors for the next attempt.
            restarts_itself = end.again and self.request.plan.started_by is not StartedBy.OUR_SRUN
            again = self.request._replace(plan=self.request.plan.again) if restarts_itself else None
            return AttemptResult(EndedBy.LEADERS_ORDER, end.code, next_attempt=NextAttempt(again))
        # A failure is the leader's to judge. After a success, a peer may yet cause a restart.
        may_be_restarted = settings.restarts and self.request.plan.starts is Starts.TORCHRUN
        awaits_the_leader = own.code or may_be_restarted
        if own.code is None or (awaits_the_leader and not own.stopping):
            return None
        await uplink.leave(self.signals.is_stopping)
        return AttemptResult(EndedBy.OWN_RANKS_DONE, 128 + own.stopping if own.stopping else 0)

    async def _judge(self) -> AttemptResult | None:
        if hub := self.link.hub:
            hub.order(Watch(self.view.is_one_job))
        if askers := {**self.probes.visitors, **(hub.askers if hub else {})}:
            with_stacks = any(askers.values())
            reply = await self.leader.explainer.status(
                self.run_id, self.leader.decider.stall, with_stacks
            )
            reply = live.with_warnings(reply, self.reporter.warnings)
            self.probes.answer_visitors(reply)
            if hub:
                hub.answer(reply)
        return await self.leader.step()

    async def _pass_on(self, arrival: Arrival) -> None:
        if await self.watcher.forward(arrival):
            self.signals.forgive_interrupt()

    async def _pass_on_somehow(self, arrival: Arrival) -> None:
        try:
            await self._pass_on(arrival)
        except Exception:
            for started in self.watcher.roster.started:
                if started.ended_at is None:
                    os.kill(started.top, arrival.number)

    async def _only_wait(self) -> AttemptResult:
        """The role of DEGRADED. Any part may be the broken one, so none is trusted not to raise."""
        roster = self.watcher.roster
        with suppress(Exception):  # The others must not take our silence for a fault.
            if self.link.hub:
                self.link.hub.order(Degraded())
            elif self.link.uplink:
                self.link.uplink.say(Degraded())
        with suppress(Exception):
            self.probes.close()
        while None in (r.ended_at for r in roster.started) or any(map(is_alive, roster.found)):
            with suppress(Exception):
                await self.loop.sleep(timings.FAILURE_TICK)
            if roster.code and not self.signals.stopping:
                break
        verdict = outcomes.finished(roster.code, Evidence(), self.signals.stopping)
        if verdict.outcome == "failed":  # Whatever outlives this is killed as the attempt closes.
            with suppress(Exception):
                await self.watcher.end(timings.TERM_AFTER_FAILURE, self.request.settings.grace)
        return AttemptResult(EndedBy.EXIT_AFTER_OUR_FAULT, verdict.exit_code, verdict)


def _with_lost_output(ending: AttemptResult) -> AttemptResult:
    """Fail a job whose standard output we could not write, as a script's own `print` would."""
    stdout = console.stdout
    if not (stdout.has_ranks_output and stdout.write_error):
        return ending
    say(
        f"some of the ranks' output could not be written to standard output: {stdout.write_error}. "
        "Look for it in rankN.log in the run folder"
    )
    if ending.code:
        return ending
    verdict = ending.verdict and ending.verdict._replace(outcome="failed", exit_code=1)
    return ending._replace(code=1, verdict=verdict)

"""The part of a supervisor that puts the evidence to the judge, and acts on what it decides."""

from __future__ import annotations

import signal
from functools import partial
from math import inf

from ..base import debug_log, timings
from ..base.launch import Starts
from ..explain import hosts, slowness, verdicts
from ..explain.weight_warnings import WeightComparer
from ..judge import outcomes
from ..judge.outcomes import Interruption, with_parents_code
from ..judge.rule import Limits
from ..link.messages import End
from ..model import DEBUGGER, END, LOST, RECOVERED, SIGNALLED, Evidence, Verdict
from ..plan.restarts import Attempt
from ..process.signals import Signals
from ..report.events import Event
from ..report.notes import (
    note_on_devices_flag,
    note_on_launch,
    note_on_pace,
    note_on_step_timeout,
)
from ..report.reporter import Reporter
from ..sites.controller import down
from .cluster import ClusterView
from .decider import Decider, Decision, explain_or
from .endings import AttemptResult, EndedBy, WindDown
from .explainer import Explainer, guarded
from .recovery import Recovery
from .time_limit import TimeLimit


class Leader:
    def __init__(
        self, view: ClusterView, signals: Signals, reporter: Reporter, recovery: Recovery
    ) -> None:
        self.view, self.signals, self.reporter, self.recovery = view, signals, reporter, recovery
        self.loop = view.loop
        self.link = view.link
        self.watcher = view.watcher
        self.request = self.watcher.request
        settings = self.request.settings
        self.grace = settings.grace
        self._watched_from = view.loop.now()
        limits = Limits(settings.stall_timeout, settings.progress_timeout, settings.step_timeout)
        self.decider = Decider(limits, may_end=settings.on_stall == "kill")
        self.explainer = Explainer(view)
        self.time_limit = TimeLimit(view.loop, view.watcher.request, signals)
        self._weights = WeightComparer()
        self._interruption: Interruption | None = None
        self._undisturbed = Evidence()  # the last from before any signal
        self._asked_slurm_at = -inf
        self._has_awaited_signal = False
        self._paced_at = self._watched_from
        self._slow = slowness.SlownessMonitor()
        self._logged_states: dict[int, str] = {}

    async def step(self) -> AttemptResult | None:
        view, signals, evidence = self.view, self.signals, self.view.evidence()
        note_on_launch(evidence, evidence.now - self._watched_from)
        await guarded(self._check_weights(), None)
        if flag := " ".join(self.request.command.devices_words):
            note_on_devices_flag(evidence, flag)
        if self.decider.rule.limits.step < inf:
            note_on_step_timeout(evidence)
        number = next((peer.node.stopping for peer in view.peers if peer.node.stopping), 0)
        if not signals.stopping and await self._has_lost_a_node(evidence, bool(number)):
            return await self._end(EndedBy.NODE_DOWN, Verdict(), evidence)
        if number and not signals.stopping and not evidence.having(DEBUGGER):
            signals.from_leader(number)  # A signal to one supervisor is meant for all.
        if signals.stopping:
            return await self._wind_down(evidence)
        self._interruption = None
        if await self._awaits_its_signal(evidence) or self._awaits_its_peers(evidence):
            return None
        self._remember(evidence)
        self._log_remote_ranks(evidence)
        if decision := self.decider.consider(evidence):
            verdict, described = await self._explain(decision, evidence)
            if decision.action == END:
                return await self._end(EndedBy.for_verdict(verdict), verdict, described)
            verdict = hosts.with_hosts(verdict, described)
            await self._publish(
                Event(
                    decision.action,
                    verdict,
                    described,
                    decision.seconds,
                    leads=not self.link.uplink,
                )
            )
        await self._check_pace(evidence)
        return await self._if_all_have_exited(evidence)

    async def _check_weights(self) -> None:
        results = [self.watcher.roster.probes.take_weight_checks()]
        if hub := self.link.hub:
            results += hub.weight_checks
            hub.weight_checks.clear()
        for checks in results:
            for warning in self._weights.warnings_from(checks):
                self.reporter.warn(warning)

    def _log_remote_ranks(self, evidence: Evidence) -> None:
        """Log the changes of state of other supervisors' ranks. Their own logs have more."""
        if not self.request.settings.debug:
            return
        own = {rank.number for rank in self.view.own.ranks}
        for rank in evidence.ranks:
            if rank.number not in own and self._logged_states.get(rank.number) != rank.state:
                self._logged_states[rank.number] = rank.state
                message = "rank %d on %s: %s; last sign of life %.0f s ago"
                debug_log.log(
                    message, rank.number, rank.host, rank.state, evidence.age(rank.last_alive_at)
                )

    async def _awaits_its_signal(self, evidence: Evidence) -> bool:
        """A scheduler signals one process after another, so ours may follow a rank's SIGTERM."""
        codes = [rank.code for rank in evidence.ranks]
        if self._has_awaited_signal or -signal.SIGTERM not in codes:
            return False
        self._has_awaited_signal = True
        await self.loop.wait_for(self.signals.is_stopping, timings.FAILURE_SETTLES)
        self.loop.hurry()
        return True

    def _awaits_its_peers(self, evidence: Evidence) -> bool:
        """A job that fails at once has yet to link with its other nodes, which must hear of it."""
        link = self.link
        is_new = evidence.now - link.opened_at < timings.FIRST_PEER_LINKS
        return bool(
            (link.hub or link.uplink)
            and is_new
            and evidence.is_partial
            and outcomes.failed(evidence)
        )

    async def _explain(self, decision: Decision, evidence: Evidence) -> tuple[Verdict, Evidence]:
        if decision.action == RECOVERED:
            return Verdict(), evidence
        verdict, described = await self.explainer.explain(decision, evidence)
        self.decider.long_waits.described = described
        return verdict, described

    async def _publish(self, event: Event) -> None:
        """Report on a job that goes on. A fault in the wording must not stop its supervision."""
        await guarded(self.reporter.publish(event), None)

    async def _if_all_have_exited(self, evidence: Evidence) -> AttemptResult | None:
        view = self.view
        is_settling = self.decider.failed_at is not None and evidence.live
        if view.own.code is None or is_settling or not self.watcher.peers_are_done():
            return None
        if not view.own.code and (self.link.uplink or self.watcher.starts is Starts.SRUN):
            evidence = evidence._replace(ranks=tuple(r for r in evidence.ranks if r.state != LOST))
        verdict = outcomes.finished(view.own.code, evidence)
        if verdict.exit_code:
            return await self._end(EndedBy.EXIT, verdict, evidence)
        note_on_launch(evidence, evidence.now - self._watched_from, has_succeeded=True)
        if not view.is_one_job:  # Each copy keeps its own exit code, but the report is of all.
            evidence = view.evidence(of_every_copy=True)
            verdict = outcomes.finished(0, evidence)
            if outcomes.failed(evidence):
                explain = self.explainer.explain_as_it_is
                verdict, evidence = await explain(verdicts.on_failure, evidence, verdict)
        return AttemptResult(EndedBy.EXIT, 0, verdict, evidence)

    def _remember(self, evidence: Evidence) -> None:
        """A scheduler's signal also ends the copies that share no fate with us, and maybe first."""
        if outcomes.failed(evidence) or evidence.having(LOST):
            return
        whole = evidence if self.view.is_one_job else self.view.evidence(of_every_copy=True)
        if all(whole.age(rank.left_at) > timings.SIGNAL_ECHOES for rank in outcomes.failed(whole)):
            self._undisturbed = whole

    async def _check_pace(self, evidence: Evidence) -> None:
        if evidence.now - self._paced_at < timings.PACE_TOLD_EVERY or len(evidence.live) < 2:
            return
        self._paced_at = evidence.now
        is_due = self._slow.is_due(self.view.with_profiles(evidence).profiles)
        if is_due and not self.link.uplink:
            # Only a description brings the lines of other nodes' ranks.
            described = await guarded(self.view.describe(), evidence)
            recent = slowness.of_job(described)
            found = slowness.in_the_long_run(described.profiles)
            note_on_pace(found._replace(step=recent.step, steps_per_second=recent.steps_per_second))

    async def _has_lost_a_node(self, evidence: Evidence, is_signalled: bool) -> bool:
        """Slurm has taken it down. It signals the ranks there, if it can still reach them."""
        is_busy = self.view.own.busy or any(peer.node.busy for peer in self.view.heard())
        is_silent = evidence.having(LOST) and not is_busy
        is_due = evidence.now - self._asked_slurm_at > timings.SLURM_ASKED_EVERY
        if not (is_signalled or (is_silent and is_due and self.decider.may_end)):
            return False
        self._asked_slurm_at = evidence.now
        return bool(self.view.hosts_named(await self._down()))

    async def _down(self) -> set[str]:
        """The job's nodes, spares included, that Slurm has taken down."""
        request = self.request
        if not request.slurm_job or len(request.site.hosts) < 2 or self.link.uplink:
            return set()
        return await self.loop.in_thread(partial(down, request.slurm_job, request.site.hosts))

    async def _wind_down(self, evidence: Evidence) -> AttemptResult | None:
        """Follow the job after a stop signal. `WindDown` describes the states."""
        signals = self.signals
        if not signals.undecided and not self.view.own.ranks and evidence.having(DEBUGGER):
            signals.forgive_interrupt()  # We have no rank, and that rank's own supervisor has.
        has_stopped = self._wind_down_state() in (WindDown.PASSING_ON, WindDown.GRACE)
        if has_stopped and not self._interruption:
            self._interruption = Interruption(signals.stopping, self.grace, evidence.now)
            if not self.link.uplink:
                await self.report_signal(self._undisturbed)
        if self._wind_down_state() is not WindDown.GRACE or not self._interruption:
            return None
        is_busy = any(state.busy for state in self.view.states)
        have_exited = self._all_have_exited(evidence)
        verdict = self._interruption.consider(evidence, is_busy, have_exited, signals.insists)
        if not verdict:
            return None
        verdict = verdict._replace(is_at_time_limit=self.time_limit.is_reached)
        return await self._end(EndedBy.SIGNAL, verdict, evidence)

    def _wind_down_state(self) -> WindDown:
        return WindDown.state(
            is_stopping=self.signals.is_stopping(),
            is_passed_on=not self.signals.undecided,
            has_a_debugger=bool(self._undisturbed.having(DEBUGGER)),
        )

    def _all_have_exited(self, evidence: Evidence) -> bool:
        # A launcher on this host may wait on when its ranks have gone, or start them again.
        if self.watcher.starts in (Starts.TORCHRUN, Starts.USERS_LAUNCHER) and not evidence.live:
            return True
        return self.view.own.code is not None and all(peer.is_done for peer in self.view.peers)

    async def report_signal(self, before: Evidence) -> None:
        """At once, since the scheduler's SIGKILL may come as soon as our own grace ends."""
        await guarded(self._report_signal(before), None)

    async def _report_signal(self, before: Evidence) -> None:
        number = self.signals.stopping
        if verdicts.at_signal(before, number).cause in ("no-progress", None):
            # Our peers answer late, since they first wait to see whether the signal kills us.
            described = await self.view.describe(is_patient=True)
            before = verdicts.with_working_stacks(before, described)
        before = await self.explainer.with_source(self.view.with_profiles(before))
        await self.time_limit.check_reason_for_sigterm()
        verdict = verdicts.at_signal(before, number)
        verdict = verdict._replace(is_at_time_limit=self.time_limit.is_reached)
        event = Event(
            SIGNALLED,
            verdict,
            before,
            requeues=self.time_limit.has_requeued,
            is_our_signal=self.time_limit.has_stopped_the_ranks,
        )
        await self.reporter.publish(event)

    async def _end(self, ended_by: EndedBy, verdict: Verdict, evidence: Evidence) -> AttemptResult:
        view = self.view
        down = set() if verdict.outcome in ("refused", "interrupted") else await self._down()
        if taken := view.hosts_named(down):
            verdict, evidence = hosts.taken_down(evidence, taken)
        else:
            verdict = with_parents_code(verdict, evidence, self.watcher.parents_code)
            verdict = hosts.with_hosts(verdict, evidence)
        collectives = max(state.collectives for state in view.states)
        attempt = Attempt(
            verdict,
            collectives,
            saved=any(state.has_saved for state in view.states),
            resumed=any(state.has_resumed for state in view.states),
        )
        faulty = [] if self.link.uplink else [view.slurm_names.get(h, h) for h in verdict.hosts]
        next_attempt = await self.recovery.after(self.request, attempt, faulty, down)
        headline = explain_or(partial(self.reporter.headline_for_peers, verdict), evidence, "")
        order = End(
            verdict.exit_code, outcomes.patience(verdict), bool(next_attempt.request), headline
        )
        debug_log.log(
            "decision: end the attempt; %s, cause %s, culprits %s, exit code %d, restart: %s",
            verdict.outcome,
            verdict.cause or "none",
            list(verdict.culprits),
            verdict.exit_code,
            "yes" if next_attempt.request else "no",
        )
        await view.end(order, self.grace, self.signals.is_stopping)
        return AttemptResult(ended_by, verdict.exit_code, verdict, evidence, next_attempt)

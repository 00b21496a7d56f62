"""The part of a supervisor that decides for the job: it warns, reports, and ends the attempt.

The leader is the supervisor that decides for the job, and a peer is any other. A peer also runs
this code, for its own ranks, while it is an independent run or is cut off from its leader. So
`link.uplink`, which only a peer has, tells the two apart.

At each tick run/supervisor.py calls `Leader.step`, which gathers the evidence (the state of all the
ranks), has run/decider.py decide, and has run/explainer.py turn the decision into a verdict (the
cause, and the ranks to blame). All the coroutines here run in the supervisor's main task.

A rank's profile is the record of how it spends its time, from which the job's pace is worked out.
The watcher samples, signals and ends the processes that this supervisor has started.
"""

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
from ..sites import controller
from .cluster import ClusterView
from .decider import Decider, Decision, explain_or
from .endings import AttemptResult, EndedBy, WindDown
from .explainer import Explainer, guarded
from .recovery import Recovery
from .time_limit import TimeLimit


class Leader:
    """Acts on the evidence of one attempt, one step for each tick."""

    def __init__(
        self, view: ClusterView, signals: Signals, reporter: Reporter, recovery: Recovery
    ) -> None:
        self.view = view
        self.signals = signals
        self.reporter = reporter
        self.recovery = recovery
        self.loop = view.loop
        self.link = view.link
        self.watcher = view.watcher
        self.probes = self.watcher.probes
        self.request = self.watcher.request
        settings = self.request.settings
        self.grace = settings.grace
        self._started_at = self.loop.now()
        limits = Limits(settings.stall_timeout, settings.progress_timeout, settings.step_timeout)
        self.decider = Decider(limits, may_end=settings.on_stall == "kill")
        self.explainer = Explainer(view)
        self.time_limit = TimeLimit(self.loop, self.request, signals)
        self._weights = WeightComparer()
        self._interruption: Interruption | None = None  # set once a stop signal has taken effect
        self._before_signal = Evidence()  # the last evidence that no stop signal can have affected
        self._asked_slurm_at = -inf  # when we last asked whether a node is down
        self._has_waited_for_sigterm = False
        self._pace_checked_at = self._started_at
        self._slowness = slowness.SlownessMonitor()
        self._logged_states: dict[int, str] = {}  # by rank number

    async def step(self) -> AttemptResult | None:
        """Act on the latest samples. Return the attempt's result if it is over, or else None.

        Most steps do not wait. One that reports waits for the ranks' details and for the report
        to be written, and one that ends the attempt waits for the ranks to exit.
        """
        signals = self.signals
        evidence = self.view.evidence()
        note_on_launch(evidence, evidence.now - self._started_at)
        await guarded(self._check_weights(), None)
        self._print_notes_on_options(evidence)

        peers_signal = self._stop_signal_of_any_peer()
        if not signals.stopping and await self._has_lost_a_node(evidence, bool(peers_signal)):
            return await self._end(EndedBy.NODE_DOWN, Verdict(), evidence)
        if peers_signal and not signals.stopping and not evidence.having(DEBUGGER):
            signals.from_leader(peers_signal)  # A signal to one supervisor is meant for all.
        if signals.stopping:
            return await self._wind_down(evidence)
        self._interruption = None  # A debugger may have taken an earlier Ctrl-C.
        if await self._wait_for_own_sigterm(evidence) or self._must_wait_for_peers(evidence):
            return None

        self._remember_for_signal_report(evidence)
        self._log_remote_ranks(evidence)
        if decision := self.decider.consider(evidence):
            verdict, described = await self._explain(decision, evidence)
            if decision.action == END:
                return await self._end(EndedBy.for_verdict(verdict), verdict, described)
            verdict = hosts.with_hosts(verdict, described)
            leads = not self.link.uplink
            event = Event(decision.action, verdict, described, decision.seconds, leads=leads)
            await self._publish(event)
        await self._check_pace(evidence)
        return await self._result_if_all_have_exited(evidence)

    def _print_notes_on_options(self, evidence: Evidence) -> None:
        """Warn, once each, if an option turns out not to do what the user meant.

        A --devices after the script may also be read by the script, which then starts its own ranks
        in every process. --step-timeout has no effect on a backend that does not count its calls.
        """
        if devices_flag := " ".join(self.request.command.devices_words):
            note_on_devices_flag(evidence, devices_flag)
        if self.decider.has_step_timeout:
            note_on_step_timeout(evidence)

    def _stop_signal_of_any_peer(self) -> int:
        """Return the number of a stop signal that some peer has received, or 0 if none has."""
        return next((peer.node.stopping for peer in self.view.peers if peer.node.stopping), 0)

    async def _check_weights(self) -> None:
        """Warn of what the probes' new checks of the model's weights show. This does not wait."""
        results = [self.probes.take_weight_checks()]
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
        own_numbers = {rank.number for rank in self.view.own.ranks}
        for rank in evidence.ranks:
            if rank.number in own_numbers or self._logged_states.get(rank.number) == rank.state:
                continue
            self._logged_states[rank.number] = rank.state
            message = "rank %d on %s: %s; last sign of life %.0f s ago"
            debug_log.log(
                message, rank.number, rank.host, rank.state, evidence.age(rank.last_alive_at)
            )

    async def _wait_for_own_sigterm(self, evidence: Evidence) -> bool:
        """If SIGTERM has killed a rank, wait briefly for a stop signal. Return whether we waited.

        A scheduler signals one process after another, so ours may come after the rank's, and that
        rank's death must not be reported as a crash. We wait only once in an attempt.
        """
        codes = [rank.code for rank in evidence.ranks]
        if self._has_waited_for_sigterm or -signal.SIGTERM not in codes:
            return False
        self._has_waited_for_sigterm = True
        await self.loop.wait_for(self.signals.is_stopping, timings.FAILURE_SETTLES)
        self.loop.hurry()
        return True

    def _must_wait_for_peers(self, evidence: Evidence) -> bool:
        """Return whether to put off ending a failed job, because its other nodes have yet to link.

        A job that fails at once may not have linked with them, and they must learn of the failure.
        """
        link = self.link
        is_new_link = evidence.now - link.opened_at < timings.FIRST_PEER_LINKS
        return bool(
            (link.hub or link.uplink)
            and is_new_link
            and evidence.is_partial
            and outcomes.failed(evidence)
        )

    async def _explain(self, decision: Decision, evidence: Evidence) -> tuple[Verdict, Evidence]:
        """Wait for the verdict on a decision, and return it with the evidence that it rests on."""
        if decision.action == RECOVERED:
            return Verdict(), evidence
        verdict, described = await self.explainer.explain(decision, evidence)
        # If torch's own timeout later kills the waiting ranks, these details explain that failure.
        self.decider.long_waits.described = described
        return verdict, described

    async def _publish(self, event: Event) -> None:
        """Report on a job that goes on. An error in reporting must not stop its supervision."""
        await guarded(self.reporter.publish(event), None)

    async def _result_if_all_have_exited(self, evidence: Evidence) -> AttemptResult | None:
        """Return the attempt's result if our processes have exited and the peers are done."""
        view = self.view
        own_code = view.own.code
        is_deciding_on_failure = self.decider.failed_at is not None and evidence.live
        if own_code is None or is_deciding_on_failure or not self.watcher.peers_are_done():
            return None
        if own_code == 0 and (self.link.uplink or self.watcher.starts is Starts.SRUN):
            # Ranks that we have lost contact with do not turn this success into a failure. srun's
            # exit code covers all of its ranks, and a peer reports only on its own.
            reachable = tuple(rank for rank in evidence.ranks if rank.state != LOST)
            evidence = evidence._replace(ranks=reachable)
        verdict = outcomes.finished(own_code, evidence)
        if verdict.exit_code:
            return await self._end(EndedBy.EXIT, verdict, evidence)
        note_on_launch(evidence, evidence.now - self._started_at, has_succeeded=True)
        if not view.is_one_job:
            # Independent runs each keep their own exit code, but the report covers them all.
            evidence = view.evidence(with_independent_peers=True)
            verdict = outcomes.finished(0, evidence)
            if outcomes.failed(evidence):
                verdict, evidence = await self.explainer.explain_without_inspection(
                    verdicts.on_failure, evidence, fallback=verdict
                )
        return AttemptResult(EndedBy.EXIT, 0, verdict, evidence)

    def _remember_for_signal_report(self, evidence: Evidence) -> None:
        """Keep this evidence to show where a stop signal found the job, unless one may have come.

        A scheduler's signal also ends the independent runs that are linked to us, and may reach
        them first. So evidence is not kept while any of their ranks has only just failed.
        """
        if outcomes.failed(evidence) or evidence.having(LOST):
            return
        if not self.view.is_one_job:
            evidence = self.view.evidence(with_independent_peers=True)
        failure_ages = [evidence.age(rank.left_at) for rank in outcomes.failed(evidence)]
        if all(age > timings.SIGNAL_ECHOES for age in failure_ages):
            self._before_signal = evidence

    async def _check_pace(self, evidence: Evidence) -> None:
        """Check once a minute for ranks that slow the job. If a note is due, wait for details."""
        is_too_soon = evidence.now - self._pace_checked_at < timings.PACE_INTERVAL
        if is_too_soon or len(evidence.live) < 2:
            return
        self._pace_checked_at = evidence.now
        is_due = self._slowness.is_due(self.view.with_profiles(evidence).profiles)
        if is_due and not self.link.uplink:
            # The peers' routine profiles have no source lines. Those come only with a description.
            described = await guarded(self.view.describe(), evidence)
            recent = slowness.of_job(described)
            lasting = slowness.in_the_long_run(described.profiles)
            note_on_pace(
                lasting._replace(step=recent.step, steps_per_second=recent.steps_per_second)
            )

    async def _has_lost_a_node(self, evidence: Evidence, peer_is_signalled: bool) -> bool:
        """Return whether Slurm has taken down a node that has ranks. This may wait for Slurm.

        Slurm signals the ranks on such a node, if it can still reach them. So it is asked when a
        peer has had a stop signal, and every few seconds while ranks are lost and the rest idle.
        """
        view = self.view
        is_busy = view.own.busy or any(peer.node.busy for peer in view.responsive_peers())
        is_idle_with_lost_ranks = evidence.having(LOST) and not is_busy
        is_due = evidence.now - self._asked_slurm_at > timings.SLURM_ASKED_EVERY
        should_ask = peer_is_signalled or (
            is_idle_with_lost_ranks and is_due and self.decider.may_end
        )
        if not should_ask:
            return False
        self._asked_slurm_at = evidence.now
        return bool(view.hosts_named(await self._nodes_down()))

    async def _nodes_down(self) -> set[str]:
        """Wait for Slurm to say which of the job's nodes, spares included, it has taken down.

        Only the leader of a Slurm job of several nodes asks. For any other, the set is empty.
        """
        request = self.request
        if not request.slurm_job or len(request.site.hosts) < 2 or self.link.uplink:
            return set()
        ask = partial(controller.lost_hosts, request.slurm_job, request.site.hosts)
        return await self.loop.in_thread(ask)

    async def _wind_down(self, evidence: Evidence) -> AttemptResult | None:
        """Take one step after a stop signal: report it once, and end the attempt when it is time.

        `WindDown` describes the states. Return None while the ranks may keep running.
        """
        signals = self.signals
        if not signals.has_pending_signal and not self.view.own.ranks and evidence.having(DEBUGGER):
            # A Ctrl-C was for the debugger. That rank's own supervisor has found that out while
            # passing it on, which we cannot do, since we have no ranks.
            signals.cancel_ctrl_c()
        has_stopped = self._wind_down_state() in (WindDown.PASSING_ON, WindDown.GRACE)
        if has_stopped and not self._interruption:
            self._interruption = Interruption(signals.stopping, self.grace, evidence.now)
            if not self.link.uplink:
                await self.report_signal(self._before_signal)
        if self._wind_down_state() is not WindDown.GRACE or not self._interruption:
            return None
        is_busy = any(state.busy for state in self.view.states)
        have_exited = self._all_have_exited_after_signal(evidence)
        verdict = self._interruption.consider(
            evidence, is_busy, have_exited, signals.has_second_ctrl_c
        )
        if not verdict:
            return None
        verdict = verdict._replace(is_at_time_limit=self.time_limit.is_reached)
        return await self._end(EndedBy.SIGNAL, verdict, evidence)

    def _wind_down_state(self) -> WindDown:
        return WindDown.state(
            is_stopping=self.signals.is_stopping(),
            is_passed_on=not self.signals.has_pending_signal,
            has_a_debugger=bool(self._before_signal.having(DEBUGGER)),
        )

    def _all_have_exited_after_signal(self, evidence: Evidence) -> bool:
        """Return whether nothing is left that is worth waiting for after a stop signal."""
        # A launcher on this host may keep running when its ranks have gone, or start them again.
        if self.watcher.starts in (Starts.TORCHRUN, Starts.USERS_LAUNCHER) and not evidence.live:
            return True
        return self.view.own.code is not None and all(peer.is_done for peer in self.view.peers)

    async def report_signal(self, before: Evidence) -> None:
        """Report where a stop signal has found the job, given the evidence from just before it.

        This is done at once, since the scheduler's SIGKILL may come as soon as our own grace ends.
        It waits for the ranks' stacks, for Slurm's reason and for the report, and does not raise.
        """
        await guarded(self._report_signal(before), None)

    async def _report_signal(self, before: Evidence) -> None:
        """Report where the job stood when a stop signal came. `before` is the last evidence.

        This is done at once, since Slurm follows its SIGTERM with a SIGKILL that ends us too.
        """
        number = self.signals.stopping
        is_scheduled = bool(self.request.job_id)
        if verdicts.at_signal(before, number, is_scheduled).cause in ("no-progress", None):
            # The job was working, so fetch its stacks. The peers reply late, because they first
            # wait to see whether the signal kills us (run/lost_leader.py).
            described = await self.view.describe(is_patient=True)
            before = verdicts.with_working_stacks(before, described)
        before = await self.explainer.with_source(self.view.with_profiles(before))
        await self.time_limit.check_reason_for_sigterm()
        verdict = verdicts.at_signal(before, number, is_scheduled)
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
        """Decide whether another attempt follows, end the ranks on every node, and wait for them.

        If Slurm has taken down a node with ranks, that replaces the verdict.
        """
        view = self.view
        down = set() if verdict.outcome in ("refused", "interrupted") else await self._nodes_down()
        if hosts_down := view.hosts_named(down):
            verdict, evidence = hosts.taken_down(evidence, hosts_down)
        else:
            verdict = with_parents_code(verdict, evidence, self.watcher.parents_code)
            verdict = hosts.with_hosts(verdict, evidence)
        attempt = self._summarise_attempt(verdict)
        faulty = self._faulty_nodes(verdict)
        next_attempt = await self.recovery.decide_after(self.request, attempt, faulty, down)
        restarts = bool(next_attempt.request)
        headline = explain_or(partial(self.reporter.headline_for_peers, verdict), evidence, "")
        order = End(verdict.exit_code, outcomes.seconds_until_sigkill(verdict), restarts, headline)
        debug_log.log(
            "decision: end the attempt; %s, cause %s, culprits %s, exit code %d, restart: %s",
            verdict.outcome,
            verdict.cause or "none",
            list(verdict.culprits),
            verdict.exit_code,
            "yes" if restarts else "no",
        )
        await view.end(order, self.grace, self.signals.is_stopping)
        return AttemptResult(ended_by, verdict.exit_code, verdict, evidence, next_attempt)

    def _summarise_attempt(self, verdict: Verdict) -> Attempt:
        """Return how this attempt has ended and how far it got, for the decision on a restart."""
        states = self.view.states
        return Attempt(
            verdict,
            collectives=max(state.collectives for state in states),
            saved=any(state.has_saved for state in states),
            resumed=any(state.has_resumed for state in states),
        )

    def _faulty_nodes(self, verdict: Verdict) -> list[str]:
        """Return Slurm's names for the hosts that the verdict blames. A peer names none."""
        if self.link.uplink:
            return []
        return [self.view.slurm_names.get(host, host) for host in verdict.hosts]

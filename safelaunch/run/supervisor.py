"""The supervisor's main loop for one attempt: it samples the ranks, and acts according to its role.

A supervisor is one safelaunch process that watches ranks, and an attempt is one start of them. The
leader is the supervisor that decides for the job (run/leader.py). Any other is a peer, and has an
uplink to the leader. A peer that is linked and part of the same job is a follower: it sends its
samples and obeys. `Role` lists the other cases. The probe is the code inside each rank that answers
the supervisor.

`Supervisor.run` and the coroutines that it awaits run in the main task. `_supervise` owns two more
tasks: one passes signals on to the ranks, and one watches Slurm's time limit.

A rank's profile is the record of how it spends its time, from which the job's pace is worked out.
The roster lists which of this supervisor's processes are ranks. The watcher samples, signals and
ends the processes that this supervisor has started.
"""

from __future__ import annotations

import os
import random
from contextlib import suppress

from ..base import console, debug_log, redact, timings
from ..base.console import say
from ..base.debug_log import report_internal_error
from ..base.launch import StartedBy, Starts
from ..base.procfs import is_alive
from ..base.types import Json
from ..judge import outcomes
from ..link.messages import Degraded, End, Profiles, Watch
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

_ONLY_WAITS = (
    "from now on safelaunch cannot detect stalls. It only waits, forwards signals, and ends the "
    "job if a rank fails"
)


class Supervisor:
    """Watches one attempt until it is over, and reports how it has ended."""

    def __init__(self, watcher: Watcher, signals: Signals, run: Run, recovery: Recovery) -> None:
        self.watcher = watcher
        self.signals = signals
        self.run_id = run.id
        self.link = watcher.link
        self.loop = watcher.loop
        self.request = watcher.request
        self.roster = watcher.roster
        self.probes = watcher.probes
        self.probes.identity = self._identity()
        self.reporter = Reporter(
            self.loop,
            Context(self.request, run, dict(watcher.starter.variables), recovery.warnings),
        )
        self._before_signal = NodeState()  # our own ranks, at the last sample before a stop signal
        self._sampled_at = self.loop.now()
        # The values of `minute` and `ending` when `_send_profiles_if_due` last sent any.
        self._profiles_sent_in_minute: float | None = None
        self._profiles_sent_for_ending = (False, False)
        self._has_replaced_leader = False  # A stop signal has killed the leader, so we report.
        self.view = ClusterView(watcher)
        self.leader = Leader(self.view, signals, self.reporter, recovery)
        self.decider = self.leader.decider
        self.explainer = self.leader.explainer
        self.time_limit = self.leader.time_limit
        signals.on_child = watcher.reap
        self.probes.on_traceback = Tracebacks(self.view).answer
        watcher.reap()  # A short script may have exited while this code was being imported.

    def _identity(self) -> Json:
        """Return what `safelaunch status` needs to list this job. The pid is that of the guard."""
        command = redact.words(self.request.command.typed)
        identity: Json = {"run": self.run_id, "pid": os.getppid(), "command": command}
        if self.request.job_id:
            identity["job_id"] = self.request.job_id
        if self.request.slurm_job:
            identity["scheduler"] = "slurm"
        return identity

    async def run(self) -> int | Request:
        """Wait until the attempt has ended and has been reported.

        Return the job's exit code, or the request for its next attempt.
        """
        result = await self._supervise()
        debug_log.log("the attempt has ended with code %d: %s", result.code, result.ended_by.value)
        if retry := await self.watcher.retry(result.code):
            return retry
        # Closing comes first, so that the report follows all that the ranks have written.
        await self.watcher.close(has_succeeded=not result.code)
        result = _fail_if_output_was_lost(result)
        next_request = result.next_attempt.request
        requeues = await self.time_limit.will_requeue()
        try:
            if result.verdict:
                evidence = self.view.with_profiles(result.evidence)
                event = Event(
                    END,
                    result.verdict,
                    await self.explainer.with_source(evidence),
                    next_plan=next_request.plan if next_request else None,
                    excluded=result.next_attempt.excluded,
                    requeues=requeues,
                    leads=not self.link.uplink or self._has_replaced_leader,
                )
                await self.reporter.publish(event)
        except Exception as error:
            report_internal_error(error, "the report is incomplete")
        if not next_request or self.signals.stopping:
            # Notifications go out before our peers exit, since a launcher may then kill us.
            await deliver(self.loop)
            if requeues:
                await self.time_limit.requeue()
            if next_request:  # A stop signal has cancelled the restart.
                return 128 + self.signals.stopping
            return result.code
        await self.reporter.publish(Event(RESTART, next_plan=next_request.plan))
        return next_request

    async def _supervise(self) -> AttemptResult:
        """Wait for the attempt to end, with the signal relay and the time limit as side tasks.

        If safelaunch's own code fails, here or at the leader, fall back on `_only_wait`.
        """
        try:
            time_limit = guarded(self.time_limit.watch(self._script_has_been_warned), None)
            with self.loop.beside(self.signals.relay(self._forward)), self.loop.beside(time_limit):
                if result := await self._watch():
                    return result
        except Exception as error:
            report_internal_error(error, _ONLY_WAITS)
        with self.loop.beside(self.signals.relay(self._forward_with_fallback)):
            return await self._only_wait()

    def _script_has_been_warned(self) -> bool:
        """Return whether any supervisor has lately had SIGUSR1 or SIGUSR2 for the script."""
        return any(state.has_heard_user_signal for state in self.view.states)

    async def _watch(self) -> AttemptResult | None:
        """Wait for each tick, sample and act, until the attempt ends.

        Return None if the leader says that safelaunch's own code has failed there.
        """
        started_at = self.loop.now()
        self.probes.catch_up()
        while True:
            await self.loop.tick(self._tick_interval())
            await self._sample_and_reply()
            await self._report_if_leader_is_killed()
            role = self.view.update_role(self.loop.now() - started_at)
            result = None
            if role is Role.DEGRADED:
                return None
            if role is Role.FOLLOWER:
                result = await self._follow()
            elif role is not Role.DIALLING:
                result = await self._lead()
                uplink = self.link.uplink
                if result and uplink:
                    # We are a peer that has decided for itself. Send the leader our final state,
                    # but after a stall do not wait for a broken link to come back.
                    await self._sample_and_reply()
                    is_stalled = bool(result.verdict and result.verdict.outcome == "stalled")
                    gives_up = (lambda: True) if is_stalled else self.signals.is_stopping
                    await uplink.leave(gives_up)
            if result:
                return result

    async def _report_if_leader_is_killed(self) -> None:
        """Under our own srun, wait briefly after a stop signal to see if it has killed the leader.

        If so, one of its peers reports the signal instead (run/lost_leader.py). Until a signal
        comes, this only keeps the state of our ranks for that report.
        """
        signals = self.signals
        if not signals.stopping:
            self._before_signal = self.view.own
        elif (
            signals.stop_came_via_guard
            and self.request.plan.started_by is StartedBy.OUR_SRUN
            and self._before_signal.ranks
        ):
            before = self._before_signal
            self._before_signal = NodeState()  # So this branch is taken only once.
            if evidence := await lost_leader.gather(self.link, before, self.watcher.launch):
                self._has_replaced_leader = True
                await self.leader.report_signal(evidence)

    def _tick_interval(self) -> float:
        """Return the seconds until the next sample: fewer after a failure, more in a stall."""
        if self.decider.failed_at is not None:
            return timings.FAILURE_TICK
        if self.decider.quiet_seconds > timings.EXPLAIN_A_CYCLE and not self.signals.stopping:
            return timings.IDLE_TICK
        # Evenly spaced samples could fall on the same part of every training step.
        return timings.TICK * (1 + random.uniform(-1, 1) * timings.TICKS_VARY_BY)

    async def _sample_and_reply(self) -> None:
        """Sample our ranks, and reply if the leader has asked for a description of them."""
        uplink = self.link.uplink
        is_asked = uplink and uplink.describe_request
        # A request is answered without sampling first, unless a sample is overdue. `status` may
        # send requests without a pause, and that must not put the samples off.
        if not is_asked or self.loop.now() - self._sampled_at > timings.TICK:
            await self._sample()
        if uplink and uplink.describe_request:
            await self._send_description(uplink)

    async def _send_description(self, uplink: Uplink) -> None:
        """Wait for the details that the leader wants, and send them, or else our routine state."""
        request = uplink.describe_request
        uplink.describe_request = None
        assert request
        state = self.view.own
        try:
            state = await self.watcher.describe(state, request.inquiry)
            uplink.send_to_leader(Profiles(self.watcher.profiles()))
        except Exception as error:
            report_internal_error(error, "the report says less")
        uplink.send_description(request.serial, state)

    async def _sample(self) -> None:
        """Wait for a sample of our ranks, store it in the view, and send it to any leader.

        Ranks may just have died of a signal, so this also waits to learn whether it stops the job.
        """
        view, signals = self.view, self.signals
        self._sampled_at = self.loop.now()
        state = await self.watcher.sample()
        await signals.settle()
        view.own = state._replace(
            stopping=signals.stopping, has_heard_user_signal=signals.has_heard_user_signal
        )
        if not signals.stopping and not signals.has_pending_signal:
            # This must be known before a signal comes, since a handler may begin by ignoring it.
            signals.ignored = view.ignored_signals()
        if uplink := self.link.uplink:  # Sampling may just have opened it.
            self._send_sample(uplink)

    def _send_sample(self, uplink: Uplink) -> None:
        """Send the leader our profiles if they are due, any new weight checks, and our state."""
        own = self.view.own
        self._send_profiles_if_due(uplink, own)
        if self.view.role is Role.FOLLOWER:
            checks = self.probes.take_weight_checks()
            if checks.samples or checks.not_finite:
                uplink.send_to_leader(checks)
        uplink.send_state(own)

    def _send_profiles_if_due(self, uplink: Uplink, own: NodeState) -> None:
        """Send our ranks' profiles once a minute, at the first exit, and at a stop signal.

        They include source lines only while the job is ending, for its report.
        """
        has_a_rank_exited = any(rank.state == GONE for rank in own.ranks)
        ending = (bool(self.signals.stopping), has_a_rank_exited)
        minute = self.loop.now() // timings.PACE_INTERVAL
        if minute != self._profiles_sent_in_minute or ending != self._profiles_sent_for_ending:
            self._profiles_sent_in_minute = minute
            self._profiles_sent_for_ending = ending
            uplink.send_to_leader(Profiles(self.watcher.profiles(with_lines=any(ending))))

    async def _follow(self) -> AttemptResult | None:
        """Take one step as a follower. Return the attempt's result if it is over for us.

        On the leader's order to end, this waits for our ranks to exit and for the leader to report.
        If our ranks have finished by themselves, it waits for the leader to read our last state.
        """
        uplink, own, settings = self.link.uplink, self.view.own, self.request.settings
        assert uplink
        self._relay_status_requests(uplink)
        if order := uplink.end:
            debug_log.log("the leader ends the job with code %d: %s", order.code, order.headline)
            await self.watcher.end(order.kill_delay, settings.grace)
            if order.again:
                await self.watcher.await_killed_ranks(self.signals.is_stopping)
            if order.headline and self._prints_leaders_headline():
                say(order.headline)
            await uplink.confirm_end(settings.grace)
            next_attempt = self._next_attempt_after(order)
            return AttemptResult(EndedBy.LEADERS_ORDER, order.code, next_attempt=next_attempt)
        if own.code is None:
            return None
        # After a failure we stay for the leader's decision. After a success we may have to stay
        # too, since another node's failure can still cause a restart.
        may_be_restarted = settings.restarts and self.request.plan.starts is Starts.TORCHRUN
        if (own.code or may_be_restarted) and not own.stopping:
            return None
        await uplink.leave(self.signals.is_stopping)
        return AttemptResult(EndedBy.OWN_RANKS_DONE, 128 + own.stopping if own.stopping else 0)

    def _relay_status_requests(self, uplink: Uplink) -> None:
        """If `safelaunch status` is waiting on this node, ask the leader or pass on its reply."""
        waiting = self.probes.visitors  # Each value says whether that caller has --stacks.
        if waiting:
            reply = uplink.poll_for_status(with_stacks=any(waiting.values()))
            if reply:
                self.probes.answer_visitors(reply)

    def _prints_leaders_headline(self) -> bool:
        """Return whether this follower is to print why the leader has ended the job.

        One supervisor on each node does. Under srun or mpirun none does, because our output goes
        to the same place as the leader's report.
        """
        site = self.request.site
        shares_output_with_leader = site.kind == TASK and not site.owns_rendezvous
        return not shares_output_with_leader and not site.local_task

    def _next_attempt_after(self, order: End) -> NextAttempt:
        """Return what this follower does after it has obeyed the order to end."""
        plan = self.request.plan
        # Under our own srun we exit even for a restart, since the leader starts new supervisors.
        if order.again and plan.started_by is not StartedBy.OUR_SRUN:
            return NextAttempt(self.request._replace(plan=plan.again))
        return NextAttempt()

    async def _lead(self) -> AttemptResult | None:
        """Answer any `safelaunch status`, waiting for the ranks' details, and run `Leader.step`."""
        hub = self.link.hub
        status_requests = dict(self.probes.visitors)  # Each value says whether it has --stacks.
        if hub:
            hub.broadcast(Watch(self.view.is_one_job))
            status_requests.update(hub.status_requests)
        if status_requests:
            with_stacks = any(status_requests.values())
            reply = await self.explainer.status(
                self.run_id, self.decider.stall_explanation, with_stacks
            )
            reply = live.with_warnings(reply, self.reporter.warnings)
            self.probes.answer_visitors(reply)
            if hub:
                hub.answer_status_requests(reply)
        return await self.leader.step()

    async def _forward(self, arrival: Arrival) -> None:
        """Pass a signal on, in the relay's task. A Ctrl-C that a debugger takes stops nothing."""
        is_taken_by_debugger = await self.watcher.forward(arrival)
        if is_taken_by_debugger:
            self.signals.cancel_ctrl_c()

    async def _forward_with_fallback(self, arrival: Arrival) -> None:
        """Pass a signal on after an internal error. If that fails too, signal our own children."""
        try:
            await self._forward(arrival)
        except Exception:
            for started in self.roster.started:
                if started.ended_at is None:
                    os.kill(started.top, arrival.number)

    async def _only_wait(self) -> AttemptResult:
        """After an internal error, wait until the ranks have exited or one of them has failed.

        This is the role DEGRADED. Any part of safelaunch may be the broken one, so errors from the
        link, the probes, the loop and the watcher are ignored.
        """
        roster = self.roster
        with suppress(Exception):  # The other supervisors must not take our silence for a fault.
            if self.link.hub:
                self.link.hub.broadcast(Degraded())
            elif self.link.uplink:
                self.link.uplink.send_to_leader(Degraded())
        with suppress(Exception):
            self.probes.close()
        while self._has_running_processes():
            with suppress(Exception):
                await self.loop.sleep(timings.FAILURE_TICK)
            if roster.code and not self.signals.stopping:
                break
        verdict = outcomes.finished(roster.code, Evidence(), self.signals.stopping)
        if verdict.outcome == "failed":
            with suppress(Exception):  # Whatever survives this is killed when the watcher closes.
                await self.watcher.end(
                    timings.KILL_DELAY_AFTER_FAILURE, self.request.settings.grace
                )
        return AttemptResult(EndedBy.EXIT_AFTER_OUR_FAULT, verdict.exit_code, verdict)

    def _has_running_processes(self) -> bool:
        """Return whether any process that we have started, or any rank below one, is running."""
        if any(started.ended_at is None for started in self.roster.started):
            return True
        return any(is_alive(pid) for pid in self.roster.found)


def _fail_if_output_was_lost(result: AttemptResult) -> AttemptResult:
    """Fail a job whose standard output we could not write, as a script's own `print` would."""
    stdout = console.stdout
    if not (stdout.has_ranks_output and stdout.write_error):
        return result
    say(
        f"some of the ranks' output could not be written to standard output: {stdout.write_error}. "
        "Look for it in rankN.log in the run folder"
    )
    if result.code:
        return result
    verdict = result.verdict._replace(outcome="failed", exit_code=1) if result.verdict else None
    return result._replace(code=1, verdict=verdict)

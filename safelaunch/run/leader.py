"""The supervisor that puts the evidence to the judge, and acts on what it decides."""

from __future__ import annotations

from collections.abc import Callable

from ..base import wire
from ..judge import failures, stalls
from ..judge.judge import Judge, Limits, reconsider
from ..link.messages import End, Status, Watch, encode
from ..model.events import Event
from ..model.evidence import DEBUGGER, Evidence
from ..model.verdict import END, RECOVERED, WARN, Decision, Detail, Verdict
from ..plan.plan import SRUN
from ..report.reporter import Reporter
from .pool import Pool
from .post import Ending, Post

# Seconds from SIGTERM to SIGKILL. A stalled rank will not use them; one that was interrupted has
# had its signal and its grace.
_PATIENCE = {"failed": 5, "stalled": 1, "refused": 1, "interrupted": 0}


class Leader:
    def __init__(
        self, post: Post, reporter: Reporter, endpoint: str, retry: Callable[[Verdict, int], bool]
    ) -> None:
        self.post, self.reporter, self.retry = post, reporter, retry
        settings = post.request.settings
        kill, was_set = settings.on_stall == "kill", "stall-timeout" in settings.given
        self.judge = Judge(Limits(settings.stall_timeout, settings.progress_timeout, kill, was_set))
        self.pool = Pool(post, endpoint)
        self._under_srun = post.request.plan.via == SRUN
        self._worked_at: float | None = None  # since a signal to stop

    @property
    def pause(self) -> float:
        return 0.1 if self.judge.failed_at is not None else 0.5 if self.judge.attention.hurry else 1

    def step(self) -> Ending | None:
        pool, judge, signals = self.pool, self.judge, self.post.signals
        pool.look(judge.attention.deep)
        if hub := self.post.team.hub:
            hub.news = False
            hub.order(Watch(*judge.attention, pool.is_bound))
        self._serve_status()
        evidence = pool.evidence()
        self.reporter.remark_on(evidence)
        number = next((state.stopping for state in pool.states if state.stopping), 0)
        if number and not signals.stopping and not evidence.having(DEBUGGER):
            signals.from_leader(number)  # to one of the job's supervisors is to all
        if signals.stopping:
            return self._wind_down(evidence)
        self._worked_at = None
        decision = judge.consider(evidence)
        if decision and decision.action == END:
            return self._end(decision.verdict, evidence)
        if decision:
            self._remark(decision, evidence)
        is_settling = judge.failed_at is not None and evidence.live
        return self._finish(evidence) if pool.is_over() and not is_settling else None

    def _finish(self, evidence: Evidence) -> Ending:
        if not (code := self.pool.own.code):
            return Ending(0, Verdict(outcome="succeeded", exit_code=0), evidence)
        verdict = stalls.node_lost(evidence) or Verdict()
        return self._end(verdict._replace(outcome="failed", exit_code=code), evidence)

    def _wind_down(self, evidence: Evidence) -> Ending | None:
        """After a signal that asks the job to stop. Ranks that die of it have not crashed."""
        signals, pool = self.post.signals, self.pool
        if self._under_srun and not signals.undecided and evidence.having(DEBUGGER):
            signals.forgive_interrupt()  # as that rank's own supervisor has
        if signals.undecided or not signals.stopping:
            return None
        if self._worked_at is None or any(state.busy for state in pool.states):
            self._worked_at = evidence.now
        has_ended = pool.own.code is not None and all(member.is_done for member in pool.members)
        if self.post.group.roster.top_is_launcher:  # it might wait on, or start the ranks again
            has_ended |= not evidence.live
        overdue = evidence.now - self._worked_at >= self.post.request.settings.grace
        if not (has_ended or overdue or signals.insists):
            return None
        verdict = Verdict(outcome="interrupted", exit_code=128 + signals.stopping)
        if not has_ended and evidence.live:
            why = Detail.SECOND_CTRL_C if signals.insists else Detail.GRACE_SPENT
            verdict = verdict._replace(detail=why, subjects=tuple(evidence.live))
        return self._end(verdict, evidence)

    def _remark(self, decision: Decision, evidence: Evidence) -> None:
        if decision.action != RECOVERED:
            evidence = self.pool.describe(decision.verdict.culprits, ending=False)
        if decision.action == WARN:
            decision = decision._replace(verdict=reconsider(decision.verdict, evidence))
        self.reporter.publish(Event(decision, evidence))

    def _end(self, verdict: Verdict, evidence: Evidence) -> Ending:
        post, pool, grace = self.post, self.pool, self.post.request.settings.grace
        if verdict.outcome == "stalled":
            evidence = pool.describe(verdict.culprits, ending=True)
            verdict = reconsider(verdict, evidence)
        elif verdict.outcome == "failed" and failures.failed(evidence):
            verdict = verdict._replace(exit_code=post.group.parents_code or verdict.exit_code)
        again = self.retry(verdict, max(state.collectives for state in pool.states))
        patience, heard = _PATIENCE[verdict.outcome], pool.heard
        if post.team.hub:  # copies that are not bound to us obey this once they begin a rendezvous
            post.team.hub.order(End(verdict.exit_code, patience, again))
        if not self._under_srun:
            post.group.end(patience, grace)
        post.loop.until(lambda: all(member.has_ended for member in heard), patience + grace + 10)
        if self._under_srun:
            post.team.close()
            seconds = 1 if stalls.node_lost(evidence) else 5
            post.loop.until(lambda: post.group.code is not None, seconds)
        return Ending(verdict.exit_code, verdict, evidence, again)

    def _serve_status(self) -> None:
        hub, visitors = self.post.team.hub, self.post.group.probes.visitors
        askers = hub.askers if hub else []
        if visitors or askers:
            from ..report.live import status

            reply = status(self.reporter.run_id, self.pool.describe((), ending=False))
            while visitors:
                visitors.pop().send(wire.encode(reply))
            while askers:
                if channel := askers.pop().channel:
                    channel.send(encode(Status(reply)))

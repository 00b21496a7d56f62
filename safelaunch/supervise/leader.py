"""The supervisor that judges: of its own ranks, and of all who have linked to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .. import wire, words
from ..judge import failures, stalls
from ..judge.evidence import DEBUGGER, LOST, Condition, Evidence, Launch, Rank
from ..judge.judge import END, WARN, Decision, Judge, Limits, reconsider
from ..judge.verdict import Verdict
from ..link.messages import Describe, End, Hello, Snapshot, Start, Status, Watch, encode
from ..plan.plan import SRUN
from .group import State
from .post import Ending, Post

if TYPE_CHECKING:
    from ..link.hub import Member
    from ..report.reporter import Reporter

_PATIENCE = {"failed": 5}  # seconds from SIGTERM to SIGKILL; a stalled rank will not use them
_OTHERS_LINK_WITHIN = 2  # seconds, for which a leader whose rank ends at once stays


class Leader:
    def __init__(
        self, post: Post, reporter: Reporter, endpoint: str, retry: Callable[[Verdict, int], bool]
    ) -> None:
        self.post, self.reporter, self.retry = post, reporter, retry
        settings, launch = post.request.settings, post.request.plan.launch
        was_set = "stall-timeout" in settings.given
        kill = settings.on_stall == "kill"
        self.judge = Judge(Limits(settings.stall_timeout, settings.progress_timeout, kill, was_set))
        self._launch = launch._replace(endpoint=endpoint, probed=not settings.no_probe)
        self._began = self._worked_at = post.loop.now()
        self._bound = launch.ours or post.request.plan.copies == 1 or post.team.under_our_srun
        self._own = State()
        self._serial = 0

    @property
    def pause(self) -> float:
        return 0.1 if self.judge.failed_at is not None else 0.5 if self.judge.hurries else 1

    @property
    def _members(self) -> list[Member]:
        return list(hub.members.values()) if (hub := self.post.team.hub) else []

    @property
    def _states(self) -> list[State]:
        return [self._own, *(member.state for member in self._members if self._bound)]

    def bind(self) -> None:
        """A rendezvous has begun somewhere in the job."""
        self._bound = True

    def step(self) -> Ending | None:
        post, hub = self.post, self.post.team.hub
        self._own = post.group.look(self.judge.suspects)
        self._bound |= self._own.bound or any(member.state.bound for member in self._members)
        if hub:
            hub.news = False
            hub.order(Watch(self.judge.suspects, self.judge.hurries, self._bound))
        self._serve_status()
        evidence = self._evidence()
        self.reporter.remark_on(evidence)
        number = next((state.stopping for state in self._states if state.stopping), 0)
        if number and not post.signals.stopping and not evidence.having(DEBUGGER):
            post.signals.from_leader(number)  # to one of the job's supervisors is to all
        if post.signals.stopping:
            return self._wind_down(evidence)
        self._worked_at = evidence.now
        decision = self.judge.consider(evidence)
        if decision and decision.verdict and decision.action == END:
            return self._end(decision.verdict, evidence)
        if decision:
            self._remark(decision, evidence)
        return self._finish(evidence) if self._is_over(evidence) else None

    def _evidence(self) -> Evidence:
        now, launch, ranks = self.post.loop.now(), self._launch, list(self._own.ranks)
        if not self._bound:  # it may be one of many independent runs
            return Evidence(
                now, tuple(ranks), Launch(probed=launch.probed), not self._own.script_decides
            )
        for member in self._members:
            ranks += member.ranks(now)
        if self.post.request.plan.via == SRUN and self.post.team.hub and self._members:
            theirs: Launch = self._members[0].said[Hello].launch
            start: Start = self.post.team.hub.orders.get(Start) or Start("")
            launch = launch._replace(
                world=theirs.world, nodes=theirs.nodes, endpoint=f"{start.host}:{start.port}"
            )
        states = self._states
        launch = launch._replace(world=max(state.world for state in states) or launch.world)
        if (uplink := self.post.team.uplink) and uplink.was_linked:  # and is no longer
            ranks += _cut_off(ranks, launch)
        ranks.sort(key=lambda rank: rank.number)
        return Evidence(
            now, tuple(ranks), launch, not any(state.script_decides for state in states)
        )

    def _is_over(self, evidence: Evidence) -> bool:
        plan, members = self.post.request.plan, self._members
        if self._own.code is None or (self.judge.failed_at is not None and evidence.live):
            return False
        if plan.via == SRUN:  # its last words may still be on their way
            return not any(member.is_linked for member in members) or self._srun_has_long_ended()
        expected = self.post.team.hub and len(members) < plan.copies - 1
        if expected and evidence.now - self._began < _OTHERS_LINK_WITHIN:
            return False
        return all(member.is_done for member in members)

    def _srun_has_long_ended(self) -> bool:
        return self.post.loop.now() - (self.post.group.roster.slots[0].ended_at or 0) > 1

    def _finish(self, evidence: Evidence) -> Ending:
        code = self._own.code or 0
        if not code:
            return Ending(
                0, Verdict(None, "the job succeeded", outcome="succeeded", exit_code=0), evidence
            )
        verdict = stalls.node_lost(evidence) or Verdict(None, f"srun exited with code {code}")
        return self._end(verdict._replace(outcome="failed", exit_code=code), evidence)

    def _wind_down(self, evidence: Evidence) -> Ending | None:
        """After a signal that asks the job to stop. Ranks that die of it have not crashed."""
        signals, states = self.post.signals, self._states
        if signals.undecided:
            return None
        if evidence.having(DEBUGGER) and self.post.request.plan.via == SRUN:
            signals.forgive_interrupt()  # as that rank's own supervisor has
            if not signals.stopping:
                return None
        if any(state.busy for state in states):
            self._worked_at = evidence.now
        launcher_is_done = self._own.code is not None or self.post.group.roster.top_is_launcher
        has_ended = not evidence.live and (self.post.request.plan.via == SRUN or launcher_is_done)
        has_ended &= bool(evidence.ranks) or self._own.code is not None
        has_ended |= self._own.code is not None and all(
            m.is_done for m in self._members if self._bound
        )
        overdue = evidence.now - self._worked_at >= self.post.request.settings.grace
        if not (has_ended or overdue or signals.insists):
            return None
        summary = f"ended by {words.signal(signals.stopping)}"
        if not has_ended:
            why = "a second Ctrl-C" if signals.insists else "no work in --grace"
            summary += f"; after {why}, killed {words.count(len(evidence.live), 'rank')}"
        verdict = Verdict(None, summary, outcome="interrupted", exit_code=128 + signals.stopping)
        return self._end(verdict, evidence)

    def _remark(self, decision: Decision, evidence: Evidence) -> None:
        if decision.verdict and decision.action == WARN:
            evidence = self._describe(decision.verdict.culprits, ending=False)
            decision = decision._replace(verdict=reconsider(decision.verdict, evidence))
        elif decision.verdict:
            evidence = self._describe((), ending=False)
        self.reporter.interim(decision, evidence, self.judge)

    def _end(self, verdict: Verdict, evidence: Evidence) -> Ending:
        post, hub, grace = self.post, self.post.team.hub, self.post.request.settings.grace
        if verdict.outcome == "stalled":
            evidence = self._describe(verdict.culprits, ending=True)
            verdict = reconsider(verdict, evidence)
        elif verdict.outcome == "failed" and failures.failed(evidence):
            verdict = verdict._replace(exit_code=post.group.parents_code or verdict.exit_code)
        again = self.retry(verdict, max(state.collectives for state in self._states))
        patience = 0 if verdict.outcome == "interrupted" else _PATIENCE.get(verdict.outcome, 1)
        if hub:
            hub.order(End(verdict.exit_code, patience, again, only_if_bound=not self._bound))
        if post.request.plan.via != SRUN:
            post.group.end(patience, grace)
        members = [
            member
            for member in self._members
            if self._bound and not member.is_silent(post.loop.now())
        ]
        post.loop.until(lambda: all(member.has_ended for member in members), patience + grace + 10)
        if post.request.plan.via == SRUN:
            post.team.close()
            post.loop.until(
                lambda: post.group.code is not None, 1 if stalls.node_lost(evidence) else 5
            )
        return Ending(verdict.exit_code, verdict, evidence, again)

    def _describe(self, culprits: tuple[int, ...], ending: bool) -> Evidence:
        """The present evidence, with the stacks that are not taken every second."""
        post, hub = self.post, self.post.team.hub
        self._serial += 1
        asked = [
            member
            for member in self._members
            if self._bound and not member.is_silent(post.loop.now())
        ]
        if hub and asked:
            hub.order(Describe(self._serial, culprits[:1000], ending), standing=False)
        self._own = post.group.last_words(self._own, culprits, ending)

        def has_answered(member: Member) -> bool:
            return member.is_done or member.said[Snapshot].answers == self._serial

        asked = [member for member in asked if Snapshot in member.said]
        post.loop.until(lambda: all(map(has_answered, asked)), 4 if culprits or ending else 1)
        return self._evidence()

    def _serve_status(self) -> None:
        hub, visitors = self.post.team.hub, self.post.group.probes.visitors
        askers = hub.askers if hub else []
        if visitors or askers:
            reply = self.reporter.status(self._describe((), ending=False))
            while visitors:
                visitors.pop().send(wire.encode(reply))
            while askers:
                if channel := askers.pop().channel:
                    channel.send(encode(Status(reply)))


def _cut_off(ours: list[Rank], launch: Launch) -> list[Rank]:
    world = max([launch.world, *(r.condition.join.world for r in ours if r.condition.join)])
    lost, known = Condition(LOST, fresh=False), {rank.number for rank in ours}
    return [Rank(n, lost, "the rest of the job") for n in range(world) if n not in known]

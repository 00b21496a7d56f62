"""The leader's own ranks and those of all who have linked to it, as one piece of evidence."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..link.messages import Describe, Hello, Snapshot, Start
from ..model.evidence import LOST, Condition, Evidence, Launch, Rank
from ..plan.plan import SRUN
from .group import State
from .post import Post

if TYPE_CHECKING:
    from ..link.hub import Member

_OTHERS_LINK_WITHIN = 2  # seconds, for which a leader whose rank ends at once stays


class Pool:
    def __init__(self, post: Post, endpoint: str) -> None:
        self.post, plan = post, post.request.plan
        self.own = State()
        self.is_bound = post.shares_a_fate_from_the_start
        self._launch = plan.launch._replace(
            endpoint=endpoint, probed=not post.request.settings.no_probe
        )
        self._began, self._serial = post.loop.now(), 0

    @property
    def _linked(self) -> list[Member]:
        return list(hub.members.values()) if (hub := self.post.team.hub) else []

    @property
    def members(self) -> list[Member]:
        """Those whose fate we share: until a rendezvous, copies may be independent runs."""
        return self._linked if self.is_bound else []

    @property
    def heard(self) -> list[Member]:
        now = self.post.loop.now()
        return [member for member in self.members if not member.is_silent(now)]

    @property
    def states(self) -> list[State]:
        return [self.own, *(member.state for member in self.members)]

    def look(self, deep: bool) -> None:
        self.own = self.post.group.look(deep)
        self.is_bound |= self.own.bound or any(member.state.bound for member in self._linked)

    def evidence(self) -> Evidence:
        now, team, states = self.post.loop.now(), self.post.team, self.states
        launch = self._launch if self.is_bound else Launch(probed=self._launch.probed)
        if self.post.request.plan.via == SRUN and team.hub and self.members:
            theirs: Launch = self.members[0].said[Hello].launch  # --srun-args may have changed it
            start: Start = team.hub.orders.get(Start) or Start("")
            endpoint = f"{start.host}:{start.port}"
            launch = launch._replace(world=theirs.world, nodes=theirs.nodes, endpoint=endpoint)
        launch = launch._replace(world=max(state.world for state in states) or launch.world)
        ranks = [*self.own.ranks, *(rank for member in self.members for rank in member.ranks(now))]
        if self.is_bound and team.uplink and team.uplink.was_linked:  # and is no longer
            ranks += _cut_off(ranks, launch)
        ranks.sort(key=lambda rank: rank.number)
        return Evidence(now, tuple(ranks), launch, not any(s.script_decides for s in states))

    def describe(self, culprits: tuple[int, ...], ending: bool) -> Evidence:
        """The present evidence, with the stacks that are not taken every second."""
        hub, self._serial = self.post.team.hub, self._serial + 1
        asked = [member for member in self.heard if Snapshot in member.said]
        if hub and asked:
            hub.order(Describe(self._serial, culprits[:1000], ending), standing=False)
        self.own = self.post.group.last_words(self.own, culprits, ending)

        def all_have_answered() -> bool:
            return all(m.is_done or m.said[Snapshot].answers == self._serial for m in asked)

        self.post.loop.until(all_have_answered, 4 if culprits or ending else 1)
        return self.evidence()

    def is_over(self) -> bool:
        post, linked = self.post, self._linked
        if self.own.code is None:
            return False
        if post.request.plan.via == SRUN:  # the nodes' last words may still be on their way
            long_ago = post.loop.now() - (post.group.roster.slots[0].ended_at or 0) > 1
            return long_ago or not any(member.is_linked for member in linked)
        more_may_come = post.team.hub and len(linked) < post.request.plan.copies - 1
        if more_may_come and post.loop.now() - self._began < _OTHERS_LINK_WITHIN:
            return False
        return all(member.is_done for member in linked)


def _cut_off(ours: list[Rank], launch: Launch) -> list[Rank]:
    world = max([launch.world, *(r.condition.join.world for r in ours if r.condition.join)])
    lost, known = Condition(LOST, fresh=False), {rank.number for rank in ours}
    return [Rank(n, lost, "the rest of the job") for n in range(world) if n not in known]

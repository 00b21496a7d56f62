"""Whose fate a supervisor shares, which role that gives it, and whose ranks it judges.

Supervisors that another launcher started may be independent runs. They share one fate only once a
rank of one of them needs the others'.
"""

from collections.abc import Sequence

from ..base import timings
from ..base.addresses import clean, is_loopback
from ..model import Condition, Evidence, Launch, NodeState, Rank
from ..model.states import GONE, LOST, UNKNOWN, LinkState, Role
from .unrecorded import with_unrecorded_waits

UNSEEN_HOSTS = "the rest of the job"  # as a supervisor that is cut off calls them


def role_of(link: LinkState, is_one_job: bool, seconds_watched: float) -> Role:
    if link is LinkState.NO_LEADER:
        return Role.LEADER
    if link is LinkState.LEADER_DEGRADED:
        return Role.DEGRADED
    if link is LinkState.DIALLING:
        return Role.DIALLING if seconds_watched < timings.PEERS_LINK else Role.INDEPENDENT
    if not is_one_job:
        return Role.INDEPENDENT
    return Role.CUT_OFF if link is LinkState.DROPPED else Role.FOLLOWER


def needs_peers(condition: Condition, local_ranks: int, starts_its_own: bool = False) -> bool:
    """It is in a group that does not fit inside this supervisor, or has a Trainer that will be."""
    if join := condition.join:
        # Ranks of the script's own making are counted only as they come.
        is_local = join.endpoint.startswith("file:") or is_loopback(clean(join.endpoint)[0])
        may_yet_fit = starts_its_own and is_local and not join.done
        return not join.world or (join.world > local_ranks and not may_yet_fit)
    shape = condition.setup.shape
    return bool(shape and shape.distributed and shape.devices * shape.nodes > local_ranks)


def as_heard(state: NodeState, silence: float, is_degraded: bool) -> NodeState:
    """A peer's state, for what its last word is still worth. A closed link is endless silence."""
    if state.code is not None or silence < timings.PEER_STALE:
        return state
    if silence < timings.PEER_LOST:
        ranks = (r.with_condition(fresh=False) for r in state.ranks)
        return state._replace(ranks=tuple(ranks), lag=state.lag + silence)
    unheard = Condition(UNKNOWN if is_degraded else LOST, fresh=False)
    ranks = (r if r.state == GONE else Rank(r.number, unheard, r.host, r.pid) for r in state.ranks)
    return state._replace(ranks=tuple(ranks), others_work=False, lag=0.0)


def combine(now: float, states: Sequence[NodeState], launch: Launch, role: Role) -> Evidence:
    """The evidence of all the supervisors that share one fate."""
    launch = launch._replace(world=max(state.world for state in states) or launch.world)
    ranks = [rank for state in states for rank in state.ranks]
    if role is Role.CUT_OFF:
        world = max([launch.world, *(r.join.world for r in ranks if r.join)])
        lost = Condition(LOST, fresh=False)
        known = {rank.number for rank in ranks}
        ranks += [Rank(n, lost, UNSEEN_HOSTS) for n in range(world) if n not in known]
    ranks.sort(key=lambda rank: rank.number)
    evidence = Evidence(
        now=now,
        ranks=tuple(ranks),
        launch=launch,
        failure_ends_job=not any(state.script_decides for state in states),
        others_work=any(state.others_work for state in states),
        has_driver=any(state.has_driver for state in states),
        lag=max(state.lag for state in states),
    )
    return with_unrecorded_waits(evidence)

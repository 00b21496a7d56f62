"""Decide a supervisor's role, and merge what several supervisors know into one `Evidence`.

A supervisor is one safelaunch process that watches ranks. The leader is the supervisor that decides
for the whole job, and the others are its peers. run/cluster.py is the main caller.

Supervisors that another launcher started, as in `srun safelaunch`, may be independent runs. They
are treated as one job only once a rank of one of them needs the ranks of the others.
"""

from collections.abc import Sequence

from ..base import timings
from ..base.addresses import clean, is_loopback
from ..model import Condition, Evidence, Launch, NodeState, Rank
from ..model.states import GONE, LOST, UNKNOWN, LinkState, Role
from .unrecorded import with_unrecorded_waits

# The host name that a supervisor shows for ranks that it cannot see, having lost its leader.
UNSEEN_HOSTS = "the rest of the job"


def role_of(link: LinkState, is_one_job: bool, seconds_watched: float) -> Role:
    """Return a supervisor's role, given the state of its link to the leader.

    The role determines whether the supervisor judges the ranks itself, or leaves that to the
    leader.
    """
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
    """Return whether a rank needs ranks that belong to other supervisors.

    It does if its process group is larger than the `local_ranks` of this supervisor, or if its
    Lightning Trainer is going to create such a group. `starts_its_own` means that the script starts
    ranks itself.
    """
    if join := condition.join:
        # Ranks that the script starts are counted only as they appear, so an unfinished local
        # rendezvous may still turn out to fit inside this supervisor.
        is_local = join.endpoint.startswith("file:") or is_loopback(clean(join.endpoint)[0])
        may_yet_fit = starts_its_own and is_local and not join.done
        return not join.world or (join.world > local_ranks and not may_yet_fit)
    shape = condition.setup.shape
    return bool(shape and shape.distributed and shape.devices * shape.nodes > local_ranks)


def adjusted_for_silence(state: NodeState, silence: float, is_degraded: bool) -> NodeState:
    """Return a peer's last reported state, adjusted for `silence` seconds without news from it.

    After a short silence its ranks are marked as stale. After a long one they are lost, or unknown
    if the peer is degraded, meaning that safelaunch's own code has failed there. A closed link
    counts as infinite silence.
    """
    if state.code is not None or silence < timings.PEER_STALE:
        return state
    if silence < timings.PEER_LOST:
        ranks = (rank.with_condition(fresh=False) for rank in state.ranks)
        return state._replace(ranks=tuple(ranks), lag=state.lag + silence)
    unheard = Condition(UNKNOWN if is_degraded else LOST, fresh=False)
    ranks = (
        rank if rank.state == GONE else Rank(rank.number, unheard, rank.host, rank.pid)
        for rank in state.ranks
    )
    return state._replace(ranks=tuple(ranks), others_work=False, lag=0.0)


def combine(now: float, states: Sequence[NodeState], launch: Launch, role: Role) -> Evidence:
    """Merge the states of all the supervisors of one job into its evidence.

    A supervisor that is cut off from its leader adds every rank that it cannot see as lost.
    """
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

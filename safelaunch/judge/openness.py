"""Whether anything outside a job that stands still could wake it. If we cannot tell, it could."""

from __future__ import annotations

from ..base import timings
from ..model import NOW, Condition, Evidence, Gpu, Group, Observation, Rank, Standing
from ..model.states import IDLE, LOST, STOPPED, WAITING
from . import joining, stacks
from .activity import Activity

_KEEP_THEIR_OWN_TIME = (stacks.RPC, stacks.AGENT, "monitored_barrier")


def with_its_wait(seen: Observation, condition: Condition, activity: Activity) -> Condition:
    """What one rank can tell by itself. Who is in its groups is for `is_closed` to check."""
    dependence, join = activity.dependence, seen.life.join
    standing = (seen.answer and seen.answer.standing) or Standing()
    timeouts = [group.timeout for group in seen.groups] + [join.timeout if join else 0]
    if activity.inside and _threads_share_its_group(seen):
        dependence = dependence._replace(is_open=False, chain=dependence.chain[:1])
    is_open, deadlines, timeout = dependence.is_open, [], 0.0
    if activity.state == STOPPED:
        is_open = activity.uninterruptible
    elif activity.inside == stacks.RENDEZVOUS:
        deadlines = [join.timeout if join else 0, standing.alarm]
    elif activity.inside:
        groups = _groups_awaited(seen, activity.inside, standing)
        is_open |= not groups or any(group.is_foreign for group in groups)
        deadlines = [standing.timeout, standing.alarm, *(group.timeout for group in groups)]
        timeout = min((each.timeout for each in groups), default=join.timeout if join else 0.0)
    on_nccl = activity.uses_nccl and activity.inside != stacks.RENDEZVOUS
    is_unseen = activity.gpu is Gpu.UNSEEN or activity.queued or not seen.record
    return condition._replace(
        timeout=timeout,
        may_await_gpu=on_nccl and (bool(activity.inside) or activity.entered_call != NOW),
        hides_gpu_work=on_nccl and is_unseen,
        groups=seen.groups if on_nccl and not seen.record else (),
        waits=dependence.chain if activity.state in (WAITING, IDLE, STOPPED) else (),
        is_open=is_open or seen.driven,
        has_deadline=any(0 < each <= timings.SHORT_DEADLINE for each in deadlines),
        longest_timeout=max([*timeouts, *deadlines]),
        is_polling=dependence.is_polling and not activity.inside,
        has_traffic=activity.has_traffic,
    )


def _threads_share_its_group(seen: Observation) -> bool:
    """Each thread that it may depend on has a call pending on the one group that it waits in."""
    pending = seen.record.pending if seen.record else ()
    return 0 < seen.threads_in_calls < len(pending) and len({call.group for call in pending}) == 1


def _groups_awaited(seen: Observation, inside: str, standing: Standing) -> list[Group]:
    """Those in which it may be waiting. None, if it may be waiting in one that we do not know."""
    record = seen.record
    if inside in _KEEP_THEIR_OWN_TIME or (record and record.has_strangers):
        return []
    pending = record.pending if record else ()
    if record and record.making:
        return [record.making, *seen.groups]
    names = {standing.group} if standing.group else {call.group for call in pending}
    if record and not names and record.only_gloo and inside in (stacks.WAIT, stacks.POLL):
        return []  # No group of torch's has made that Work.
    if not record and inside == stacks.WAIT and standing.call != "wait":
        return []  # Anybody may complete a Future.
    return [group for group in seen.groups if group.name in names or not names]


def is_closed(evidence: Evidence, for_a_proof: bool = False) -> bool:
    """Only the job itself could end each rank's wait. A proof holds however long a kernel takes."""
    conditions = [rank.condition for rank in evidence.live if rank.state != LOST]
    if any(each.is_open or (each.has_deadline and not for_a_proof) for each in conditions):
        return False
    waiting = evidence.having(WAITING)
    if not for_a_proof and len(waiting) == len(conditions):
        if any(each.hides_gpu_work for each in conditions):
            return False
    arriving = [r.condition.join for r in waiting if r.condition.inside == stacks.RENDEZVOUS]
    if not all(join and joining.is_ours(evidence, join) for join in arriving):
        return False
    grouped = [rank for rank in waiting if rank.condition.inside != stacks.RENDEZVOUS]
    if not grouped:
        return True
    return joining.all_members_are_ours(evidence) and _groups_agree(evidence, grouped)


def _groups_agree(evidence: Evidence, waiting: list[Rank]) -> bool:
    """Each member of a group in which a rank waits has that group too, as far as we can see."""
    records = {rank.number: rank.record for rank in evidence.live if rank.record}
    awaited: set[Group] = set()
    for rank in waiting:
        if record := rank.record:
            names = {call.group for call in record.pending}
            awaited.update(Group(g.name, g.runs) for g in record.groups if g.name in names)
    # Names may differ within a group, so only the members are compared.
    return all(
        member not in records or any(each.runs == runs for each in records[member].groups)
        for runs in {group.runs for group in awaited}
        for member in Group("", runs).members()
    )


def patience(evidence: Evidence) -> float:
    """How long open waits are given, if the user has not said."""
    return max([timings.OPEN_WAIT, *(rank.condition.longest_timeout for rank in evidence.live)])

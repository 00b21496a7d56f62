"""Whether anything outside a job that stands still could wake it. If we cannot tell, it could."""

from __future__ import annotations

from ..base import timings
from ..model import Evidence, Group, Rank
from ..model.states import LOST, WAITING
from . import joining, stacks


def is_closed(evidence: Evidence, but_for_deadlines: bool = False) -> bool:
    """Only the job itself could end each rank's wait."""
    conditions = [rank.condition for rank in evidence.live if rank.state != LOST]
    if any(each.is_open or (each.has_deadline and not but_for_deadlines) for each in conditions):
        return False
    waiting = evidence.having(WAITING)
    arriving = [r.condition.join for r in waiting if r.condition.inside == stacks.RENDEZVOUS]
    if not all(join and joining.is_ours(evidence, join) for join in arriving):
        return False
    grouped = [rank for rank in waiting if rank.condition.inside != stacks.RENDEZVOUS]
    return not grouped or (
        joining.all_members_are_ours(evidence) and _groups_agree(evidence, grouped)
    )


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

"""Slurm kills the leader along with its batch shell. The copies then pool what the signal found."""

from __future__ import annotations

from ..base import timings
from ..judge import roles
from ..link.link import Link
from ..model import Evidence, Launch, NodeState, Role


async def gather(link: Link, own: NodeState, launch: Launch) -> Evidence | None:
    """Only the first copy gets the evidence, and only if the leader has gone."""
    loop, request, uplink = link.loop, link.request, link.uplink
    assert uplink
    await loop.wait_for(lambda: uplink.end or not uplink.is_linked, timings.LEADER_VANISHES)
    if uplink.end or uplink.is_linked:
        return None
    among = Link(loop, request)
    among.regroup()
    try:
        if ours := among.uplink:
            if await loop.wait_for(lambda: ours.is_linked, timings.ORPHANS_GATHER):
                ours.report(own)
                await ours.leave(gives_up=lambda: True)
            return None
        others = request.plan.supervisors - 1
        await loop.wait_for(
            lambda: sum(bool(p.node.ranks) for p in among.peers) >= others, timings.ORPHANS_GATHER
        )
        return roles.combine(loop.now(), [own, *(p.node for p in among.peers)], launch, Role.LEADER)
    finally:
        await among.close()

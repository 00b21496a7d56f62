"""Collects the evidence for a report when the signal that stops a Slurm job has killed its leader.

The leader is the supervisor that decides for the job. If it has run srun, it lives in the batch
step, and Slurm kills it along with the batch shell. The supervisors under srun then send the state
of their ranks from before the signal to supervisor 0, which writes the report instead.

An uplink is a peer's connection to the leader.
"""

from __future__ import annotations

from ..base import timings
from ..judge import roles
from ..link.link import Link
from ..model import Evidence, Launch, NodeState, Role


async def gather(link: Link, own: NodeState, launch: Launch) -> Evidence | None:
    """Wait briefly to see whether the leader dies. If it does, pool the states over a new link.

    Return the evidence on supervisor 0, once the others have sent theirs or the time is up. Return
    None on any other supervisor, or if the leader has survived. This runs in the main task.
    """
    loop, request, uplink = link.loop, link.request, link.uplink
    assert uplink
    await loop.wait_for(lambda: uplink.end or not uplink.is_linked, timings.LEADER_VANISHES)
    if uplink.end or uplink.is_linked:
        return None

    new_link = Link(loop, request)
    new_link.open_without_leader()

    def all_have_reported() -> bool:
        reported = [peer for peer in new_link.peers if peer.node.ranks]
        return len(reported) >= request.plan.supervisors - 1

    try:
        if new_uplink := new_link.uplink:
            if await loop.wait_for(lambda: new_uplink.is_linked, timings.ORPHANS_GATHER):
                new_uplink.send_state(own)
                await new_uplink.leave(gives_up=lambda: True)
            return None
        await loop.wait_for(all_have_reported, timings.ORPHANS_GATHER)
        states = [own, *(peer.node for peer in new_link.peers)]
        return roles.combine(loop.now(), states, launch, Role.LEADER)
    finally:
        await new_link.close()

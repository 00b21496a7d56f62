"""The part of a supervisor that reports to a leader, and does as it says."""

from __future__ import annotations

from ..base import timings
from ..link.messages import Ended
from ..link.uplink import Uplink
from ..model.evidence import NodeState
from ..starters.starter import Starter
from .attempts import Ending


async def describe(uplink: Uplink, starter: Starter, state: NodeState) -> NodeState:
    """No new sample is taken: the ranks' states must be those that the leader has judged."""
    asked, uplink.describe = uplink.describe, None
    assert asked
    state = await starter.describe(state, asked.culprits, asked.ending)
    uplink.report(state, starter.request.machine.host, asked.serial)
    if asked.ending:  # A newer report would replace these stacks before the leader has used them.
        await uplink.loop.wait_for(
            lambda: uplink.end or not uplink.is_linked, timings.LEADER_DECIDES
        )
    return state


async def obey(uplink: Uplink, starter: Starter, state: NodeState) -> Ending | None:
    settings = starter.request.settings
    if end := uplink.end:
        await starter.end(end.patience, settings.grace)
        uplink.say(Ended())
        # Our exit may make the launcher kill the leader, which has yet to write the report.
        seconds = settings.grace + timings.LEADER_REPORTS
        await uplink.loop.wait_for(lambda: not uplink.is_linked, seconds)
        return Ending(end.code, again=end.again)
    # A failure is the leader's to judge. After a success, another node may yet cause a restart.
    awaits_the_leader = state.code or (settings.restarts and starter.restarts_with_peers)
    if state.code is None or (awaits_the_leader and not state.stopping):
        return None
    await uplink.leave()
    return Ending(128 + state.stopping if state.stopping else 0)

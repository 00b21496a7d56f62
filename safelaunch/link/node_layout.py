"""Finds out which node each supervisor is on, where the launcher does not say.

Some launchers, such as mpirun, do not tell a supervisor which node it is on. The supervisors
then open a link just for this: each sends its host's name to supervisor 0, the leader, which
numbers the hosts and sends the result back. run/job.py calls `discover` once, before the first
attempt, and all of the coroutines here run in its main task.

`Site` calls the supervisors "tasks", as launchers do.

An uplink is a peer's connection to the leader.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..base import timings
from ..base.loop import Loop
from ..base.types import Callback
from ..plan import Request
from ..sites.site import Site
from .link import Link
from .messages import Layout

_UNKNOWN_NODE = -1  # for a supervisor that has not connected


async def discover(loop: Loop, request: Request, is_stopping: Callback) -> Site:
    """Wait for the supervisors to compare their hosts. Return our site, corrected if possible."""
    site = request.site
    # The job's name is changed so that this link is not mistaken for that of an attempt.
    link = Link(loop, request._replace(site=site._replace(job=f"{site.job} census")))
    await link.open()
    try:
        layout = await (_collect(link, is_stopping) if link.hub else _receive(link, is_stopping))
    finally:
        await link.close()
    return placed(site, layout.nodes if layout else ())


async def _collect(link: Link, is_stopping: Callback) -> Layout:
    """As the leader, wait for the peers, send them the layout, and wait for them to disconnect.

    The first wait ends when all have connected, or when no new one has for some time.
    """
    hub = link.hub
    assert hub
    supervisors = link.request.site.tasks
    peers_seen = -1  # This is below any real count, so that we wait at least once.

    def has_changed() -> object:
        return len(hub.peers) > peers_seen or is_stopping()

    while len(hub.peers) > peers_seen and len(hub.peers) < supervisors - 1 and not is_stopping():
        peers_seen = len(hub.peers)
        await hub.loop.wait_for(has_changed, timings.FIRST_PEER_LINKS)
    hosts = {0: link.request.machine.host}
    for number, peer in sorted(hub.peers.items()):
        hosts[number] = peer.hello.host
    layout = _layout_of(hosts, supervisors)
    hub.broadcast(layout)
    await hub.loop.wait_for(lambda: all(peer.is_done for peer in link.peers), timings.LEADER_READS)
    return layout


def _layout_of(hosts: dict[int, str], supervisors: int) -> Layout:
    """Number the hosts in order of first appearance. `hosts` is keyed by supervisor number."""
    node_of_host = {host: node for node, host in enumerate(dict.fromkeys(hosts.values()))}
    every_host = (hosts.get(number, "") for number in range(supervisors))
    return Layout(tuple(node_of_host.get(host, _UNKNOWN_NODE) for host in every_host))


async def _receive(link: Link, is_stopping: Callback) -> Layout | None:
    """As a peer, wait to be connected and then for the layout. Return None if it does not come."""
    uplink = link.uplink
    assert uplink

    def is_over() -> object:
        return uplink.layout or is_stopping()

    await link.loop.wait_for(lambda: is_over() or uplink.is_linked, timings.FIRST_PEER_LINKS)
    await link.loop.wait_for(lambda: is_over() or not uplink.is_linked, timings.NEGOTIATION)
    return uplink.layout


def placed(site: Site, nodes: Sequence[int]) -> Site:
    """Return the site with its guesses replaced by a layout, or unchanged if that says too little.

    `nodes` has each supervisor's node, or -1 for one that has not connected. It is empty if no
    layout has arrived.
    """
    if len(nodes) != site.tasks or nodes[site.task] < 0:
        # On any node but the first, the launcher's own numbers show how many supervisors each has.
        is_known = site.guessed_local_tasks and site.node and site.nodes > 1
        return site._replace(guessed_nodes=False, guessed_local_tasks=False) if is_known else site
    our_node = nodes[site.task]
    local_tasks = nodes.count(our_node)
    is_complete = min(nodes) >= 0
    if site.guessed_local_tasks:
        # The supervisors on one host always find each other, since they share its files. So their
        # count is of use even if those of other hosts are missing.
        divides_evenly = site.tasks % local_tasks == 0
        is_usable = local_tasks > site.local_task and (is_complete or divides_evenly)
    else:
        is_usable = is_complete and local_tasks == site.local_tasks
    if not is_usable:
        return site
    return site._replace(
        node=our_node,
        nodes=max(nodes) + 1 if is_complete else site.tasks // local_tasks,
        local_tasks=local_tasks,
        guessed_nodes=False,
        guessed_local_tasks=False,
    )

"""Where a launcher does not tell its copies which node they are on, they compare their hosts."""

from __future__ import annotations

from collections.abc import Sequence

from ..base import timings
from ..base.loop import Loop
from ..base.types import Callback
from ..plan import Request
from ..sites.site import Site
from .link import Link
from .messages import Layout


async def take(loop: Loop, request: Request, stop: Callback) -> Site:
    site = request.site
    link = Link(loop, request._replace(site=site._replace(job=f"{site.job} census")))
    await link.open()
    try:
        layout = await (_gather(link, stop) if link.hub else _await(link, stop))
    finally:
        await link.close()
    return placed(site, layout.nodes if layout else ())


async def _gather(link: Link, stop: Callback) -> Layout:
    hub, tasks, present = link.hub, link.request.site.tasks, -1
    assert hub

    def has_news() -> object:
        return len(hub.peers) > present or stop()

    while present < len(hub.peers) < tasks - 1 and not stop():
        present = len(hub.peers)
        await hub.loop.wait_for(has_news, timings.FIRST_PEER_LINKS)
    hosts = {
        0: link.request.machine.host,
        **{n: p.hello.host for n, p in sorted(hub.peers.items())},
    }
    numbers = {host: number for number, host in enumerate(dict.fromkeys(hosts.values()))}
    layout = Layout(tuple(numbers.get(hosts.get(task, ""), -1) for task in range(tasks)))
    hub.order(layout)
    await hub.loop.wait_for(lambda: all(peer.is_done for peer in link.peers), timings.LEADER_READS)
    return layout


async def _await(link: Link, stop: Callback) -> Layout | None:
    uplink = link.uplink
    assert uplink

    def is_over() -> object:
        return uplink.layout or stop()

    await link.loop.wait_for(lambda: is_over() or uplink.is_linked, timings.FIRST_PEER_LINKS)
    await link.loop.wait_for(lambda: is_over() or not uplink.is_linked, timings.NEGOTIATION)
    return uplink.layout


def placed(site: Site, nodes: Sequence[int]) -> Site:
    """`nodes` has each task's node, or -1 for one that was not heard from."""
    if len(nodes) != site.tasks or (node := nodes[site.task]) < 0:
        # On a later node, the launcher's numbers have shown how many copies each has.
        is_known = site.guessed_local_tasks and site.node and site.nodes > 1
        return site._replace(guessed_nodes=False, guessed_local_tasks=False) if is_known else site
    here = nodes.count(node)
    is_whole = min(nodes) >= 0
    if not site.guessed_local_tasks:
        is_usable = is_whole and here == site.local_tasks
    else:  # The copies on one host always find each other, since they share its files.
        is_usable = here > site.local_task and (is_whole or not site.tasks % here)
    if not is_usable:
        return site
    count = max(nodes) + 1 if is_whole else site.tasks // here
    return site._replace(
        node=node, nodes=count, local_tasks=here, guessed_nodes=False, guessed_local_tasks=False
    )

"""Starts torchrun, which starts this node's ranks and meets the torchruns of the other nodes.

The endpoint is the address and port at which they meet. It is checked before torchrun starts.
"""

from __future__ import annotations

from ..base.addresses import clean
from ..base.errors import Refusal
from ..plan import Endpoint, Invocation, Note, Request, Run, commands
from ..rendezvous import endpoints, network
from ..rendezvous.endpoints import TORCHS_PORT, RequestedEndpoint, address_note, open_port
from ..sites.site import NODE
from .local import Local

_C10D_DEFAULT_PORT = 29400


class Torchrun(Local):
    """Runs one torchrun on this node."""

    @staticmethod
    def find_endpoint(request: Request) -> Endpoint:
        """Return where torchrun is to meet. On several nodes, the user's address must be kept."""
        has_several_nodes = request.plan.launch.nodes > 1
        rdzv_endpoint = request.torchrun_value("rdzv_endpoint")
        if rdzv_endpoint:
            host, port = clean(rdzv_endpoint)
            if has_several_nodes:
                _check_node_rank(request, host, port)
                return endpoints.gloo_interface_toward(host, request)
            return _endpoint_for_one_node(request, host, port)
        if has_several_nodes:
            return _endpoint_for_several_nodes(request)
        return endpoints.on_this_machine(request)

    @staticmethod
    def invocation(request: Request, run: Run) -> Invocation:
        argv = commands.torchrun(request, run)
        return Local.invocation(request, run)._replace(argv=argv)

    async def start(self, run: Run) -> None:
        if run.endpoint.port:
            self.agent_endpoint = f"{run.endpoint.address}:{run.endpoint.port}"
        else:
            self.agent_endpoint = self.request.torchrun_value("rdzv_endpoint")
        await super().start(run)


def _endpoint_for_one_node(request: Request, host: str, port: int | None) -> Endpoint:
    """Return another port for a one-node job whose --rdzv_endpoint is taken, or an empty endpoint.

    On the port that is taken, torchrun would use another job's store, and die with that job.
    """
    backend = request.torchrun_value("rdzv_backend")
    if not port and backend == "c10d":
        port = _C10D_DEFAULT_PORT
    if not port or backend not in ("", "static", "c10d") or not network.is_this_host(host):
        return Endpoint()
    reserved_port = open_port(RequestedEndpoint(host, port), [])
    reserved_port.close()
    if reserved_port.port == port:
        return Endpoint()
    note = Note(f"port {port} is taken, so this job's rendezvous uses port {reserved_port.port}")
    return Endpoint(host, reserved_port.port, notes=(note,))


def _check_node_rank(request: Request, host: str, port: int | None) -> None:
    """Refuse a static rendezvous if this node has no node rank and is not `host`.

    Without a node rank, torchrun takes every node for node 0.
    """
    is_static = request.torchrun_value("rdzv_backend") in ("", "static") and not request.is_elastic
    has_node_rank = request.settings.node_rank is not None or request.site.kind == NODE
    if is_static and not has_node_rank and not endpoints.leads_here(host, port or TORCHS_PORT):
        nodes = request.plan.launch.nodes
        raise Refusal(
            f"the job has {nodes} nodes, and this one was not told which of them it is",
            fix=f"give --node-rank 0 on {host}, and 1 to {nodes - 1} on the others",
        )


def _endpoint_for_several_nodes(request: Request) -> Endpoint:
    """Check the address and port that were given, and return them unchanged.

    Every node has been given the same ones, so no node can change them alone. Node 0 refuses to
    start if the port is taken, and any other node adds a note if it cannot reach the address.
    """
    wanted = endpoints.requested(request)
    address = wanted.address
    port = wanted.port or TORCHS_PORT
    if not address:
        return Endpoint()
    _check_node_rank(request, address, port)
    notes = address_note(wanted, address)
    if request.settings.node_rank == 0 or (request.site.kind == NODE and not request.plan.node):
        open_port(wanted._replace(port=port, port_is_firm=True), notes).close()
    else:
        obstacle = network.obstacle(address, port)
        if obstacle and not obstacle.is_refusal:  # A refusal only means that nothing listens yet.
            host = request.machine.host
            notes.append(Note(f"{host} cannot reach {address}:{port} yet: {obstacle.text}"))
    route = endpoints.gloo_interface_toward(address, request)
    return Endpoint(address, port, route.interface, (*notes, *route.notes))

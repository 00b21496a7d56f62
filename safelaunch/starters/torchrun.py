"""Our own torchrun starts this node's ranks, and meets the other nodes' torchruns."""

from __future__ import annotations

from ..base.addresses import clean
from ..base.errors import Refusal
from ..plan import Endpoint, Invocation, Note, Request, Run, commands
from ..rendezvous import endpoints, network
from ..rendezvous.endpoints import TORCHS_PORT, RequestedEndpoint, address_note, open_port
from ..sites.site import NODE
from .local import Local

_C10DS_PORT = 29400


class Torchrun(Local):
    @staticmethod
    def find_endpoint(request: Request) -> Endpoint:
        is_spread = request.plan.launch.nodes > 1
        if given := request.torchrun_value("rdzv_endpoint"):
            if is_spread:
                _check_node_rank(request, *clean(given))
                return endpoints.toward(clean(given)[0], request)
            return _for_one_node(request, *clean(given))
        return _as_all_were_told(request) if is_spread else endpoints.on_this_machine(request)

    @staticmethod
    def invocation(request: Request, run: Run) -> Invocation:
        argv = commands.torchrun(request, run)
        return Local.invocation(request, run)._replace(argv=argv)

    async def start(self, run: Run) -> None:
        ours = f"{run.endpoint.address}:{run.endpoint.port}"
        self.agent_endpoint = (
            ours if run.endpoint.port else self.request.torchrun_value("rdzv_endpoint")
        )
        await super().start(run)


def _for_one_node(request: Request, host: str, port: int | None) -> Endpoint:
    """Its store would be another job's if the port is taken, and would die with that job."""
    backend = request.torchrun_value("rdzv_backend")
    port = port or (_C10DS_PORT if backend == "c10d" else 0)
    if not port or backend not in ("", "static", "c10d") or not network.is_this_host(host):
        return Endpoint()
    reserved_port = open_port(RequestedEndpoint(host, port), [])
    reserved_port.close()
    if reserved_port.port == port:
        return Endpoint()
    note = Note(f"port {port} is taken, so this job's one node meets on port {reserved_port.port}")
    return Endpoint(host, reserved_port.port, notes=(note,))


def _check_node_rank(request: Request, host: str, port: int | None) -> None:
    """Without one, torchrun takes every node for the first."""
    is_static = request.torchrun_value("rdzv_backend") in ("", "static") and not request.is_elastic
    is_told = request.settings.node_rank is not None or request.site.kind == NODE
    if is_static and not is_told and not endpoints.leads_here(host, port or TORCHS_PORT):
        nodes = request.plan.launch.nodes
        raise Refusal(
            f"this node of the {nodes} does not know its place",
            fix=f"give --node-rank 0 on {host}, and 1 to {nodes - 1} on the others",
        )


def _as_all_were_told(request: Request) -> Endpoint:
    """Every node has been given the address, so none can change it alone."""
    wanted = endpoints.requested(request)
    address = wanted.address
    port = wanted.port or TORCHS_PORT
    if not address:
        return Endpoint()
    _check_node_rank(request, address, port)
    notes = address_note(wanted, address)
    if request.settings.node_rank == 0 or (request.site.kind == NODE and not request.plan.node):
        open_port(wanted._replace(port=port, port_is_firm=True), notes).close()
    elif (why := network.obstacle(address, port)) and not why.is_refusal:
        notes.append(Note(f"{request.machine.host} cannot reach {address}:{port} yet: {why.text}"))
    route = endpoints.toward(address, request)
    return Endpoint(address, port, route.interface, (*notes, *route.notes))

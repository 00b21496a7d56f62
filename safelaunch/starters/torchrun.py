"""Our own torchrun starts this node's ranks, and meets the other nodes' torchruns."""

from ..base.addresses import clean
from ..plan import Endpoint, Note, Request, Run, commands
from ..rendezvous import endpoints, network
from ..sites.site import NODE
from .local import Local
from .starter import Invocation


class Torchrun(Local):
    is_launcher = True
    restarts_with_peers = True

    @staticmethod
    def find_endpoint(request: Request) -> Endpoint:
        is_spread = request.plan.launch.nodes > 1
        if given := request.torchrun_value("rdzv_endpoint"):
            return endpoints.toward(clean(given)[0], request) if is_spread else Endpoint()
        return _as_all_were_told(request) if is_spread else endpoints.on_this_machine(request)

    @staticmethod
    def invocation(request: Request, run: Run) -> Invocation:
        argv = commands.torchrun(request, run.endpoint, run.folder)
        return Local.invocation(request, run)._replace(argv=argv)

    async def start(self, run: Run) -> None:
        ours = f"{run.endpoint.address}:{run.endpoint.port}"
        self.agent_endpoint = self.request.torchrun_value("rdzv_endpoint") or ours
        await super().start(run)

    def addressees(self, number: int) -> list[int]:
        """torchrun would follow a signal with SIGKILL, however busy the ranks are."""
        each = map(self.top_and_ranks, self.roster.started)
        return [pid for top, ranks in each for pid in ranks or top]


def _as_all_were_told(request: Request) -> Endpoint:
    """Every node has been given the address, so none can change it alone."""
    wanted = endpoints.requested(request)
    address, port = wanted.address, wanted.port or endpoints.TORCHS_PORT
    if not address:
        return Endpoint()
    notes = endpoints.address_note(wanted, address)
    if request.settings.node_rank == 0 or (request.site.kind == NODE and not request.plan.node):
        endpoints.open_port(wanted._replace(port=port, port_is_firm=True), notes).close()
    elif (why := network.obstacle(address, port)) and not why.is_refusal:
        notes.append(Note(f"{request.machine.host} cannot reach {address}:{port} yet: {why.text}"))
    route = endpoints.toward(address, request)
    return Endpoint(address, port, route.interface, (*notes, *route.notes))

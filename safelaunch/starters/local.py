"""We start the ranks ourselves, or one process that may start them."""

from __future__ import annotations

from ..base.addresses import is_loopback
from ..base.console import say
from ..base.launch import Starts
from ..config.launchers import line_of
from ..plan import Endpoint, Invocation, Request, Run, commands
from ..rendezvous import endpoints, network
from ..rendezvous.endpoints import TORCHS_PORT, RequestedEndpoint
from .starter import Starter


class Local(Starter):
    @staticmethod
    def find_endpoint(request: Request) -> Endpoint:
        if request.site.owns_rendezvous:
            master = request.variable("MASTER_ADDR")
            return endpoints.toward(master, request) if request.site.nodes > 1 else Endpoint()
        if request.runs_launcher_on_each_node:
            return endpoints.without_negotiation(request)
        if request.plan.starts is Starts.USERS_LAUNCHER:
            return Endpoint()
        if request.plan.starts is Starts.ONE_PROCESS:
            return _for_one_process(request)
        if request.plan.supervisors > 1:
            return endpoints.without_negotiation(request)
        return endpoints.on_this_machine(request)

    @staticmethod
    def invocation(request: Request, run: Run) -> Invocation:
        argv = list(request.command.argv)
        if request.runs_launcher_on_each_node and (line := line_of(request.command)):
            argv = line.placed(request.plan.node, run.endpoint.address, run.endpoint.port)
        argv += commands.resume_args(request, run)
        return Invocation(argv, *commands.build(request, run))

    async def start(self, run: Run) -> None:
        request = self.request
        plan = self.request.plan
        invocation = self.invocation(request, run)
        if not run.attempt and not plan.first_local_rank:  # One supervisor speaks for each node.
            for note in (*run.endpoint.notes, *(() if plan.supervisor else invocation.notes)):
                if note.variable not in request.settings.env:
                    say(note.text)
        self.variables = env = invocation.envs[0]
        if plan.launch.world:
            self.launch = self.launch._replace(
                endpoint=f"{env.get('MASTER_ADDR')}:{env.get('MASTER_PORT')}"
            )
        await self.spawn(invocation._replace(envs=[]) if request.fault else invocation, run)

    def close(self) -> None:
        super().close()
        endpoints.release_ports()


def _for_one_process(request: Request) -> Endpoint:
    """It may start ranks, or be one of several started by hand. We change only what cannot work."""
    wanted = endpoints.requested(request)
    names = ("NODE_RANK", "RANK") if request.variable("WORLD_SIZE") else ("NODE_RANK",)
    is_a_later_one = any(request.variable(name) not in ("", "0") for name in names)
    if is_a_later_one or _is_another_host(wanted):
        route = endpoints.toward(wanted.address, request) if wanted.address else Endpoint()
        return route._replace(address=wanted.address, port=wanted.port or 0)
    found = endpoints.on_this_machine(request, default="127.0.0.1")
    address = found.address if wanted.as_written or found.address != "127.0.0.1" else ""
    return found._replace(address=address, port=found.port if wanted.port else 0)


def _is_another_host(wanted: RequestedEndpoint) -> bool:
    if not wanted.address or is_loopback(wanted.address):
        return False
    obstacle = network.obstacle(wanted.address, wanted.port or TORCHS_PORT)
    if obstacle and not obstacle.is_refusal:
        return False
    return not network.is_this_host(wanted.address)

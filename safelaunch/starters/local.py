"""Starts the user's command on this host: once for each rank, or as one process.

That one process may be a plain script, a script that starts ranks, or the user's own launcher.
"""

from __future__ import annotations

from ..base.addresses import is_loopback
from ..base.console import say
from ..base.launch import Starts
from ..config.launchers import line_of
from ..plan import Endpoint, Invocation, Request, Run, commands
from ..rendezvous import endpoints, network
from ..rendezvous.endpoints import TORCHS_PORT, RequestedEndpoint
from .starter import Starter

_DEFAULT_ADDRESS = "127.0.0.1"  # what a script's own launcher uses if MASTER_ADDR is not set


class Local(Starter):
    """Runs the user's command in child processes of this supervisor."""

    @staticmethod
    def find_endpoint(request: Request) -> Endpoint:
        """Return where the ranks are to meet. It is empty if another launcher chooses that."""
        if request.site.owns_rendezvous:
            # The launcher above us has set MASTER_ADDR, so only gloo's interface is ours to choose.
            master = request.variable("MASTER_ADDR")
            return (
                endpoints.gloo_interface_toward(master, request)
                if request.site.nodes > 1
                else Endpoint()
            )
        if request.runs_launcher_on_each_node:
            return endpoints.without_negotiation(request)
        if request.plan.starts is Starts.USERS_LAUNCHER:
            return Endpoint()
        if request.plan.starts is Starts.ONE_PROCESS:
            return _endpoint_for_one_process(request)
        if request.plan.supervisors > 1:
            return endpoints.without_negotiation(request)
        return endpoints.on_this_machine(request)

    @staticmethod
    def invocation(request: Request, run: Run) -> Invocation:
        """Return the command to run, and an environment for each process that is to run it."""
        argv = list(request.command.argv)
        if request.runs_launcher_on_each_node:
            launcher_line = line_of(request.command)
            if launcher_line:  # The user's launcher needs this node's number and the endpoint.
                endpoint = run.endpoint
                argv = launcher_line.placed(request.plan.node, endpoint.address, endpoint.port)
        argv += commands.resume_args(request, run)
        envs, notes = commands.build(request, run)
        return Invocation(argv, envs, notes)

    async def start(self, run: Run) -> None:
        """Print the notes on this launch, and spawn this supervisor's processes."""
        request = self.request
        invocation = self.invocation(request, run)
        self._print_notes(invocation, run)
        env = invocation.envs[0]
        self.variables = env
        if request.plan.launch.world:
            self.launch = self.launch._replace(
                endpoint=f"{env.get('MASTER_ADDR')}:{env.get('MASTER_PORT')}"
            )
        if request.fault:  # We start nothing, but stay to report the fault to the rest of the job.
            invocation = invocation._replace(envs=[])
        await self.spawn(invocation, run)

    def _print_notes(self, invocation: Invocation, run: Run) -> None:
        """Print the notes on this launch, in the first attempt only.

        Those on the endpoint are printed by one supervisor on each node, and the others by one for
        the job. A note on a variable that the user has set with --env is left out.
        """
        plan = self.request.plan
        if run.attempt or plan.first_local_rank:
            return
        notes = list(run.endpoint.notes)
        if plan.supervisor == 0:
            notes += invocation.notes
        for note in notes:
            if note.variable not in self.request.settings.env:
                say(note.text)

    def close(self) -> None:
        super().close()
        endpoints.release_ports()


def _endpoint_for_one_process(request: Request) -> Endpoint:
    """Return the endpoint for a command that runs once, changing only what cannot work.

    The process may start ranks of its own, or be one of several that the user has started by hand.
    """
    wanted = endpoints.requested(request)
    rank_variables = ("NODE_RANK", "RANK") if request.variable("WORLD_SIZE") else ("NODE_RANK",)
    is_not_first = any(request.variable(name) not in ("", "0") for name in rank_variables)
    if is_not_first or _is_another_host(wanted):
        # Rank 0 is not ours, so the address and the port must stay as they were given.
        route = (
            endpoints.gloo_interface_toward(wanted.address, request)
            if wanted.address
            else Endpoint()
        )
        return route._replace(address=wanted.address, port=wanted.port or 0)
    found = endpoints.on_this_machine(request, default=_DEFAULT_ADDRESS)
    # An empty field leaves its variable unset, as it would be under plain `python`.
    sets_address = wanted.as_written or found.address != _DEFAULT_ADDRESS
    return found._replace(
        address=found.address if sets_address else "", port=found.port if wanted.port else 0
    )


def _is_another_host(wanted: RequestedEndpoint) -> bool:
    """Return whether the address is that of another host, which accepts or refuses a connection."""
    if not wanted.address or is_loopback(wanted.address):
        return False
    obstacle = network.obstacle(wanted.address, wanted.port or TORCHS_PORT)
    if obstacle and not obstacle.is_refusal:
        return False
    return not network.is_this_host(wanted.address)

"""Checks the network: the rendezvous, the host's name, proxies, and network interfaces.

These are part of `safelaunch doctor`, the command that looks for problems that make jobs hang.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from ..base import blocking, timings
from ..base.addresses import is_loopback
from ..base.errors import Refusal
from ..base.launch import Starts
from ..base.types import Environ
from ..plan import Request
from ..rendezvous import endpoints, network
from ..starters import starter_for
from .finding import FAILED, NOT_APPLICABLE, OK, WARNING, Finding, warning_if

# Prefixes of bridges and VPNs. NCCL may pick one, though it does not lead to the other nodes.
_DOUBTFUL_INTERFACES = ("br-", "veth", "tun", "wg", "tailscale")
# NCCL's order of preference if NCCL_SOCKET_IFNAME is not set, in that variable's syntax.
_NCCL_DEFAULTS = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")


def check(request: Request, environ: Environ) -> Iterator[Finding]:
    """Yield the result of each network check. `environ` is what the ranks would get."""
    yield _check_rendezvous(request)
    yield _check_hostname(request)
    yield _describe_proxies(environ)
    interfaces = network.interfaces()
    yield _check_gloo_interface(environ, interfaces)
    if request.machine.gpus:
        yield _check_nccl_interface(environ, list(interfaces))
    else:
        yield Finding("nccl interface", NOT_APPLICABLE, "no GPUs")


def _check_hostname(request: Request) -> Finding:
    """Check that the host's name resolves; in a job of several nodes, to more than loopback."""
    host = request.machine.host
    ips = blocking.within(timings.CONNECT, lambda: network.resolve(host))
    has_several_nodes = request.plan.launch.nodes > 1
    return warning_if(
        not ips or (has_several_nodes and all(map(is_loopback, ips))),
        "hostname",
        f"{host} resolves to {', '.join(ips or ['nothing'])}",
        "gloo listens on loopback, where other nodes cannot reach it",
        f"add {host} to /etc/hosts, with its real address",
    )


def _describe_proxies(environ: Environ) -> Finding:
    """List the proxies that are set. They are no problem, because a launch sets no_proxy."""
    names = [name for name in environ if re.fullmatch("(?i)(https?|all)_proxy", name)]
    proxies = ", ".join(f"{name}={environ[name]}" for name in names)
    saw = f"{proxies}; the job's hosts are added to no_proxy" if proxies else "none is set"
    return Finding("proxies", OK, saw)


def _check_rendezvous(request: Request) -> Finding:
    """Find the address and port as a launch would. Warn if it would have to change anything."""
    finding = partial(Finding, "rendezvous")
    try:
        if request.plan.starts is Starts.TORCHRUN:
            found = starter_for(request.plan).find_endpoint(request)
        elif request.plan.supervisors > 1 or request.site.owns_rendezvous:
            return finding(NOT_APPLICABLE, "the all-reduce below tests it on every node")
        else:
            found = endpoints.on_this_machine(request)
    except Refusal as refusal:
        return finding(
            FAILED, refusal.problem, "safelaunch would refuse to start the job", refusal.fix
        )
    if found.notes:
        return finding(
            WARNING,
            "; ".join(note.text for note in found.notes),
            "a job started with plain python may hang or fail; safelaunch works around it",
            "unset MASTER_ADDR and MASTER_PORT, or fix the firewall",
        )
    return finding(OK, f"{found.address}, port {found.port}")


def _check_gloo_interface(environ: Environ, interfaces: Mapping[str, Sequence[str]]) -> Finding:
    """Say which interface gloo would use. Fail if GLOO_SOCKET_IFNAME names an unknown one."""
    if named := environ.get("GLOO_SOCKET_IFNAME"):
        if set(named.split(",")) <= interfaces.keys():
            return Finding("gloo interface", OK, f"{named}, from GLOO_SOCKET_IFNAME")
        return Finding(
            "gloo interface",
            FAILED,
            f"GLOO_SOCKET_IFNAME={named} is not among {', '.join(interfaces)}",
            "gloo cannot start",
            "set GLOO_SOCKET_IFNAME to the full name of one of those",
        )
    ip = endpoints.gloo_address()
    name = next((name for name, ips in interfaces.items() if ip in ips), "lo")
    return Finding("gloo interface", OK, f"{name} ({ip})")


def nccl_choice(setting: str, names: Sequence[str]) -> list[str]:
    """Return the interfaces among `names` that NCCL would use, given NCCL_SOCKET_IFNAME.

    This follows NCCL's socket.cc, which never tests whether an interface leads anywhere. The
    setting is a list of prefixes. A leading `^` excludes them, and `=` asks for exact names.
    """
    if not setting:
        for default in _NCCL_DEFAULTS:
            if chosen := nccl_choice(default, names):
                return chosen
        return []
    excludes = setting.startswith("^")
    setting = setting.removeprefix("^")
    is_exact = setting.startswith("=")
    patterns = tuple(setting.removeprefix("=").split(","))
    matching = [
        name for name in names if (name in patterns if is_exact else name.startswith(patterns))
    ]
    return [name for name in names if name not in matching] if excludes else matching


def _check_nccl_interface(environ: Environ, names: Sequence[str]) -> Finding:
    """Say which interfaces NCCL would use, and warn if it might pick a bridge or a VPN."""
    setting = environ.get("NCCL_SOCKET_IFNAME", "")
    fix = "set NCCL_SOCKET_IFNAME to the interface that connects the nodes"
    chosen = nccl_choice(setting, names)
    if not chosen:
        return Finding(
            "nccl interface",
            FAILED,
            f"NCCL_SOCKET_IFNAME={setting} matches none of {', '.join(names)}",
            "NCCL cannot start",
            fix,
        )
    return warning_if(
        not setting and any(name.startswith(_DOUBTFUL_INTERFACES) for name in chosen),
        "nccl interface",
        f"NCCL would use {', '.join(chosen)}",
        "NCCL may pick a bridge or VPN interface, and a job on several nodes then hangs",
        fix,
    )

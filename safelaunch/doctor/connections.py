"""The rendezvous, the host's name, proxies, and the interfaces that the backends would pick."""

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

_LEAD_NOWHERE = ("br-", "veth", "tun", "wg", "tailscale")
_MENDED = "a job started with plain python may hang or fail; safelaunch mends it"


def check(request: Request, environ: Environ) -> Iterator[Finding]:
    yield _rendezvous(request)
    host = request.machine.host
    ips = blocking.within(timings.CONNECT, lambda: network.resolve(host))
    spread = request.plan.launch.nodes > 1
    yield warning_if(
        not ips or (spread and all(map(is_loopback, ips))),
        "hostname",
        f"{host} resolves to {', '.join(ips or ['nothing'])}",
        "gloo listens on loopback, where other nodes cannot reach it",
        "give it its real address in /etc/hosts",
    )
    proxies = ", ".join(
        f"{name}={environ[name]}"
        for name in environ
        if re.fullmatch("(?i)(https?|all)_proxy", name)
    )
    saw = f"{proxies}; the job's hosts are added to no_proxy" if proxies else "none is set"
    yield Finding("proxies", OK, saw)
    interfaces = network.interfaces()
    yield _gloo(environ, interfaces)
    no_gpus = Finding("nccl interface", NOT_APPLICABLE, "no GPUs")
    yield _nccl(environ, list(interfaces)) if request.machine.gpus else no_gpus


def _rendezvous(request: Request) -> Finding:
    finding = partial(Finding, "rendezvous")
    try:
        if request.plan.starts is Starts.TORCHRUN:
            found = starter_for(request.plan).find_endpoint(request)
        elif request.plan.supervisors > 1 or request.site.owns_rendezvous:
            return finding(NOT_APPLICABLE, "the all-reduce below tests it on every node")
        else:
            found = endpoints.on_this_machine(request)
    except Refusal as refusal:
        return finding(FAILED, refusal.problem, "the job would be refused", refusal.fix)
    if found.notes:
        return finding(
            WARNING,
            "; ".join(note.text for note in found.notes),
            _MENDED,
            "unset MASTER_ADDR and MASTER_PORT, or mend the firewall",
        )
    return finding(OK, f"{found.address}, port {found.port}")


def _gloo(environ: Environ, interfaces: Mapping[str, Sequence[str]]) -> Finding:
    if named := environ.get("GLOO_SOCKET_IFNAME"):
        if set(named.split(",")) <= interfaces.keys():
            return Finding("gloo interface", OK, f"{named}, from GLOO_SOCKET_IFNAME")
        return Finding(
            "gloo interface",
            FAILED,
            f"GLOO_SOCKET_IFNAME={named} is not among {', '.join(interfaces)}",
            "gloo cannot start",
            "name one of those, in full",
        )
    ip = endpoints.gloo_address()
    name = next((name for name, ips in interfaces.items() if ip in ips), "lo")
    return Finding("gloo interface", OK, f"{name} ({ip})")


def nccl_choice(setting: str, names: Sequence[str]) -> list[str]:
    """By the rules of NCCL's socket.cc, which never tests whether an interface leads anywhere."""
    if setting:
        excludes = setting.startswith("^")
        rest = setting.removeprefix("^")
        patterns = tuple(rest.removeprefix("=").split(","))
        named = [n for n in names if n in patterns or (rest[:1] != "=" and n.startswith(patterns))]
        return [name for name in names if (name in named) != excludes]
    orders = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")
    return next(filter(None, (nccl_choice(order, names) for order in orders)), [])


def _nccl(environ: Environ, names: Sequence[str]) -> Finding:
    setting = environ.get("NCCL_SOCKET_IFNAME", "")
    fix = "set NCCL_SOCKET_IFNAME to the interface that joins the nodes"
    if not (chosen := nccl_choice(setting, names)):
        return Finding(
            "nccl interface",
            FAILED,
            f"NCCL_SOCKET_IFNAME={setting} matches none of {', '.join(names)}",
            "NCCL cannot start",
            fix,
        )
    return warning_if(
        not setting and any(name.startswith(_LEAD_NOWHERE) for name in chosen),
        "nccl interface",
        f"NCCL would use {', '.join(chosen)}",
        "a bridge or VPN may win, and a job of several nodes then hangs",
        fix,
    )

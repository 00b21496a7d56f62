"""`safelaunch doctor`: every check, in order."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

from .. import __version__
from ..base import console
from ..base.console import safe, safe_json
from ..base.errors import Refusal
from ..base.iterables import without
from ..base.types import Callback
from ..base.words import user
from ..config.cli import Arguments
from ..plan import Request, announce
from ..plan.resolve import resolve_request
from . import connections, environment, hardware, trials
from .finding import FAILED, NOT_APPLICABLE, OK, WARNING, Finding

_USAGE = "usage: safelaunch doctor [--json] [OPTIONS]"
_HELP = f"""{_USAGE}

Checks for what makes jobs hang: the addresses, the network, the GPUs and their peer-to-peer
links, and a small trial job. Inside a Slurm job it checks all the nodes. It exits 1 if one fails.

  OPTIONS  those of the launch that is to be checked, such as --devices
  --json   print JSON

examples:
  safelaunch doctor
  salloc --nodes=2 safelaunch doctor"""


def doctor(words: Sequence[str]) -> int:
    as_json = "--json" in words
    arguments = Arguments()
    arguments.parse([word for word in words if word != "--json"])
    if arguments.asks:
        return console.show(_HELP)
    if arguments.target:
        raise Refusal(f"doctor takes no script\n{_USAGE}")
    arguments.form = "code"
    arguments.target = ["pass"]
    found = []
    for finding in _examine_launch(words, arguments):
        found.append(finding)
        if not as_json:
            console.show(render(finding))
    counts = Counter(finding.status for finding in found)
    if as_json:
        checks = safe_json([finding._asdict() for finding in found])
        console.show(
            json.dumps({"schema": 1, "ok": not counts[FAILED], "checks": checks}, indent=1)
        )
    else:
        console.show(f"\n{counts[FAILED]} failed, {counts[WARNING]} with a warning")
    return 1 if counts[FAILED] else 0


def render(finding: Finding) -> str:
    lines = [f"{finding.status:15}{finding.check:17}{finding.saw}"]
    if finding.is_wrong:
        lines += [f"{'':32}so: {finding.consequence}", f"{'':32}fix: {finding.fix}"]
    return "\n".join(map(safe, lines))


def _examine_launch(words: Sequence[str], arguments: Arguments) -> Iterator[Finding]:
    system = f"{os.uname().sysname} {os.uname().release}"
    yield Finding("safelaunch", OK, f"{__version__}, Python {sys.version.split()[0]}, {system}")
    try:
        request = resolve_request(words, arguments, dict(os.environ))
    except Refusal as refusal:
        saw = " ".join(str(refusal).split())
        yield Finding(
            "plan", FAILED, saw, "the job would be refused", "as it says; checking this host alone"
        )
        environ = without(os.environ, "SAFELAUNCH_.*")
        alone = Arguments()
        alone.parse(["--via=local", "--nodes=1", "--node-rank=0", "--devices=auto", "-c", "pass"])
        request = resolve_request([], alone, environ)
    else:
        plan = "; ".join([announce(request), *request.plan.notes])
        yield Finding("site", OK, f"{request.site.name}, on {request.machine.host}")
        yield Finding("plan", OK, " ".join(plan.split()))
    python = request.command.python
    chosen = request.settings.given.get("python")
    whose = f"{python}, which belongs to {user(os.stat(python).st_uid)}"
    yield Finding("python", OK, f"{whose} (from {chosen.origin})" if chosen else whose)
    yield from examine(request)


def examine(request: Request, stop: Callback = lambda: False) -> Iterator[Finding]:
    visible, environ = trials.own_gpus(request)
    yield from connections.check(request, environ)
    versions = environment.installed(request.command.python, may_ask=True)
    for finding in environment.check(versions, len(visible)):
        yield environment.check_import(finding, request.command.python, environ, stop)
    yield from environment.check_variables(environ)
    yield from (drivers := list(hardware.check_driver()))
    is_wedged = drivers[0].status == FAILED
    yield from hardware.check(not is_wedged and hardware.some_lack_nvlink(visible))
    yield hardware.shared_memory()
    yield from hardware.limits()
    if "torch" not in versions:
        return
    yield trials.all_reduce(request, "gloo", {}, stop)
    has_cuda = not versions["torch"].endswith("+cpu") and not is_wedged
    env_fixes = {}
    if len(visible) > 1 and has_cuda:
        finding = trials.peer_to_peer(request.command.python, environ, stop)
        env_fixes = finding.variables
        yield finding
    else:
        yield Finding("peer-to-peer", NOT_APPLICABLE, "it needs two GPUs that torch can use")
    if (visible or request.site.gpus) and has_cuda:
        yield trials.all_reduce(request, "nccl", {**environ, **env_fixes}, stop)
    else:
        yield Finding("nccl all-reduce", NOT_APPLICABLE, "it needs a GPU that torch can use")

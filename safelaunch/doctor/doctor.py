"""The `safelaunch doctor` command, which runs every check and prints each result as it comes.

`main.py` calls `doctor`. `--preflight full` calls `examine`, to run the same checks before a job.
"""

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

Checks for problems that make jobs hang: in the packages, the network, the GPUs and their
peer-to-peer links. It also runs a small test job, which inside a Slurm job uses all the nodes.
The exit code is 1 if any check fails.

  OPTIONS  the options that you would launch the job with, such as --devices or --python
  --json   print the results as JSON

examples:
  safelaunch doctor
  salloc --nodes=2 safelaunch doctor"""
_STATUS_WIDTH = 15
_CHECK_WIDTH = 17


def doctor(words: Sequence[str]) -> int:
    """Run the command with the arguments that follow `doctor`, and return its exit code."""
    as_json = "--json" in words
    arguments = Arguments()
    arguments.parse([word for word in words if word != "--json"])
    if arguments.asks:
        return console.show(_HELP)
    if arguments.target:
        raise Refusal(f"doctor takes no script\n{_USAGE}")
    # A launch needs something to run, so it is planned for `python -c pass`.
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
    """Return a finding as a row of the table. A problem also gets its consequence and its fix."""
    lines = [f"{finding.status:{_STATUS_WIDTH}}{finding.check:{_CHECK_WIDTH}}{finding.saw}"]
    if finding.is_wrong:
        indent = " " * (_STATUS_WIDTH + _CHECK_WIDTH)
        lines += [f"{indent}so: {finding.consequence}", f"{indent}fix: {finding.fix}"]
    return "\n".join(map(safe, lines))


def _examine_launch(words: Sequence[str], arguments: Arguments) -> Iterator[Finding]:
    """Yield what a launch with these options would do, and then the result of every check."""
    system = f"{os.uname().sysname} {os.uname().release}"
    yield Finding("safelaunch", OK, f"{__version__}, Python {sys.version.split()[0]}, {system}")
    try:
        request = resolve_request(words, arguments, dict(os.environ))
    except Refusal as refusal:
        # A bad settings file is refused here too. That error then ends the command.
        request = _request_for_this_host()
        yield Finding(
            "plan",
            FAILED,
            " ".join(str(refusal).split()),
            "safelaunch would refuse to start the job",
            "follow that message. The checks below cover only this host",
        )
    else:
        plan = "; ".join([announce(request), *request.plan.notes])
        yield Finding("site", OK, f"{request.site.name}, on {request.machine.host}")
        yield Finding("plan", OK, " ".join(plan.split()))
    python = request.command.python
    given = request.settings.given.get("python")
    described = f"{python}, which belongs to {user(os.stat(python).st_uid)}"
    yield Finding("python", OK, f"{described} (from {given.origin})" if given else described)
    yield from examine(request)


def _request_for_this_host() -> Request:
    """Return a plain launch on this host, to check in place of one that was refused."""
    arguments = Arguments()
    arguments.parse(["--via=local", "--nodes=1", "--node-rank=0", "--devices=auto", "-c", "pass"])
    return resolve_request([], arguments, without(os.environ, "SAFELAUNCH_.*"))


def examine(request: Request, stop: Callback = lambda: False) -> Iterator[Finding]:
    """Yield the result of every check. The slow ones end early once `stop` returns true."""
    python = request.command.python
    gpus, environ = trials.gpus_to_test(request)
    yield from connections.check(request, environ)
    versions = environment.installed(python, may_run_python=True)
    for finding in environment.check(versions, len(gpus)):
        yield environment.check_import(finding, python, environ, stop)
    yield from environment.check_variables(environ)
    driver_findings = list(hardware.check_driver())
    yield from driver_findings
    driver_works = driver_findings[0].status != FAILED
    yield from hardware.check(pcie_gpus=driver_works and hardware.some_lack_nvlink(gpus))
    yield hardware.shared_memory()
    yield from hardware.limits()
    if "torch" not in versions:
        return
    yield trials.all_reduce(request, "gloo", {}, stop)
    has_cuda = driver_works and not versions["torch"].endswith("+cpu")
    env_fixes = {}
    if len(gpus) > 1 and has_cuda:
        finding = trials.peer_to_peer(python, environ, stop)
        env_fixes = finding.variables
        yield finding
    else:
        yield Finding("peer-to-peer", NOT_APPLICABLE, "it needs two GPUs that torch can use")
    if (gpus or request.site.gpus) and has_cuda:
        yield trials.all_reduce(request, "nccl", {**environ, **env_fixes}, stop)
    else:
        yield Finding("nccl all-reduce", NOT_APPLICABLE, "it needs a GPU that torch can use")

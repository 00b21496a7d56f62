"""The preflight: those of doctor's checks that run before every job. It prints only problems.

`run/job.py` calls `run` in every supervisor, which is a safelaunch process that watches ranks.
So that no warning is repeated, the job's first supervisor checks the packages and variables, and
each node's first reports on that node's GPUs.
"""

from collections.abc import Iterable

from ..base.console import say
from ..base.errors import Refusal
from ..base.iterables import first
from ..base.launch import StartedBy, Starts
from ..base.types import Callback
from ..plan import Request
from . import environment, hardware, risk
from .finding import FAILED, WARNING, Finding


def run(request: Request, stop: Callback) -> dict[str, str]:
    """Run the checks that --preflight asks for. Return the variables that this host needs.

    The slow checks end early once `stop` returns true.
    """
    level = request.settings.preflight
    environ = request.ranks_environ
    if level == "off" or request.fault:
        return {}
    if level == "full" and request.plan.started_by is StartedBy.USER:
        return _run_all_checks(request, environ, stop)
    if request.is_first_supervisor:
        versions = environment.installed(request.command.python, may_run_python=False)
        packages = environment.check(versions, len(request.machine.gpus))
        # A missing torch, which is FAILED, is left for the script to report: it may not need torch.
        _print_problems(finding for finding in packages if finding.status == WARNING)
        _print_problems(environment.risky(environ))
    # If we run srun, the supervisors that it starts check their own nodes.
    if len(request.gpus) < 2 or request.plan.starts is Starts.SRUN:
        return {}
    findings = [hardware.shared_memory()]
    if not _user_has_set_p2p(environ):
        findings.append(risk.assess(request, stop))
    is_first_on_node = request.plan.first_local_rank == 0
    if is_first_on_node:
        _print_problems(findings)
    return _env_fixes(findings, environ, announce=is_first_on_node)


def _run_all_checks(request: Request, environ: dict[str, str], stop: Callback) -> dict[str, str]:
    """Run all of doctor, for `--preflight full`. Refuse the job if a check fails."""
    from .doctor import examine  # It is slow to import, and seldom needed.

    findings = list(examine(request, stop))
    _print_problems(findings)
    failed = [finding.check for finding in findings if finding.status == FAILED]
    if failed and not stop():
        refusal = Refusal(
            f"the preflight failed ({', '.join(failed)})",
            fix="fix the problems above, or start anyway with --preflight auto",
        )
        refusal.hosts = tuple(sorted({host for finding in findings for host in finding.hosts}))
        raise refusal
    return _env_fixes(findings, environ, announce=True)


def _print_problems(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.is_wrong:
            say(f"warning: {finding.saw}: {finding.consequence}. Fix: {finding.fix}.")


def _user_has_set_p2p(environ: dict[str, str]) -> bool:
    """Return whether the user has configured NCCL's peer-to-peer, which we then leave alone."""
    return "NCCL_P2P_DISABLE" in environ or "NCCL_P2P_LEVEL" in environ


def _env_fixes(findings: list[Finding], environ: dict[str, str], announce: bool) -> dict[str, str]:
    """Return the variables of the first workaround among the findings, unless the user set any."""
    with_workaround = first(finding for finding in findings if finding.cure)
    if _user_has_set_p2p(environ) or not with_workaround:
        return {}
    if announce:
        say(f"exporting {with_workaround.cure}")
    return with_workaround.variables

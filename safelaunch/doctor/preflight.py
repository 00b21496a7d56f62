"""The part of doctor that runs before every job, and says only what is wrong."""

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
    """Gives the variables that the job needs on this host."""
    level = request.settings.preflight
    environ = request.ranks_environ
    if level == "off" or request.fault:
        return {}
    if level == "full" and request.plan.started_by is StartedBy.USER:
        return _full(request, environ, stop)
    if request.is_first_supervisor:
        versions = environment.installed(request.command.python, may_ask=False)
        gpus = len(request.machine.gpus)
        # A missing torch is the script's to report: it may need none.
        _tell(f for f in environment.check(versions, gpus) if f.status == WARNING)
        _tell(environment.risky(environ))
    if len(request.gpus) < 2 or request.plan.starts is Starts.SRUN:
        return {}
    found = [hardware.shared_memory()]
    speaks_for_the_node = not request.plan.first_local_rank
    if not _has_chosen(environ):
        found.append(risk.assess(request, stop))
    if speaks_for_the_node:
        _tell(found)
    return _env_fixes(found, environ, speaks_for_the_node)


def _full(request: Request, environ: dict[str, str], stop: Callback) -> dict[str, str]:
    from .doctor import examine  # It is slow to load, and seldom asked for.

    found = list(examine(request, stop))
    _tell(found)
    if (failed := [finding.check for finding in found if finding.status == FAILED]) and not stop():
        refusal = Refusal(
            f"the preflight failed ({', '.join(failed)})", fix="mend that, or use --preflight auto"
        )
        refusal.hosts = tuple(sorted({host for finding in found for host in finding.hosts}))
        raise refusal
    return _env_fixes(found, environ, True)


def _tell(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.is_wrong:
            say(f"warning: {finding.saw}: {finding.consequence}. Fix: {finding.fix}.")


def _has_chosen(environ: dict[str, str]) -> bool:
    return "NCCL_P2P_DISABLE" in environ or "NCCL_P2P_LEVEL" in environ


def _env_fixes(
    findings: list[Finding], environ: dict[str, str], is_first_supervisor: bool
) -> dict[str, str]:
    curable = first(finding for finding in findings if finding.cure)
    if _has_chosen(environ) or not curable:
        return {}
    if is_first_supervisor:
        say(f"exporting {curable.cure}")
    return curable.variables

"""The part of doctor that runs before every job, and says only what is wrong."""

from ..base import console, errors
from ..plan import Request
from ..sites.site import TASK
from . import environment, hardware, risk
from .finding import FAILED, WARNING, Finding, Stop


def run(request: Request, stop: Stop) -> dict[str, str]:
    """Gives the variables that the job needs on this host."""
    level, environ = request.settings.preflight, request.ranks_environ
    if level == "off" or request.fault:
        return {}
    gpus = request.gpus
    if level == "full" and request.site.kind != TASK:
        return _full(request, environ, stop)
    if request.speaks:
        versions = environment.installed(request.command.python, may_ask=False)
        # A missing torch is the script's to report: it may need none.
        _tell([f for f in environment.check(versions, len(gpus)) if f.status == WARNING])
        _tell(list(environment.risky(environ)))
    if len(gpus) < 2 or not request.plan.is_local:
        return {}
    found, speaks_for_the_node = [hardware.shared_memory()], not request.plan.first_local_rank
    if not _has_chosen(environ):
        found.append(risk.assess(request, stop))
    if speaks_for_the_node:
        _tell(found)
    return _env_fixes(found, environ, speaks_for_the_node)


def _full(request: Request, environ: dict[str, str], stop: Stop) -> dict[str, str]:
    from .doctor import examine  # It is slow to load, and seldom asked for.

    found = list(examine(request, stop))
    _tell(found)
    if (failed := [finding.check for finding in found if finding.status == FAILED]) and not stop():
        fix = "mend that, or use --preflight auto"
        refusal = errors.Refusal(f"the preflight failed ({', '.join(failed)})", fix=fix)
        refusal.hosts = tuple(sorted({host for finding in found for host in finding.hosts}))
        raise refusal
    return _env_fixes(found, environ, True)


def _tell(findings: list[Finding]) -> None:
    for finding in findings:
        if finding.is_wrong:
            console.say(f"warning: {finding.in_a_line()}")


def _has_chosen(environ: dict[str, str]) -> bool:
    return "NCCL_P2P_DISABLE" in environ or "NCCL_P2P_LEVEL" in environ


def _env_fixes(findings: list[Finding], environ: dict[str, str], speaks: bool) -> dict[str, str]:
    curable = next((finding for finding in findings if finding.cure), None)
    if _has_chosen(environ) or not curable:
        return {}
    if speaks:
        console.say(f"exporting {curable.cure}")
    return curable.variables

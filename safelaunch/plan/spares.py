"""A job goes on without its faulty hosts: on spare nodes, or by going back to Slurm's queue."""

from __future__ import annotations

from collections.abc import Collection

from ..base.launch import Starts
from ..sites.site import number
from .request import Request
from .resolve import on_site


def without(request: Request, hosts: Collection[str]) -> Request | None:
    """The same launch on the job's other nodes, if those are enough."""
    site, plan, wanted = request.site, request.plan, request.settings.nodes
    kept = [at for at, host in enumerate(site.hosts) if host not in hosts]
    if plan.starts is not Starts.SRUN or len(kept) < (
        wanted.least if wanted else plan.launch.nodes
    ):
        return None
    site = site._replace(
        nodes=len(kept),
        hosts=tuple(site.hosts[at] for at in kept),
        tasks_per_node=tuple(site.tasks_per_node[at] for at in kept),
        gpus_per_node=tuple(site.gpus_per_node[at] for at in kept if site.gpus_per_node),
    )
    found = on_site(request, site)
    chosen = site.hosts[: found.plan.launch.nodes]
    return found._replace(plan=found.plan._replace(hosts=chosen, attempt=plan.attempt))


def may_requeue(request: Request) -> bool:
    """Slurm's own count includes requeues for other reasons, but nothing can reset it."""
    done = number(request.environ, "SLURM_RESTART_COUNT")
    return bool(request.slurm_job) and done < request.settings.requeue

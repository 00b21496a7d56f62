"""Decides how a Slurm job can continue without its faulty hosts: on spare nodes, or by a requeue.

A job has spare nodes if it holds more than --nodes asks for. `run/recovery.py` acts on the answers.
"""

from __future__ import annotations

from collections.abc import Collection

from ..base.launch import Starts
from ..sites.site import number
from .request import Request
from .resolve import planned_for_site


def replan_without(request: Request, hosts: Collection[str]) -> Request | None:
    """Return the request replanned without some hosts, or None if too few nodes would be left.

    The result is also None unless we start the tasks through srun, and so can choose their nodes.
    """
    site, plan, wanted = request.site, request.plan, request.settings.nodes
    kept = [index for index, host in enumerate(site.hosts) if host not in hosts]
    needed = wanted.least if wanted else plan.launch.nodes
    if plan.starts is not Starts.SRUN or len(kept) < needed:
        return None
    site = site._replace(
        nodes=len(kept),
        hosts=tuple(site.hosts[index] for index in kept),
        tasks_per_node=tuple(site.tasks_per_node[index] for index in kept),
        gpus_per_node=tuple(site.gpus_per_node[index] for index in kept if site.gpus_per_node),
    )
    replanned = planned_for_site(request, site)
    chosen = site.hosts[: replanned.plan.launch.nodes]
    return replanned._replace(plan=replanned.plan._replace(hosts=chosen, attempt=plan.attempt))


def may_requeue(request: Request) -> bool:
    """Return whether this is a Slurm job that has been requeued fewer times than --requeue allows.

    Slurm's count includes requeues for other reasons. It is used because nothing can reset it.
    """
    done = number(request.environ, "SLURM_RESTART_COUNT")
    return bool(request.slurm_job) and done < request.settings.requeue

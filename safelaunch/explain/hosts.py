"""Decide which hosts, if any, are at fault for the end of a job. run/leader.py calls this.

A host is blamed only on evidence about the host itself: it was lost, or its GPU hardware failed. A
bug in the script is never a host's fault, since it would follow the job to any other host.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from ..judge.roles import UNSEEN_HOSTS
from ..model import LOST, Condition, Evidence, Rank, Verdict
from ..model.gpu_faults import is_hardware_fault
from .blame import blame

_HARDWARE_ERROR = (
    r"(?i)CUDA.*(uncorrectable (ECC|NVLink)|ECC_?Uncorrectable|NVLink_?Uncorrectable"
    r"|system not yet initialized)"
)


def with_hosts(verdict: Verdict, evidence: Evidence) -> Verdict:
    """Return the verdict with the names of the hosts that are at fault.

    The report lists them, so that the user can tell a bad machine from a bug in the script.
    """
    hosts = {rank.host for rank in verdict.subjects if _is_host_fault(rank, verdict.cause)}
    if hosts and verdict.cause != "node-lost":
        # Ranks outside the verdict may have hit the same hardware fault at another line.
        hosts |= {rank.host for rank in evidence.ranks if _is_host_fault(rank, verdict.cause)}
    # A fault that hits every one of several hosts at once has some other cause.
    if len(hosts) > 1 and hosts >= {rank.host for rank in evidence.ranks}:
        return verdict
    return verdict._replace(hosts=tuple(sorted(hosts - {UNSEEN_HOSTS})))


def _is_host_fault(rank: Rank, cause: str | None) -> bool:
    """Return whether this rank's part in a verdict with this cause is the fault of its host."""
    error = rank.error
    if cause == "gpu-fault":
        return is_hardware_fault(rank.failure.gpu_fault)
    has_raised = cause in ("rank-crashed", "stuck-exiting")
    return cause == "node-lost" or bool(
        has_raised and error and re.search(_HARDWARE_ERROR, error.text)
    )


def taken_down(evidence: Evidence, hosts: Collection[str]) -> tuple[Verdict, Evidence]:
    """Return a node-lost verdict, and evidence to match, for hosts that Slurm has marked as down.

    Slurm ends a step on all of its nodes when it takes one down, so the others are not to blame.
    """
    lost = Condition(LOST, fresh=False)
    ranks = [r._replace(condition=lost) if r.host in hosts else r for r in evidence.ranks]
    verdict = blame(
        "node-lost",
        [rank for rank in ranks if rank.host in hosts],
        outcome="failed",
        exit_code=1,
        hosts=tuple(sorted(hosts)),
    )
    return verdict, evidence._replace(ranks=tuple(ranks))

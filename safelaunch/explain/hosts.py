"""Which hosts are at fault. A bug in the script would follow the job to any other."""

from __future__ import annotations

import re
from collections.abc import Collection

from ..judge.roles import UNSEEN_HOSTS
from ..model import LOST, Condition, Evidence, Rank, Verdict
from ..model.gpu_faults import is_hardware_fault
from .blame import blame

_HARDWARE = (
    r"(?i)CUDA.*(uncorrectable (ECC|NVLink)|ECC_?Uncorrectable|NVLink_?Uncorrectable"
    r"|system not yet initialized)"
)


def with_hosts(verdict: Verdict, evidence: Evidence) -> Verdict:
    hosts = {rank.host for rank in verdict.subjects if _is_its_hosts(rank, verdict.cause)}
    if hosts and verdict.cause != "node-lost":  # Others may have met the same at another line.
        hosts |= {rank.host for rank in evidence.ranks if _is_its_hosts(rank, verdict.cause)}
    # What strikes every host of several at once has some other cause.
    if len(hosts) > 1 and hosts >= {rank.host for rank in evidence.ranks}:
        return verdict
    return verdict._replace(hosts=tuple(sorted(hosts - {UNSEEN_HOSTS})))


def _is_its_hosts(rank: Rank, cause: str | None) -> bool:
    error = rank.error
    if cause == "gpu-fault":
        return is_hardware_fault(rank.failure.gpu_fault)
    has_raised = cause in ("rank-crashed", "stuck-exiting")
    return cause == "node-lost" or bool(has_raised and error and re.search(_HARDWARE, error.text))


def taken_down(evidence: Evidence, hosts: Collection[str]) -> tuple[Verdict, Evidence]:
    """Slurm ends a step on all its nodes when it takes one down, and the rest are not to blame."""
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

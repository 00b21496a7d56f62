"""Slurm's variables, and its notations for hosts and counts."""

from __future__ import annotations

import math
import re
from itertools import product

from ..base.errors import Refusal
from ..base.types import Environ
from ..base.words import shorten
from ..config.options import MOST_NODES
from .machine import Machine
from .site import ALLOCATION, MOST_TASKS, TASK, Site, joined, number

NAME = "Slurm"
SHAPE = "SAFELAUNCH_SHAPE"  # from a leader to the copies under its srun: each node's ranks
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # The batch, extern and interactive steps lie above it.
_MOST_NAME = 255
_HETEROGENEOUS = (
    "warning: only the first component of this heterogeneous job is used. To choose others, run "
    "your own `srun --het-group=0,1 safelaunch ...`"
)


def detect(environ: Environ, machine: Machine) -> Site | None:
    nodelist = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    # An adopted ssh session has the job's id and nothing else: it is just a machine.
    if not environ.get("SLURM_JOB_ID") or not nodelist:
        return None
    step = environ.get("SLURM_STEP_ID", "")
    in_step = bool(re.fullmatch("[0-9]{1,10}", step)) and int(step) < _FIRST_SPECIAL_STEP
    in_step &= machine.slurm_task != "batch"
    if in_step:
        nodelist = environ.get("SLURM_STEP_NODELIST") or nodelist
    hosts = expand_hosts(nodelist)
    per_node = _tasks_per_node(environ, len(hosts), in_step)
    job = "slurm " + joined(environ, "SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
    site = Site(
        NAME,
        ALLOCATION,
        job=job,
        nodes=len(hosts),
        hosts=hosts,
        master_addr=hosts[0],
        tasks=sum(per_node),
        local_tasks=per_node[0],
        tasks_per_node=per_node,
    )
    site = _with_gpus(site, environ, machine, in_step)
    if not in_step:
        return site._replace(notes=(_HETEROGENEOUS,) if "SLURM_HET_SIZE" in environ else ())
    if machine.slurm_task == "shell" and site.tasks > 1:
        return site._replace(overlap=True)
    node = min(number(environ, "SLURM_NODEID"), len(hosts) - 1)
    task = number(environ, "SLURM_PROCID")
    local_task = number(environ, "SLURM_LOCALID")
    site = site._replace(kind=TASK, task=task, local_task=local_task, node=node)
    shape = expand_counts(environ[SHAPE]) if environ.get(SHAPE) else site.gpus_per_node
    return site._replace(
        ranks_per_node=shape if len(shape) == site.tasks else (),
        local_tasks=per_node[node],
        job=f"{job} step {step}",
    )


def _tasks_per_node(environ: Environ, nodes: int, in_step: bool) -> tuple[int, ...]:
    text = environ.get("SLURM_STEP_TASKS_PER_NODE") if in_step else None
    # With no task count asked for, SLURM_TASKS_PER_NODE is only how many would fit.
    if not text and "SLURM_NTASKS" in environ:
        text = environ.get("SLURM_TASKS_PER_NODE")
    if text and len(counts := expand_counts(text)) == nodes:
        return counts
    spread = max(1, number(environ, "SLURM_NTASKS") // nodes)
    return (number(environ, "SLURM_NTASKS_PER_NODE") or spread,) * nodes


def _total(text: str) -> int:
    """Of `2`, `a100:2` or `a100:2,v100:1`."""
    return sum(map(int, re.findall(r"(?:^|[:,=])([0-9]{1,4})(?=,|$)", text)))


def _gpus_in(resources: str) -> str:
    return ",".join(part for part in re.sub(r"\(.*?\)", "", resources).split(",") if "gpu" in part)


def _with_gpus(site: Site, environ: Environ, machine: Machine, in_step: bool) -> Site:
    # From 23.11 on, only the second variable tells.
    per_task = _total(environ.get("SLURM_GPUS_PER_TASK", ""))
    per_task = per_task or _total(_gpus_in(environ.get("SLURM_TRES_PER_TASK", "")))
    here = number(environ, "SLURM_GPUS_ON_NODE")
    gres = _gpus_in(machine.slurm_gres)
    each = tuple(per_task * tasks for tasks in site.tasks_per_node)
    if not per_task:
        rows = re.findall(r"(?m)^ +Nodes=(\S+) .*GRES=(\S*)", machine.slurm_details)
        known = {host: _total(_gpus_in(its)) for hosts, its in rows for host in expand_hosts(hosts)}
        each = tuple(known.get(host, 0) for host in site.hosts)
    site = site._replace(gpus_per_task=per_task)
    if len(set(each)) > 1 and all(each):  # The batch node's count says nothing of the others.
        return site._replace(gpus=here if in_step and here else min(each), gpus_per_node=each)
    return site._replace(
        gpus=(max(here, each[0]) if per_task else here)
        or _total(environ.get("SLURM_GPUS_PER_NODE", ""))
        or _total(environ.get("SLURM_GPUS", "")) // site.nodes
        or _total(gres)
        or int(bool(gres))
    )


def expand_counts(text: str) -> tuple[int, ...]:
    """`2(x3),1` is (2, 2, 2, 1)."""
    counts: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"([1-9][0-9]{0,6})(?:\(x([1-9][0-9]{0,8})\))?", part.strip())
        if not found:
            raise _unreadable("task counts", text, "they look like 2(x3),1")
        if len(counts) + int(found[2] or 1) > MOST_NODES:
            raise _unreadable("task counts", text, f"the limit is {MOST_NODES} nodes")
        counts += [int(found[1])] * int(found[2] or 1)
    if sum(counts) > MOST_TASKS:
        raise _unreadable("task counts", text, f"the limit is {MOST_TASKS} tasks")
    return tuple(counts)


def expand_hosts(text: str) -> tuple[str, ...]:
    """`a,n[01-02,7],r[0-1]b[0-1]`, as `scontrol show hostnames` would print it."""
    malformed = _unreadable("host list", text, "one looks like a,n[01-03,7]")
    names = re.findall(r"(?:[^\s,\[\]]|\[[0-9,-]+\])+", text)
    if not names or ",".join(names) != text.strip():
        raise malformed
    hosts: list[str] = []
    for name in names:
        pieces = re.split(r"\[([^\]]*)\]", name)  # This gives text and ranges in turn.
        ranges = [[_span(part, malformed) for part in piece.split(",")] for piece in pieces[1::2]]
        if sum(map(len, pieces[::2])) + 9 * len(ranges) > _MOST_NAME:
            raise malformed
        total = math.prod(sum(len(span) for span, _ in spans) for spans in ranges)
        if len(hosts) + total > MOST_NODES:
            raise _unreadable("host list", text, f"the limit is {MOST_NODES} nodes")
        choices = [[piece] for piece in pieces]
        choices[1::2] = [[f"{n:0{width}}" for s, width in spans for n in s] for spans in ranges]
        hosts += map("".join, product(*choices))
    return tuple(hosts)


def _span(text: str, malformed: Refusal) -> tuple[range, int]:
    found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise malformed
    return span, len(found[1])


def _unreadable(what: str, text: str, why: str) -> Refusal:
    fix = "Leave SLURM_* variables as Slurm set them, or use --via local."
    return Refusal(f"cannot read Slurm's {what} {shorten(text, 60)!r}: {why}. {fix}")

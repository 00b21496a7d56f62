"""Reads a `Site` from Slurm's variables, and expands its notations for hosts and task counts.

The site is an ALLOCATION in a batch script or an salloc shell, where safelaunch runs srun itself.
It is a TASK inside a job step, whether the user's srun or our own has started that step.
"""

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
# The safelaunch that runs srun puts each node's number of ranks here, if the numbers differ.
SHAPE = "SAFELAUNCH_SHAPE"
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # The ids of the batch, extern and interactive steps are above it.
_LONGEST_HOST_NAME = 255
_MOST_DIGITS = 9  # of a number in a range of hosts
_HETEROGENEOUS = (
    "warning: only the first component of this heterogeneous job is used. To choose others, run "
    "your own `srun --het-group=0,1 safelaunch ...`"
)


def detect(environ: Environ, machine: Machine) -> Site | None:
    """Return the Slurm job or step that we are in, or None if we are in neither."""
    nodelist = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    # An ssh session that Slurm has adopted has only the job's id. It counts as a plain machine.
    if not environ.get("SLURM_JOB_ID") or not nodelist:
        return None
    step = environ.get("SLURM_STEP_ID", "")
    has_ordinary_step = bool(re.fullmatch("[0-9]{1,10}", step)) and int(step) < _FIRST_SPECIAL_STEP
    # A batch script that was submitted from inside a step inherits that step's variables.
    in_step = has_ordinary_step and machine.slurm_task != "batch"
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
        # After `srun -n4 --pty bash`, we run in only one of the tasks, and must start our own.
        return site._replace(overlap=True)
    return _as_task(site, environ, step)


def _as_task(site: Site, environ: Environ, step: str) -> Site:
    """Return the site as one task of a step sees it, with that task's place in the step."""
    node = min(number(environ, "SLURM_NODEID"), site.nodes - 1)
    task = number(environ, "SLURM_PROCID")
    local_task = number(environ, "SLURM_LOCALID")
    ranks_per_node = expand_counts(environ[SHAPE]) if environ.get(SHAPE) else site.gpus_per_node
    return site._replace(
        kind=TASK,
        task=task,
        local_task=local_task,
        node=node,
        ranks_per_node=ranks_per_node if len(ranks_per_node) == site.tasks else (),
        local_tasks=site.tasks_per_node[node],
        job=f"{site.job} step {step}",
    )


def _tasks_per_node(environ: Environ, nodes: int, in_step: bool) -> tuple[int, ...]:
    """Return the number of tasks on each node. It is one if the job did not ask for a number."""
    text = environ.get("SLURM_STEP_TASKS_PER_NODE") if in_step else None
    # If the job asked for no number of tasks, SLURM_TASKS_PER_NODE is only how many would fit.
    if not text and "SLURM_NTASKS" in environ:
        text = environ.get("SLURM_TASKS_PER_NODE")
    counts = expand_counts(text) if text else ()
    if len(counts) == nodes:
        return counts
    even_share = max(1, number(environ, "SLURM_NTASKS") // nodes)
    return (number(environ, "SLURM_NTASKS_PER_NODE") or even_share,) * nodes


def _count_gpus(text: str) -> int:
    """Return the total in a GPU request such as `2`, `a100:2` or `a100:2,v100:1`."""
    return sum(map(int, re.findall(r"(?:^|[:,=])([0-9]{1,4})(?=,|$)", text)))


def _gpu_entries(resources: str) -> str:
    """Return the GPUs in a list of resources: `gpu:2` for `gpu:2(IDX:0-1),nic:1`."""
    entries = re.sub(r"\(.*?\)", "", resources).split(",")
    return ",".join(entry for entry in entries if "gpu" in entry)


def _gpus_by_host(job_details: str) -> dict[str, int]:
    """Return each host's number of GPUs, from the output of `scontrol -d show job`."""
    counts = {}
    for hosts, resources in re.findall(r"(?m)^ +Nodes=(\S+) .*GRES=(\S*)", job_details):
        for host in expand_hosts(hosts):
            counts[host] = _count_gpus(_gpu_entries(resources))
    return counts


def _with_gpus(site: Site, environ: Environ, machine: Machine, in_step: bool) -> Site:
    """Add the numbers of GPUs. Where Slurm gives them depends on how the job asked for them."""
    per_task = _count_gpus(environ.get("SLURM_GPUS_PER_TASK", ""))
    if not per_task:  # From Slurm 23.11 on, only this variable has it.
        per_task = _count_gpus(_gpu_entries(environ.get("SLURM_TRES_PER_TASK", "")))
    site = site._replace(gpus_per_task=per_task)
    on_this_node = number(environ, "SLURM_GPUS_ON_NODE")
    if per_task:
        per_node = tuple(per_task * tasks for tasks in site.tasks_per_node)
    else:
        by_host = _gpus_by_host(machine.slurm_details)
        per_node = tuple(by_host.get(host, 0) for host in site.hosts)

    if len(set(per_node)) > 1 and all(per_node):
        # The nodes differ, so the batch node's own count says nothing about the others.
        gpus = on_this_node if in_step and on_this_node else min(per_node)
        return site._replace(gpus=gpus, gpus_per_node=per_node)
    gres = _gpu_entries(machine.slurm_gres)
    return site._replace(
        gpus=(max(on_this_node, per_node[0]) if per_task else on_this_node)
        or _count_gpus(environ.get("SLURM_GPUS_PER_NODE", ""))
        or _count_gpus(environ.get("SLURM_GPUS", "")) // site.nodes
        or _count_gpus(gres)
        or (1 if gres else 0)  # `--gres=gpu` with no number asks for one.
    )


def expand_counts(text: str) -> tuple[int, ...]:
    """Expand Slurm's notation for tasks per node: `2(x3),1` becomes (2, 2, 2, 1)."""
    counts: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"([1-9][0-9]{0,6})(?:\(x([1-9][0-9]{0,8})\))?", part.strip())
        if not found:
            raise _unreadable("task counts", text, "expected a form such as 2(x3),1")
        tasks, nodes = int(found[1]), int(found[2] or 1)
        if len(counts) + nodes > MOST_NODES:
            raise _unreadable("task counts", text, f"the limit is {MOST_NODES} nodes")
        counts += [tasks] * nodes
    if sum(counts) > MOST_TASKS:
        raise _unreadable("task counts", text, f"the limit is {MOST_TASKS} tasks")
    return tuple(counts)


def expand_hosts(text: str) -> tuple[str, ...]:
    """Expand a host list such as `a,n[01-02,7],r[0-1]b[0-1]`, as `scontrol show hostnames` does.

    Sizes are checked before anything is expanded, so that a huge range cannot use up the memory.
    """
    malformed = _unreadable("host list", text, "expected a form such as a,n[01-03,7]")
    patterns = re.findall(r"(?:[^\s,\[\]]|\[[0-9,-]+\])+", text)
    if not patterns or ",".join(patterns) != text.strip():
        raise malformed
    hosts: list[str] = []
    for pattern in patterns:
        # The pieces alternate between literal text and the contents of a pair of brackets.
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        literals = pieces[::2]
        brackets = [_parse_bracket(piece, malformed) for piece in pieces[1::2]]
        if sum(map(len, literals)) + _MOST_DIGITS * len(brackets) > _LONGEST_HOST_NAME:
            raise malformed
        sizes = [sum(len(numbers) for numbers, _ in ranges) for ranges in brackets]
        if len(hosts) + math.prod(sizes) > MOST_NODES:
            raise _unreadable("host list", text, f"the limit is {MOST_NODES} nodes")
        choices = [[literals[0]]]
        for ranges, literal in zip(brackets, literals[1:]):
            choices.append([f"{n:0{width}}" for numbers, width in ranges for n in numbers])
            choices.append([literal])
        hosts += map("".join, product(*choices))
    return tuple(hosts)


def _parse_bracket(text: str, malformed: Refusal) -> list[tuple[range, int]]:
    """Parse text such as `01-03,7` into ranges, each with the width to pad its numbers to."""
    ranges = []
    for part in text.split(","):
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not found:
            raise malformed
        first, last = found[1], found[2] or found[1]
        if int(first) > int(last):
            raise malformed
        ranges.append((range(int(first), int(last) + 1), len(first)))
    return ranges


def _unreadable(what: str, text: str, why: str) -> Refusal:
    """Return the refusal for a value of Slurm's that cannot be parsed."""
    fix = "Leave SLURM_* variables as Slurm set them, or use --via local."
    return Refusal(f"cannot read Slurm's {what} {shorten(text, 60)!r}: {why}. {fix}")

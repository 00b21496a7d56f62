"""Gather evidence on a job that safelaunch did not start, for `safelaunch status PID`.

None of safelaunch's code runs inside such a job. So its ranks are found through /proc, their stacks
are read by py-spy, and only the ranks on this host are seen.

An inspection is the detailed reading of a rank (its variables, threads and past calls) that is made
only for a report.
"""

from __future__ import annotations

import os
import re
import shutil

from ..base import procfs
from ..base.errors import Refusal
from ..base.iterables import first
from ..base.procfs import command_line, descendants
from ..model import IDLE, SPINNING, WAITING, Condition, Details, Evidence, Inspection, Rank
from ..model.torch_calls import distributed_call, possible_wait
from . import py_spy

_HOW_TO_INSTALL = "pip install py-spy, and put it on PATH"
_HOW_TO_UPGRADE = "try the newest py-spy: pip install -U py-spy"
_HOW_TO_ALLOW_TRACING = (
    'run `sudo env "PATH=$PATH" safelaunch status {}`, or have kernel.yama.ptrace_scope set to 0. '
    "A Docker container needs --cap-add SYS_PTRACE"
)


def evidence_of(pid: int) -> Evidence | None:
    """Return evidence on the job of which `pid` is the launcher or a rank. None if it is neither.

    Raise a Refusal if py-spy is missing, or cannot read any of the ranks.
    """
    pid_by_rank = (
        _ranks_by_variables(pid, "RANK", "LOCAL_RANK")
        or _spawned_ranks(pid)
        or _ranks_by_variables(pid, "SLURM_PROCID")
    )
    if not pid_by_rank:
        return None
    if not shutil.which("py-spy"):
        raise Refusal(
            f"no running safelaunch was found for pid {pid}, so its stacks need py-spy",
            fix=_HOW_TO_INSTALL,
        )
    ranks = tuple(_read_rank(number, pid_by_rank[number]) for number in sorted(pid_by_rank))
    if not any(rank.stack for rank in ranks):
        reason = py_spy.reason_for_failure(ranks[0].pid)
        is_forbidden = re.search("(?i)permission|not permitted", reason)
        fix = _HOW_TO_ALLOW_TRACING.format(pid) if is_forbidden else _HOW_TO_UPGRADE
        raise Refusal(f"py-spy could not read the ranks of pid {pid}: {reason}", fix=fix)
    return Evidence(now=0, ranks=ranks)


def _ranks_by_variables(pid: int, *names: str) -> dict[int, int]:
    """Return the pid of each rank, by the number in the first of those variables that it has."""
    launcher = pid
    while launcher > 1 and procfs.environ(launcher).keys() & names:
        launcher = procfs.stat(launcher).parent

    pid_by_rank: dict[int, int] = {}
    for process in descendants(launcher):
        variables = procfs.environ(process)
        number = first(variables.get(name) for name in names) or ""
        may_be_a_rank = (
            _is_python(process) and not _is_spawned(process) and not _is_a_launcher(process)
        )
        if not number.isdecimal() or not may_be_a_rank:
            continue
        parent = procfs.stat(process).parent
        if not pid_by_rank and variables.get("LOCAL_RANK") == "1" and _is_python(parent):
            # Under Lightning, the process that has started the others is itself a rank.
            pid_by_rank[int(number) - 1] = parent
        # A rank's workers inherit its variables, but `descendants` lists the rank before them.
        pid_by_rank.setdefault(int(number), process)
    return pid_by_rank


def _is_a_launcher(pid: int) -> bool:
    """Return whether a process only starts ranks. In a pod, torchrun has a RANK of its own."""
    if "LOCAL_RANK" in procfs.environ(pid):
        return False
    return any(procfs.environ(child).get("LOCAL_RANK") == "0" for child in procfs.children(pid))


def _spawned_ranks(pid: int) -> dict[int, int]:
    """Return the pid of each rank that torch.multiprocessing.spawn has started, by its number.

    Those ranks get no variables, but they are started in the order of their numbers.
    """
    parent = procfs.stat(pid).parent if _is_spawned(pid) else pid
    spawned = [child for child in procfs.children(parent) if _is_spawned(child)]
    return dict(enumerate(spawned))


def _is_python(pid: int) -> bool:
    return "python" in command_line(pid)[0]


def _is_spawned(pid: int) -> bool:
    """Return whether multiprocessing has started the process by its "spawn" method."""
    return "spawn_main" in " ".join(command_line(pid))


def _read_rank(number: int, pid: int) -> Rank:
    """Return a rank's stacks by py-spy, with a state that is guessed from this single sample."""
    threads = py_spy.threads(pid)
    stack = threads[0].stack if threads else ()
    inside = distributed_call(stack) or possible_wait(stack)
    if inside:
        state = WAITING
    elif procfs.stat(pid).status == "R":
        state = SPINNING
    else:
        state = IDLE
    details = Details(inspection=Inspection(helpers=tuple(threads[1:])))
    condition = Condition(state, stack=stack, inside=inside, details=details)
    return Rank(number, condition, os.uname().nodename, pid)

"""A job that safelaunch did not start: its ranks on this host, as /proc and py-spy show them."""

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

_INSTALL = "pip install py-spy, and put it on PATH"
_TRACE = (
    'run `sudo env "PATH=$PATH" safelaunch status {}`, or have kernel.yama.ptrace_scope set to 0. '
    "A Docker container needs --cap-add SYS_PTRACE"
)


def evidence_of(pid: int) -> Evidence | None:
    """`pid` is the job's launcher or any of its ranks. None if it is neither."""
    pids = _numbered(pid, "RANK", "LOCAL_RANK") or _spawned(pid) or _numbered(pid, "SLURM_PROCID")
    if not pids:
        return None
    if not shutil.which("py-spy"):
        raise Refusal(
            f"no safelaunch answers for pid {pid}, so its stacks need py-spy", fix=_INSTALL
        )
    ranks = tuple(_rank(*each) for each in sorted(pids.items()))
    if not any(rank.stack for rank in ranks):
        reason = py_spy.reason_for_failure(ranks[0].pid)
        is_forbidden = re.search("(?i)permission|not permitted", reason)
        fix = _TRACE.format(pid) if is_forbidden else "try the newest py-spy: pip install -U py-spy"
        raise Refusal(f"py-spy could not read the ranks of pid {pid}: {reason}", fix=fix)
    return Evidence(0, ranks)


def _numbered(pid: int, *names: str) -> dict[int, int]:
    """The pids of the ranks, by the first of those variables that each has.

    A rank's workers have its variables too, but come after it.
    """
    while pid > 1 and procfs.environ(pid).keys() & names:
        pid = procfs.stat(pid).parent
    found: dict[int, int] = {}
    for each in descendants(pid):
        variables = procfs.environ(each)
        number = first(map(variables.get, names)) or ""
        is_a_rank = _is_python(each) and not _is_spawned(each) and not _is_a_launcher(each)
        if number.isdecimal() and is_a_rank:
            parent = procfs.stat(each).parent
            if not found and variables.get("LOCAL_RANK") == "1" and _is_python(parent):
                # Under Lightning, the process that has started the others is a rank itself.
                found[int(number) - 1] = parent
            found.setdefault(int(number), each)
    return found


def _is_a_launcher(pid: int) -> bool:
    """Return whether a process only starts ranks. In a pod, torchrun has a RANK of its own."""
    own = procfs.environ(pid)
    theirs = map(procfs.environ, procfs.children(pid))
    return "LOCAL_RANK" not in own and any(each.get("LOCAL_RANK") == "0" for each in theirs)


def _spawned(pid: int) -> dict[int, int]:
    """torch.multiprocessing.spawn gives its ranks no variables, and starts them in order."""
    parent = procfs.stat(pid).parent if _is_spawned(pid) else pid
    return dict(enumerate(filter(_is_spawned, procfs.children(parent))))


def _is_python(pid: int) -> bool:
    return "python" in command_line(pid)[0]


def _is_spawned(pid: int) -> bool:
    return "spawn_main" in " ".join(command_line(pid))


def _rank(number: int, pid: int) -> Rank:
    threads = py_spy.threads(pid)
    stack = threads[0].stack if threads else ()
    inside = distributed_call(stack) or possible_wait(stack)
    state = WAITING if inside else SPINNING if procfs.stat(pid).status == "R" else IDLE
    condition = Condition(
        state,
        stack=stack,
        inside=inside,
        details=Details(inspection=Inspection(helpers=tuple(threads[1:]))),
    )
    return Rank(number, condition, os.uname().nodename, pid)

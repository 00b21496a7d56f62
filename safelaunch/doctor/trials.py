"""Checks that move real data. Each runs in child processes, under a time limit."""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..base import words
from ..base.console import say
from ..plan.plan import ALONE, RANKS, SRUN
from ..plan.request import ENTRY, Request
from ..sites.site import TASK
from .exercise import CANNOT_TEST
from .finding import FAILED, NOT_APPLICABLE, OK, WARNING, Finding
from .hardware import LASTING_FIX

EXERCISE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "exercise.py")
_SETTINGS_KEPT = (
    "nodes",
    "node-rank",
    "master-addr",
    "master-port",
    "via",
    "srun-args",
    "python",
    "env",
)


class Patience(NamedTuple):
    """Seconds for the first line of output, and then for each next one."""

    start: float = 90
    step: float = 20


_PATIENCE = Patience()


class Outcome(NamedTuple):
    code: int | None  # None: it hung
    last_line: str


def run(
    argv: Sequence[str],
    env: Mapping[str, str],
    patience: Patience,
    stop: Callable[[], object],
    errors: bool = False,
) -> Outcome:
    null = subprocess.DEVNULL
    stderr = subprocess.STDOUT if errors else null
    child = subprocess.Popen(argv, env=env, stdin=null, stdout=subprocess.PIPE, stderr=stderr)
    assert child.stdout
    output, deadline = b"", time.monotonic() + patience.start
    try:
        while time.monotonic() < deadline and not stop():
            if not select.select([child.stdout], [], [], 0.2)[0]:
                continue
            if data := os.read(child.stdout.fileno(), 1 << 16):
                output = (output + data)[-4000:]
                deadline = deadline if errors else time.monotonic() + patience.step
            elif child.poll() is not None:
                break
            else:
                time.sleep(0.05)
    finally:
        if (code := child.poll()) is None:
            child.send_signal(signal.SIGKILL)  # and no wait: inside a wedged driver it will not die
        child.stdout.close()
    return Outcome(code, "".join(output.decode(errors="replace").strip().splitlines()[-1:]))


def peer_to_peer(
    argv: Sequence[str],
    env: Mapping[str, str],
    stop: Callable[[], object] = bool,
    patience: Patience = _PATIENCE,
) -> Finding:
    """A warning means that turning peer-to-peer off is the cure."""
    say("testing copies between the GPUs")
    first = run(argv, {**env, "NCCL_P2P_DISABLE": "0"}, patience, stop)
    if first.code == 0:
        return Finding("peer-to-peer", OK, "every pair of GPUs copies correctly")
    if first.code == CANNOT_TEST or not first.last_line or stop():
        return Finding("peer-to-peer", NOT_APPLICABLE, first.last_line or "torch did not start")
    saw = f"{first.last_line} {'hung' if first.code is None else 'failed or gave wrong data'}"
    say(f"{saw}; trying again with peer-to-peer off")
    second = run(argv, {**env, "NCCL_P2P_DISABLE": "1"}, patience, stop)
    if stop():
        return Finding("peer-to-peer", NOT_APPLICABLE, "interrupted")
    if second.code == 0:
        return Finding(
            "peer-to-peer",
            WARNING,
            f"{saw}, and it works with peer-to-peer off",
            "NCCL_P2P_DISABLE=1 is the cure for NCCL, but not for DataParallel's direct copies",
            LASTING_FIX,
        )
    fix = "see dmesg and `nvidia-smi -q` for a faulty GPU or driver"
    return Finding(
        "peer-to-peer", FAILED, f"{saw}, also with peer-to-peer off", "that is not the cure", fix
    )


def all_reduce(
    request: Request, backend: str, cures: Mapping[str, str], stop: Callable[[], object] = bool
) -> Finding:
    """As a job of its own under safelaunch, so on all the nodes, and with a verdict if it hangs."""
    check = f"{backend} all-reduce"
    say(f"testing an all-reduce on {backend}")
    kept = [
        f"--{g.option}={g.text}"
        for g in request.settings.given.values()
        if g.option in _SETTINGS_KEPT
    ]
    with tempfile.TemporaryDirectory() as folder:
        ours = (
            "--preflight=off --stall-timeout=15 --on-stall=kill --restarts=0 --dry-run=0 "
            "--no-probe=0 --log-ranks=0"
        )
        options = [*kept, *ours.split(), f"--run-dir={folder}", *_shape(request, backend)]
        argv = [sys.executable, ENTRY, *options, EXERCISE, backend]
        outcome = run(argv, {**request.environ, **cures}, Patience(120), stop, errors=True)
        try:
            with open(f"{folder}/report.json") as file:
                report = json.load(file)
        except OSError:
            report = {}
    ranks = report.get("ranks", [])
    if outcome.code == 0:
        hosts = words.some((rank["host"] for rank in ranks), 8)
        return Finding(
            check,
            OK,
            f"the sum is right on {words.count(len(ranks), 'rank')} ({hosts})"
            if ranks
            else "the sum is right",
        )
    saw = report.get("summary") or (
        "it did not finish in 2 min" if outcome.code is None else outcome.last_line
    )
    blamed = words.some(rank["host"] for rank in ranks if rank["rank"] in report["culprits"])
    fallback = f"mend or leave out {blamed}" if blamed else "see the other checks"
    fix = (report.get("fix") or fallback).rstrip(".")
    return Finding(
        check, FAILED, f"on {blamed}: {saw}" if blamed else saw, "no job can train here", fix
    )


def _shape(request: Request, backend: str) -> list[str]:
    plan = request.plan
    if request.site.kind == TASK and plan.copies > 1:
        return []
    if plan.launch.nodes > 1:
        return ["--devices=auto" if backend == "nccl" else "--devices=1"]
    if backend == "nccl":
        return ["--devices=auto"]
    local = ["--via=local"] if plan.via in (ALONE, RANKS, SRUN) else []
    return [*local, "--devices=2", "--env=CUDA_VISIBLE_DEVICES="]

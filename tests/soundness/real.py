"""A program as real gloo ranks, under a safelaunch that explains sooner."""

import contextlib
import json
import re
import socket
import sys
import tempfile
import time
from pathlib import Path

from support import altered
from support.harness import Job, wait_for

SCRIPT = Path(__file__).parent / "rank.py"


def positions(job):
    found = re.findall(r"step (\d+) (\d+) (\d+)", job.out)
    return {(int(rank), int(thread)): int(at) for rank, thread, at in found}


def watch(program, expected):
    """How it went (finished, proven, left, failed or missed), and how far it got."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        words = [SCRIPT, json.dumps(program), free.getsockname()[1]]
    steps = [step for threads in program.ranks for steps in threads for step in steps]
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        if any(step[0] in ("ask", "sync") for step in steps):
            outside = Job([*words, "outside"], Path(name), program=[sys.executable])
            stack.enter_context(outside).prints("ready")
        options = ["--devices", len(program.ranks), "--run-dir", "run"]
        job = Job([*options, *words], Path(name), program=altered.program("explains sooner"))
        stack.enter_context(job)

        arrived = None

        def is_left_to_its_timeout():
            """It has come as far as it can, and no ending has followed."""
            nonlocal arrived
            if not expected.live_ranks or positions(job) != expected.at:
                return False
            arrived = arrived or time.monotonic()
            is_explained = job.err.rpartition("safelaunch: ")[2].startswith("warning")
            return is_explained and time.monotonic() - arrived > 16

        try:
            wait_for(lambda: not job.is_running or is_left_to_its_timeout(), seconds=150, every=0.3)
        except AssertionError:
            return "missed", positions(job), job.err
        assert "internal error" not in job.err, job
        if job.is_running:
            return "left", positions(job), job.err
        report = job.report
        how = "proven" if report["proven"] else "left"
        how = {"succeeded": "finished", "failed": "failed"}.get(report["outcome"], how)
        return how, positions(job), job.err

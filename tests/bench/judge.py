"""The time of a verdict on simulated ranks, and the supervisor's memory over a simulated week."""

import gc
import os
import sys
import time

import psutil
from common import folder_with
from histories import crowd
from safelaunch.run.group import Group
from safelaunch.run.post import Post

from safelaunch.base.loop import Loop
from safelaunch.config.cli import Arguments
from safelaunch.judge.judge import prove
from safelaunch.link.link import Team
from safelaunch.plan.request import understand
from safelaunch.plan.variables import Run
from safelaunch.process.signals import Signals
from safelaunch.report.reporter import Reporter
from safelaunch.run import start
from safelaunch.run.leader import Leader

CHURN = """
import multiprocessing, os, time
while True:
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(0.05,))
    worker.start(), worker.join()
"""
STRIDE = 10  # simulated seconds to a sample


def verdicts():
    for world in (1024, 4096, 16384):
        evidence, began = crowd(world, strays=1), time.perf_counter()
        assert prove(evidence).culprits == (world - 1,)
        print(f"a verdict on {world} ranks: {time.perf_counter() - began:.3f} s")


def week():
    """The real supervisor, of two real processes whose workers come and go, on a racing clock."""
    with folder_with(CHURN) as folder:
        words, line, loop = (
            ["--devices=2", "--stall-timeout=off", f"{folder}/train.py"],
            Arguments(),
            Loop(),
        )
        line.parse(words)
        request = understand(words, line, dict(os.environ))
        group, reporter = Group(loop, request.plan, "host", False), Reporter(request)
        post = Post(request, loop, Signals(loop, os.pipe()[0], bool), group, Team(loop, request, 0))
        endpoint = start.start(post, reporter, start.prepare(post, reporter, Run()))
        leader, reporter.interim = (
            Leader(post, reporter, endpoint, lambda *_: False),
            lambda *_: None,
        )
        try:
            for day in range(1, 8):
                for _ in range(86400 // STRIDE):
                    loop._clock += STRIDE
                    loop.step()
                    assert leader.step() is None
                print(f"day {day}: {psutil.Process().memory_info().rss / 1e6:.1f} MB", flush=True)
        finally:
            group.close()


gc.set_threshold(100_000)  # as the supervisor does
week() if sys.argv[1:] == ["week"] else verdicts()

"""The time of a verdict on simulated ranks, and the supervisor's memory over a simulated week."""

import gc
import itertools
import os
import signal
import sys
import time

import psutil
from common import folder_with
from support.histories import crowd

from safelaunch.base.loop import Loop
from safelaunch.explain.verdicts import on_stall
from safelaunch.judge import inputs, rule
from safelaunch.main import main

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
        found = rule.contradiction(inputs.job_of(evidence))
        assert on_stall(evidence, found).culprits == (world - 1,)
        print(f"a verdict on {world} ranks: {time.perf_counter() - began:.3f} s")


def week():
    """The real supervisor, of two real processes whose workers come and go, on a racing clock."""
    ticks = itertools.count(1)

    async def tick(loop, seconds):
        loop._clock += STRIDE
        await loop.sleep(0)
        days, rest = divmod(next(ticks) * STRIDE, 86400)
        if not rest:
            print(f"day {days}: {psutil.Process().memory_info().rss / 1e6:.1f} MB", flush=True)
        if (days, rest) == (7, 0):
            os.kill(os.getppid(), signal.SIGTERM)

    Loop.tick = tick
    with folder_with(CHURN) as folder:
        main(["--devices=2", "--stall-timeout=off", f"{folder}/train.py"])


gc.set_threshold(100_000)  # as the supervisor does
week() if sys.argv[1:] == ["week"] else verdicts()

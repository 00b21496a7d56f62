"""safelaunch, with changes that no option can make: altered.py CHANGE [safelaunch's words]."""

import itertools
import sys
import time
from pathlib import Path

from safelaunch.base import procfs, timings
from safelaunch.doctor import environment
from safelaunch.explain import stalls
from safelaunch.explain.source import Source
from safelaunch.judge.rule import Rule
from safelaunch.main import main
from safelaunch.observe import gpu_source
from safelaunch.observe.probes import Probes
from safelaunch.observe.proc_source import ProcSource
from safelaunch.report import text
from safelaunch.watchers.local import LocalWatcher

BREAKABLE = {
    "/proc": procfs.io,
    "the judge": Rule.consider,
    "the explanation": stalls.explain,
    "the source": Source.annotate,
    "a probe's message": Probes._take,
    "the choice of addressees": LocalWatcher.addressees,
    "the report": text.screen,
    "the preflight": environment.check,
}
READS = itertools.count(1)


def scale(factor):
    """Every duration at once, so that they keep their order."""
    durations = {name: value for name, value in vars(timings).items() if name.isupper()}
    vars(timings).update({name: value * factor for name, value in durations.items()})


def read_late_once(*arguments, read=ProcSource._read):
    """As when /proc holds a reader up, behind a process that maps or forks a lot of memory."""
    samples = read(*arguments)
    if next(READS) == 3:
        Path("reading").touch()
        time.sleep(timings.SOURCE_ANSWERS - timings.TICK)
    return samples


def program(change):
    return [sys.executable, __file__, change]


if __name__ == "__main__":
    change = sys.argv.pop(1)
    if change == "explains sooner":
        timings.EXPLAIN_AFTER = 1
    elif change == "minds the pace sooner":
        timings.RECENT_PACE, timings.LONG_PACE, timings.PACE_INTERVAL = 10, 30, 3
    elif change == "a read comes late":
        ProcSource._read = read_late_once
    elif change == "pretend NVML":
        gpu_source._READER = str(Path(__file__).parent / "pretend_nvml.py")
        gpu_source._may_have_a_context = lambda pids: Path("cuda-initialised").exists()
    elif change == "short trials":
        timings.TRIAL_STEPS = 4
    elif change == "five times as fast":
        scale(1 / 5)
    else:
        BREAKABLE[change].__code__ = (lambda *_, **__: 1 / 0).__code__
    sys.exit(main())

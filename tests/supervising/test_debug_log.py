"""safelaunch.log: what --debug records, and where an internal error leaves its traceback."""

import re
import signal
from pathlib import Path

import pytest
from support import altered
from support.harness import wait_for

from safelaunch.base import log_file

SLEEPS = "import time\nprint('up', flush=True)\ntime.sleep(9999)"


@pytest.mark.slow
def test_it_has_what_was_started_each_state_and_the_decision(launch, script, tmp_path):
    words = ["--debug", "--devices", 2, "--stall-timeout", 2, "--run-dir", "run", script(SLEEPS)]
    launch(*words, "--token", "hunter2hunter2").ends_with(124)
    log = (tmp_path / "run/safelaunch.log").read_text()
    in_order = [
        r"started pid \d+ as rank 1: \S+ train.py --token '?\(hidden\)",
        "rank 1: working; sign of life: it has",
        r"rank 1: idle; sign of life: none, at \S+train.py:3",
        "decision: the rule would end the job: --stall-timeout has passed",
        "decision: end the attempt; stalled, cause rank-blocked",
        "sending SIGTERM to pid",
        "exiting with code 124",
    ]
    assert re.search(".*".join(in_order), log, re.DOTALL) and "hunter2" not in log, log


def test_it_has_each_signal(launch, script, tmp_path):
    job = launch("--debug", script(SLEEPS)).prints("up")
    job.send(signal.SIGTERM)
    job.ends_with(143)
    (log,) = tmp_path.glob("safelaunch-runs/*/safelaunch.log")
    assert "decision: SIGTERM stops the job" in log.read_text()


def test_without_debug_there_is_no_log(launch, script, tmp_path):
    launch("--run-dir", "run", script("pass")).ends_with(0)
    assert not list(tmp_path.glob("**/safelaunch.log"))


@pytest.mark.cluster
def test_under_slurm_the_leaders_log_has_every_rank(sbatch, script, tmp_path):
    line = f"exec safelaunch --debug --stall-timeout 2 --run-dir run {script(SLEEPS)}"
    sbatch("-N2", line).wait()
    assert "rank 1 on n2: idle" in (tmp_path / "run/safelaunch.log").read_text()
    assert "rank 1: idle; sign of life: none" in (tmp_path / "run/safelaunch-1.log").read_text()


@pytest.mark.parametrize("run_dir", ["run", "/proc/no-such-folder"])
def test_an_internal_error_saves_its_whole_traceback(launch, script, tmp_path, run_dir):
    words = ["--run-dir", run_dir, script("import time\ntime.sleep(2)")]
    program = altered.program("the judge")
    job = launch(*words, program=program, env={"TMPDIR": tmp_path}, breaks=True).ends_with(0)
    log = Path(re.search(r"The traceback is in (.*)", job.err)[1]).read_text()
    assert "supervisor.py" in log and "ZeroDivisionError" in log


def test_its_size_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "_MOST_BYTES", 1000)
    file = log_file.LogFile(str(tmp_path / "safelaunch.log"))
    for number in range(500):
        file.logger.debug("event %d", number)
    wait_for(file.is_written)
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) <= 2000
    assert (tmp_path / "safelaunch.log").read_text().endswith("event 499\n")

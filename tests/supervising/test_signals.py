"""Each signal reaches each rank once, and its workers not at all."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
from support import altered
from support.harness import wait_for

COUNTER = """
    import multiprocessing, os, signal, sys, time
    name = "rank" + os.environ.get("RANK", "")
    def note(number, _):
        os.write(1, f"{name} got {signal.Signals(number).name}\\n".encode())
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, note)
    if not os.fork():
        name = "worker"
    os.write(1, b"up\\n")
    while not os.path.exists("stop"):
        time.sleep(0.02)
"""


def settle(job, tmp_path, ranks):
    """A later signal has passed through, so any copy of an earlier one has too."""
    job.send(signal.SIGUSR2)
    job.prints("got SIGUSR2", ranks)
    (tmp_path / "stop").touch()


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, 143), (signal.SIGUSR1, 0), (signal.SIGHUP, 129)]
)
def test_a_signal_to_safelaunch_reaches_the_ranks_once(launch, script, tmp_path, number, code):
    job = launch("--devices", 2, script(COUNTER)).prints("up", 4)
    job.send(number)
    job.prints(f"got {number.name}", 2)
    settle(job, tmp_path, 2)
    got = sorted(line for line in job.ends_with(code).out.splitlines() if number.name in line)
    assert got == [f"rank0 got {number.name}", f"rank1 got {number.name}"]


def test_a_signal_to_the_whole_group_is_not_repeated(launch, script, tmp_path):
    job = launch("--devices", 2, script(COUNTER)).prints("up", 4)
    os.killpg(job.pid, signal.SIGUSR1)
    job.prints("got SIGUSR1", 4)
    settle(job, tmp_path, 2)
    assert job.ends_with(0).out.count("got SIGUSR1") == 4


def test_a_search_for_our_name_finds_only_the_guard(launch, script):
    job = launch(script(COUNTER)).prints("up", 2)
    lines = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in (job.pid, job.supervisor)}
    assert [pid for pid, line in lines.items() if b"safelaunch" in line] == [job.pid]


def test_a_second_signal_is_a_second_signal(launch, script, tmp_path):
    job = launch("--devices", 1, script(COUNTER)).prints("up", 2)
    for times in (1, 2, 3):
        job.send(signal.SIGUSR1)
        job.prints("got SIGUSR1", times)
    settle(job, tmp_path, 1)
    assert job.ends_with(0).out.count("got SIGUSR1") == 3


def test_a_signal_reaches_the_python_below_a_shell(launch, script, tmp_path):
    script(COUNTER)
    job = launch("--devices", 1, "bash", "-c", "python train.py; echo next").prints("up", 2)
    job.send(signal.SIGTERM)
    job.prints("rank0 got SIGTERM")
    settle(job, tmp_path, 1)
    assert "next" not in job.ends_with(143).out


def test_a_signal_ends_a_launch_that_hangs_before_it_has_started(launch, script, tmp_path):
    script("#!/bin/sh\ntouch asked\nexec /bin/sleep 9999", "bin/squeue")
    env = {"SLURM_JOB_ID": 1, "PATH": f"{tmp_path}/bin:/usr/bin"}
    job = launch(script("open('ran', 'w')"), env=env)
    wait_for((tmp_path / "asked").exists)
    job.send(signal.SIGTERM)
    assert job.ends_with(143).err == "" and not (tmp_path / "ran").exists()


def test_nohup_is_respected(launch, script, tmp_path):
    job = launch("--devices", 2, script(COUNTER), before=["nohup"]).prints("up", 4)
    os.killpg(job.pid, signal.SIGHUP)
    settle(job, tmp_path, 2)
    assert "SIGHUP" not in job.ends_with(0).out


@pytest.mark.slow
def test_a_rank_that_is_saving_outlasts_the_grace(launch, script, tmp_path):
    script("""
        import signal, sys, time
        def save(*_):
            with open("model.ckpt", "wb", buffering=0) as file:
                for _ in range(30):
                    file.write(b"x")
                    time.sleep(0.2)
            sys.exit(0)
        signal.signal(signal.SIGTERM, save)
        print("up", flush=True)
        time.sleep(9999)
    """)
    job = launch("--devices", 1, "--grace", 2, "--run-dir", "run", "train.py").prints("up")
    job.send(signal.SIGTERM)
    assert job.ends_with(143).report["outcome"] == "interrupted"
    assert (tmp_path / "model.ckpt").stat().st_size == 30


def test_ranks_that_do_nothing_about_it_are_killed_after_the_grace(launch, script):
    job = launch("--devices", 2, "--grace", 1, script(COUNTER)).prints("up", 4)
    job.send(signal.SIGTERM)
    assert "no work in --grace, killed 2 ranks" in job.ends_with(143).err


def test_ranks_that_die_of_it_have_not_crashed(launch, script):
    script("print('up', flush=True)\nwhile True: pass")
    job = launch("--devices", 2, "--restarts", 3, "train.py").prints("up", 2)
    job.send(signal.SIGTERM)
    assert job.ends_with(143).err.count("\n") == 1


def test_the_child_inherits_untouched_signal_state(launch):
    words = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    assert launch(*words).ends_with(0).out == launch(*words, program=[]).ends_with(0).out


@pytest.mark.slow
def test_a_job_that_is_stopped_and_continued_is_not_stalled(launch, script, tmp_path):
    script("import os\nprint('up', flush=True)\nwhile not os.path.exists('stop'): pass")
    job = launch("--devices", 2, "--stall-timeout", 2, "train.py").prints("up", 2)
    stopwatch = ["-c", "import time; time.sleep(6)"]  # the lull itself
    os.killpg(job.pid, signal.SIGSTOP)
    launch(*stopwatch, program=[sys.executable]).ends_with(0)
    os.killpg(job.pid, signal.SIGCONT)
    ranks = set(job.survivors()) - {job.pid, job.supervisor}
    for pid in ranks:  # and again with the supervisor awake
        os.kill(pid, signal.SIGSTOP)
    launch(*stopwatch, program=[sys.executable]).ends_with(0)
    for pid in ranks:
        os.kill(pid, signal.SIGCONT)
    (tmp_path / "stop").touch()
    assert job.wait() == 0, job


@pytest.mark.slow
def test_a_starved_supervisor_ends_nothing(launch, script):
    script("""
        import os, signal, time
        print("up", flush=True)
        for _ in range(3):
            os.kill(os.getppid(), signal.SIGSTOP)
            time.sleep(4)
            os.kill(os.getppid(), signal.SIGCONT)
            deadline = time.monotonic() + 0.3
            while time.monotonic() < deadline:
                pass
    """)
    job = launch("--stall-timeout", 3, "train.py")
    wait_for(lambda: not job.is_running)
    assert job.wait() == 0, job


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_that_the_job_sends_to_its_own_group_is_no_stop(launch, script, name):
    script(f"""
        import os, signal, subprocess, time
        helper = subprocess.Popen(["sleep", "9999"])
        signal.signal(signal.{name}, signal.SIG_IGN)
        os.killpg(0, signal.{name})
        print(helper.wait())
        time.sleep(2)
    """)
    job = launch("--grace", 1, "train.py").ends_with(0)
    assert job.out == f"-{getattr(signal, name):d}\n"


@pytest.mark.slow
def test_a_signal_that_every_rank_ignores_asks_nothing(launch, script, tmp_path):
    script("""
        import os, signal, time
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        print("up", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.1)
    """)
    words = "--devices", 2, "--grace", 1, "train.py"
    job = launch(*words, program=altered.program("explains sooner")).prints("possible stall")
    job.send(signal.SIGHUP)
    until = time.monotonic() + 4  # This is well past the grace, and nothing is to happen.
    wait_for(lambda: time.monotonic() > until or not job.is_running)
    (tmp_path / "go").touch()
    job.ends_with(0)


@pytest.mark.slow
def test_ctrl_cs_that_were_ignored_do_not_cut_a_later_save_short(launch, script, tmp_path):
    script("""
        import signal, sys, time
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        def save(*_):
            with open("model.ckpt", "wb", buffering=0) as file:
                for _ in range(30):
                    file.write(bytes(100_000)), time.sleep(0.1)
            print("saved"), sys.exit()
        signal.signal(signal.SIGTERM, save)
        time.sleep(9999)
    """)
    job = launch("--debug", "--run-dir", "run", "train.py")
    log = tmp_path / "run/safelaunch.log"
    wait_for(lambda: log.exists() and "rank 0: idle" in log.read_text())
    for count in (1, 2):
        job.send(signal.SIGINT)
        wait_for(lambda count=count: log.read_text().count("passing on SIGINT") == count)
    job.send(signal.SIGTERM)
    assert "saved" in job.ends_with(143).out

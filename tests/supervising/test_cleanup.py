"""A job that is ended leaves nothing behind, and one that succeeds has nothing killed."""

import os
import signal
from pathlib import Path

import pytest
from support.harness import wait_for

STUBBORN = """
    import ctypes, multiprocessing, os, signal, subprocess, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    multiprocessing.Process(target=time.sleep, args=(9999,)).start()
    subprocess.run(["setsid", "sh", "-c", "sleep 9999 &"])
    print("up", flush=True)
    ctypes.PyDLL(None).sleep(9999)
"""


@pytest.mark.parametrize("victim", ["guard", "supervisor", "guard, the supervisor being stopped"])
def test_nothing_survives_kill_9(launch, script, victim):
    job = launch("--devices", 2, script(STUBBORN)).prints("up", 2)
    # A process shows no variables while it execs, and the sleeps may be doing that.
    wait_for(lambda: len(job.survivors()) == 8, "for every process to start")
    if "stopped" in victim:
        os.kill(job.supervisor, signal.SIGSTOP)
    os.kill(job.supervisor if victim == "supervisor" else job.pid, signal.SIGKILL)
    wait_for(lambda: not job.survivors(), "for every process to end")


def test_a_stall_ends_them_all_too(launch, script):
    job = launch("--devices", 2, "--stall-timeout", 2, script(STUBBORN)).ends_with(124)
    assert not job.survivors()


@pytest.mark.slow
def test_what_the_script_leaves_is_waited_for_while_it_works_and_then_left(
    launch, script, tmp_path
):
    script("""
        import os, subprocess, time
        subprocess.Popen(["sh", "-c", "until [ -e go ]; do sleep 1; echo beat; done; touch tagged"])
        if not os.fork():
            deadline = time.monotonic() + 7
            while time.monotonic() < deadline:
                pass
            open("uploaded", "w")
    """)
    job = launch("train.py").ends_with(0)
    assert (tmp_path / "uploaded").exists() and "has left running: sh -c until [ -e go ]" in job.err
    (tmp_path / "go").touch()
    wait_for((tmp_path / "tagged").exists)


@pytest.mark.slow
def test_what_only_computes_gets_the_stall_timeout(launch, script):
    script("import subprocess\nsubprocess.Popen(['sha1sum', '/dev/zero'])")
    job = launch("--stall-timeout", 2, "train.py").ends_with(0)
    assert "has left running: sha1sum /dev/zero (pid" in job.err
    (left,) = job.survivors()
    os.kill(left, signal.SIGKILL)


@pytest.mark.slow
def test_a_python_monitor_is_not_taken_for_a_rank_that_never_joined(launch, script):
    script("""
        import subprocess, sys
        waits = [sys.executable, "-c", "import time; print(flush=True); time.sleep(9999)"]
        subprocess.Popen(waits, stdout=subprocess.PIPE).stdout.readline()
    """)
    job = launch("--devices", 2, "--grace", 1, "train.py").ends_with(0)
    assert "has left running: python" in job.err
    for left in job.survivors():
        os.kill(left, signal.SIGKILL)


@pytest.mark.slow
def test_a_detached_python_that_works_keeps_its_idle_wrapper_alive(launch, script):
    script("""
        import subprocess, sys, time
        works = "import time; print(flush=True); end = time.time() + 7\\n"
        works += "while time.time() < end: pass\\nopen('pipe', 'w')"
        subprocess.Popen([sys.executable, "-c", works], stdout=subprocess.PIPE).stdout.readline()
        time.sleep(0.3)  # Its child is known as the wrapper's, and it is gone before a sample.
    """)
    wrapper = "mkfifo pipe; sleep 0.2; python train.py; cat pipe"  # It misses the first sample.
    launch("--stall-timeout", 3, "sh", "-c", wrapper).ends_with(0)


@pytest.mark.slow
def test_what_is_idle_gets_the_grace_that_the_user_set(launch, script, tmp_path):
    script("import subprocess\nsubprocess.Popen(['sh', '-c', 'sleep 8; touch uploaded'])")
    launch("--grace", 60, "train.py").ends_with(0)
    assert (tmp_path / "uploaded").exists()


@pytest.mark.parametrize("ending", ["stall", "supervisor killed"])
def test_a_child_of_the_shell_that_execd_us_is_spared(launch, script, tmp_path, ending):
    shell = ["sh", "-c", 'env -u TEST_JOB sleep 9999 & echo $! > bystander; exec "$@"', "sh"]
    job = launch("--stall-timeout", 3, script(STUBBORN), before=shell).prints("up")
    bystander = int((tmp_path / "bystander").read_text())
    try:
        if ending != "stall":
            children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
            os.kill(next(int(pid) for pid in children if int(pid) != bystander), signal.SIGKILL)
        job.wait()
        assert " S " in Path(f"/proc/{bystander}/stat").read_text()
    finally:
        os.kill(bystander, signal.SIGKILL)


@pytest.mark.cluster
def test_a_process_that_cannot_be_killed_is_named_and_left(launch, script, frozen_mount):
    script(
        "import os, time\nopen('mount/x', 'w') if os.environ['RANK'] == '1' else time.sleep(999)"
    )
    job = launch("--devices", 2, "--stall-timeout", 2, "--run-dir", "run", "train.py")
    assert job.ends_with(124).err.count("did not exit at SIGKILL") == 1
    assert job.report["summary"] == "rank 1 is in uninterruptible sleep"

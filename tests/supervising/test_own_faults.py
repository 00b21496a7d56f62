"""safelaunch's own troubles never end a job or change its exit code."""

import fcntl
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support import altered
from support.harness import ROOT, wait_for

from safelaunch.base import procfs

WAITS = """
    import os, signal, sys, time
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(int(sys.argv[1])))
    print("up", flush=True)
    time.sleep(9999)
"""


@pytest.mark.parametrize("code", [0, 7])
@pytest.mark.parametrize("part", ["/proc", "the judge", "a probe's message"])
def test_after_a_fault_it_only_waits_and_forwards(launch, script, part, code):
    words = ["--devices", 2, "--stall-timeout", 1, script(WAITS), code]
    job = launch(*words, program=altered.program(part), breaks=True).prints("up", 2)
    job.prints("internal error (ZeroDivisionError").send(signal.SIGUSR1)
    assert "Traceback" not in job.ends_with(code).err
    assert not job.survivors()


def test_signals_get_through_when_their_own_route_is_broken(launch, script):
    program = altered.program("the choice of addressees")
    job = launch("--devices", 2, script(WAITS), 0, program=program, breaks=True).prints("up", 2)
    job.send(signal.SIGUSR1)
    assert "internal error" in job.ends_with(0).err


@pytest.mark.cluster
def test_a_report_that_cannot_be_written_holds_up_no_signal(launch, script, frozen_mount):
    words = ["--devices", 2, "--stall-timeout", 1, "--on-stall", "warn", script(WAITS), 0]
    job = launch("--run-dir", frozen_mount / "run", *words).prints("up", 2)
    threads = Path(f"/proc/{job.supervisor}/task")
    wait_for(lambda: any(procfs.stat(int(each.name)).status == "D" for each in threads.iterdir()))
    ranks = set(job.survivors()) - {job.pid, job.supervisor}
    job.send(signal.SIGUSR1)
    wait_for(lambda: not ranks & set(job.survivors()))
    assert "could not be written" not in job.err


@pytest.mark.cluster
@pytest.mark.parametrize("option", ["--log-ranks", "--show-ranks=0", "--debug"])
def test_a_log_that_cannot_be_written_holds_up_no_signal(launch, script, frozen_mount, option):
    job = launch("--run-dir", frozen_mount / "run", "--devices", 2, option, script(WAITS), 0)
    job.prints("up")
    ranks = set(job.survivors()) - {job.pid, job.supervisor}
    job.send(signal.SIGTERM)
    wait_for(lambda: not ranks & set(job.survivors()))


def test_a_fault_in_the_report_keeps_the_exit_code(launch, script):
    program = altered.program("the report")
    job = launch("--devices", 2, script("exit(6)"), program=program, breaks=True).ends_with(6)
    assert "the report is incomplete" in job.err


def test_a_fault_in_the_preflight_starts_the_job(launch, script):
    program = altered.program("the preflight")
    assert launch(script("print(1)"), program=program, breaks=True).ends_with(0).out == "1\n"


@pytest.mark.parametrize("code", [0, 3])
def test_an_unwritable_run_folder(launch, script, code):
    script(f"print('ran')\nexit({code})")
    job = launch("--devices", 1, "--log-ranks", "--run-dir", "train.py/run", "train.py")
    assert "could not be written to train.py/run" in job.ends_with(code).err
    assert job.out == "[rank 0] ran\n"


def test_a_full_disk(launch, script, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "rank0.log").symlink_to("/dev/full")
    no_room = ["sh", "-c", 'ulimit -f 0; exec "$@" 2>/dev/full >/dev/null', "sh"]
    launch(
        "--log-ranks", "--run-dir", "run", script("print(1)\nexit(4)"), before=no_room
    ).ends_with(4)
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["rank0.log"]


@pytest.mark.parametrize("options", [[], ["--log-ranks"]])
def test_a_blocked_standard_error_keeps_no_job_from_exiting(launch, options):
    read_end, write_end = os.pipe()
    os.write(write_end, bytes(fcntl.fcntl(write_end, 1032)))  # This is F_GETPIPE_SZ.
    with open(read_end), open(write_end) as full:
        assert "1\n" in launch(*options, "-c", "print(1)", stderr=full).ends_with(0).out


def test_what_a_probe_cannot_send_at_once_is_sent_later(launch, script):
    script("""
        import sys
        connection = sys.modules["_safelaunch_probe.connection"]
        with connection._current.sending:
            connection.send_message({"kind": "saved"})
        connection.send_message({"kind": "padding", "text": "x" * 2_000_000})
        assert connection._current.unsent
        while connection._current.unsent:
            pass
        sys.exit("whole")
    """)
    assert "code 1: whole" in launch("--devices", 2, "train.py").ends_with(1).err


def test_garbage_from_a_probe(launch, script):
    script("""
        import sys, time
        line = sys.modules["_safelaunch_probe.connection"]._current
        for text in (b'{"kind": "join"}', b'{"kind": "answer", "stack": 5}', b"{" * 9999, b"\\xff"):
            line.sendall(text + b"\\n")
        time.sleep(1.5)
    """)
    assert launch("train.py").wait() == 0


def test_after_a_fault_it_still_ends_the_group_when_a_rank_fails(launch, script, tmp_path):
    script("""
        import os, time
        while not (os.path.exists("fail") and os.environ["RANK"] == "1"):
            time.sleep(0.05)
        exit(7)
    """)
    job = launch("--devices", 2, "train.py", program=altered.program("the judge"), breaks=True)
    job.prints("internal error")
    (tmp_path / "fail").touch()
    assert not job.ends_with(7).survivors()


@pytest.mark.parametrize("part", ["the explanation", "the source"])
def test_a_fault_in_the_explanation_costs_only_words(launch, script, part):
    words = "--stall-timeout", 2, "--run-dir", "run", script("import time\ntime.sleep(999)")
    job = launch(*words, program=altered.program(part), breaks=True).ends_with(124)
    assert "the report says less" in job.err and job.report["cause"] == "unknown"


def test_a_crash_is_reported_after_the_package_has_been_deleted(launch, script, tmp_path):
    shutil.copytree(ROOT / "safelaunch", package := tmp_path / "installed/safelaunch")
    script("""
        import os, time
        while not (os.path.exists("fail") and os.environ["RANK"] == "1"):
            time.sleep(0.05)
        raise KeyError("late")
    """)
    words = "--devices", 2, "--run-dir", "run", "--notify", "touch told", "train.py"
    # With -S, the copy is the only safelaunch that this Python can find.
    job = launch(*words, program=[sys.executable, "-S", package], env={"PYTHONPATH": "installed"})
    wait_for(lambda: f"pid {job.pid} " in launch("status").ends_with(0).out or not job.is_running)
    shutil.rmtree(package)
    (tmp_path / "fail").touch()
    assert job.ends_with(1).report["culprits"] == [1] and (tmp_path / "told").exists()

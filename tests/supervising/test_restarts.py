"""--restarts."""

import json
import re
import signal
import subprocess

import pytest
from support.harness import ROOT


def test_each_attempt_is_fresh_and_keeps_its_report(launch, script, tmp_path):
    script("""
        import fcntl, os, time
        rank, attempt = os.environ["RANK"], int(os.environ["SAFELAUNCH_RESTART_COUNT"])
        fcntl.flock(lock := open(f"lock{rank}", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        if rank == "1":
            print(attempt, os.environ["MASTER_PORT"], flush=True)
        if (rank, attempt) == ("1", 0):
            exit(3)
        time.sleep(9999 if attempt < 2 else 0)
    """)
    words = ["--devices", 2, "--restarts", 5, "--stall-timeout", 2, "--run-dir", "run", "train.py"]
    job = launch(*words).ends_with(0)
    attempts, ports = zip(*map(str.split, job.out.splitlines()))
    assert attempts == ("0", "1", "2") and len(set(ports)) == 3
    kept = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("run/*/report.json"))]
    assert [report["outcome"] for report in (*kept, job.report)] == [
        "failed",
        "stalled",
        "succeeded",
    ]


def test_the_same_fault_with_no_progress_is_not_retried(launch, script):
    job = launch("--restarts", 5, script("print('ran')\n1 / 0")).ends_with(1)
    assert job.out == "ran\n" * 2 and "not restarting" in job.err


def test_the_same_fault_after_a_new_checkpoint_is_retried_until_the_count_is_spent(launch, script):
    script("import time\ntime.sleep(0.1)\nopen('last.ckpt', 'w')\nprint('ran')\n1 / 0")
    assert launch("--restarts", 3, "train.py").ends_with(1).out == "ran\n" * 4


def test_ranks_that_exit_at_once_are_reaped_by_their_own_attempt(launch, script):
    script("#!/bin/sh\nexit $((SAFELAUNCH_RESTART_COUNT < 1))", "quick.sh")
    assert launch("--devices", 24, "--log-ranks", "--restarts", 1, "./quick.sh").wait() == 0


def test_a_users_signal_is_not_retried(launch, script):
    script(
        "import signal, time\nsignal.signal(15, lambda *_: exit(1))\n"
        "print('up', flush=True)\ntime.sleep(999)"
    )
    job = launch("--devices", 1, "--restarts", 5, "train.py").prints("up")
    job.send(signal.SIGTERM)
    assert job.ends_with(143).out == "up\n"


@pytest.mark.torch
def test_under_our_torchrun(launch, script):
    script("import os\nprint('ran')\nexit(os.environ['SAFELAUNCH_RESTART_COUNT'] == '0' and 8)")
    assert launch("--via", "torchrun", "--restarts", 1, "train.py").ends_with(0).out == "ran\n" * 2


@pytest.mark.torch
@pytest.mark.full
def test_the_example_resumes_and_ends_with_the_weights_of_an_unbroken_run(launch):
    words = ["--devices", 2, "--restarts", 1, ROOT / "examples/resume.py"]
    unbroken = launch(*words, "--folder", "a").ends_with(0)
    broken = launch(*words, "--folder", "b", "--hang-in-epoch", 2).ends_with(0)
    assert "[collective-mismatch]" in broken.err and "Restoring states" in broken.err
    weights = [re.search("weights: .*", job.out)[0] for job in (unbroken, broken)]
    assert weights[0] == weights[1]
    submitted_again = launch(*words, "--folder", "b").ends_with(0)
    assert "Restoring states" in submitted_again.err and weights[0] in submitted_again.out


def test_restarts_leak_no_descriptor(launch, script):
    script("""
        import os, time
        attempt = int(os.environ["SAFELAUNCH_RESTART_COUNT"])
        fds = f"/proc/{os.getppid()}/fd"
        counts = [len(os.listdir(fds)) for _ in range(50) if not time.sleep(0.01)]
        print(max(counts, key=counts.count))
        exit(attempt < 4 and attempt + 1)
    """)
    counts = launch("--devices", 1, "--log-ranks", "--restarts", 4, "train.py").ends_with(0).out
    assert len(counts.splitlines()) == 5 and len(set(counts.splitlines())) == 1


@pytest.mark.parametrize(
    ("writes", "runs"),
    [
        ("open('../scratch/weights', 'wb')", 4),
        ("os.system('sleep 0.1; touch checkpoints/last.ckpt')", 4),
        ("open('../scratch/train.log', 'w'), open('../scratch/count', 'a')", 2),
    ],
    ids=["anywhere", "by another program, through a link", "only logs"],
)
def test_progress_is_what_the_ranks_wrote(launch, script, tmp_path, writes, runs):
    script(f"import os\n{writes}\nprint('ran')\n1 / 0", "project/train.py")
    (tmp_path / "scratch").mkdir()
    (tmp_path / "project/checkpoints").symlink_to("../scratch")
    job = launch("--restarts", 3, "train.py", cwd=tmp_path / "project")
    assert job.ends_with(1).out == "ran\n" * runs


@pytest.mark.cluster
def test_a_restart_waits_for_a_rank_that_is_slow_to_exit(launch, script, frozen_mount):
    """Rank 1's lock stands for its GPU memory, and the frozen mount keeps it from exiting."""
    script("""
        import fcntl, os, time
        held = open(f"gpu{os.environ['RANK']}", "w")
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.environ["SAFELAUNCH_RESTART_COUNT"] == "0":
            open("mount/x", "w") if os.environ["RANK"] == "1" else time.sleep(9999)
    """)
    job = launch("--devices", 2, "--restarts", 1, "--stall-timeout", 2, "train.py")
    job.prints("for the killed processes to exit")
    subprocess.run(["fsfreeze", "--unfreeze", frozen_mount], check=True)
    assert job.ends_with(0).err.count("did not exit at SIGKILL") == 1


def test_resume_args_are_added_on_each_restart_only(launch, script):
    script(
        "import os, sys\nprint(sys.argv[1:])\nexit(2 - int(os.environ['SAFELAUNCH_RESTART_COUNT']))"
    )
    words = ["--restarts", 2, "--run-dir", "run", "--resume-args", "--from 'last one'"]
    job = launch(*words, "train.py", "-x")
    assert job.ends_with(0).out == "['-x']\n" + "['-x', '--from', 'last one']\n" * 2
    assert job.report["command"][-4:] == ["train.py", "-x", "--from", "last one"]


def test_resume_args_are_refused_where_torchrun_would_leave_them_out(launch, script):
    words = ["--nodes", "1:2", "--master-addr", "localhost", "--resume-args=--resume", script("")]
    assert "does not work with a range of nodes" in launch(*words).ends_with(125).err


CRASHES_AFTER_FIVE_STEPS = """
    import os, sys, torch
    optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=0.1)
    done = torch.load("last.pt") if sys.argv[1:] and os.path.exists("last.pt") else 0
    print("from", done)
    for step in range(done, 12):
        assert step < done + 5
        optimizer.step()
        torch.save(step + 1, "last.pt")
"""


@pytest.mark.torch
def test_a_script_that_saves_and_does_not_resume_is_not_restarted_again(launch, script):
    job = launch("--restarts", 9, script(CRASHES_AFTER_FIVE_STEPS)).ends_with(1)
    assert job.out == "from 0\n" * 2 and "--resume-args" in job.err


@pytest.mark.torch
def test_one_that_resumes_is_restarted_although_it_always_lasts_as_many_steps(launch, script):
    job = launch("--restarts", 9, script(CRASHES_AFTER_FIVE_STEPS), "--resume").ends_with(0)
    assert job.out == "from 0\nfrom 5\nfrom 10\n"


def test_the_jobs_own_output_is_no_checkpoint(launch, script, tmp_path):
    line = f"safelaunch --restarts 3 {script('1 / 0')} > out 2>&1"
    launch("-c", line, program=["sh"]).ends_with(1)
    assert "not restarting" in (tmp_path / "out").read_text()


@pytest.mark.torch
@pytest.mark.full
def test_resuming_through_safetensors_counts(launch, script):
    text = CRASHES_AFTER_FIVE_STEPS.replace("sys, torch", "sys, torch, safetensors.torch")
    text = text.replace('torch.load("last.pt")', 'int(safetensors.torch.load_file("last.pt")["n"])')
    saves = 'safetensors.torch.save_file({"n": torch.tensor(step + 1)}, "last.pt")'
    script(text.replace('torch.save(step + 1, "last.pt")', saves))
    assert "from 10" in launch("--restarts", 9, "train.py", "--resume").ends_with(0).out

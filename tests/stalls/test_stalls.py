"""What becomes of a job that sits idle."""

import pytest
from support import altered

IDLE = """
    import os, threading
    def wait():
        threading.Event().wait()
    if os.environ.get("RANK") == "2":
        wait()
    wait()
"""
SOONER = altered.program("explains sooner")
WAKES = """
    import os, time
    while not os.path.exists("wake"):
        time.sleep(0.1)
    while not os.path.exists("stop"):
        pass
"""


def test_it_is_explained_and_then_ended_with_every_stack(launch, script, tmp_path):
    words = ["--devices", 3, "--stall-timeout", 4, "--run-dir", "run", script(IDLE)]
    job = launch(*words, program=SOONER, env={"MY_SECRET": "hunter2"}).ends_with(124)
    warning, _, report = job.err.partition("Unless it recovers, the job is ended in")
    assert "warning: possible stall [rank-blocked]" in warning
    assert "  ranks 0-1 (" in report and "  rank 2 (" in report and "train.py:3 in wait" in report
    stacks = [
        [f["line"] for f in rank["stack"] if "train" in f["file"]] for rank in job.report["ranks"]
    ]
    assert stacks == [[3, 6], [3, 6], [3, 5]]
    text = (tmp_path / "run" / "report.txt").read_text()
    assert text.count("most recent call last") == 2
    assert "hunter2" not in text + str(job.report)
    assert "\x1b" not in job.err


@pytest.mark.slow
def test_every_duration_can_be_scaled_at_once(launch, script):
    """With the usual ones, the job would be ended before it was explained."""
    program = altered.program("five times as fast")
    job = launch("--stall-timeout", 8, script(IDLE), program=program).ends_with(124)
    assert "Unless it recovers, the job is ended in" in job.err


GOES_ON_DURING_A_READ = """
    import os, time
    while not os.path.exists("reading"):
        time.sleep(0.1)
    until = time.monotonic() + 7
    while time.monotonic() < until:
        pass
"""


@pytest.mark.slow
@pytest.mark.parametrize(("text", "code"), [(GOES_ON_DURING_A_READ, 0), (IDLE, 124)])
def test_the_time_that_a_sample_takes_does_not_count_as_stillness(launch, script, text, code):
    program = altered.program("a read comes late")
    launch("--stall-timeout", 5, script(text), program=program).ends_with(code)


def test_with_no_run_dir_the_report_goes_to_a_new_folder(launch, script, tmp_path):
    job = launch("--stall-timeout", 1, script(IDLE)).ends_with(124)
    assert (tmp_path / job.err.split()[-1]).with_suffix(".json").exists()


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ([], "the job is ended in 30 min"),
        (["--devices", 2, "--stall-timeout", 2, "--on-stall", "warn"], "(--on-stall warn). Full"),
        (["--devices", 2, "--stall-timeout", 1, "--no-probe"], "left running (--no-probe)"),
    ],
    ids=["lone", "warn", "no-probe"],
)
def test_one_that_is_left_running_says_when_it_recovers(launch, script, tmp_path, options, says):
    job = launch(*options, script(WAKES), program=SOONER).prints(says)
    (tmp_path / "wake").touch()
    job.prints("has recovered")
    (tmp_path / "stop").touch()
    job.ends_with(0)
    assert not (tmp_path / "safelaunch-runs").exists()


def test_a_rank_that_holds_the_gil_yields_a_stack_without_py_spy(launch, script):
    script("import ctypes\nctypes.PyDLL(None).sleep(9999)")
    job = launch("--stall-timeout", 1, "--run-dir", "run", "train.py", env={"PATH": "/nowhere"})
    assert job.ends_with(124).report["where"]["line"] == 2


def test_a_report_holds_no_control_characters(launch, script, tmp_path):
    script("raise ValueError('\\x1b[2J\\x07\\udcff\\x9b')  # \x1b[31m", "a\x1b]0;b.py")
    job = launch("--devices", 2, "--run-dir", "run", "a\x1b]0;b.py").ends_with(1)
    ours = (
        job.err[job.err.index("safelaunch: failed") :]
        + (tmp_path / "run" / "report.txt").read_text()
    )
    assert (ours + job.report["summary"]).replace("\n", "").isprintable()
    assert "\\x1b[2J" in ours


@pytest.mark.slow
def test_a_safelaunch_below_another_is_left_to_judge(launch, script):
    script("import time\ntime.sleep(5)")
    assert launch("--stall-timeout", 1, "sh", "-c", "safelaunch train.py; true").wait() == 0


@pytest.mark.torch
def test_a_busy_rank_is_named_and_only_progress_timeout_ends_it(launch, script):
    script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        while dist.get_rank() == 1:
            sorted(range(1000))
        dist.barrier()
    """)
    job = launch(
        "--devices",
        2,
        "--stall-timeout",
        2,
        "--progress-timeout",
        7,
        "--run-dir",
        "run",
        "train.py",
    )
    assert "note: for " in job.ends_with(124).err
    assert (job.report["cause"], job.report["culprits"]) == ("no-progress", [1])
    assert job.report["where"]["line"] in (3, 4)

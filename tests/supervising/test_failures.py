"""When a rank fails, the group ends, and with that rank's code."""

import os
import signal
import socket

import pytest

PRELUDE = """
import os, pathlib, signal, sys, time
rank = int(os.environ["RANK"])
def after(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""


@pytest.mark.parametrize(
    ("failure", "code", "says"),
    [
        ("sys.exit(42)", 42, "rank 1 exited with code 42"),
        ("1 / 0", 1, "rank 1 raised ZeroDivisionError: division by zero"),
        ("os.kill(os.getpid(), 9)", 137, "rank 1 was killed by SIGKILL"),
        ("os.abort()", 134, "rank 1 was killed by SIGABRT"),
    ],
)
@pytest.mark.slow
def test_peers_that_ignore_sigterm_are_ended(launch, script, failure, code, says):
    script(f"""{PRELUDE}
if rank == 1:
    after("deaf")
    {failure}
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("kept in a buffer")
open("deaf", "w")
time.sleep(9999)
""")
    job = launch("--devices", 2, "--grace", "1h", "--run-dir", "run", "train.py").ends_with(code)
    report = job.report
    assert (report["outcome"], report["cause"], report["culprits"]) == (
        "failed",
        "rank-crashed",
        [1],
    )
    assert report["summary"] == says
    assert job.out == "kept in a buffer\n"


def test_the_first_failure_gives_the_code(launch, script):
    script(f"""{PRELUDE}
signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
open(f"up{{rank}}", "w")
if rank == 2:
    after("up0"), after("up1")
    sys.exit(3)
time.sleep(9999)
""")
    assert launch("--devices", 3, "train.py").wait() == 3


@pytest.mark.slow
def test_a_peer_that_is_writing_gets_its_grace(launch, script, tmp_path):
    script(f"""{PRELUDE}
if rank == 1:
    after("model.ckpt")
    time.sleep(1)
    sys.exit(5)
with open("model.ckpt", "wb", buffering=0) as file:
    for _ in range(50):
        file.write(bytes(100))
        time.sleep(0.2)
time.sleep(9999)
""")
    launch("--devices", 2, "train.py").ends_with(5)
    assert (tmp_path / "model.ckpt").stat().st_size == 5000


@pytest.mark.slow
def test_a_signal_during_the_ending_cuts_no_checkpoint_short(launch, script, tmp_path):
    script(f"""{PRELUDE}
if rank == 1:
    after("model.ckpt")
    time.sleep(1)
    sys.exit(5)
print(end="ending")  # It stays in the buffer until safelaunch begins to end the ranks.
with open("model.ckpt", "wb", buffering=0) as file:
    for _ in range(40):
        file.write(bytes(100))
        time.sleep(0.2)
""")
    job = launch("--devices", 2, "train.py").prints("ending")
    job.send(signal.SIGTERM)
    job.ends_with(5)
    assert (tmp_path / "model.ckpt").stat().st_size == 4000


@pytest.mark.slow
def test_a_peer_that_writes_for_ever_gets_no_more_than_its_grace(launch, script):
    script(f"""{PRELUDE}
if rank == 1:
    after("model.ckpt")
    sys.exit(5)
with open("model.ckpt", "wb", buffering=0) as file:
    while file.write(bytes(100)):
        time.sleep(0.1)
""")
    assert launch("--devices", 2, "--grace", 6, "train.py").wait() == 5


def test_a_rank_that_the_script_started_gives_its_own_code(launch, script):
    script(
        """
        import os, subprocess, sys
        if "RANK" in os.environ:
            sys.exit(17)
        rank = {**os.environ, "RANK": "1", "LOCAL_RANK": "1"}
        sys.exit(bool(subprocess.run([sys.executable, __file__], env=rank).returncode))
    """,
        "torchrun",
    )
    assert launch("--run-dir", "run", "./torchrun").ends_with(17).report["culprits"] == [1]


def test_killing_the_supervisor_ends_the_job_with_that_signals_code(launch, script):
    job = launch(script("import time\nprint('up', flush=True)\ntime.sleep(9999)")).prints("up")
    os.kill(job.supervisor, signal.SIGKILL)
    assert "the supervisor was killed" in job.ends_with(137).err


@pytest.mark.torch
def test_a_workers_error_keeps_its_last_line_and_its_frames(launch, script):
    script("""
        import torch
        class Data:
            def __len__(self): return 4
            def __getitem__(self, index): return self.read(30)
            def read(self, depth): return exec("self.read(depth - 1)") if depth else open("lost")
        list(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"))
    """)
    report = launch("--devices", 2, "--run-dir", "run", "train.py").ends_with(1).report
    rank = report["ranks"][report["culprits"][0]]
    assert "No such file or directory: 'lost'" in report["summary"]
    assert report["where"]["line"] == rank["worker_stack"][0]["line"] == 5
    assert rank["error"]["text"].endswith("'lost'\\n") and rank["error"]["stack"][-1]["line"] == 6


@pytest.mark.torch
@pytest.mark.parametrize("command", [["train.py"], ["sh", "-c", "python train.py; exit $?"]])
def test_a_child_is_not_taken_for_a_rank_that_fails_before_it_joins(launch, script, command):
    script("""
        import subprocess, sys, torch
        waits = [sys.executable, "-c", "import time, torch; print(flush=True); time.sleep(9999)"]
        subprocess.Popen(waits, stdout=subprocess.PIPE).stdout.readline()
        raise KeyError("label")
    """)
    report = launch("--devices", 2, "--run-dir", "run", *command).ends_with(1).report
    assert "KeyError: 'label'" in report["summary"] and report["where"]["line"] == 4


@pytest.mark.torch
def test_a_script_whose_own_rank_0_starts_last_still_gets_its_report(launch, script):
    script("""
        import multiprocessing, os, pathlib, re, sys, time
        def train(rank):
            log = pathlib.Path("run/safelaunch.log")
            while rank == 0 and not re.search("now: (dialling|independent)", log.read_text()):
                time.sleep(0.1)
            import torch.distributed as dist
            dist.init_process_group("gloo", "tcp://127.0.0.1:" + os.environ["PORT"], None, 2, rank)
            dist.barrier() if rank else 1 / 0
        if __name__ == "__main__":
            ranks = [multiprocessing.Process(target=train, args=(n,)) for n in range(2)]
            [each.start() for each in ranks], [each.join() for each in ranks]
            sys.exit(ranks[0].exitcode)
    """)
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"PORT": free.getsockname()[1]}
    job = launch("--debug", "--run-dir", "run", "train.py", env=env).ends_with(1)
    assert job.report["cause"] == "rank-crashed" and 0 in job.report["culprits"]

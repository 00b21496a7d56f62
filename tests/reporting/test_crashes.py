"""A crash is one screen, with the whole message, the user's line, and what has run out."""

import os
import re
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from gpu_lab import PYTHON, on_the_lab
from support.harness import only_in_full, wait_for

# No rank fails until all are ready to, so none is ended before its turn.
TOGETHER = """\
import os, sys, time
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
open(f"ready{rank}", "w").close()
while not all(os.path.exists(f"ready{n}") for n in range(world)): time.sleep(0.01)
"""
RUN = "--run-dir", "run", "train.py"


def last_screen(job):
    return job.err[job.err.rindex("safelaunch: failed") :]


@pytest.fixture
def crash(launch, script):
    def run(text, *options, ranks=2, code=1, **more):
        script(TOGETHER + textwrap.dedent(text).lstrip("\n"))
        return launch("--devices", ranks, *options, *RUN, **more).ends_with(code)

    return run


def test_a_traceback_that_is_the_same_on_all_ranks_is_printed_once(crash, tmp_path):
    job = crash("raise ValueError('shapes')", ranks=8)
    assert job.err.count("Traceback") == 1 and job.err.count("\n") <= 15
    assert "ValueError: shapes" in (tmp_path / "run/report.txt").read_text()


def test_only_exact_matches_are_folded(crash):
    assert crash("raise ValueError(rank % 2)", ranks=4).err.count("Traceback") == 2


def test_a_scripts_own_hook_stands(crash):
    job = crash("sys.excepthook = lambda *_: print('mine')\nraise ValueError")
    assert job.out == "mine\n" * 2


def test_a_helper_prints_its_traceback_to_whoever_reads_it(crash):
    text = "import subprocess\nprint(subprocess.getoutput('python -c 1/0').count('Traceback'))"
    assert crash(text, code=0).out == "1\n" * 2


def test_with_no_supervisor_to_ask_a_rank_prints_as_python_would(crash):
    job = crash(
        """
        import atexit, signal
        atexit.register(os.kill, os.getppid(), signal.SIGCONT)
        os.kill(os.getppid(), signal.SIGSTOP)
        raise ValueError
    """,
        ranks=1,
    )
    plain = subprocess.run([sys.executable, "-c", "raise ValueError"], capture_output=True)
    assert plain.stderr.splitlines()[0].decode() in job.err and "probe" not in job.err


def test_each_ranks_log_has_the_traceback_that_the_screen_has_once(crash, tmp_path):
    assert crash("raise ValueError", "--log-ranks").err.count("Traceback") == 1
    assert [path.read_text().count("Traceback") for path in tmp_path.glob("run/*.log")] == [1, 1]


@pytest.mark.cluster
def test_tracebacks_are_folded_across_nodes(sbatch, script):
    job = sbatch("-N2 --ntasks-per-node=2", f"safelaunch {script(TOGETHER + '1 / 0')}")
    assert job.ends_with(1).out.count("Traceback") == 1


@pytest.mark.torch
@pytest.mark.parametrize("via", ["local", "torchrun"])
def test_peers_that_only_lost_their_connection_take_one_line(crash, via):
    job = crash(
        """
        import signal, torch, torch.distributed as dist
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        dist.init_process_group("gloo")
        dist.barrier()
        {}["lr"] if rank == 1 else dist.barrier()
    """,
        "--via",
        via,
        ranks=3,
    )
    assert job.err.count("Traceback") == 1 and "ChildFailedError" not in job.err
    assert re.search(r"\n  ranks? [0-2, ]+\(.*only lost \w+ connection\n", last_screen(job)), job
    assert not re.search("busy|working", last_screen(job))


def test_a_rank_that_has_raised_is_not_called_busy(crash):
    job = crash("""
        import atexit
        atexit.register(lambda: rank or [sum(range(9999)) for _ in range(10**9)])
        time.sleep(rank * 2)
        raise ValueError if rank else KeyError
    """)
    assert job.report["culprits"] == [0] and job.report["ranks"][0]["state"] == "failing"
    assert not re.search("busy|working", last_screen(job))


@pytest.mark.parametrize(
    ("text", "code", "shown"),
    [
        (
            "raise OSError('Errors in loading:\\n\\tsize mismatch for w')",
            1,
            ["size mismatch for w"],
        ),
        ("raise OSError('No memory. ' * 40 + 'Of 80 GiB')", 1, ["Of 80 GiB"]),
        ("raise OSError('\\n'.join(map(str, range(99))))", 1, ["\n  7\n  ...\n  98\n"]),
        ("x = (1,\ndef f(:", 1, ["raised SyntaxError", "train.py:"]),
        ("sys.exit('no data in /d')", 1, ["code 1: no data in /d", "train.py:5"]),
        ("import argparse\nargparse.ArgumentParser().parse_args(['-x'])", 2, ["arguments: -x"]),
        ("time.sleep(2.5), os.kill(os.getpid(), 9)", 137, ["last seen at train.py:5"]),
        ("1 / 0  # PYTHONPATH", 1, ["train.py:5"]),
    ],
)
def test_the_last_screen_has_the_error_and_its_line(crash, text, code, shown):
    job = crash(text, code=code)
    screen = last_screen(job)
    assert all(each in screen for each in shown) and screen.count("\n") <= 24, job
    assert job.err.count("usage:") <= 1 and not job.report["advice"][1:]


@pytest.mark.torch
@pytest.mark.parametrize(
    ("number", "seen"), [(9, "memory may have run out: the"), only_in_full(7, "/dev/shm has")]
)
def test_a_killed_loader_worker_has_its_signal(crash, number, seen):
    job = crash(
        f"""
        import torch
        torch.multiprocessing.set_start_method("fork")
        die = lambda _: os.kill(os.getpid(), {number})
        list(torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=die))
    """,
        ranks=1,
        before=["env", "SAFELAUNCH_SHOW_RANKS=0"],
    )
    assert re.search(
        "killed by (SIG(KILL|BUS)|signal: )", last_screen(job)
    ) and seen in last_screen(job)


@pytest.mark.torch
def test_so_has_a_worker_from_a_forkserver_as_on_python_3_14(launch, script):
    script("""
        import os, torch
        def die(rows):
            os.kill(os.getpid(), 9)
        if __name__ == "__main__":
            torch.multiprocessing.set_start_method("forkserver")
            list(torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=die))
    """)
    job = launch("--devices", 1, "train.py").ends_with(1)
    assert "its worker was killed by SIGKILL" in last_screen(job)


def test_sigbus_shows_the_size_of_shared_memory(crash):
    assert "seen:   /dev/shm has " in crash("os.kill(os.getpid(), 7)", code=135).err


def test_a_port_in_use_shows_its_holder(crash):
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = held.getsockname()[1]
        job = crash(f"import socket\nsocket.create_server(('127.0.0.1', {port}))")
    assert re.search(rf"port {port} is held by \S+ \(pid {os.getpid()}\)", job.err)


@pytest.mark.cluster
def test_a_failed_write_shows_the_full_file_system(crash, tmp_path):
    (tmp_path / "small").mkdir()
    before = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=4m x small && exec "$@"', "sh"]
    job = crash("open(f'small/{rank}', 'wb').write(bytes(10**7))", before=before)
    assert f"{tmp_path}/small is full: 0 MiB of 4 MiB is free" in " ".join(job.err.split())


@pytest.fixture
def small_cgroup():
    """The words that run a command with 300 MiB of memory."""
    root, is_v1 = Path("/sys/fs/cgroup"), Path("/sys/fs/cgroup/memory").is_dir()
    folder = (root / "memory" if is_v1 else root) / f"test-{os.getpid()}"
    if os.geteuid():
        pytest.skip("needs root")
    folder.mkdir()
    (folder / ("memory.limit_in_bytes" if is_v1 else "memory.max")).write_text(str(300 << 20))
    yield ["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh"]
    wait_for(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()


@pytest.mark.cluster
def test_a_kill_for_memory_shows_the_limit_and_the_largest(crash, small_cgroup):
    text = "held = [(b'x' * 10**7 * rank, time.sleep(0.15)) for _ in range(999)]"
    shown = " ".join(crash(text, code=137, before=small_cgroup).err.split())
    assert "the job's limit is 300 MiB. When last seen, rank 1 had " in shown


HOLDS = "import torch, time; x = torch.empty(2**30, device='cuda:1'); "
HOLDS += "open('held', 'w'); time.sleep(999)"


@pytest.mark.gpu_lab
def test_gpu_memory_shows_who_holds_it(launch, script, tmp_path):
    script("""
        import os, time, torch
        torch.empty(2**28, device="cuda:0")
        rank = int(os.environ["RANK"])
        own = torch.empty(2**29, device=f"cuda:{rank}")
        open(f"up{rank}", "w")
        while not os.path.exists("up0") or not os.path.exists("up1") or not rank: time.sleep(0.1)
        torch.empty(2**40, device="cuda:1")
    """)
    line = f'{PYTHON} -c "{HOLDS}" & until [ -e held ]; do sleep 0.1; done; '
    line += "safelaunch --devices 2 train.py; kill $!"
    job = launch("-c", line, program=["sh"], **on_the_lab()).ends_with(0)
    shown = " ".join(job.err.split())
    assert re.search(
        r"warning: GPU 1 is in use already: python -c .*, yours .* holds 4\.0 GiB", shown
    )
    assert "of this job, holds 4.0 GiB; rank 1 holds 2.0 GiB" in shown, job
    assert "ranks 0-1 each have a context on GPU 0" in shown
    assert "total capacity" in " ".join(last_screen(job).split())


def test_a_breakpoint_with_no_terminal_says_what_to_do(crash):
    job = crash("rank and breakpoint()\ntime.sleep(9999)")
    assert "had no terminal to read from" in " ".join(job.err.split()) and "train.py:" in job.err


def test_piped_input_stays_rank_0s(launch, script):
    script(TOGETHER + "print(rank, repr(sys.stdin.read()))")
    job = launch("-c", "echo hi | safelaunch --devices 2 train.py", program=["sh"]).ends_with(0)
    assert sorted(job.out.splitlines()) == ["0 'hi\\n'", "1 ''"]


def test_the_error_that_another_came_from_is_shown(launch, script):
    script("""
        try:
            open("missing/last.ckpt", "w")
        except OSError as error:
            raise RuntimeError("could not save") from error
    """)
    last_screen = (
        launch("--devices", 2, "train.py").ends_with(1).err.partition("safelaunch: failed")[2]
    )
    assert "It came from FileNotFoundError: [Errno 2] No such file" in last_screen


@pytest.mark.torch
def test_a_key_error_in_a_loaders_worker_has_its_key_and_its_line(launch, script):
    script("""
        import torch
        def collate(rows):
            return {}["label"]
        if __name__ == "__main__":
            list(torch.utils.data.DataLoader(range(4), num_workers=1, collate_fn=collate))
    """)
    report = launch("--devices", 2, "--run-dir", "run", "train.py").ends_with(1).report
    assert "KeyError: 'label'" in report["summary"] and report["where"]["line"] == 3


CUDA_ERROR = "CUDA error: device-side assert triggered"
WATCHDOG = f"""
    import atexit, os, time
    def abort():
        stack = "frame #0: c10::Error::Error + 0x80\\n" * 100
        os.write(2, f"  what():  [PG ID 0 Rank 1] {CUDA_ERROR}\\n{{stack}}".encode()), os.abort()
    if os.environ["RANK"] == "0":
        time.sleep(9999)
"""


def test_an_error_stands_although_the_watchdog_then_aborts_the_rank(launch, script):
    script(f"{WATCHDOG}    atexit.register(abort)\n    raise RuntimeError('{CUDA_ERROR}')")
    report = launch("--devices", 2, "--run-dir", "run", "train.py").ends_with(134).report
    assert report["summary"] == f"rank 1 raised RuntimeError: {CUDA_ERROR}"
    assert report["where"]["line"] == 8 and "CUDA_LAUNCH_BLOCKING" in report["fix"]


@pytest.mark.parametrize("options", [[], ["--show-ranks=0"]])
def test_an_abort_that_comes_first_has_the_watchdogs_message(launch, script, options):
    job = launch("--devices", 2, "--run-dir", "run", *options, script(f"{WATCHDOG}    abort()"))
    assert CUDA_ERROR in job.ends_with(134).report["ranks"][1]["seen"][0]


@pytest.mark.parametrize(
    ("error", "seen"),
    [
        ("out of resource: shared memory, Required: 131072, Hardware limit: 101376", []),
        ("Call to ibv_reg_mr failed with error Cannot allocate memory", ["InfiniBand"]),
        ("Error while creating shared memory segment /dev/shm/nccl-x", ["/dev/shm"]),
    ],
)
def test_each_kind_of_memory_is_told_from_the_others(launch, script, error, seen):
    job = launch("--run-dir", "run", script(f"raise RuntimeError({error!r})")).ends_with(1)
    assert [each.split()[0] for each in job.report["ranks"][0]["seen"]] == seen


def test_a_long_error_is_not_repeated_in_its_ranks_row(crash):
    assert crash("raise ValueError('x' * 300 + 'END')").err.count("ValueError: xxx") == 2

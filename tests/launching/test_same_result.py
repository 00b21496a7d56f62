"""A job that works under its usual launcher gives the same result under safelaunch."""

import os
import sys

import outside_suites
import pytest
from support.harness import only_in_full
from support.ide import Ide

DESCRIBES_ITSELF = """
import faulthandler, os, sys
print(len(os.listdir("/proc/self/task")), sorted(os.listdir("/proc/self/fd")), end=" ")
print(faulthandler.is_enabled(), sys.stdout.line_buffering, sys.exit, sorted(sys.modules))
"""
JOINS = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
"""
TORCHRUNS_LINE = "--standalone", "--nproc_per_node=2"


def test_a_helper_process_is_as_it_would_be_without_safelaunch(launch, script):
    script(DESCRIBES_ITSELF, "helper.py")
    script("import subprocess, sys\nsubprocess.run([sys.executable, 'helper.py'])")
    plain = launch("train.py", program=[sys.executable]).ends_with(0).out
    assert launch("train.py").ends_with(0).out == plain
    assert launch("sh", "-c", "python helper.py; true").ends_with(0).out == plain


def test_a_forked_worker_gets_no_thread_unless_it_uses_torch(launch, script):
    script("""
        import multiprocessing, os
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(len(pool.apply(os.listdir, ["/proc/self/task"])))
    """)
    assert launch("train.py").ends_with(0).out == "1\n"


def test_a_subinterpreter_gets_no_probe(launch, script):
    script("""
        import _testcapi
        _testcapi.run_in_subinterp("import sys; print('_safelaunch_probe' in sys.modules, flush=1)")
    """)
    assert launch("train.py").ends_with(0).out == "False\n"


def test_the_probe_starts_when_torch_is_imported_and_not_when_it_is_looked_for(launch, script):
    script("import torch.version", "torch/__init__.py")
    script("", "torch/version.py")
    script("""
        import _thread, importlib.util, os, threading
        importlib.util.find_spec("torch")
        print(len(os.listdir("/proc/self/task")))
        thread = threading.Thread(target=__import__, args=["torch"])
        def gevents_version(*_):
            os._exit(9)
        _thread.start_new_thread = gevents_version
        thread.start(), thread.join()
        threading.Event().wait()
    """)
    job = launch("--stall-timeout", 3, "--run-dir", "run", "sh", "-c", "python train.py; true")
    assert job.ends_with(124).out == "1\n" and job.report["where"]["line"] == 9


@pytest.mark.torch
@pytest.mark.parametrize("then", ["pass", "raise KeyError('own')"])
def test_a_script_that_is_rank_0_may_stop_its_own_worker(launch, script, then):
    script(f"""
        import multiprocessing, time, torch.distributed as dist
        def join(rank):
            dist.init_process_group("gloo", f"file://{{__file__}}.0", rank=rank, world_size=2)
            time.sleep(rank * 999)
        worker = multiprocessing.get_context("fork").Process(target=join, args=[1])
        worker.start(), join(0), worker.terminate(), worker.join()
        time.sleep(4)
        print("saved")
        {then}
    """)
    job = launch("--run-dir", "run", "train.py").ends_with(int("raise" in then))
    assert job.out == "saved\n" and job.report["culprits"] == ([0] if "raise" in then else [])


@pytest.mark.torch
def test_a_pasted_line_has_torchruns_threads_store_groups_and_output(launch, script):
    script(
        JOINS
        + """
import ctypes, signal
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"signalled\\n"))
dist.barrier()
if dist.get_rank() == 0:
    os.killpg(0, signal.SIGUSR1)
    print("threads", os.environ["OMP_NUM_THREADS"], end=" ")
    ctypes.CDLL(None).printf(b"from C")
    os._exit(0)
time.sleep(2)
dist.distributed_c10d._get_default_store().add("count", 1)
"""
    )
    assert launch(*TORCHRUNS_LINE, "train.py").ends_with(0).out == "signalled\nthreads 1 from C"


@pytest.mark.torch
def test_a_pasted_max_restarts_counts_as_torchrun_does(launch, script):
    script(
        "import os\nprint(count := os.environ['TORCHELASTIC_RESTART_COUNT'])\nexit(count != '2')"
    )
    job = launch("--nproc_per_node=1", "--max-restarts=2", "train.py")
    assert job.ends_with(0).out == "0\n1\n2\n"


@pytest.mark.torch
def test_a_rank_that_torchrun_ends_while_it_exits_keeps_its_own_code(launch, script):
    script("""
        import atexit, os, time
        is_first = os.environ["RANK"] == "0"
        atexit.register(time.sleep, 99 * is_first)
        time.sleep(0 if is_first else 1)
        raise ValueError
    """)
    launch(*TORCHRUNS_LINE, "train.py").ends_with(1)


def test_torchruns_auto_means_a_rank_for_each_cpu_where_there_is_no_gpu(launch, script):
    job = launch("--dry-run", "--nproc_per_node=auto", script("")).ends_with(0)
    assert f"--nproc_per_node={len(os.sched_getaffinity(0))} " in job.out


@pytest.mark.parametrize("joins", [False, pytest.param(True, marks=pytest.mark.torch)])
def test_a_traceback_goes_wherever_a_rank_has_sent_its_standard_error(
    launch, script, tmp_path, joins
):
    script(f"""{JOINS if joins else "import os, sys, time"}
import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
rank = int(os.environ["RANK"])
if rank:
    sys.stderr = open(f"rank{{rank}}.err", "w", buffering=1)
time.sleep(0 if rank else 1)
{{}}["lr"]
""")
    job = launch("--devices", 3, "train.py").ends_with(1)
    texts = [job.err, *(path.read_text() for path in tmp_path.glob("rank*.err"))]
    assert [text.count("Traceback") for text in texts] == [1, 1, 1]


def test_a_lone_scripts_lost_connection_is_printed(launch, script):
    script("class DistNetworkError(Exception): pass\nraise DistNetworkError('Connection reset')")
    assert "DistNetworkError: Connection reset" in launch("train.py").ends_with(1).err


def test_a_test_that_captures_argparses_message_gets_it_on_every_rank(launch, script):
    script("""
        import argparse, contextlib, io
        with contextlib.redirect_stderr(io.StringIO()) as text, contextlib.suppress(SystemExit):
            argparse.ArgumentParser().parse_args(["-x"])
        print("unrecognized" in text.getvalue())
    """)
    assert launch("--devices", 2, "train.py").ends_with(0).out == "True\nTrue\n"


def test_an_exception_shows_no_more_than_python_would(launch, script, tmp_path):
    script("""
        class Denied(Exception):
            def __str__(self):
                return f"access denied for {self.args[0]}"
        raise Denied("trainer", "made-up-credential")
    """)
    job = launch("--devices", 2, "--run-dir", "run", "train.py").ends_with(1)
    assert "Denied: access denied for trainer" in job.report["summary"]
    assert "made-up" not in job.report["ranks"][0]["error"]["text"]


def test_output_that_cannot_be_written_fails_the_job_and_is_kept_in_the_logs(
    launch, script, tmp_path
):
    with open("/dev/full", "w") as full:
        job = launch("--log-ranks", "--run-dir", "run", script("print('loss')"), stdout=full)
    assert "No space left on device" in job.ends_with(1).err and job.report["exit_code"] == 1
    assert (tmp_path / "run/rank0.log").read_text() == "loss\n"


@pytest.mark.torch
@pytest.mark.parametrize(
    "words",
    [
        ["--devices", 2, "sh", "-c", "PYTHONPATH=. exec python train.py"],
        only_in_full(
            ["sh", "-c", "PYTHONPATH=. torchrun --standalone --nproc_per_node 2 train.py"]
        ),
    ],
)
def test_a_wrapper_that_overwrites_pythonpath_is_told_how_to_keep_the_probe(launch, script, words):
    script(JOINS + "dist.barrier() if dist.get_rank() else dist.all_reduce(torch.ones(1))")
    job = launch("--stall-timeout", 4, *words).prints("export PYTHONPATH=/your/folder:$PYTHONPATH")
    job.prints(", because PYTHONPATH was overwritten")
    assert "outside any collective" not in job.err


@pytest.mark.slow
def test_breakpoints_work_in_every_rank_when_an_ide_starts_safelaunch(launch, script, tmp_path):
    script("import os\nrank = os.environ['RANK']\nprint(rank)")
    with Ide(tmp_path / "train.py", line=3) as ide:
        words = "-m", "safelaunch", "--devices", 2, "train.py"
        job = launch(*words, program=[sys.executable, *ide.debugpy_options]).ends_with(0)
    assert len(ide.stopped_pids) == 2 and sorted(job.out.split()) == ["0", "1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "suite",
    [
        "argparse in a rank",
        "atexit in a rank",
        "cmd_line in a helper",
        pytest.param("accelerate test_ops", marks=pytest.mark.torch),
        only_in_full("threading in a rank"),
        only_in_full("faulthandler in a helper"),
    ],
)
def test_another_projects_suite_has_the_same_outcomes(suite):
    assert outside_suites.differences(suite) == []


@pytest.mark.torch
@pytest.mark.parametrize("how", ["torch", "multiprocessing"])
def test_ranks_that_a_nodes_only_process_spawns_get_no_local_rank_of_ours(launch, script, how):
    """From torch 2.15, NCCL takes a rank's GPU from LOCAL_RANK while the group is made."""
    script("""
        import os, sys, torch.distributed as dist, torch.multiprocessing as mp
        def work(index):
            def backend(store, rank, size, timeout):
                print("saw", os.environ.get("LOCAL_RANK"), flush=True)
                return dist.ProcessGroupGloo(store, rank, size, timeout)
            dist.Backend.register_backend("watched", backend, devices=["cpu"])
            dist.init_process_group("watched", rank=index, world_size=2)
            dist.barrier()
        if __name__ == "__main__" and sys.argv[1] == "torch":
            mp.start_processes(work, nprocs=2, start_method="fork")
        elif __name__ == "__main__":
            ranks = [mp.get_context("fork").Process(target=work, args=(n,)) for n in (0, 1)]
            [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    """)
    assert launch("--devices", 1, "train.py", how).ends_with(0).out == "saw None\n" * 2

"""`safelaunch status`. Other tests' jobs are on this host too, so each names its own."""

import json
import os
import signal
import sys

import pytest
from support.harness import only_in_full, wait_for

MIXED = """
    import os, time
    print("up", flush=True)
    if os.environ["RANK"] == "0":
        while not os.path.exists("stop"): pass
    while not os.path.exists("stop"): time.sleep(0.2)
"""


def test_it_shows_each_ranks_state_and_line_and_disturbs_nothing(launch, script, tmp_path):
    job = launch("--devices", 3, script(MIXED)).prints("up", 3)

    def settled():
        reply = json.loads(launch("status", "--json", job.pid).ends_with(0).out)
        return [rank["state"] for rank in reply.get("ranks", [])][1:] == ["idle", "idle"] and reply

    reply = wait_for(settled)
    assert reply["jobs"] == [{"run": reply["run"], "pid": job.pid, "command": ["train.py"]}]
    assert [rank["where"]["line"] for rank in reply["ranks"]] == [4, 5, 5]
    assert reply["ranks"][1]["seconds_since_progress"] > 0
    text = launch("status", reply["run"]).ends_with(0).out
    assert "\nworking\n" in text and "train.py:5 in <module>" in text
    (tmp_path / "stop").touch()
    _, warning = job.ends_with(0).err.splitlines()
    assert "no rank joined a process group" in warning


def test_it_lists_several_jobs_and_calls_an_idle_one_possibly_hung(launch, script):
    script("import time\nprint('up', flush=True)\ntime.sleep(9999)")
    jobs = [launch("train.py", name).prints("up") for name in ("first", "second one")]
    wanted = [f"pid {jobs[0].pid}  train.py first", f"pid {jobs[1].pid}  train.py 'second one'"]
    wait_for(lambda: all(line in launch("status").ends_with(0).out for line in wanted))
    wait_for(lambda: "possibly hung" in launch("status", jobs[0].pid).ends_with(0).out)


def test_an_unknown_job_is_refused(launch):
    assert "you have no job 'nope'" in launch("status", "nope").ends_with(125).err


@pytest.mark.torch
def test_check_spares_a_job_in_which_one_rank_evaluates(launch, script):
    script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        while dist.get_rank() == 0: sum(range(9999))
        dist.barrier()
    """)
    job = launch("--devices", 2, "--stall-timeout", 2, "train.py").prints("left running")
    launch("status", "--check", job.pid).ends_with(0)


def test_check_acts_on_no_old_report_while_slurm_says_nothing(launch, script, tmp_path):
    script("#!/bin/sh\nexit 1", "bin/squeue")
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    assert "says nothing" in launch("status", "--check", 77, env=env).ends_with(0).out
    words = "--stall-timeout", 1, "--run-dir", "run", "-c", "import time; time.sleep(999)"
    launch(*words, env={"PBS_JOBID": 77}).ends_with(124)
    assert "[rank-blocked]" in launch("status", "--check", 77, env=env).ends_with(0).out


def test_stacks_shows_every_thread_once_for_like_ranks(launch, script):
    script("""
        import threading, time
        def prefetch(): time.sleep(9999)
        threading.Thread(target=prefetch, name="reader", daemon=True).start()
        print("up", flush=True)
        time.sleep(9999)
    """)
    job = launch("--devices", 3, "train.py").prints("up", 3)

    def folded():
        text = launch("status", "--stacks", job.pid).ends_with(0).out
        return text.count("in prefetch") == 1 and "\nranks 0-2 " in text and text

    assert "its thread reader:" in wait_for(folded)
    assert "in prefetch" not in launch("status", job.pid).ends_with(0).out


def test_watch_redraws_until_ctrl_c(launch, script):
    job = launch(script("import time\nprint('up', flush=True)\ntime.sleep(9999)")).prints("up")
    watch = launch("status", "--watch", job.pid).prints("train.py:3 in <module>", 2)
    watch.send(signal.SIGINT)
    assert not watch.ends_with(130).err and job.is_running


FOREIGN = """
    import os, sys, time, torch, torch.distributed as dist

    def wait(rank):
        print("up", flush=True)
        if rank == 1:
            time.sleep(9999)
        dist.barrier()

    def spawned(rank):
        store = "file://" + os.path.abspath("store")
        dist.init_process_group("gloo", store, rank=rank, world_size=3)
        wait(rank)

    if __name__ == "__main__" and sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(spawned, nprocs=3)
    elif __name__ == "__main__" and sys.argv[1] == "fabric":
        from lightning_fabric import Fabric
        Fabric(accelerator="cpu", devices=3).launch()
        wait(dist.get_rank())
    elif __name__ == "__main__":
        dist.init_process_group("gloo")
        workers = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
        wait(dist.get_rank())
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]


@pytest.mark.torch
@pytest.mark.parametrize("how", ["torchrun in a pod", "fabric", only_in_full("spawn")])
def test_a_job_that_we_did_not_start_is_read_with_py_spy(launch, script, tmp_path, how):
    script(FOREIGN)
    is_a_pod = how == "torchrun in a pod"  # There torchrun itself has a RANK.
    python = [sys.executable, *(TORCHRUN if is_a_pod else ())]
    job = launch("train.py", how, program=python, env={"RANK": 0} if is_a_pod else {})
    job.prints("up", 3)

    def settled():
        reply = json.loads(launch("status", "--json", job.pid).ends_with(0).out)
        return [r["state"] for r in reply["ranks"]] == ["waiting", "idle", "waiting"] and reply

    rank = wait_for(settled)["ranks"][2]
    assert rank["seconds_since_progress"] is None
    a_rank = rank["pid"]
    text = launch("status", "--stacks", a_rank).ends_with(0).out
    assert "rank 1 is the odd one out, at train.py:6 in wait" in text
    assert "ranks 0, 2" in text and "wait in barrier" in text and "most recent call last" in text
    without = launch("status", job.pid, env={"PATH": str(tmp_path)}).ends_with(125)
    assert "pip install py-spy" in without.err
    script("#!/bin/sh\necho Permission Denied >&2; exit 1", "bin/py-spy")
    refused = launch("status", job.pid, env={"PATH": f"{tmp_path}/bin"}).ends_with(125)
    assert "ptrace_scope" in refused.err and job.is_running


def test_py_spys_own_message_is_shown_when_it_fails(launch, script, tmp_path):
    script("#!/bin/sh\necho 'Error: Unsupported version of Python: 3.99' >&2; exit 1", "bin/py-spy")
    starts = "import subprocess, sys; subprocess.run(['env', 'RANK=0', sys.executable, 'train.py'])"
    script("import time\nprint('up', flush=True)\ntime.sleep(9999)")
    job = launch("-c", starts, program=[sys.executable]).prints("up")
    path = f"{tmp_path}/bin:{os.environ['PATH']}"
    message = launch("status", job.pid, env={"PATH": path}).ends_with(125).err
    assert "Unsupported version of Python" in message and "sudo" not in message


def test_last_and_all_show_each_runs_command_and_end(launch, script):
    assert "no run has left a report" in launch("status", "last").ends_with(125).err
    for name, code in (("first.py", 3), ("second.py", 4)):
        launch("--devices", 2, script(f"exit({code})", name), "--lr", 1).ends_with(code)
    listed = launch("status", "--all").ends_with(0).out
    assert listed.index("second.py --lr 1\n  failed") < listed.index("first.py --lr 1\n  failed")
    last = launch("status", "last").ends_with(0).out
    assert "second.py" in last and "with code 4" in last and "first.py" not in last


def test_a_runs_id_finds_its_report_in_a_folder_of_another_name(launch, script):
    script("import os\nprint(os.environ['SAFELAUNCH_RUN_ID'])\nexit(3)")
    run_id = launch("--devices", 1, "--run-dir", "mine", "train.py").ends_with(3).out.strip()
    assert "mine/report.txt" in launch("status", run_id).ends_with(0).out


@pytest.mark.slow
def test_a_short_sleep_is_neither_called_a_hang_nor_reported(launch, script, tmp_path):
    job = launch(script("import time\nprint('up', flush=True)\ntime.sleep(9999)")).prints("up")
    wait_for(lambda: "paused: no rank has worked" in launch("status", job.pid).ends_with(0).out)
    job.send(signal.SIGTERM)
    assert "fix:" not in job.ends_with(143).err and not (tmp_path / "safelaunch-runs").exists()

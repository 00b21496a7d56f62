"""torch's real NCCL code on pretend GPUs: every case as recorded there, and some live."""

import json
import os
import re
import socket
import sys
from pathlib import Path

import gpu_lab
import pytest
import recordings
from gpu.run import CASES, HERE
from gpu_lab import PYTHON, load, on_the_lab
from launching.test_doctor import machine
from support.harness import only_in_full, wait_for

from safelaunch.base import wire
from safelaunch.model import END
from safelaunch.observe import recorder

NAMED = {case.name: case for case in CASES}
LIVE = ["hang_uneven_batches", "hang_xid", "healthy_polled_event"]
on_a_lab = pytest.mark.gpu_lab


@on_a_lab
@pytest.mark.parametrize(
    ("name", "nvml"),
    [
        *((name, "") if name in LIVE else only_in_full(name, "") for name in NAMED),
        ("hang_recorder_off", "hangs"),
        only_in_full("hang_uneven_batches", "hangs"),
        only_in_full("healthy_evaluation_with_irecv", "hangs"),
    ],
)
def test_case(name, nvml, tmp_path):
    faults, job = gpu_lab.faults_of(NAMED[name], tmp_path, nvml)
    assert not faults, job


def each(cases):
    return pytest.mark.parametrize("case", list(cases), ids=lambda case: case.name)


@each(case for case in CASES if not case.is_healthy and not case.is_explained)
def test_a_recorded_hang_is_named(case):
    report = recordings.replay(load(case))
    assert report and case.faults(report, recordings.HOME) == []


@each(case for case in CASES if case.is_healthy)
def test_a_recorded_healthy_job_is_spared(case):
    assert recordings.replay(load(case)) is None
    assert recordings.replay(load(case), stall=None) is None


@each(case for case in CASES if case.told("Proven"))
def test_a_recorded_contradiction_is_ended_within_ten_seconds(case):
    *_, (action, verdict, seen) = recordings.decisions(load(case))
    assert action == END and verdict.proven
    assert min(seen.age(rank.last_alive_at) for rank in seen.live) < 10


@pytest.mark.parametrize("name", ["hang_groups_in_two_orders", "hang_both_receive_first"])
def test_a_cycle_is_left_to_the_timeouts(name):
    assert recordings.replay(load(NAMED[name]), stall=None) is None


@pytest.mark.parametrize("version", gpu_lab.RECORDED_TORCHES)
def test_each_torchs_recorder_gives_the_same_pending_calls(version):
    reply = wire.decode(recorder.Reply, gpu_lab.load_reply(version))
    seen = [
        (call.label, call.family, call.size, call.is_awaited, call.in_backward)
        for call in recorder.read(reply, 0).pending
    ]
    assert seen == [
        ("recv from rank 1", "", 256, False, False),
        ("send to rank 1", "", 256, False, False),  # The batch, too, has only been posted.
        ("recv from rank 1", "", 256, False, False),
        ("allreduce_coalesced", "allreduce", 256, True, False),
        ("all_reduce", "allreduce", 4 * (17 * 16 + 17), True, True),
    ]
    assert recorder.read(reply, 2**62).pending == ()  # A new group has the old one's name.
    assert not recorder.read(reply._replace(is_partial=True), 0).is_whole
    assert not recorder.read(reply._replace(dumps=({"entries": [{"new": "format"}]},)), 0).is_whole


TRAINS = """
    import os, sys
    sys.path.append({folder!r})
    import torch.distributed as dist
    from common import data, finish, join, work
    rank = join()
    print("up", flush=True)
    while not (go_on := data().new_tensor(os.path.exists("evaluate")), dist.all_reduce(go_on))[0]:
        pass
    while rank == 0:
        work(20), data().sum().item()
    dist.barrier()
"""


@on_a_lab
def test_nvml_is_read_for_status(launch, script, tmp_path):
    job = launch("--devices", 2, script(TRAINS.format(folder=str(HERE / "cases"))), **on_the_lab())
    job.prints("up", 2)
    (tmp_path / "evaluate").touch()

    def status():
        return json.loads(launch("status", "--json", job.pid).ends_with(0).out)

    wait_for(lambda: [rank["gpu"] for rank in status().get("ranks", ())] == ["works", "spins"])
    assert "hung" not in status()["summary"].replace("not hung", "")


@on_a_lab
@pytest.mark.cluster
@pytest.mark.full
def test_the_iommu_hang_is_prevented(launch, tmp_path):
    if os.geteuid():
        pytest.skip("needs root")
    mount = f'mount --bind {machine(tmp_path / "root")}/sys /sys && exec "$@"'
    options = on_the_lab(GPU_LAB_BROKEN_P2P=1)
    options["before"][:0] = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    program = [sys.executable, Path(__file__).parents[1] / "support/altered.py", "short trials"]
    job = launch("--devices", 2, NAMED["hang_broken_p2p"].path, program=program, **options)
    assert job.ends_with(0, 300).out.count("finished") == 2
    assert "GPU 0 to GPU 1 hung" in job.err and "exporting NCCL_P2P_DISABLE=1" in job.err


@on_a_lab
@pytest.mark.full
@pytest.mark.parametrize("gpus", [1, 2])
def test_the_command_for_real_gpus(launch, gpus):
    names = ["hang_uneven_batches", "healthy_long_kernel_on_one", "hang_xid", "healthy_lightning"]
    job = launch(*names, program=[PYTHON, HERE / "run.py"], **on_the_lab(gpus)).ends_with(0, 400)
    rows = {
        row[0]: row[1:] for row in re.findall(r"(?m)^\| (.*?) \| (.*?) \|.*? (\S*) \|$", job.out)
    }
    assert rows["multiplies large matrices"][-1] == "works", job
    assert rows["What does an all_reduce cost the host?"][0].endswith(" µs")
    # The lab has no CUDA graphs, so this shows that a step may fail.
    assert rows["Does a CUDA graph give the same weights?"][0].startswith("FAILED")
    assert "The last screen after a GPU's memory ran out" in job.out
    assert rows["waits in an all_reduce"][-1] == "spins"
    results = [rows[name][0].partition(":")[0] for name in names]
    assert results == ["ok", "ok", "not run", "ok" if gpus > 1 else "not run"]


@on_a_lab
@pytest.mark.full
def test_a_copy_on_each_node_may_spawn_its_ranks(launch):
    """On torch 2.15 and later, this fails if those ranks inherit a LOCAL_RANK of ours."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        pod = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
    copy = f"safelaunch {HERE}/spawns_on_each_node.py"
    first = f"RANK=0 CUDA_VISIBLE_DEVICES=0,1 {copy}"
    both = f"{first} & RANK=1 CUDA_VISIBLE_DEVICES=2,3 {copy} && wait $!"
    job = launch("-c", both, program=["sh"], **on_the_lab(4, **pod))
    assert job.ends_with(0, 300).out.count("finished") == 4


def test_that_command_says_when_it_sees_no_gpu(launch):
    job = launch(
        program=[sys.executable, "-S", HERE / "run.py"], env={"PYTHONHOME": sys.base_prefix}
    )
    assert "has no torch that sees a GPU" in job.ends_with(1).err


@on_a_lab
@pytest.mark.full
def test_the_lab_itself(launch):
    job = launch("--devices", 2, HERE / "lab/selftest.py", **on_the_lab(GPU_LAB_SLOW="1@2"))
    assert job.ends_with(0, 300).out.count("finished") == 2

"""A desktop, or another job on the same host, must not hide a hang."""

import json

import pytest
from support import altered

from safelaunch.judge import gpu_work
from safelaunch.model import Gpu, GpuReading

BUSY = {"busy": 100, "memory": 60}
THREE_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2"}


@pytest.mark.parametrize(
    ("busy", "is_idling", "state"),
    [(14, True, Gpu.IDLE), (14, False, Gpu.WORKS), (80, True, Gpu.WORKS)],
)
def test_light_use_at_idle_clocks_is_a_desktops(busy, is_idling, state):
    assert gpu_work.state_of([GpuReading(0, busy=busy, memory=6, is_idling=is_idling)]) is state


@pytest.mark.parametrize(
    ("pids", "at_launch", "is_chosen", "can_match_pids", "belongs_to_another_job"),
    [
        ((7,), {"pids": (7,)}, True, False, True),
        ((7, 8), {"pids": (7,)}, True, False, False),
        ((7,), {}, False, True, True),
        ((7,), {}, False, False, False),
        ((), BUSY, False, False, True),
        ((), BUSY, True, False, False),
    ],
    ids=[
        "only older processes",
        "a new process that may be ours",
        "a stranger beyond --devices",
        "a container's own process beyond --devices",
        "no pids, beyond --devices, and busy at launch",
        "no pids, and chosen",
    ],
)
def test_whose_work_a_gpu_shows(pids, at_launch, is_chosen, can_match_pids, belongs_to_another_job):
    now, then = GpuReading(2, pids=pids, **BUSY), GpuReading(2, **at_launch)
    assert (
        gpu_work.belongs_to_another_job(now, then, is_chosen, can_match_pids)
        is belongs_to_another_job
    )


@pytest.fixture
def beside(launch, tmp_path):
    """Launch two ranks on three GPUs, of which one shows that reading."""

    def start(number, reading, *words):
        readings = [{"number": n, "uuid": f"GPU-{n}", "busy": 0} for n in range(3)]
        readings[number].update(reading)
        (tmp_path / "gpus.json").write_text(json.dumps(readings))
        options = ["--devices", 2, "--stall-timeout", 3, "--preflight", "off", "--run-dir", "run"]
        return launch(*options, *words, program=altered.program("pretend NVML"), env=THREE_GPUS)

    return start


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "reading"),
    [(0, {"busy": 14, "memory": 6, "is_idling": True}), (2, {**BUSY, "pids": [1], "held": [0]})],
    ids=["a desktop", "a neighbour"],
)
def test_ranks_that_sleep_are_ended(beside, script, number, reading):
    script("import time\ntime.sleep(1)\nopen('cuda-initialised', 'w')\ntime.sleep(9999)")
    assert beside(number, reading, "train.py").ends_with(124).report["cause"] == "rank-blocked"


@pytest.mark.torch
def test_a_mismatch_is_explained_although_the_jobs_own_gpu_shows_work(beside, script):
    script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        open("cuda-initialised", "w")
        dist.barrier() if dist.get_rank() else dist.all_reduce(torch.ones(1))
    """)
    job = beside(0, BUSY, "train.py").prints("since a GPU shows work")
    assert job.report["cause"] == "collective-mismatch" and job.is_running

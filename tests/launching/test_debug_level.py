"""TORCH_DISTRIBUTED_DEBUG=DETAIL, set after torch has read it."""

import sys
from importlib.metadata import version

import pytest
from support.harness import only_in_full

pytestmark = pytest.mark.torch
LATE = """
    import os, torch, torch.distributed as dist
    from lightning_fabric import Fabric

    def main():
        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
        if {condition}:
            os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
        fabric.launch()
        dist.all_reduce(torch.ones(1))
        os.write(1, f"level {{dist.get_debug_level().name}}\\n".encode())
        dist.barrier()

    main()
"""
ON_RANK_0 = "os.environ.get('LOCAL_RANK', '0') == '0'"


@pytest.mark.full
def test_it_hangs_under_python_and_not_under_safelaunch(launch, script):
    script(LATE.format(condition=True))
    hangs_sooner = version("torch").startswith("2.0.")
    last_words = "MEMBER: 2/2" if hangs_sooner else "All distributed processes registered"
    plain = launch("train.py", program=[sys.executable]).prints(last_words)
    job = launch("train.py").ends_with(0)
    assert job.out == "level DETAIL\n" * 2
    assert job.err.count("safelaunch has applied it, so all ranks use DETAIL") == 1
    assert plain.is_running and not plain.out


@pytest.mark.parametrize(
    ("options", "condition", "level"),
    [
        ([], ON_RANK_0, "DETAIL"),
        only_in_full(["--devices", 2], True, "OFF"),
        only_in_full(["--devices", 2], ON_RANK_0, "OFF"),
    ],
    ids=[
        "Lightning starts them, rank 0 sets it",
        "we start them, all set it",
        "we start them, rank 0 sets it",
    ],
)
def test_all_ranks_agree_and_one_line_says_on_what(launch, script, options, condition, level):
    job = launch(*options, script(LATE.format(condition=condition))).ends_with(0)
    assert job.out == f"level {level}\n" * 2
    assert job.err.count("after importing torch") == 1


@pytest.mark.full
def test_env_sets_it_in_time(launch, script):
    words = ["--devices", 2, "--env", "TORCH_DISTRIBUTED_DEBUG=DETAIL"]
    job = launch(*words, script(LATE.format(condition=False))).ends_with(0)
    assert job.out == "level DETAIL\n" * 2

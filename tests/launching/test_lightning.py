"""Lightning on one machine."""

import re

import pytest
from support.harness import BIN, ROOT, only_in_full
from support.programs import lightning, trained_on

pytestmark = pytest.mark.torch
STRICT = "import argparse; argparse.ArgumentParser().parse_args()"
FABRIC = """
    import torch
    from lightning_fabric import Fabric
    fabric = Fabric({})
    fabric.launch()
    fabric.setup(torch.nn.Linear(2, 2))
    print("sum", int(fabric.all_reduce(torch.ones(1), reduce_op="sum")))
"""
TRAINS_WITH_FABRIC = """
    fabric.setup_optimizers(torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=0.1))
"""


@pytest.mark.full
def test_the_example_learns_and_has_torchruns_weights_bit_for_bit(launch, tmp_path):
    import torch

    example = [ROOT / "examples/train.py", "--devices", 3, "--save"]
    job = launch(*example, "ours.pt").ends_with(0)
    assert float(re.search(r"trained on 3 ranks: accuracy (\S+)", job.out)[1]) > 0.95
    torchrun = [BIN / "torchrun", "--standalone", "--nproc_per_node=3"]
    launch(*example, "theirs.pt", program=torchrun).ends_with(0)
    ours, theirs = (torch.load(tmp_path / name) for name in ("ours.pt", "theirs.pt"))
    assert len(ours) == 6 and all(torch.equal(ours[name], theirs[name]) for name in theirs)


@pytest.mark.full
def test_the_other_examples(launch):
    assert (
        "trained on 2 ranks: loss 0.0000"
        in launch("--devices", 2, ROOT / "examples/ddp.py").ends_with(0).out
    )
    job = launch("--stall-timeout", 9, ROOT / "examples/hang.py", "--devices", 3).ends_with(124)
    assert re.search("rank 0 waits in (all_reduce|backward), ranks 1-2 in barrier", job.err)
    assert "ranks 1-2 have left `for batch in batches`" in job.err
    assert "give every rank the same number of batches" in job.err


@pytest.mark.parametrize(
    "text",
    [lightning(before=STRICT), lightning("devices=2, accelerator='cpu'")],
    ids=["defaults and a strict parser", "devices named"],
)
def test_devices_after_the_script_trains_one_group(launch, script, text):
    job = launch(script(text), "--devices", 2).ends_with(0)
    assert trained_on(2, job.out, "TorchElasticEnvironment"), job


@pytest.mark.parametrize("call", ["fabric.launch()", ""], ids=["launched", "as for fabric run"])
@pytest.mark.full
def test_fabric_with_defaults(launch, script, call):
    script(FABRIC.format("").replace("fabric.launch()", call))
    assert launch("train.py", "--devices", 2).ends_with(0).out == "sum 2\n" * 2


@pytest.mark.full
def test_lightning_cli_and_hydra_do_not_fail_on_devices(launch, script):
    model = lightning(package="lightning").partition("def main")[0]
    script(f"""{model}
from lightning.pytorch.cli import LightningCLI
Model.train_dataloader = lambda _: torch.utils.data.DataLoader(torch.randn(24, 4))
print("world", LightningCLI(Model).trainer.world_size)
""")
    job = launch("train.py", "fit", "--devices", 2, "--trainer.max_epochs", 1).ends_with(0)
    assert job.out.count("world 2") == 2
    script("import hydra\n@hydra.main(version_base=None)\ndef main(config): print(config)\nmain()")
    assert launch("train.py", "--devices", 2, "+a=1").ends_with(0).out == "{'a': 1}\n" * 2


@pytest.mark.parametrize(
    ("text", "cause", "says"),
    [
        (
            lightning("devices=3, accelerator='cpu'"),
            "wrong-shape",
            "safelaunch --devices 3 train.py",
        ),
        (
            "import torch\nimport torch.distributed as d\n"
            "def run(rank):\n    d.init_process_group('gloo', rank=rank, world_size=2); "
            "d.barrier()\n"
            "    import time; time.sleep(99)\n"
            "torch.multiprocessing.start_processes(run, nprocs=2, start_method='fork')",
            "wrong-shape",
            "supervise those ranks: safelaunch train.py",
        ),
    ],
    ids=["other devices", "groups of their own"],
)
def test_a_job_that_cannot_work_is_refused_and_not_retried(launch, script, text, cause, says):
    job = launch("--run-dir", "run", "--restarts", 1, script(text), "--devices", 2).ends_with(125)
    assert (job.report["outcome"], job.report["cause"]) == ("refused", cause)
    assert job.report["where"]["file"].endswith("train.py")
    assert f"\n  train.py:{job.report['where']['line']} in " in job.err
    assert " working\n" not in job.err
    assert says in " ".join(job.err.split())
    assert "restart" not in job.err


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (lightning("devices=1, accelerator='cpu'"), "set devices=2"),
        only_in_full(
            FABRIC.format("devices=1") + TRAINS_WITH_FABRIC, "a Fabric that trains by itself"
        ),
    ],
    ids=["Trainer", "Fabric"],
)
def test_ranks_that_each_train_alone_get_a_warning_and_finish(launch, script, text, says):
    job = launch(script(text), "--devices", 2).ends_with(0)
    assert "warning [ranks-alone]" in job.err and says in " ".join(job.err.split())


def test_only_the_first_trainer_and_those_from_its_line_get_the_launched_shape(launch, script):
    script("""
        import lightning
        for fold in range(2):
            fabric = lightning.Fabric(accelerator="cpu")
            fabric.launch()
            print("fold", fabric.world_size)
        if fabric.global_rank == 0:
            print("test", lightning.Fabric(accelerator="cpu").world_size)
    """)
    lines = launch("--devices", 2, "train.py").ends_with(0).out.splitlines()
    assert sorted(lines) == ["fold 2"] * 4 + ["test 1"]


@pytest.mark.full
def test_ranks_that_lightning_starts_are_found_despite_a_stray_local_rank(launch, script):
    text = lightning(
        "devices=2, accelerator='cpu', strategy='ddp'", after="trainer.test(model, data)"
    )
    job = launch("--run-dir", "run", script(text), env={"LOCAL_RANK": 0}).ends_with(0)
    assert trained_on(2, job.out, "LightningEnvironment")
    assert [rank["rank"] for rank in job.report["ranks"]] == [0, 1]


def test_a_crash_in_a_rank_that_lightning_started_gives_that_ranks_code(launch, script):
    crash = "Model.on_train_start = lambda self: self.global_rank and os._exit(23)"
    text = lightning("devices=2, accelerator='cpu', strategy='ddp'", before=crash)
    assert launch("--run-dir", "run", script(text)).ends_with(23).report["culprits"] == [1]

"""Optimizer steps, and the warnings `not-finite` and `replicas-differ`."""

import json

import pytest
from support.harness import only_in_full, wait_for

from safelaunch.explain.weight_warnings import WeightComparer, compare
from safelaunch.model import TensorSample, WeightChecks, WeightSample

HALF_PRECISION = 2**-7


def sample(rank, values, late=(), ranks=3, precision=0.0, **more):
    """Each of `values` stands for one tensor."""
    tensors = tuple(
        TensorSample(f"p{at}", (1.0, value), at in late, precision)
        for at, value in enumerate(values)
    )
    return WeightSample(rank, tuple(range(ranks)), 7, tensors, **{"passes": 1, **more})


def test_the_rank_that_differs_from_the_majority_is_named():
    warning = compare([sample(0, [0.5, 0.5]), sample(1, [0.2, 0.2]), sample(2, [0.2, 0.2])])
    assert warning.ranks == (0,) and "differ: p0, p1." in warning.seen


@pytest.mark.parametrize(
    ("theirs", "more", "warns"),
    [
        ([0.5, 0.5, 0.5000001], {}, False),
        ([0.5, 0.5, 0.9], {}, False),
        ([0.5, 0.5, 0.9], {"late": [2]}, True),
        ([0.5, 0.9, 0.9], {}, True),
        ([0.51, 0.51, 0.51], {"precision": HALF_PRECISION}, False),
    ],
    ids=["rounding", "a minority", "a late parameter", "a majority", "rounding in bfloat16"],
)
def test_what_counts_as_drift(theirs, more, warns):
    assert bool(compare([sample(0, [0.5] * 3, **more), sample(1, theirs, **more)])) is warns


@pytest.mark.parametrize(
    ("theirs", "reason"),
    [
        ({"passes": 0}, "rank 1 never called the DDP wrapper"),
        ({"rates": (0.1,)}, "learning rates differ"),
        ({"passes": 3, "last_pass_was_synced": False}, "gradient sync off"),
    ],
)
def test_the_reason_is_given_where_the_hooks_show_one(theirs, reason):
    assert reason in compare([sample(0, [0.5]), sample(1, [0.9], **theirs)]).seen


def test_ordinary_gradient_accumulation_is_not_given_as_the_reason():
    assert "sync" not in compare([sample(0, [0.5], passes=4), sample(1, [0.9], passes=4)]).seen


@pytest.mark.parametrize(
    ("theirs", "count"),
    [({}, 1), ({"collectives": 9}, 0), ({"optimizer_step": 9}, 0), ({"rendezvous": "1"}, 0)],
)
def test_only_samples_of_the_same_moment_are_compared(theirs, count):
    samples = sample(0, [0.5], ranks=2), sample(1, [0.9], ranks=2, **theirs)
    watch = WeightComparer()
    assert not list(watch.warnings_from(WeightChecks(samples[:1])))
    assert len(list(watch.warnings_from(WeightChecks(samples[1:])))) == count


TRAINS = """
    import contextlib, os, sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    how = sys.argv[1]
    steps = 20 + dist.get_rank() * (how == "uneven")
    for epoch in range(2):
        with model.join() if how == "uneven" else contextlib.nullcontext():
            for step in range(steps):
                with model.no_sync() if how == "local" else contextlib.nullcontext():
                    forward = model.module if how == "bypass" else model
                    forward(torch.randn(4, 8)).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
    print(model.module.weight.tolist(), torch.rand(1).item())
    dist.barrier()
"""


@pytest.mark.torch
def test_drift_is_said_once_reported_and_sent_and_changes_no_result(launch, script, tmp_path):
    tell = "sh -c 'echo $SAFELAUNCH_EVENT $SAFELAUNCH_SUMMARY >> told'"
    job = launch("--devices", 2, "--notify", tell, script(TRAINS), "bypass").ends_with(0)
    assert job.err.count("warning [replicas-differ]") == 1
    assert (tmp_path / "told").read_text().startswith("warning warning [replicas-differ]")
    (report,) = (json.loads(p.read_text()) for p in tmp_path.glob("safelaunch-runs/*/report.json"))
    assert [each["cause"] for each in report["warnings"]] == ["replicas-differ"]
    assert report["outcome"] == "succeeded" and [r["step"] for r in report["ranks"]] == [40, 40]
    unchecked = launch("--devices", 2, "--no-weight-checks", "train.py", "bypass").ends_with(0)
    assert "warning" not in unchecked.err
    assert sorted(unchecked.out.splitlines()) == sorted(job.out.splitlines())


@pytest.mark.torch
@pytest.mark.parametrize("how", ["local", only_in_full("plain"), only_in_full("uneven")])
def test_a_healthy_job_gets_no_warning(launch, script, how):
    assert "warning" not in launch("--devices", 2, script(TRAINS), how).ends_with(0).err


@pytest.mark.torch
@pytest.mark.cluster
def test_replicas_are_compared_across_nodes(sbatch, script):
    job = sbatch("-N2", f"exec safelaunch {script(TRAINS)} bypass").ends_with(0)
    assert job.out.count("warning [replicas-differ]") == 1


GOES_TO_NAN = """
    import os, sys, time, torch
    model = torch.nn.Linear(8, 2)
    model.mask = torch.nn.Parameter(torch.full((2,), -torch.inf))  # This one is meant so.
    parts = [model.weight], [model.bias, model.mask]
    first, second = (torch.optim.SGD(each, lr=0.1) for each in parts)
    def train(steps, scale):
        for _ in range(steps):
            model(torch.randn(4, 8) * scale).square().mean().backward()
            first.step(), second.step(), model.zero_grad()
    train(40, 1)
    print("healthy", flush=True)
    while sys.argv[1:] and not os.path.exists("go"):
        train(1, 1), time.sleep(0.01)
    train(5, torch.nan)
"""


@pytest.mark.torch
def test_nan_in_the_last_steps_of_a_single_process_is_found(launch, script):
    job = launch("--run-dir", "run", script(GOES_TO_NAN)).ends_with(0)
    (warning,) = job.report["warnings"]
    assert (warning["cause"], warning["step"]) == ("not-finite", 45)
    assert job.err.count("warning [not-finite]") == 1


@pytest.mark.torch
def test_status_shows_the_step_and_its_rate(launch, script, tmp_path):
    job = launch(script(GOES_TO_NAN), "waits").prints("healthy")
    wait_for(lambda: "steps a second" in launch("status", job.pid).ends_with(0).out)
    reply = json.loads(launch("status", "--json", job.pid).ends_with(0).out)
    assert reply["ranks"][0]["step"] > 40 and reply["pace"]["steps_per_second"] > 0
    assert "collectives_per_second" in reply["pace"] and "warning" not in job.err


@pytest.mark.torch
@pytest.mark.full
def test_nan_is_found_while_a_long_job_runs(launch, script, tmp_path):
    script(f"{GOES_TO_NAN}    while True:\n        train(1, 1), time.sleep(1)")
    assert launch("train.py").prints("warning [not-finite]").is_running


@pytest.mark.torch
def test_an_error_in_a_check_only_switches_it_off(launch, script):
    script("""
        import torch
        calls = []
        torch.cat = lambda *_: calls.append(1) or 1 / 0
        optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=0.1)
        for _ in range(20):
            optimizer.step()
        print(len(calls))
    """)
    job = launch("--run-dir", "run", "train.py").ends_with(0)
    assert job.out == "1\n" and job.report["ranks"][0]["step"] == 20


@pytest.mark.torch
def test_a_learning_rate_finder_may_diverge(launch, script):
    script("""
        import torch
        model = torch.nn.Linear(2, 2)
        def lr_find(optimizer):
            saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
            for _ in range(99):
                model(torch.ones(2)).sum().backward(), optimizer.step()
            model.load_state_dict(saved)
        lr_find(torch.optim.SGD(model.parameters(), lr=float("inf")))
    """)
    assert "warning" not in launch("train.py").ends_with(0).err

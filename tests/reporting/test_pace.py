"""Who holds a job back: from simulated samples, on real ranks, across nodes and on the GPU lab."""

import random
import signal

import gpu_lab
import paced
import pytest
from gpu.run import FOLDER
from support import altered
from support.harness import only_in_full, wait_for
from support.histories import LIBRARY, at, evidence, idle, inside

from safelaunch.explain import slowness
from safelaunch.explain.slowness import of_job as pace_of_job
from safelaunch.model import Frame, GpuReading
from safelaunch.observe.profile import Profile, ProfileSample
from safelaunch.report import pace_text
from safelaunch.report.pace_text import holder

STACKS = {
    "own": at(10),
    "extra": at(11),
    "loader": (*at(12), Frame(f"{LIBRARY}/torch/utils/data/dataloader.py", 1, "__next__")),
    "saving": (Frame(f"{LIBRARY}/torch/serialization.py", 1, "save"), *at(13)),
    "peers": inside("all_reduce", 14),
}


def minutes(doing, ranks=3, seconds=1200, seed=0, messages=False, gpus=()):
    """Each half minute's spending. `doing` gets a rank, the time, and its own part of the step."""
    chance, sheets = random.Random(seed), [Profile() for _ in range(ranks)]
    for now in range(seconds + 1):
        for number, sheet in enumerate(sheets):
            what = doing(number, now, chance.random())
            facts = {
                "has_finished_collective": bool(what),
                "collectives": now * 8,
                "uses_nccl": bool(gpus),
            }
            sheet.add(
                ProfileSample(
                    now, STACKS[what or "peers"], **facts, messages=now if messages else 0
                )
            )
            if gpus and gpus[number]:
                sheet.add_reading(now, GpuReading(number, **gpus[number]))
        if now and now % 30 == 0:
            yield [sheet.summary(number, True) for number, sheet in enumerate(sheets)]


def held_up_by(slow, what, share=0.5):
    return lambda rank, _, part: "own" if part > share else what if rank == slow else "peers"


def even(_rank, _now, part):
    return "peers" if part < 0.2 else "own"


def notes(*arguments, **options):
    watch = slowness.SlownessMonitor()
    each_minute = list(minutes(*arguments, **options))[1::2]
    return [minute for minute, every in enumerate(each_minute, 1) if watch.is_due(every)]


def first(*arguments, **options):
    found = slowness.of(next(minutes(*arguments, **options)))
    return found.held_by, found.ranks, found.where and found.where.line


@pytest.mark.parametrize(("what", "wanted"), [("extra", "rank"), ("loader", "loader")])
@pytest.mark.parametrize("ranks", [2, 3, 64])
def test_who_doubles_the_step_is_named_in_half_a_minute(what, wanted, ranks):
    found = [first(held_up_by(1, what), ranks, seed=seed)[:2] for seed in range(20)]
    assert found.count((wanted, (1,))) >= 19


@pytest.mark.parametrize("ranks", [1, 2, 3, 64])
def test_nobody_is_named_in_an_even_job(ranks):
    assert {first(even, ranks, seed=seed) for seed in range(20)} == {(None, (), None)}


def test_loaders_that_starve_every_rank_are_named():
    def starves(_rank, _now, part):
        return "loader" if part < 0.7 else "own"

    assert first(starves) == ("loader", (0, 1, 2), 12)
    said = holder(slowness.of(next(minutes(starves))))
    assert said.startswith("the DataLoaders of ranks 0-2 hold the job back")
    assert notes(starves) in ([10], [11])
    assert first(lambda _rank, _now, part: "loader" if part < 0.1 else "own")[0] is None


def test_the_note_comes_once_after_ten_minutes():
    assert notes(held_up_by(2, "extra", 0.35)) in ([10], [11])


def one_long_pause(rank, now, _):
    return ("extra" if rank == 0 else "peers") if 200 < now < 440 else "own"


@pytest.mark.parametrize(
    ("doing", "options"),
    [
        (even, {}),
        (held_up_by(0, "extra", 0.15), {}),
        (held_up_by(0, "saving"), {}),
        (held_up_by(0, "extra"), {"messages": True}),
        (one_long_pause, {}),
    ],
    ids=["even", "a small cost", "checkpoints", "a pipeline", "one long pause"],
)
def test_these_get_no_note(doing, options):
    assert notes(doing, **options) == []


def test_a_stall_is_no_part_of_the_pace():
    sheet = Profile()
    for now in range(60):
        stack = STACKS["own" if now < 20 else "peers"]
        sheet.add(
            ProfileSample(now, stack, has_finished_collective=now < 20, collectives=min(now, 20))
        )
    found = slowness.of([sheet.summary(0, True)])
    assert (found.shares[0].own, found.collectives_per_second) == (1, 0)


USUAL = {"busy": 100, "memory": 30, "megahertz": 1900}


@pytest.mark.parametrize(
    ("odd", "wanted"),
    [
        ({"is_throttled": True, "megahertz": 900}, "gpu"),
        ({"is_throttled": True, "megahertz": 1800}, None),
        ({"memory": 60}, "rank"),
        ({"busy": 50}, "rank"),
        ({}, None),
        (None, None),
    ],
    ids=["throttled", "barely", "more work", "a slow host", "even", "no NVML"],
)
def test_on_nccl_the_gpus_decide_and_not_the_stacks(odd, wanted):
    gpus = [USUAL, odd is not None and {**USUAL, **odd}, USUAL]
    assert first(held_up_by(0, "extra"), gpus=gpus)[:2] == (wanted, (1,) if wanted else ())


def until_held(status):
    return wait_for(lambda: (found := status()).get("pace", {}).get("held_by") and found, every=2)


@pytest.mark.torch
@pytest.mark.parametrize("seed", [3, only_in_full(1), only_in_full(2)])
def test_status_and_the_report_name_a_real_one(tmp_path, seed):
    job, wanted = paced.start(tmp_path, seed, is_even=False)
    with job:
        job.prints("up")
        wait_for(lambda: paced.named(paced.status(job)["pace"]) == wanted, lambda: job, every=2)
        assert paced.status(job)["pace"]["collectives_per_second"] > 0.5
        job.send(signal.SIGTERM)
        shares = job.ends_with(143).report["pace"]["shares"]
    assert [min(shares, key=lambda each: each["peers"])["rank"]] == wanted[1]
    assert "waiting for peers" in (tmp_path / "run/report.txt").read_text()


BY_A_THREAD = """
    import time, torch, torch.distributed as dist
    from concurrent.futures import ThreadPoolExecutor
    dist.init_process_group("gloo")
    rank, pool = dist.get_rank(), ThreadPoolExecutor(1)
    print("up", flush=True)
    while True:
        time.sleep(0.5 if rank == 2 else 0.02)
        if rank == 0:
            pool.submit(dist.all_reduce, torch.ones(1)).result()
        else:
            dist.all_reduce(torch.ones(1))
"""


@pytest.mark.torch
@pytest.mark.full
def test_a_rank_that_waits_by_way_of_a_thread_holds_nobody_back(launch, script):
    job = launch("--devices", 3, script(BY_A_THREAD)).prints("up")
    wait_for(lambda: paced.status(job)["pace"]["ranks"], lambda: job, every=2)
    assert paced.status(job)["pace"]["ranks"] == [2]


@pytest.mark.torch
@pytest.mark.full
def test_the_note_is_said_and_the_job_goes_on(tmp_path):
    program = altered.program("minds the pace sooner")
    job, (_, (slow,), line) = paced.start(tmp_path, 2, is_even=False, program=program)
    with job:
        job.prints(f"note: rank {slow} holds the job back").prints("waiting for peers")
        assert f"train.py:{line} " in job.err and paced.status(job)["ranks"]


@pytest.mark.torch
@pytest.mark.cluster
@pytest.mark.full
def test_across_nodes(lab, launch, script):
    env = {"STEP": 0.1, "SLOW": 2, "KIND": "rank"}
    job = launch(script(paced.SCRIPT), before=[*lab.on("login"), "salloc", "-N3"], env=env)
    job.prints("up")
    wait_for(lambda: "rank 2 holds the job back" in lab.run("safelaunch", "status"), every=2)


ON_GPUS = """
    import os, sys
    sys.path.append({folder!r})
    import torch.distributed as dist
    from common import data, join, work
    join()
    while True:
        work(0), dist.all_reduce(loss := data()), loss.sum().item()
        os.write(1, b"up\\n")
"""


@pytest.mark.gpu_lab
@pytest.mark.parametrize("slow", ["1@3", only_in_full("")], ids=["throttled", "even"])
@pytest.mark.full
def test_on_the_gpu_lab(launch, script, slow):
    options = gpu_lab.on_the_lab(**{"GPU_LAB_SLOW": slow} if slow else {})
    job = launch("--devices", 2, script(ON_GPUS.format(folder=str(FOLDER))), **options)
    job.prints("up\n", 2 if slow else 300)
    found = (until_held(lambda: paced.status(job)) if slow else paced.status(job))["pace"]
    assert paced.named(found) == (("gpu", [1], None) if slow else (None, [], None))
    assert found["collectives_per_second"] > 1


def test_a_framework_that_loads_with_no_workers_is_not_blamed_on_its_fit_line():
    places = "torch/utils/data/_utils/fetch.py:fetch torch/utils/data/dataloader.py:_next_data"
    places += " lightning/pytorch/trainer/trainer.py:fit"
    inner = (place.split(":") for place in places.split())
    stack = (*(Frame(f"{LIBRARY}/{file}", 1, function) for file, function in inner), *at(87))
    profile = Profile()
    for second in range(30):
        profile.add(
            ProfileSample(second, stack, has_finished_collective=True, collectives=second + 1)
        )
    job = evidence([idle(0)])._replace(profiles=(profile.summary(0, with_lines=True),))
    text = pace_text.holder(pace_of_job(job))
    assert "num_workers=0" in text and "train.py" not in text

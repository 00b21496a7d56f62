"""Seeded jobs of random size, groups and timing."""

import random

import pytest
from harness import only_in_full
from simulation import FAULTS, Job


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(30), only_in_full(range(30, 150))], ids=["few", "more"])
def test_no_healthy_history_is_condemned(seeds):
    verdicts = {seed: Job(random.Random(seed)).run() for seed in seeds}
    assert {seed: verdict for seed, verdict in verdicts.items() if verdict} == {}


@pytest.mark.parametrize("seeds", [range(10), only_in_full(range(10, 40))], ids=["few", "more"])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_blamed_on_its_rank(fault, seeds):
    for seed in seeds:
        job = Job(random.Random(seed), fault)
        verdict = job.run()
        assert (seed, verdict.cause, verdict.culprits) == (seed, FAULTS[fault], (job.culprit,))

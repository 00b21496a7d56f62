"""Seeded jobs of random size, groups and timing."""

import random

import pytest
from simulation import FAULTS, Job


@pytest.mark.slow
def test_no_healthy_history_is_condemned():
    verdicts = {seed: Job(random.Random(seed)).run() for seed in range(150)}
    assert {seed: verdict for seed, verdict in verdicts.items() if verdict} == {}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_blamed_on_its_rank(fault):
    for seed in range(40):
        job = Job(random.Random(seed), fault)
        verdict = job.run()
        assert (seed, verdict.cause, verdict.culprits) == (seed, FAULTS[fault], (job.culprit,))

"""Ranks that hang, or only look as if they did: all as recorded, and some for real."""

import os

import pytest
import recordings
from scoring import CASES, faults_of, verdict_faults

from safelaunch.model.observations import Usage


def each(cases, full_only=lambda case: False):
    marks = {True: [pytest.mark.full], False: []}
    found = [pytest.param(c, id=c["script"][:-3], marks=marks[full_only(c)]) for c in cases]
    return pytest.mark.parametrize("case", found)


@pytest.mark.torch
@each(CASES, full_only=lambda case: not case.get("live"))
def test_case(case, tmp_path):
    # tests/versions.py sets this for a torch with no recorder, where the timeout must do.
    provable = not os.environ.get("TESTS_HAVE_NO_RECORDER")
    faults, job = faults_of(case, tmp_path, recordings.STALL_TIMEOUT, recordings.LULL, provable)
    assert not faults, job
    assert "internal error" not in job.err, job


@each(case for case in CASES if case["causes"])
def test_a_recorded_fault_is_named(case):
    report = recordings.replay(recordings.load(case))
    assert report and verdict_faults(case, report, recordings.HOME) == []


@each(case for case in CASES if not case["causes"])
def test_a_recorded_healthy_job_is_spared(case):
    steps = recordings.load(case)
    assert steps[-1].now - steps[0].now > 2 * recordings.STALL_TIMEOUT
    assert recordings.replay(steps) is None


def test_a_replay_can_end_a_healthy_job_if_its_samples_show_no_work():
    (case,) = (case for case in CASES if case["script"] == "trickled_checkpoint.py")
    nothing = {"moved": 0, "helpers": Usage()}
    steps = [
        step._replace(samples=[(key, each._replace(**nothing)) for key, each in step.samples])
        for step in recordings.load(case)
    ]
    assert recordings.replay(steps)["cause"] == "rank-blocked"

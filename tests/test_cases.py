"""Ranks that hang, or only look as if they did: all as recorded, and some for real."""

import os

import pytest
import recordings
from scoring import CASES, faults_of, is_healthy, marked_lines, name_of, verdict_faults

from safelaunch.judge import openness
from safelaunch.model import Frame, Usage


def each(cases, full_only=lambda case: False):
    marks = {True: [pytest.mark.full], False: []}
    found = [pytest.param(c, id=name_of(c), marks=marks[full_only(c)]) for c in cases]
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
    assert report and verdict_faults(case, report, recordings.HOME, report["screen"]) == []


@each(case for case in CASES if case.get("explained"))
def test_a_recorded_hang_that_looks_busy_is_explained(case):
    steps = recordings.load(case)
    assert recordings.decisions(steps)
    frames = [
        frame for step in steps[-2:] for _, sample in step.samples for frame in sample.stack or ()
    ]
    assert {f.line for f in frames if f.file.endswith(case["script"])} & {*marked_lines(case)}


@each(case for case in CASES if "is_closed" in case)
def test_a_recorded_wait_is_open_or_closed(case):
    *_, last = recordings.evidence_of(recordings.load(case))
    assert openness.is_closed(last) is case["is_closed"]


@each(filter(is_healthy, CASES))
def test_a_recorded_healthy_job_is_spared(case):
    steps = recordings.load(case)
    assert steps[-1].now - steps[0].now > recordings.STALL_TIMEOUT * (1 + ("options" not in case))
    assert recordings.replay(steps) is None
    # Nor would the default timeout have ended it, however long the pause had gone on.
    assert recordings.replay(steps, stall=recordings.STALL_TIMEOUT, stall_was_set=False) is None


@each(case for case in CASES if case["causes"])
def test_the_scripts_text_has_no_say_in_when_a_job_is_ended(case):
    def without_text(value):
        if isinstance(value, Frame):
            return Frame(*value[:3])
        if not isinstance(value, tuple):
            return value
        parts = list(map(without_text, value))
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)

    steps = recordings.load(case)
    assert recordings.replay(without_text(tuple(steps)))


def test_a_replay_can_end_a_healthy_job_if_its_samples_show_no_work():
    (case,) = (case for case in CASES if case["script"] == "trickled_checkpoint.py")
    nothing = {"moved": 0, "helpers": Usage(), "threads": ()}
    steps = [
        step._replace(samples=[(key, each._replace(**nothing)) for key, each in step.samples])
        for step in recordings.load(case)
    ]
    assert recordings.replay(steps)["cause"] == "rank-blocked"

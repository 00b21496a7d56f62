"""Ranks that hang, or only look as if they did: all as recorded, and some for real."""

import os
import shutil

import pytest
import recordings
from scoring import CASES, FOLDER, faults_of, is_healthy, name_of, shows_its_line, verdict_faults
from support import newer_python

from safelaunch.model import END, Frame


def each(cases, full_only=lambda case: False):
    marks = {True: [pytest.mark.full], False: []}
    found = [pytest.param(c, id=name_of(c), marks=marks[full_only(c)]) for c in cases]
    return pytest.mark.parametrize("case", found)


@pytest.mark.torch
@each(CASES, full_only=lambda case: not case.get("live"))
def test_case(case, tmp_path):
    if case.get("needs_lines"):
        newer_python.require()
    # tests/versions.py sets this for a torch with no recorder, where the timeout must do.
    provable = not os.environ.get("TESTS_HAVE_NO_RECORDER")
    faults, job = faults_of(case, tmp_path, recordings.STALL_TIMEOUT, recordings.LULL, provable)
    assert not faults, job
    assert "internal error" not in job.err, job


@each(case for case in CASES if case["causes"])
def test_a_recorded_fault_is_named(case):
    report = recordings.replay(recordings.load(case))
    assert report and verdict_faults(case, report, recordings.HOME, report["screen"]) == []
    assert report["screen"].count("\n") <= 28  # Two more lines say where the report is.
    assert sum(line.startswith("likely:") for line in report["advice"]) <= 1


@each(case for case in CASES if case.get("explained"))
def test_a_recorded_hang_that_looks_busy_is_explained(case):
    _, verdict, evidence = recordings.decisions(recordings.load(case))[-1]
    screen = recordings.report_of(verdict, evidence)["screen"]
    assert shows_its_line(case, screen) and all(each in screen for each in case.get("shows", []))


def changed(value, change):
    """With each frame in it changed."""
    if isinstance(value, Frame):
        return change(value)
    if not isinstance(value, tuple):
        return value
    parts = [changed(each, change) for each in value]
    return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)


def ended_at(steps):
    ends = (seen.now for action, _, seen in recordings.decisions(steps) if action == END)
    return next(ends, None)


@each(filter(is_healthy, CASES))
def test_a_recorded_healthy_job_is_spared(case):
    steps = recordings.load(case)
    assert steps[-1].evidence.now - steps[0].evidence.now > recordings.STALL_TIMEOUT
    assert recordings.replay(steps) is None
    assert recordings.replay(steps, stall=None) is None


@each(case for case in CASES if case["causes"])
def test_the_scripts_text_and_place_have_no_say_in_when_a_job_is_ended(case):
    steps = tuple(recordings.load(case))
    installed = changed(steps, lambda f: Frame(f.file.replace("/u/", "/site-packages/"), *f[1:3]))
    assert ended_at(installed) == ended_at(steps) is not None


@pytest.mark.torch
@each(
    (case for case in CASES if case.get("installed")),
    full_only=lambda case: case["script"] != "feeder_thread_calls_helper.py",
)
def test_a_healthy_job_survives_the_defaults_as_an_installed_package(case, tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "lib/python3/site-packages")
    faults, job = faults_of({**case, "options": []}, tmp_path, 0, recordings.LULL, folder=folder)
    assert not faults, job


def test_a_replay_can_end_a_healthy_job_if_its_ranks_show_no_life():
    (case,) = (case for case in CASES if case["script"] == "trickled_checkpoint.py")

    def lifeless(step):
        ranks = tuple(rank._replace(last_alive_at=0) for rank in step.evidence.ranks)
        return step._replace(evidence=step.evidence._replace(ranks=ranks))

    assert recordings.replay(list(map(lifeless, recordings.load(case))))

"""Real ranks that hang, or only look as if they did."""

import os

import pytest
from scoring import CASES, faults_of

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["script"][:-3])
def test_case(case, tmp_path):
    # tests/versions.py sets this for a torch with no recorder, where the timeout must do.
    provable = not os.environ.get("TESTS_HAVE_NO_RECORDER")
    faults, job = faults_of(case, tmp_path, stall_timeout=4, lull=10, provable=provable)
    assert not faults, job
    assert "internal error" not in job.err, job

"""The short form of soak.py: one job of each kind."""

import pytest
import soak

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("seed", range(len(soak.FAULTS)), ids=list(soak.FAULTS))
def test_chaos(seed):
    result = soak.chaos(seed)
    assert not result.fault + result.misblamed


@pytest.mark.parametrize("seed", range(len(soak.LULLS)), ids=soak.LULLS)
@pytest.mark.full
def test_healthy(seed):
    assert not soak.healthy(seed).fault

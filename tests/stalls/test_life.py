"""The table of signs of life, from samples."""

import pytest

from safelaunch.judge.life import LifeDetector, Sample, Usage

STILL = {"place": 1, "own": Usage(), "helpers": Usage(), "is_hidden": False}


def lives(facts_at, waits_for_peers=False):
    """In which of the seconds from 5 to 60 the rank shows life."""
    pulse = LifeDetector()
    signs = [pulse.signs_in(Sample(now, **{**STILL, **facts_at(now)})) for now in range(60)]
    return [each.show_life(waits_for_peers) for each in signs[5:]]


ALWAYS = {
    "collectives": lambda t: {"has_finished_collective": True},
    "new lines": lambda t: {"place": t},
    "a byte on the main thread": lambda t: {"moved": t},
    "woken from a wait with no deadline": lambda t: {"wakeups": {7: t}},
    "a thread that computes": lambda t: {"helpers": Usage(cpu=0.06 * t)},
    "a child that is starved of CPU": lambda t: {"helpers": Usage(runnable=(8,))},
    "bulk reads": lambda t: {"helpers": Usage(read=70_000 * t)},
    "bulk writes": lambda t: {"helpers": Usage(written=9_000 * t)},
    "a GPU at work": lambda t: {"gpu_works": True},
}
UNLESS_IT_WAITS = {
    "a spin": lambda t: {"own": Usage(cpu=t)},
    "hidden by /proc": lambda t: {"is_hidden": True},
}
NEVER = {
    "nothing": lambda t: {},
    "a loop over three lines": lambda t: {"place": t % 3},
    "a silent probe": lambda t: {"place": None if t % 2 else 1},
    "a poll": lambda t: {"own": Usage(cpu=0.01 * t)},
    "a heartbeat": lambda t: {"helpers": Usage(cpu=0.01 * t, read=20_000 * t, written=900 * t)},
}


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("name", ALWAYS)
def test_a_sign_of_life(name, waits):
    assert all(lives(ALWAYS[name], waits))


@pytest.mark.parametrize("name", UNLESS_IT_WAITS)
def test_one_only_in_a_rank_that_waits_for_no_collective(name):
    assert all(lives(UNLESS_IT_WAITS[name])) and not any(lives(UNLESS_IT_WAITS[name], True))


@pytest.mark.parametrize("name", NEVER)
def test_not_one(name):
    assert not any(lives(NEVER[name]))


def test_a_monitors_rare_burst_is_not_work_and_a_long_one_is():
    assert not any(lives(lambda t: {"helpers": Usage(cpu=0.2 * (t // 15))}))
    assert any(lives(lambda t: {"helpers": Usage(cpu=2.0 * (t // 15))}))

"""From samples to a state."""

import ast

import pytest
from histories import LIBRARY, at, inside

from safelaunch.judge import marks, stacks
from safelaunch.judge.activity import Activity
from safelaunch.model.evidence import Frame
from safelaunch.model.observations import Sample, Usage

SLEEP, SOCKET = at(5, "time.sleep(1)"), (Frame("/usr/lib/python3.11/ssl.py", 1, "read"), *at(5))


def states(sample_at):
    activity, seen = Activity(), set()
    for now in range(60):
        activity.update(
            Sample(
                **{"now": now, "stack": SLEEP, "status": "S", "helpers": Usage(), **sample_at(now)}
            )
        )
        seen |= {activity.state + " helped" * activity.helped} if now > 5 else set()
    return seen


@pytest.mark.parametrize(
    ("sample_at", "wanted"),
    [
        (lambda t: {"wakeups": 20 * t, "cpu": 0.01 * t}, "idle"),
        (lambda t: {"helpers": Usage(0.02 * t, 30_000 * t, 2000 * t)}, "idle"),
        (lambda t: {"wakeups": t, "network": 50 * t}, "idle"),
        (lambda t: {"moved": t}, "working"),
        (lambda t: {"advanced": True}, "working"),
        (lambda t: {"stack": at(t, "time.sleep(1)")}, "working"),
        (lambda t: {"stack": SOCKET, "wakeups": t, "network": t}, "working"),
        (lambda t: {"stack": SOCKET, "network": t}, "idle"),
        (lambda t: {"delegated": t}, "working"),
        (lambda t: {"helpers": Usage(runnable=(7,))}, "working"),
        (lambda t: {"cpu": t}, "spinning"),
        (lambda t: {"cpu": t, "stack": None}, "spinning"),
        (lambda t: {"cpu": t, "pending": "gloo", "stack": at(5, "x @ y")}, "spinning"),
        (lambda t: {"cpu": t, "pending": "gloo", "stack": at(5, "pass", "polls")}, "waiting"),
        (lambda t: {"cpu": t, "stack": inside("barrier", 5)}, "waiting"),
        (lambda t: {"stack": inside("barrier", 5), "helpers": Usage(cpu=t)}, "waiting helped"),
        (lambda t: {"stack": inside("init_process_group", 5), "moved": t}, "waiting"),
        (lambda t: {"stack": None, "joining": True}, "waiting"),
        (lambda t: {"pending": "gloo"}, "idle"),
        (lambda t: {"status": "D"}, "stopped"),
        (lambda t: {"status": "D", "wakeups": t}, "working"),
        (lambda t: {"status": "t"}, "debugger"),
        (lambda t: {"opaque": True}, "unknown"),
    ],
)
def test_states(sample_at, wanted):
    assert states(sample_at) == {wanted}


def test_a_monitors_rare_burst_is_not_work_and_a_long_one_is():
    assert states(lambda t: {"helpers": Usage(cpu=0.2 * (t // 15))}) == {"idle"}
    assert states(lambda t: {"helpers": Usage(cpu=2.0 * (t // 15))}) == {"idle", "working"}


CODE = """
def main():
    if rank == 0:
        save()
        def later():
            work()
    while not handle.is_completed():
        time.sleep(0.1)
    while not handle.is_completed():
        train()
    try:
        pass
    except KeyError:
        retry()
    except OSError:
        log(); raise
    finally:
        close()
"""


def test_marks():
    marked = {line: marks.of_line(ast.parse(CODE), line) for line in range(1, 20)}
    wanted = {
        3: "guarded",
        4: "guarded",
        7: "polls",
        8: "polls",
        15: "cleans",
        16: "cleans",
        18: "cleans",
    }
    assert {line: found[0] for line, found in marked.items() if found} == wanted


def test_an_installed_programs_line_stands_in_for_the_users():
    files = [f"{LIBRARY}/torch/x.py", f"{LIBRARY}/litgpt/y.py", "/env/bin/litgpt"]
    assert stacks.users_frame(tuple(Frame(file, 1, "f") for file in files)).file == files[1]

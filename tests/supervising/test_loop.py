"""The one queue of events."""

import os
import threading

import pytest

from safelaunch.base import blocking, console
from safelaunch.base.loop import Loop
from safelaunch.process import children


def test_it_cannot_be_run_from_inside():
    loop = Loop()

    async def nests():
        inner = loop.sleep(0)
        try:
            loop.run(inner)
        finally:
            inner.close()

    with pytest.raises(AssertionError, match="from inside"):
        loop.run(nests())


def test_events_and_other_tasks_go_on_while_a_call_blocks():
    loop, released, order = Loop(), threading.Event(), []

    async def releases():
        await loop.wait_for(lambda: order)
        order.append("task")
        released.set()

    async def main():
        loop.start(releases(), owner=None)
        loop.later(0, lambda: order.append("timer"))
        return await loop.in_thread(released.wait), order

    assert loop.run(main()) == (True, ["timer", "task"])


def test_a_thread_may_be_in_the_middle_of_a_message_to_a_regular_file(tmp_path):
    loop = Loop()
    with open(tmp_path / "log", "wb") as log:
        console.stderr.fd, console.stderr.backlog = log.fileno(), bytearray(b"hello")
        try:
            assert loop.run(loop.wait_for(lambda: not console.stderr.backlog, 60))
        finally:
            console.stderr.fd = 2
    assert (tmp_path / "log").read_text() == "hello"


def test_a_call_is_still_made_when_no_thread_can_be_started():
    loop = Loop()
    threading.stack_size(1 << 60)  # No such stack can be had.
    try:
        assert loop.run(loop.in_thread(threading.get_ident)) == threading.get_ident()
    finally:
        threading.stack_size(0)


def test_a_call_that_is_late_is_left_behind():
    loop, released = Loop(), threading.Event()
    assert loop.run(loop.within(0.01, released.wait)) is None
    released.set()


@pytest.mark.parametrize("place", ["callback", "task", "thread"])
def test_an_error_is_raised_where_the_main_task_waits(place):
    loop = Loop()

    async def fails():
        raise ZeroDivisionError

    async def main():
        with pytest.raises(ZeroDivisionError):
            if place == "thread":
                await loop.in_thread(lambda: 1 / 0)
            loop.post(lambda: 1 / 0) if place == "callback" else loop.start(fails(), owner=None)
            await loop.sleep(60)
        return await loop.in_thread(lambda: "it goes on")

    assert loop.run(main()) == "it goes on"


def test_closing_an_owner_cancels_its_tasks():
    loop, owner, events = Loop(), object(), []

    async def waits():
        try:
            await loop.wait_for(lambda: False)
        finally:
            events.append("cancelled")

    async def main():
        loop.start(waits(), owner)
        await loop.sleep(0)
        loop.cancel_tasks_of(owner)
        return list(events)

    assert loop.run(main()) == ["cancelled"]


def test_a_program_keeps_its_exit_code_although_the_supervisor_has_reaped_it():
    def reap_it_first():
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        children.reap()

    assert blocking.run(["sh", "-c", "exit 3"], 60, stop=reap_it_first).code == 3

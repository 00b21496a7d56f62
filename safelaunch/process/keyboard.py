"""What is typed, for a launcher that may not read the terminal itself."""

import os
from contextlib import ExitStack

from ..base import console, timings
from ..base.loop import Loop


def pump_terminal(loop: Loop, held: ExitStack) -> int:
    """A pipe that brings what is typed. Outside the foreground, a reader would be stopped."""
    read_end, write_end = os.pipe()
    onward = console.Stream(write_end)
    pipe = held.enter_context(open(write_end, "wb"))

    def listen() -> None:
        if not pipe.closed:
            loop.watch(0, copy)

    def copy() -> None:
        try:
            if os.tcgetpgrp(0) != os.getpgrp():
                loop.forget(0)
                return loop.later(timings.TICK, listen)
            data = os.read(0, 4096)
        except OSError:
            data = b""
        onward.write(data)
        if not data:
            loop.forget(0)
            pipe.close()

    held.callback(loop.forget, 0)
    listen()
    return read_end

"""Forward what the user types to a launcher (srun or torchrun) that safelaunch has started.

Such a launcher runs in a process group of its own. That is not the terminal's foreground group, so
the kernel would stop the launcher if it read the terminal itself. starters/starter.py gives it a
pipe from this module as its standard input instead.
"""

import os
from contextlib import ExitStack

from ..base import console, timings
from ..base.loop import Loop

_STDIN = 0
_READ_SIZE = 4096


def pump_terminal(loop: Loop, held: ExitStack) -> int:
    """Start copying the terminal's input to a new pipe, and return the pipe's read end.

    The copying ends when the input does, or when `held` is closed.
    """
    read_end, write_end = os.pipe()
    to_launcher = console.Stream(write_end)
    pipe_file = held.enter_context(open(write_end, "wb"))  # used only to close `write_end` once

    def watch_terminal() -> None:
        if not pipe_file.closed:
            loop.watch(_STDIN, copy_input)

    def copy_input() -> None:
        """Pass on what has been typed, and close the pipe at the end of the input."""
        try:
            if os.tcgetpgrp(_STDIN) != os.getpgrp():
                # safelaunch is in the background, where a read would stop it. Try again later.
                loop.forget(_STDIN)
                loop.later(timings.TICK, watch_terminal)
                return
            data = os.read(_STDIN, _READ_SIZE)
        except OSError:
            data = b""
        to_launcher.write(data)
        if not data:
            loop.forget(_STDIN)
            pipe_file.close()

    held.callback(loop.forget, _STDIN)
    watch_terminal()
    return read_end

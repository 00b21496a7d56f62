"""Questions about a Python stack: whose code each frame is, and what the thread is doing.

A stack lists its innermost frame first. "User code" is any file that is neither in the standard
library nor in site-packages. torch_calls.py has the questions that concern torch's own calls.
"""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import takewhile

from ..base.iterables import first
from .frames import Frame, Stack
from .torch_calls import has_frame_matching

# Patterns for a frame's file. A name such as "<frozen os>" counts as the standard library.
_STDLIB_FILE = r"^<|/lib(64)?/python3[.0-9]*t?/(?!site-packages|dist-packages)"
_FRAMEWORK_FILE = (
    r"-packages/(torch|lightning\w*|pytorch_lightning|accelerate|torchmetrics|transformers)/"
)
_GENERATED_FILE = r"^<eval_with_key>|/torchinductor[^/]*/"  # by torch.fx and torch.compile

# Where each debugger holds a thread that it has paused, as patterns for `Frame.label`.
_DEBUGGERS = {
    r"(pydevd|debugpy/.*)\.py:(do_wait_suspend|wait_for_client)$": "debugpy",
    r"(pdb|debugger)\.py:interaction$": "pdb",
}
# The outermost function while a script, a module (`python -m`) or a multiprocessing child runs.
_ENTRY_FUNCTIONS = ("<module>", "_run_module_as_main", "_bootstrap")
_WAITS_AT_EXIT = "/threading.py:_shutdown$|/multiprocessing/util.py:_exit_function$"


@lru_cache(maxsize=1024)
def is_stdlib_frame(frame: Frame) -> bool:
    """Return whether a frame is in the standard library, or has no file."""
    return bool(re.search(_STDLIB_FILE, frame.file))


@lru_cache(maxsize=1024)
def is_user_frame(frame: Frame) -> bool:
    """Return whether a frame is neither in the standard library nor in an installed package."""
    return not is_stdlib_frame(frame) and not re.search("/(site|dist)-packages/", frame.file)


def is_framework_frame(frame: Frame) -> bool:
    """Return whether a frame is in torch, or in a well-known training library."""
    return bool(re.search(_FRAMEWORK_FILE, frame.file))


def _is_written_by_the_user(frame: Frame) -> bool:
    """Return whether a frame is in user code, other than an installed program's stub in bin/."""
    return is_user_frame(frame) and "/bin/" not in frame.file


def innermost_user_frame(stack: Stack) -> Frame | None:
    """Return the frame that a report should point at, or None if there is no such frame.

    That is the innermost frame of user code. If the job is an installed program, it is the
    innermost outside the standard library and the frameworks. Failing that, it is the innermost
    of code that was given to `python -c` or on standard input.
    """
    program_frames = [
        frame
        for frame in stack
        if not is_stdlib_frame(frame)
        and not re.search(_GENERATED_FILE, frame.file)
        and not is_framework_frame(frame)
    ]
    user_frames = [frame for frame in program_frames if _is_written_by_the_user(frame)]
    # The outermost frame may be multiprocessing's own `python -c`, so it counts only if alone.
    inner_frames = stack[:-1] or stack
    typed_frames = [frame for frame in inner_frames if frame.file in ("<string>", "<stdin>")]
    return first(user_frames or program_frames or typed_frames)


def own_frames(stack: Stack) -> Stack:
    """Return the frames of user code, or else all that are outside the standard library.

    The second case is that of a job that is an installed program.
    """
    user_frames = tuple(frame for frame in stack if _is_written_by_the_user(frame))
    return user_frames or tuple(frame for frame in stack if not is_stdlib_frame(frame))


def user_frame_as_stack(stack: Stack) -> Stack:
    """Return a stack of only the `innermost_user_frame`, or an empty one if there is none.

    This is for code that needs a `Stack`, but in which only the user's own line matters.
    """
    frame = innermost_user_frame(stack)
    return (frame,) if frame else ()


def frames_below_user_code(stack: Stack) -> Stack:
    """Return the library frames that the innermost frame of user code has called.

    They show what the user's line is doing at present, such as loading data inside a `fit()`.
    """
    return tuple(takewhile(lambda frame: not is_user_frame(frame), stack))


def place_of(frame: Frame) -> str:
    """Return a short "file:line" for a report. An installed file's path starts at its package."""
    _, is_installed, path = frame.file.rpartition("-packages/")
    if not is_installed:
        path = frame.short_path or path.rpartition("/")[2]
    return f"{path}:{frame.line}" if frame.line else path


def name_of(frame: Frame) -> str:
    """Return "file:line in function" for a report."""
    return f"{place_of(frame)} in {frame.function}"


def have_same_lines(*stacks: Stack) -> bool:
    """Return whether the stacks have the same lines, apart from those in torch.distributed.

    This tells whether calls come from the same place in the script, even if the threads were seen
    at different points inside torch.distributed.
    """
    paths = {
        tuple(frame.file_and_line for frame in stack if "/torch/distributed/" not in frame.file)
        for stack in stacks
    }
    return len(paths) == 1


def is_at_backward(stack: Stack) -> bool:
    """Return whether the user's line mentions `backward`. The frames need their source text.

    A collective at such a line is taken for DDP's reduction of gradients when advice is chosen.
    """
    frame = innermost_user_frame(stack)
    return frame is not None and "backward" in frame.text


def frames_after_fork(stack: Stack) -> Stack:
    """Return a multiprocessing child's own frames.

    A forked child's stack still has the frames that its parent had at the fork.
    """
    return tuple(takewhile(lambda frame: not frame.label.endswith("/process.py:_bootstrap"), stack))


def is_in_threading(stack: Stack) -> bool:
    """Return whether the innermost frame is in the `threading` module, as in a join or a wait.

    If another thread of the rank is in a distributed call, such a main thread is taken to be
    waiting for other ranks through that thread.
    """
    return has_frame_matching(stack[:1], "/threading.py:")


def debugger_of(stack: Stack) -> str:
    """Return the debugger that has paused the thread, "pdb" or "debugpy", or "" if none has.

    A debugger that is only running the script has other frames, and does not count.
    """
    for pattern, debugger in _DEBUGGERS.items():
        if has_frame_matching(stack, pattern):
            return debugger
    return ""


def is_shutting_down(stack: Stack) -> bool:
    """Return whether the script has ended, and Python is joining threads or in exit handlers.

    This tells a rank that is really exiting from one that has caught an exception or a SystemExit
    and gone on.
    """
    if stack and stack[-1].function not in _ENTRY_FUNCTIONS:
        return True
    return has_frame_matching(stack, _WAITS_AT_EXIT)


def has_left_its_target(stack: Stack) -> bool:
    """Return whether a multiprocessing child has left `Process.run`, and so is about to exit.

    multiprocessing catches the child's SystemExit, cleans up, and then exits. That must not be
    taken for a script that has caught its own exit and runs on.
    """
    labels = [frame.label for frame in stack]
    for depth, label in enumerate(labels):
        if label.endswith("/multiprocessing/process.py:_bootstrap"):
            return depth == 0 or stack[depth - 1].function != "run"
    return bool(labels) and "/multiprocessing/spawn.py:" in labels[0]


def will_reraise(stack: Stack) -> bool:
    """Return whether the exception that a thread is handling will propagate, and not be swallowed.

    That is taken to be so in an `__exit__`, a `finally`, or a handler that raises again or exits.
    """
    is_in_cleanup = any(block.kind == "cleanup" for frame in stack for block in frame.blocks)
    return is_in_cleanup or has_frame_matching(stack, ":__exit__$")

"""What a Python stack says about the thread that it belongs to."""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import takewhile

from ..base.iterables import first
from .frames import Frame, Stack
from .torch_calls import has_frame_matching

_STANDARD = r"^<|/lib(64)?/python3[.0-9]*t?/(?!site-packages|dist-packages)"
_FRAMEWORK = (
    r"-packages/(torch|lightning\w*|pytorch_lightning|accelerate|torchmetrics|transformers)/"
)
_GENERATED = r"^<eval_with_key>|/torchinductor[^/]*/"
_DEBUGGERS = {
    r"(pydevd|debugpy/.*)\.py:(do_wait_suspend|wait_for_client)$": "debugpy",
    r"(pdb|debugger)\.py:interaction$": "pdb",
}


@lru_cache(maxsize=1024)
def is_stdlib_frame(frame: Frame) -> bool:
    return bool(re.search(_STANDARD, frame.file))


@lru_cache(maxsize=1024)
def is_user_frame(frame: Frame) -> bool:
    return not is_stdlib_frame(frame) and not re.search("/(site|dist)-packages/", frame.file)


def is_framework_frame(frame: Frame) -> bool:
    return bool(re.search(_FRAMEWORK, frame.file))


def innermost_user_frame(stack: Stack) -> Frame | None:
    """The innermost line of the user's code; for an installed program, of that program's."""
    ours = [f for f in stack if not is_stdlib_frame(f) and not re.search(_GENERATED, f.file)]
    ours = [frame for frame in ours if not is_framework_frame(frame)]
    mine = [frame for frame in ours if is_user_frame(frame) and "/bin/" not in frame.file]
    typed = [frame for frame in stack[:-1] or stack if frame.file in ("<string>", "<stdin>")]
    return first(mine or ours or typed)


def own_frames(stack: Stack) -> Stack:
    """The user's; for an installed program, all but the standard library's."""
    mine = tuple(frame for frame in stack if is_user_frame(frame) and "/bin/" not in frame.file)
    return mine or tuple(frame for frame in stack if not is_stdlib_frame(frame))


def user_frame_as_stack(stack: Stack) -> Stack:
    return tuple(filter(None, [innermost_user_frame(stack)]))


def frames_below_user_code(stack: Stack) -> Stack:
    """The libraries' frames inside the innermost of the user's."""
    return tuple(takewhile(lambda frame: not is_user_frame(frame), stack))


def place_of(frame: Frame) -> str:
    """Its file and line. Installed code is named by its package."""
    _, is_installed, path = frame.file.rpartition("-packages/")
    line = f":{frame.line}" if frame.line else ""
    return (path if is_installed else frame.short_path or path.rpartition("/")[2]) + line


def name_of(frame: Frame) -> str:
    return f"{place_of(frame)} in {frame.function}"


def have_same_lines(*several: Stack) -> bool:
    """They come by the same lines, whichever of torch's calls they end in."""
    paths = ([f[:2] for f in each if "/torch/distributed/" not in f.file] for each in several)
    return len(set(map(tuple, paths))) == 1


def is_at_backward(stack: Stack) -> bool:
    return any("backward" in frame.text for frame in user_frame_as_stack(stack))


def frames_after_fork(stack: Stack) -> Stack:
    """A process that multiprocessing has forked still has its parent's frames below its own."""
    return tuple(takewhile(lambda frame: not frame.label.endswith("/process.py:_bootstrap"), stack))


def is_in_threading(stack: Stack) -> bool:
    return has_frame_matching(stack[:1], "/threading.py:")


def debugger_of(stack: Stack) -> str:
    """The one that has paused the thread. One that only runs the script has other frames."""
    return next(
        (name for place, name in _DEBUGGERS.items() if has_frame_matching(stack, place)), ""
    )


def is_shutting_down(stack: Stack) -> bool:
    """The script has ended, and Python joins threads or runs exit handlers."""
    outermost = stack[-1].function if stack else "<module>"
    if outermost not in ("<module>", "_run_module_as_main", "_bootstrap"):
        return True
    return has_frame_matching(
        stack, "/threading.py:_shutdown$|/multiprocessing/util.py:_exit_function$"
    )


def will_reraise(stack: Stack) -> bool:
    """Given that an exception is being handled: it will go on, rather than be swallowed."""
    cleans = any(block.kind == "cleanup" for frame in stack for block in frame.blocks)
    return cleans or has_frame_matching(stack, ":__exit__$")

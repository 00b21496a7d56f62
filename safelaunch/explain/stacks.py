"""What a Python stack says about the thread that it belongs to."""

from __future__ import annotations

import functools
import re

from ..model import Frame, Stack

_STANDARD = r"^<|/lib(64)?/python3[.0-9]*t?/(?!site-packages|dist-packages)"
_FRAMEWORK = r"/(torch|lightning|pytorch_lightning|lightning_fabric|accelerate|torchmetrics)/"
_GENERATED = r"^<eval_with_key>|/torchinductor[^/]*/"
_DEBUGGERS = {"do_wait_suspend": "debugpy", "wait_for_client": "debugpy", "interaction": "pdb"}


@functools.lru_cache(maxsize=1024)
def is_standard(frame: Frame) -> bool:
    return bool(re.search(_STANDARD, frame.file))


@functools.lru_cache(maxsize=1024)
def is_users(frame: Frame) -> bool:
    return not is_standard(frame) and not re.search("/(site|dist)-packages/", frame.file)


def users_frame(stack: Stack) -> Frame | None:
    """The innermost line of the user's code; for an installed program, of that program's."""
    ours = [f for f in stack if not is_standard(f) and not re.search(_GENERATED, f.file)]
    ours = [frame for frame in ours if is_users(frame) or not re.search(_FRAMEWORK, frame.file)]
    mine = [frame for frame in ours if is_users(frame) and "/bin/" not in frame.file]
    typed = [frame for frame in stack[:-1] or stack if frame.file in ("<string>", "<stdin>")]
    return next(iter(mine or ours or typed), None)


def own_frames(stack: Stack) -> Stack:
    """The user's; for an installed program, all but the standard library's."""
    mine = tuple(frame for frame in stack if is_users(frame) and "/bin/" not in frame.file)
    return mine or tuple(frame for frame in stack if not is_standard(frame))


def users_part(stack: Stack) -> Stack:
    return tuple(filter(None, [users_frame(stack)]))


def childs_part(stack: Stack) -> Stack:
    """A process that multiprocessing has forked still has its parent's frames below its own."""
    starts = (at for at, f in enumerate(stack) if f.function == "_bootstrap" and is_standard(f))
    return stack[: next(starts, None)]


def is_in_threading(stack: Stack) -> bool:
    return any(frame.file.endswith("/threading.py") for frame in stack[:1])


def debugger_of(stack: Stack) -> str:
    """The one that has paused the thread. One that only runs the script has other frames."""
    in_debuggers = (f for f in stack if re.search(r"(pdb|debugger|pydevd|debugpy/.*)\.py$", f.file))
    return next((_DEBUGGERS[f.function] for f in in_debuggers if f.function in _DEBUGGERS), "")


def shutting_down(stack: Stack) -> bool:
    """The script has ended, and Python joins threads or runs exit handlers."""
    outermost = stack[-1].function if stack else "<module>"
    if outermost not in ("<module>", "_run_module_as_main"):
        return True
    return any(is_standard(f) and f.function in ("_shutdown", "_exit_function") for f in stack)


def unwinding(stack: Stack) -> bool:
    """Given that an exception is being handled: it will go on, rather than be swallowed."""
    return any("cleans" in frame.marks or frame.function == "__exit__" for frame in stack)

"""Stacks and exceptions, read without disturbing the threads that own them."""

from __future__ import annotations

import gc
import os
import sys
from _functools import partial  # type: ignore[import-not-found]
from _operator import attrgetter, methodcaller
from itertools import chain

from .hints import Any, Function, Iterable, Json, Place, Stack
from .objects import class_of
from .safely import quietly

_MOST_FRAMES = 120
_IS_A_FUNCTION = 1
_SEE_THAT_DICTIONARY = frozenset(("locals", "vars", "exec", "eval"))
_LOAD_GLOBAL = 116  # These two opcodes hold up to Python 3.12. The probe may not import `dis`.
_EXTENDED_ARG = 144
_call = methodcaller("__call__")
_RESTORE = {True: gc.enable, False: bool}
_OF_SYNTAX = ("filename", "lineno", "msg")
_SECRETS = ("KEY", "TOKEN", "SECRET", "PASSWORD", "_PASS", "_PWD", "_PAT")
_SLOT = type(BaseException.__str__)


def _without_gc(*steps: Function) -> None:
    """Run built-in callables with the collector off, and with no bytecode between them.

    A collection inside `sys._current_frames` can deadlock or crash CPython while threads come and
    go. A plain disable and enable would let the script run in between, and undo its own setting.
    """
    restore: list[Any] = []
    remember = partial(restore.extend, map(_RESTORE.get, map(_call, [gc.isenabled])))
    try:
        list(map(_call, (remember, gc.disable, *steps, partial(list, map(_call, restore)))))
    except BaseException:
        list(map(_call, restore))
        raise


def _gathered(lazy: Iterable[Any]) -> list[Any]:
    found: list[Any] = []
    _without_gc(partial(found.extend, lazy))
    return found


def _part_of(thread: int, by_thread: Function) -> Iterable[Any]:
    """Lazily, so that the table is made and dropped while the collector is off."""
    return map(methodcaller("get", thread), map(_call, [by_thread]))


def _steps_up(frames: list[Any], innermost: Iterable[Any]) -> list[Function]:
    """Steps that fill `frames`. The second adds each frame's caller to the very list that it reads,
    and so reaches the outermost without running any bytecode.
    """
    callers = map(attrgetter("f_back"), frames)
    return [partial(frames.extend, filter(None, each)) for each in (innermost, callers)]


def _walk(innermost: Iterable[Any]) -> list[Place]:
    frames: list[Any] = []
    places: list[Place] = []
    read = partial(places.extend, map(attrgetter("f_code", "f_lineno"), frames))
    _without_gc(*_steps_up(frames, innermost), read, frames.clear)
    return places


def _named(places: list[Place]) -> Stack:
    stack = [
        (file, line or 0, code.co_name)
        for code, line in places
        if _PROBE_FOLDER not in (file := code.co_filename)
    ]
    return stack if len(stack) <= _MOST_FRAMES else stack[: _MOST_FRAMES - 20] + stack[-20:]


_PROBE_FOLDER = __file__.rpartition("/")[0] + "/"


def stack_of(thread: int) -> Stack:
    """Innermost frame first."""
    return _named(_walk(_part_of(thread, sys._current_frames)))


def stack_here() -> Stack:
    return _named(_walk([sys._getframe()]))


def places_of_every_thread() -> list[Place]:
    innermost = map(methodcaller("values"), map(_call, [sys._current_frames]))
    return _walk(chain.from_iterable(innermost))


def idents() -> list[int]:
    """Every thread that has a Python frame, whoever has started it."""
    return _gathered(chain.from_iterable(map(_call, [sys._current_frames])))


def of_thread(thread: int) -> list[Any]:
    """The frames themselves, innermost first."""
    frames: list[Any] = []
    _without_gc(*_steps_up(frames, _part_of(thread, sys._current_frames)))
    theirs = [frame for frame in frames if _PROBE_FOLDER not in frame.f_code.co_filename]
    frames.clear()
    return theirs


def variables_of(frame: Any) -> Json | None:
    """A function's variables. None where to look could change what it does.

    Before Python 3.13 a look fills the dictionary that `locals()` gives and a debugger edits. We
    empty that again, since it would keep large things alive that the function has let go of.
    """
    if not frame.f_code.co_flags & _IS_A_FUNCTION:
        return {}
    if not getattr(sys, "_is_gil_enabled", lambda: True)():  # Its thread may change them meanwhile.
        return None
    if frame.f_trace or _uses_its_locals_dictionary(frame.f_code):
        return None
    found = _gathered(map(attrgetter("f_locals"), [frame]))
    values = dict(found[0].items())
    if type(found[0]) is dict and sys.getrefcount(found[0]) <= 3:  # the frame, `found`, this call
        found[0].clear()
    return values


def _uses_its_locals_dictionary(code: Any) -> bool:
    """Return whether a function calls a built-in such as `eval`. `model.eval()` does not count."""
    if sys.version_info >= (3, 13) or _SEE_THAT_DICTIONARY.isdisjoint(code.co_names):
        return False
    bytecode = code.co_code
    high_bits = 0
    for opcode, low_bits in zip(bytecode[::2], bytecode[1::2]):
        argument = high_bits | low_bits
        high_bits = argument << 8 if opcode == _EXTENDED_ARG else 0
        index = argument >> 1 if sys.version_info >= (3, 11) else argument
        if opcode == _LOAD_GLOBAL and code.co_names[index] in _SEE_THAT_DICTIONARY:
            return True
    return False


def shape_of(value: Any) -> str:
    """Of a plain tensor, or else empty. A subclass or a mode could run its own code."""
    torch = sys.modules.get("torch")
    if not torch or type(value) is not getattr(torch, "Tensor", None):
        return ""
    try:
        with torch._C.DisableTorchFunction():
            return str(list(value.shape))
    except Exception:
        return ""  # A nested tensor has none.


def exception_in(thread: int) -> Any:
    """What the thread is handling or unwinding from. Python 3.9 cannot tell."""
    current = getattr(sys, "_current_exceptions", None)
    if not current:
        return None
    (found,) = _gathered(_part_of(thread, current))
    return found[1] if type(found) is tuple else found


def describe(error: Any, is_own_thread: bool = False) -> Json | None:
    """Return an exception's type, text and traceback, or None if it is no exception.

    A class may define its own `__str__`, which is the user's code. That runs only if
    `is_own_thread`, that is, in the script's thread as the script fails. Otherwise such an
    exception has no text.
    """
    if not issubclass(type(error), BaseException):
        return None
    places = []
    shape = ""
    traceback = traceback_of(error)
    while traceback:
        places.append((traceback.tb_frame.f_code, traceback.tb_lineno))
        if not shape and places[-1][0].co_filename.endswith("/distributed_c10d.py"):
            shape = _shape_given_to(traceback.tb_frame)
        traceback = traceback.tb_next
    stack = _named(places[::-1])
    text = _text_of(error, is_own_thread)
    if issubclass(type(error), SyntaxError):  # Its line has never run, and so has no frame.
        file, line, why = (_field(error, each, SyntaxError) for each in _OF_SYNTAX)
        if (type(file), type(line), type(why)) == (str, int, str):
            stack.insert(0, (file, line, "<module>"))
            text = why
    found = {"type": class_of(error), "stack": stack, "worker": _relayed(text[-100_000:])}
    if (cause := _field(error, "__cause__")) is not None:
        last_line = _text_of(cause, is_own_thread).strip().rpartition("\n")[2]
        text += f"\nIt came from {class_of(cause)}: {last_line}"
    # The supervisor knows no secret that the script has set.
    for name, value in os.environ.copy().items():
        if name.endswith(_SECRETS) and len(value) >= 6:
            text = text.replace(value, "(hidden)")
    if len(text) >= 2000:  # No word is cut in two, or half a secret could not be recognised.
        text = f"{text[:1000].rpartition(' ')[0]}\n...\n{text[-1000:].partition(' ')[2]}"
    return {**found, "shape": shape, "text": text}


def traceback_of(error: Any) -> Any:
    return _field(error, "__traceback__")


def _field(error: object, name: str, owner: type = BaseException) -> Any:
    return vars(owner)[name].__get__(error)


def _text_of(error: object, is_own_thread: bool) -> str:
    """Return what Python would print. Never the arguments: `__str__` may leave a secret out."""
    method = next(vars(c)["__str__"] for c in type.mro(type(error)) if "__str__" in vars(c))
    has_plain_arguments = all(type(each) in (str, int) for each in _field(error, "args"))
    if is_own_thread or (type(method) is _SLOT and has_plain_arguments):
        return quietly(str, error) or ""
    return ""


def _shape_given_to(collective: Any) -> str:
    given = variables_of(collective) or {}
    return shape_of(given.get("tensor", given.get("input_tensor", given.get("input"))))


def _relayed(text: str) -> Stack:
    """The frames of the last traceback in an error's text, as a DataLoader passes it on."""
    stack = []
    _, found, lines = text.rpartition("Traceback (most recent call last):\n")
    for line in lines.split("\n") if found else ():
        file, _, rest = line[len('  File "') :].rpartition('", line ')
        number, _, function = rest.partition(", in ")
        is_a_frame = line.startswith('  File "') and number.isdecimal() and len(number) < 10
        if is_a_frame and _PROBE_FOLDER not in file:
            stack.append((file, int(number), function))
    return stack[::-1][:_MOST_FRAMES]

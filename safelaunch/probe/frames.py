"""Read stacks, variables and exceptions without disturbing the threads that own them.

The probe (the part of safelaunch inside the job's processes) calls most of these functions from its
own thread, while the script is running. A `thread` argument is Python's ident for a thread. Stacks
are innermost first. See hints.py for `Stack` and `Location`.

Why this module is full of `map`, `partial` and `methodcaller`
--------------------------------------------------------------
If the garbage collector runs inside `sys._current_frames()` or `sys._current_exceptions()` while
threads start and end, CPython can deadlock (3.10) or crash (3.11). So the collector must be off.
But with a plain `gc.disable()` and `gc.enable()`, the script's threads could run in between, and we
would then undo a change that they made to that setting.

Unless a call releases the GIL itself, Python switches threads only while it executes bytecode. So
the whole sequence (save the setting, switch the collector off, read the frames, drop them, restore
the setting) is built from callables that are written in C, and is run by one `list(map(...))`.
`map` and `filter` are lazy: building a step does nothing, and the work happens only when
`_run_without_gc` runs it. Do not replace any step with a lambda, a comprehension or a loop, because
each of those executes bytecode.
"""

from __future__ import annotations

import gc
import os
import sys
from _functools import partial  # type: ignore[import-not-found]
from _operator import attrgetter, methodcaller
from itertools import chain

from .hints import Any, Function, Iterable, Json, Location, Stack
from .objects import class_name
from .safely import quietly

_PROBE_FOLDER = __file__.rpartition("/")[0] + "/"
# A stack that is too deep keeps its outermost frames, and as many of the innermost as will fit.
_MAX_FRAMES = 120
_OUTERMOST_FRAMES = 20

_call = methodcaller("__call__")  # `_call(f)` is `f()`, without any bytecode.
# What to call at the end, by whether the collector was on. `bool()` is a built-in no-op.
_RESTORE_GC = {True: gc.enable, False: bool}

_CO_OPTIMIZED = 1  # A function's code has this flag. That of a module or a class body does not.
_BUILTINS_THAT_USE_LOCALS = frozenset(("locals", "vars", "exec", "eval"))
# These two opcodes have the same numbers up to Python 3.12. The probe must not import `dis`.
_LOAD_GLOBAL = 116
_EXTENDED_ARG = 144
# In `variables_of`, an `f_locals` dictionary that nobody else holds has this many references: from
# its frame, from our list, and from the argument of `sys.getrefcount`.
_REFERENCES_WHEN_UNSHARED = 3

_NATIVE_METHOD_TYPE = type(BaseException.__str__)
_SECRET_SUFFIXES = ("KEY", "TOKEN", "SECRET", "PASSWORD", "_PASS", "_PWD", "_PAT")
_MIN_SECRET_LENGTH = 6
_TEXT_KEPT_AT_EACH_END = 1000  # characters of a long exception text
_TEXT_SEARCHED_FOR_TRACEBACK = 100_000  # characters at the end of an exception text
_MAX_LINE_NUMBER_DIGITS = 9


def _run_without_gc(*steps: Function) -> None:
    """Call each step in order, with the collector off and with no bytecode between the steps.

    Each step must be a built-in callable that takes no arguments. The module's docstring says why.
    """
    restorers: list[Any] = []
    # This step does `restorers.append(_RESTORE_GC[gc.isenabled()])`.
    save_setting = partial(restorers.extend, map(_RESTORE_GC.get, map(_call, [gc.isenabled])))
    # This step does `for restore in restorers: restore()`.
    restore_setting = partial(list, map(_call, restorers))
    try:
        list(map(_call, (save_setting, gc.disable, *steps, restore_setting)))
    except BaseException:
        list(map(_call, restorers))
        raise


def _list_without_gc(lazy_items: Iterable[Any]) -> list[Any]:
    """Return `list(lazy_items)`, evaluated with the collector off."""
    items: list[Any] = []
    _run_without_gc(partial(items.extend, lazy_items))
    return items


def _lazy_lookup(thread: int, get_table: Function) -> Iterable[Any]:
    """Return an iterator whose only item is `get_table().get(thread)`.

    It is lazy, so that the table of all threads is made and dropped while the collector is off.
    """
    return map(methodcaller("get", thread), map(_call, [get_table]))


def _steps_to_collect(frames: list[Any], innermost_frames: Iterable[Any]) -> list[Function]:
    """Return two steps that fill `frames`: with the innermost frames, then with all their callers.

    The second step appends each frame's caller to the same list that it iterates over. So it goes
    on until it reaches the outermost frame, whose `f_back` is None, without a loop in bytecode.
    """
    callers = map(attrgetter("f_back"), frames)
    add_innermost = partial(frames.extend, filter(None, innermost_frames))
    add_callers = partial(frames.extend, filter(None, callers))
    return [add_innermost, add_callers]


def _walk(innermost_frames: Iterable[Any]) -> list[Location]:
    """Return the code and line of these frames and of all their callers. No frame is kept."""
    frames: list[Any] = []
    locations: list[Location] = []
    read_locations = partial(locations.extend, map(attrgetter("f_code", "f_lineno"), frames))
    _run_without_gc(*_steps_to_collect(frames, innermost_frames), read_locations, frames.clear)
    return locations


def _as_stack(locations: list[Location]) -> Stack:
    """Convert locations to a stack. Drop the probe's frames, and the middle of a deep stack."""
    stack = [
        (code.co_filename, line or 0, code.co_name)
        for code, line in locations
        if _PROBE_FOLDER not in code.co_filename
    ]
    if len(stack) <= _MAX_FRAMES:
        return stack
    return stack[: _MAX_FRAMES - _OUTERMOST_FRAMES] + stack[-_OUTERMOST_FRAMES:]


def stack_of(thread: int) -> Stack:
    """Return a thread's stack without the probe's frames. It is empty if the thread has ended.

    This is how the probe's thread sees where one of the script's threads is.
    """
    return _as_stack(_walk(_lazy_lookup(thread, sys._current_frames)))


def stack_here() -> Stack:
    """Return the calling thread's stack without the probe's frames.

    The probe's wrappers use it to tell from where the script has called them.
    """
    return _as_stack(_walk([sys._getframe()]))


def locations_in_all_threads() -> list[Location]:
    """Return the code and line of every frame of every thread, not grouped by thread.

    This is for checks of whether any thread is inside certain code, such as a debugger or DDP.
    """
    # This is a lazy form of `sys._current_frames().values()`.
    innermost_frames = map(methodcaller("values"), map(_call, [sys._current_frames]))
    return _walk(chain.from_iterable(innermost_frames))


def thread_idents() -> list[int]:
    """Return the ident of every thread that has a Python frame, even if native code started it.

    A report describes the threads other than the main one from this list.
    """
    return _list_without_gc(chain.from_iterable(map(_call, [sys._current_frames])))


def frames_of(thread: int) -> list[Any]:
    """Return a thread's frame objects, innermost first, without the probe's own.

    Unlike a `Stack`, these give access to the thread's variables.
    """
    frames: list[Any] = []
    _run_without_gc(*_steps_to_collect(frames, _lazy_lookup(thread, sys._current_frames)))
    script_frames = [frame for frame in frames if _PROBE_FOLDER not in frame.f_code.co_filename]
    frames.clear()
    return script_frames


def variables_of(frame: Any) -> Json | None:
    """Return a copy of a function's local variables, or None if to read them could affect it.

    The frame of a module or a class body gives an empty dictionary.

    Before Python 3.13, to read `f_locals` fills in the same dictionary that `locals()` returns and
    that a debugger edits. So a function that uses that dictionary, or is being traced, is not read.
    For any other, the dictionary is emptied again afterwards. It would otherwise keep large objects
    alive after the function has dropped them.
    """
    if not frame.f_code.co_flags & _CO_OPTIMIZED:
        return {}
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    if not has_gil:  # The frame's thread could change the variables while we read them.
        return None
    if frame.f_trace or _uses_its_locals_dictionary(frame.f_code):
        return None
    # Do not give `holder[0]` a name: that would add a reference, and they are counted below.
    holder = _list_without_gc(map(attrgetter("f_locals"), [frame]))
    variables = dict(holder[0].items())
    if type(holder[0]) is dict and sys.getrefcount(holder[0]) <= _REFERENCES_WHEN_UNSHARED:
        holder[0].clear()
    return variables


def _uses_its_locals_dictionary(code: Any) -> bool:
    """Return whether a function uses a built-in such as `eval`. `model.eval()` does not count.

    `co_names` lists globals and attributes alike, so only the bytecode can distinguish the two.
    """
    if sys.version_info >= (3, 13) or _BUILTINS_THAT_USE_LOCALS.isdisjoint(code.co_names):
        return False
    # Each instruction is two bytes: an opcode, and the low 8 bits of its argument. EXTENDED_ARG
    # instructions before it supply any higher bits.
    bytecode = code.co_code
    high_bits = 0
    for opcode, low_bits in zip(bytecode[::2], bytecode[1::2]):
        argument = high_bits | low_bits
        high_bits = argument << 8 if opcode == _EXTENDED_ARG else 0
        # From Python 3.11 on, the lowest bit of LOAD_GLOBAL's argument is a flag.
        name_index = argument >> 1 if sys.version_info >= (3, 11) else argument
        if opcode == _LOAD_GLOBAL and code.co_names[name_index] in _BUILTINS_THAT_USE_LOCALS:
            return True
    return False


def shape_of(value: Any) -> str:
    """Return the shape of a plain tensor as text, or an empty string for any other value.

    Subclasses are skipped and torch function modes are disabled, since both can run user code.
    """
    torch = sys.modules.get("torch")
    if not torch or type(value) is not getattr(torch, "Tensor", None):
        return ""
    try:
        with torch._C.DisableTorchFunction():
            return str(list(value.shape))
    except Exception:
        return ""  # A nested tensor has no shape.


def exception_in(thread: int) -> Any:
    """Return the exception that a thread is handling or unwinding from, or None.

    Python 3.9 has no way to find out, so the result there is always None.
    """
    current_exceptions = getattr(sys, "_current_exceptions", None)
    if not current_exceptions:
        return None
    (entry,) = _list_without_gc(_lazy_lookup(thread, current_exceptions))
    # Before Python 3.12, the entry is a tuple of type, exception and traceback.
    return entry[1] if type(entry) is tuple else entry


def describe_exception(error: Any, is_own_thread: bool = False) -> Json | None:
    """Return an exception's type, text and traceback, or None if `error` is not an exception.

    The keys are the fields of `Error` in model/.

    A class may define its own `__str__`, which is the user's code. That runs only if
    `is_own_thread`, that is, in the script's thread as the script fails. Otherwise such an
    exception has no text.
    """
    if not issubclass(type(error), BaseException):
        return None
    stack, shape = _stack_and_shape_of(error)
    text = _text_of(error, is_own_thread)
    if issubclass(type(error), SyntaxError):
        # The faulty line has never run, so it has no frame. Add one for it.
        file = _native_attribute(error, "filename", SyntaxError)
        line = _native_attribute(error, "lineno", SyntaxError)
        reason = _native_attribute(error, "msg", SyntaxError)
        if type(file) is str and type(line) is int and type(reason) is str:
            stack.insert(0, (file, line, "<module>"))
            text = reason
    worker_stack = _parse_embedded_traceback(text[-_TEXT_SEARCHED_FOR_TRACEBACK:])
    cause = _native_attribute(error, "__cause__")
    if cause is not None:
        last_line = _text_of(cause, is_own_thread).strip().rpartition("\n")[2]
        text += f"\nIt came from {class_name(cause)}: {last_line}"
    return {
        "type": class_name(error),
        "stack": stack,
        "worker": worker_stack,
        "shape": shape,
        "text": _shorten(_hide_secrets(text)),
    }


def _stack_and_shape_of(error: Any) -> tuple[Stack, str]:
    """Return an exception's stack, and the shape of the tensor if it was raised in a collective."""
    locations = []
    shape = ""
    traceback = traceback_of(error)
    while traceback:
        code = traceback.tb_frame.f_code
        locations.append((code, traceback.tb_lineno))
        if not shape and code.co_filename.endswith("/distributed_c10d.py"):
            shape = _shape_of_tensor_argument(traceback.tb_frame)
        traceback = traceback.tb_next
    return _as_stack(locations[::-1]), shape


def _shape_of_tensor_argument(collective_frame: Any) -> str:
    """Return the shape of the input tensor in a collective's frame, or an empty string."""
    variables = variables_of(collective_frame) or {}
    for name in ("tensor", "input_tensor", "input"):
        if name in variables:
            return shape_of(variables[name])
    return ""


def _hide_secrets(text: str) -> str:
    """Replace the values of environment variables that look like secrets.

    The supervisor hides secrets too, but it cannot know those that the script itself has set.
    """
    for name, value in os.environ.copy().items():
        if name.endswith(_SECRET_SUFFIXES) and len(value) >= _MIN_SECRET_LENGTH:
            text = text.replace(value, "(hidden)")
    return text


def _shorten(text: str) -> str:
    """Cut the middle out of a long text.

    The cuts are made at spaces, because the supervisor could not recognise half of a secret.
    """
    if len(text) < 2 * _TEXT_KEPT_AT_EACH_END:
        return text
    start, _, _ = text[:_TEXT_KEPT_AT_EACH_END].rpartition(" ")
    _, _, end = text[-_TEXT_KEPT_AT_EACH_END:].partition(" ")
    return f"{start}\n...\n{end}"


def traceback_of(error: Any) -> Any:
    """Return `error.__traceback__`, without running any of the user's code."""
    return _native_attribute(error, "__traceback__")


def _native_attribute(error: object, name: str, base_class: type = BaseException) -> Any:
    """Read an attribute by the built-in class's descriptor, bypassing a subclass's override."""
    return vars(base_class)[name].__get__(error)


def _text_of(error: object, is_own_thread: bool) -> str:
    """Return `str(error)`, or an empty string if that would run user code in the probe's thread.

    The exception's `args` are never used in its place, since `__str__` may be leaving a secret out.
    """
    classes = type.mro(type(error))
    str_method = next(vars(cls)["__str__"] for cls in classes if "__str__" in vars(cls))
    # The built-in `__str__` formats the arguments, which would run the code of their classes.
    has_plain_arguments = all(type(each) in (str, int) for each in _native_attribute(error, "args"))
    if is_own_thread or (type(str_method) is _NATIVE_METHOD_TYPE and has_plain_arguments):
        return quietly(str, error) or ""
    return ""


def _parse_embedded_traceback(text: str) -> Stack:
    """Return the stack of the last traceback that is printed in an error's text, if there is one.

    A DataLoader passes on a worker's error in this form.
    """
    _, heading, traceback_text = text.rpartition("Traceback (most recent call last):\n")
    if not heading:
        return []
    stack = []
    for line in traceback_text.split("\n"):
        # A frame looks like:   File "FILE", line NUMBER, in FUNCTION
        if not line.startswith('  File "'):
            continue
        file, _, rest = line[len('  File "') :].rpartition('", line ')
        number, _, function = rest.partition(", in ")
        is_a_line_number = number.isdecimal() and len(number) <= _MAX_LINE_NUMBER_DIGITS
        if is_a_line_number and _PROBE_FOLDER not in file:
            stack.append((file, int(number), function))
    stack.reverse()
    return stack[:_MAX_FRAMES]

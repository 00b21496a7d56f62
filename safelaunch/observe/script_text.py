"""The text of the lines on a stack, and what the code around them does."""

from __future__ import annotations

import ast
import time
import tokenize
import warnings
from collections.abc import Callable
from functools import lru_cache
from os.path import getmtime, isfile
from typing import Any, cast

from ..base import redact, timings
from ..base.iterables import T
from ..base.loop import Loop
from ..base.types import Lines
from ..explain import blocks
from ..explain.stacks import is_a_frameworks, is_standard, is_users
from ..model import CallSite, Frame, Helper, Stack

_MOST_BYTES = 2_000_000
_MOST_READ, _MOST_SHOWN = 2000, 200  # of a line
_STARTED = time.time()


class ScriptText:
    """It reads the frames that `is_wanted` picks, and those where a thread stands."""

    def __init__(self, loop: Loop, is_wanted: Callable[[Frame], bool]):
        self.loop = loop
        self._is_wanted = is_wanted
        self._known: dict[Frame, Frame] = {}
        self._hung_until = 0.0

    async def added_to(self, value: T) -> T:
        """A stack, or a record that holds some, with their text. As it is, if that is late."""
        try:
            return cast(T, self._annotate(value, self._known.__getitem__))
        except KeyError:
            if self.loop.now() < self._hung_until:
                return cast(T, self._annotate(value, lambda frame: self._known.get(frame, frame)))
        # A hung mount may be the very reason for the stall, so we do not keep trying it.
        self._hung_until = self.loop.now() + timings.HUNG_MOUNT_RESTS
        return await self.loop.within(timings.FILE_ANSWERS, lambda: self._read(value)) or value

    def _read(self, value: T) -> T:
        known = self._known
        value = self._annotate(value, lambda f: known.get(f) or known.setdefault(f, _as_written(f)))
        self._hung_until = 0
        return value

    def _annotate(self, value: Any, look_up: Callable[[Frame], Frame]) -> Any:
        if not isinstance(value, tuple) or not value:
            return value
        if hasattr(value, "_fields"):
            return type(value)(*[self._annotate(field, look_up) for field in value])
        if isinstance(value[0], (CallSite, Helper)):
            return tuple(self._annotate(each, look_up) for each in value)
        if not isinstance(value[0], Frame):
            return value
        return tuple(
            look_up(f) if at < 2 or self._is_wanted(f) else f for at, f in enumerate(value)
        )


def _as_written(frame: Frame) -> Frame:
    """Of installed code only the tests count, and of a framework's only those of the rank."""
    text = "".join(_lines(frame.file)[frame.line - 1 : frame.line]).strip()[:_MOST_READ]
    tree = _tree(frame.file) if has_telling_tests(frame) else None
    found = blocks.around(tree, frame.line) if tree else ()
    if is_a_frameworks(frame):
        found = tuple(filter(blocks.tests_the_rank, found))
    elif not is_users(frame):
        found = tuple(block for block in found if block.kind in blocks.TESTS)
    return frame._replace(text=redact.text(text)[:_MOST_SHOWN], blocks=found)


def written(stack: Stack) -> Stack:
    """With its text, however long that takes."""
    return tuple(_as_written(frame) if is_users(frame) else frame for frame in stack)


def has_telling_tests(frame: Frame) -> bool:
    return not is_standard(frame) and "-packages/torch/" not in frame.file


def call_of(name: str, stack: Stack) -> Stack:
    """Where the script has started what another thread now does, if only one line near can have."""
    for is_near in (True, False):
        for frame in filter(is_users, stack):
            tree = _tree(frame.file)
            lines = blocks.calls_of(tree, name, frame.line if is_near else 0) if tree else []
            if tree and len(lines) == 1:
                return (Frame(frame.file, lines[0], blocks.function_at(tree, lines[0])),)
    return ()


@lru_cache(maxsize=16)
def _lines(path: str) -> Lines:
    try:
        # A file that was edited since the launch no longer says what the job runs.
        if not isfile(path) or getmtime(path) > _STARTED + timings.CLOCKS_DIFFER:
            return []
        with tokenize.open(path) as file:
            return file.read(_MOST_BYTES).split("\n")
    except (OSError, SyntaxError, ValueError, LookupError):  # Python itself could not have read it.
        return []


@lru_cache(maxsize=8)
def _tree(path: str) -> ast.AST | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse("\n".join(_lines(path)))
    except (SyntaxError, ValueError, RecursionError):  # It may be written for a newer Python.
        return None

"""The text of the lines on a stack, and what the code around them does."""

from __future__ import annotations

import ast
import functools
import os
import time
import tokenize
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..base import redact, timings
from ..base.loop import Loop
from ..explain import marks, stacks
from ..model import CallSite, Frame, Helper, Stack

T = TypeVar("T")
_MOST_BYTES, _MOST_FRAMES = 2_000_000, 4096
_MOST_READ, _MOST_SHOWN = 2000, 200  # of a line
_STARTED = time.time()


class ScriptText:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self._known: dict[Frame, Frame] = {}
        self._hung_until = 0.0
        self._last: tuple[object, object] = None, None  # Ranks are alike, and seldom change.

    async def added_to(self, value: T) -> T:
        """A stack, or a record that holds some, with their text. As it is, if that is late."""
        try:
            if value != self._last[0]:
                self._last = value, _annotate(value, self._known.__getitem__)
            return cast(T, self._last[1])
        except KeyError:
            if self.loop.now() < self._hung_until:
                return cast(T, _annotate(value, lambda frame: self._known.get(frame, frame)))
        # A hung mount may be the very reason for the stall, so we do not keep trying it.
        self._hung_until = self.loop.now() + timings.HUNG_MOUNT_RESTS
        return await self.loop.within(timings.FILE_ANSWERS, lambda: self._read(value)) or value

    def _read(self, value: T) -> T:
        if len(self._known) > _MOST_FRAMES:
            self._known = {}
        known = self._known
        value = _annotate(value, lambda f: known.get(f) or known.setdefault(f, _with_marks(f)))
        self._hung_until = 0
        return value


def _annotate(value: Any, look_up: Callable[[Frame], Frame]) -> Any:
    if not isinstance(value, tuple) or not value:
        return value
    if hasattr(value, "_fields"):
        return type(value)(*[_annotate(field, look_up) for field in value])
    if isinstance(value[0], (CallSite, Helper)):
        return tuple(_annotate(each, look_up) for each in value)
    if not isinstance(value[0], Frame):
        return value
    # A library's lines matter only where the thread stands.
    return tuple(look_up(f) if at < 2 or stacks.is_users(f) else f for at, f in enumerate(value))


def _with_text(frame: Frame) -> Frame:
    lines = _lines(frame.file)
    is_there = 0 < frame.line <= len(lines)
    text = lines[frame.line - 1].strip()[:_MOST_READ] if is_there else ""
    return frame._replace(text=redact.text(text)[:_MOST_SHOWN]) if is_there else frame


def _with_marks(frame: Frame) -> Frame:
    if not stacks.is_users(frame) or not (tree := _tree(frame.file)):
        return _with_text(frame)
    frame = _with_text(frame)._replace(marks=marks.of_line(tree, frame.line))
    return frame._replace(blocks=marks.blocks_of(tree, frame.line))


def call_of(name: str, stack: Stack) -> Stack:
    """Where the script has started what another thread now does, if only one line near can have."""
    for is_near in (True, False):
        for frame in filter(stacks.is_users, stack):
            tree = _tree(frame.file)
            lines = marks.calls_of(tree, name, frame.line if is_near else 0) if tree else []
            if tree and len(lines) == 1:
                return (Frame(frame.file, lines[0], marks.function_at(tree, lines[0])),)
    return ()


@functools.lru_cache(maxsize=16)
def _lines(path: str) -> list[str]:
    try:
        # A file that was edited since the launch no longer says what the job runs.
        if not os.path.isfile(path) or os.path.getmtime(path) > _STARTED + timings.CLOCKS_DIFFER:
            return []
        with tokenize.open(path) as file:
            return file.read(_MOST_BYTES).split("\n")
    except (OSError, SyntaxError, ValueError, LookupError):  # Python itself could not have read it.
        return []


@functools.lru_cache(maxsize=4)
def _tree(path: str) -> ast.AST | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse("\n".join(_lines(path)))
    except (SyntaxError, ValueError, RecursionError):  # It may be written for a newer Python.
        return None

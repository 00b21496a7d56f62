"""The text of the lines on a stack, and what the code around them does."""

from __future__ import annotations

import functools
import os
import time
from typing import TYPE_CHECKING

from ..base.timeouts import within
from ..judge import stacks
from ..model.evidence import Error, Frame, Stack

if TYPE_CHECKING:
    import ast

_MOST_BYTES = 2_000_000
_STARTED = time.time()
_hung_until = 0.0


def annotate(stack: Stack) -> Stack:
    # A library's lines matter only where the thread stands.
    return tuple(_annotated(f) if at < 2 or stacks.is_users(f) else f for at, f in enumerate(stack))


def annotate_error(error: Error | None) -> Error | None:
    return error and error._replace(stack=annotate(error.stack))


@functools.lru_cache(maxsize=4096)
def _annotated(frame: Frame) -> Frame:
    lines = _lines(frame.file)
    if not 0 < frame.line <= len(lines):
        return frame
    text = lines[frame.line - 1].strip()[:200]
    if not stacks.is_users(frame) or not (tree := _tree(frame.file)):
        return frame._replace(text=text)
    from ..judge import marks

    return frame._replace(text=text, marks=marks.of_line(tree, frame.line))


@functools.lru_cache(maxsize=16)
def _lines(path: str) -> list[str]:
    global _hung_until

    def read() -> list[str]:
        # A file that was edited since the launch no longer says what the job runs.
        if not os.path.isfile(path) or os.path.getmtime(path) > _STARTED + 2:
            return []
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(_MOST_BYTES).split("\n")

    began = time.monotonic()
    lines = within(1, read) if began > _hung_until and "\0" not in path else []
    if time.monotonic() - began >= 1:  # a hung mount may be the very reason for the stall
        _hung_until = began + 60
    return lines or []


@functools.lru_cache(maxsize=4)
def _tree(path: str) -> ast.AST | None:
    import ast
    import warnings

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse("\n".join(_lines(path)))
    except (SyntaxError, ValueError, RecursionError):  # written for a newer Python, perhaps
        return None

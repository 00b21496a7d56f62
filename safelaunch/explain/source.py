"""Hold the text of the job's source files, and add a line's text and context to a stack frame.

The caller reads the files (see run/source_files.py), so nothing here touches the disk. enrich.py
applies `Source.annotate` to every frame before a report is made.
"""

from __future__ import annotations

import ast
import warnings
from collections.abc import Mapping

from ..base import redact
from ..model import Frame, Stack
from ..model.stacks import is_framework_frame, is_stdlib_frame, is_user_frame
from . import blocks

_MOST_READ = 2000  # characters of a line that are searched for secrets
_MOST_SHOWN = 200  # characters of a line that are kept


class Source:
    """Source files that have been read already. A file is parsed when it is first needed."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._lines = {path: text.split("\n") for path, text in texts.items()}
        self._trees: dict[str, ast.AST | None] = {}

    def lines_of(self, path: str) -> list[str]:
        """Return the lines of a file, or [] if it was not read."""
        return self._lines.get(path, [])

    def text_at(self, path: str, line: int) -> str:
        """Return one line, with any secret hidden."""
        text = "".join(self.lines_of(path)[line - 1 : line]).strip()
        return redact.text(text[:_MOST_READ])[:_MOST_SHOWN]

    def tree_of(self, path: str) -> ast.AST | None:
        """Return a file's syntax tree, or None if it was not read or cannot be parsed.

        Parsing fails, for example, if the file is written for a newer Python than safelaunch's.
        """
        if path not in self._trees and path in self._lines:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._trees[path] = ast.parse("\n".join(self._lines[path]))
            except (SyntaxError, ValueError, RecursionError):
                self._trees[path] = None
        return self._trees.get(path)

    def annotate(self, frame: Frame) -> Frame:
        """Return the frame with the text of its line, and the loops, `if`s and handlers around it.

        In installed packages only the `if`s are kept, and in a framework such as Lightning only
        those that test the rank. torch and the standard library are not parsed at all.
        """
        if frame.file not in self._lines:
            return frame
        is_parsed = not is_stdlib_frame(frame) and "-packages/torch/" not in frame.file
        tree = self.tree_of(frame.file) if is_parsed else None
        found = blocks.around(tree, self._lines[frame.file], frame.line) if tree else ()
        if is_framework_frame(frame):
            found = tuple(filter(blocks.tests_the_rank, found))
        elif not is_user_frame(frame):
            found = tuple(block for block in found if block.kind in blocks.TESTS)
        return frame._replace(text=self.text_at(frame.file, frame.line), blocks=found)

    def only_call_of(self, name: str, stack: Stack) -> Stack:
        """Return a one-frame stack for the line that calls `name`, or () if that is ambiguous.

        This finds where the script started something that another thread now does. We look for a
        function of the user's on `stack` that has exactly one such call, and then for a file.
        """
        for is_in_the_same_function in (True, False):
            for frame in filter(is_user_frame, stack):
                tree = self.tree_of(frame.file)
                near = frame.line if is_in_the_same_function else 0
                lines = blocks.calls_of(tree, name, near) if tree else []
                if tree and len(lines) == 1:
                    return (Frame(frame.file, lines[0], blocks.function_at(tree, lines[0])),)
        return ()

"""What the code around a line does. It shapes blame and advice, and never ends a job."""

from __future__ import annotations

import ast
import re

_RANK_TEST = r"rank|is_global_zero|is_main|is_master|master_process|process_index|process_zero"


def of_line(tree: ast.AST, line: int) -> tuple[str, ...]:
    found: set[str] = set()
    for node in _enclosing(tree, line):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            found.clear()  # What surrounds a definition does not surround its calls.
        elif isinstance(node, ast.If) and re.search(_RANK_TEST, ast.unparse(node.test), re.I):
            found.add("guarded")  # Only some ranks come here.
        elif isinstance(node, ast.Try) and any(_holds(part, line) for part in node.finalbody):
            found.add("cleans")
        elif isinstance(node, ast.ExceptHandler) and _gives_up(node):
            found.add("cleans")
    return tuple(sorted(found))


def backward_calls(tree: ast.AST, line: int = 0) -> list[int]:
    """The lines that start a backward pass: in the function around a line, or in the whole file."""
    around = _function(tree, line) or tree
    calls = (each for each in ast.walk(around) if isinstance(each, ast.Call))
    return [call.lineno for call in calls if getattr(call.func, "attr", "").endswith("backward")]


def function_at(tree: ast.AST, line: int) -> str:
    found = _function(tree, line)
    return found.name if found else "<module>"


def _function(tree: ast.AST, line: int) -> ast.FunctionDef | None:
    around = reversed(_enclosing(tree, line))
    return next((each for each in around if isinstance(each, ast.FunctionDef)), None)


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line + 1) <= line <= (getattr(node, "end_lineno", 0) or 0)


def _enclosing(tree: ast.AST, line: int) -> list[ast.AST]:
    """Outermost first."""
    inner = next((node for node in ast.iter_child_nodes(tree) if _holds(node, line)), None)
    return [inner, *_enclosing(inner, line)] if inner else []


def _calls(tree: ast.AST) -> set[str]:
    called = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return {getattr(function, "attr", None) or getattr(function, "id", "") for function in called}


def _gives_up(handler: ast.ExceptHandler) -> bool:
    return isinstance(handler.body[-1], ast.Raise) or bool(_calls(handler) & {"exit", "_exit"})

"""What the code around a line does, as marks for a `Frame`."""

import ast
import re

_RANK_TEST = r"rank|is_global_zero|is_main|is_master|master_process|process_index|process_zero"
_POLLS = ("is_completed", "done", "query")
_HARMLESS = (*_POLLS, "sleep", "all", "any", "print", "sched_yield")
_NETWORK = r"\b(recv\w*|send\w*|read\w*|urlopen|iter_content|requests|download\w*|upload\w*)\b"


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
        elif isinstance(node, (ast.While, ast.For)):
            calls = _calls(node)
            if isinstance(node, ast.While) and calls & {*_POLLS} and calls <= {*_HARMLESS}:
                found.add("polls")  # The loop does nothing but wait for a handle.
                if "is_completed" in calls:
                    found.add("polls a collective")
            if re.search(_NETWORK, " ".join(calls)):
                found.add("talks")
    if _calls(tree) & {"isend", "irecv", "batch_isend_irecv"}:
        found.add("sends")  # A wait() here may be for a message that the recorder cannot see.
    return tuple(sorted(found))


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

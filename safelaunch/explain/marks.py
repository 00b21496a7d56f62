"""What the code around a line does. It shapes blame and advice, and never ends a job."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from ..model import Block

_RANK_TEST = r"rank|is_global_zero|is_main|is_master|master_process|process_index|process_zero"
_DATA = r"batch|loader|data|sample|step|shard|input|image|iter|\bdl\b|_dl\b"
_LOOPS, _DEFS = (ast.For, ast.While), (ast.FunctionDef, ast.AsyncFunctionDef)
_PASS_OVER = (ast.Return, ast.Continue)


def of_line(tree: ast.AST, line: int) -> tuple[str, ...]:
    found: set[str] = set()
    for node in _around(tree, line):
        tests = [each.test for each in (node, *_ways_out(node, line)) if isinstance(each, ast.If)]
        texts = map(ast.unparse, [*tests, *getattr(node, "decorator_list", ())])
        if any(re.search(_RANK_TEST, text, re.I) for text in texts):
            found.add("guarded")  # Only some ranks come here.
        if isinstance(node, ast.Try) and any(_holds(part, line) for part in node.finalbody):
            found.add("cleans")
        elif isinstance(node, ast.ExceptHandler) and _gives_up(node):
            found.add("cleans")
    return tuple(sorted(found))


def blocks_of(tree: ast.AST, line: int) -> tuple[Block, ...]:
    found = []
    for node in _around(tree, line):
        if isinstance(node, _LOOPS):
            found.append(_loop(node))
            found += [Block("break", each.lineno) for each in _own(node, ast.Break)][:1]
        elif isinstance(node, (ast.If, ast.ExceptHandler)):
            found.append(Block("if", node.lineno))
        for way in _ways_out(node, line):
            kind = "continue" if any(_own(way, ast.Continue)) else "return"
            found.append(Block(kind, way.lineno))
    return tuple(found)


def _loop(node: ast.For | ast.While) -> Block:
    heading = (node.target, node.iter) if isinstance(node, ast.For) else (node.test,)
    targets = ast.walk(node.target) if isinstance(node, ast.For) else ()
    names = tuple(each.id for each in targets if isinstance(each, ast.Name))
    is_over_data = any(re.search(_DATA, ast.unparse(each), re.I) for each in heading)
    return Block("loop", node.lineno, names, is_over_data)


def _around(tree: ast.AST, line: int) -> list[ast.AST]:
    """From its function inwards: what surrounds a definition does not surround its calls."""
    nodes = [tree, *_enclosing(tree, line)]
    return nodes[max(at for at, node in enumerate(nodes) if not at or isinstance(node, _DEFS)) :]


def _ways_out(node: ast.AST, line: int) -> list[ast.stmt]:
    """The earlier statements of a body by which a rank may pass over the line."""
    bodies = (getattr(node, name, None) for name in ("body", "orelse"))
    body = next((b for b in bodies if isinstance(b, list) and any(_holds(n, line) for n in b)), [])
    earlier = (each for each in body if each.end_lineno < line)
    return [n for n in earlier if isinstance(n, (ast.If, ast.Try)) and any(_own(n, *_PASS_OVER))]


def _own(node: ast.AST, *kinds: type[ast.stmt]) -> Iterator[ast.stmt]:
    """Those statements inside it, but not in a loop or function of their own."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, kinds):
            yield child
        elif not isinstance(child, (*_LOOPS, *_DEFS)):
            yield from _own(child, *kinds)


def calls_of(tree: ast.AST, name: str, line: int = 0) -> list[int]:
    """The lines that call a method of that name: in the function around a line, or anywhere."""
    around = _function(tree, line) or tree
    calls = (each for each in ast.walk(around) if isinstance(each, ast.Call))
    return [call.lineno for call in calls if ast.unparse(call.func).endswith(name)]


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

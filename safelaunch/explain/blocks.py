"""The loops and tests around a line. They shape blame and advice, and never end a job."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from ..base import redact
from ..base.iterables import first
from ..base.words import shorten
from ..model import Block, Frame, Stack
from ..model.torch_calls import passes

TESTS = ("if", "else", "return", "continue")
# A comparison with -1 or None only asks whether the job is distributed.
_RANK_TEST = (
    r"(?i)rank\b(?![^ ]* (is|[!=]=) (not )?(-1|None))|rank_?(0|zero)|is_global_zero|is_main"
    r"|is_master|master_process|main_process|process_index|process_zero"
)
_DATA = r"(?i)batch|loader|data|sample|step|shard|input|image|iter|\bdl\b|_dl\b"
_LOOPS = (ast.For, ast.While)
_DEFS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LONGEST_HEADING = 200


def around(tree: ast.AST, line: int) -> tuple[Block, ...]:
    return tuple(block for node in _in_its_function(tree, line) for block in _blocks(node, line))


def tests_the_rank(block: Block) -> bool:
    return block.kind in TESTS and bool(re.search(_RANK_TEST, block.text))


def is_guarded(stack: Stack) -> bool:
    """Only some ranks come there."""
    is_decorated = passes(stack, "/rank_zero.py:")
    return is_decorated or any(tests_the_rank(block) for frame in stack for block in frame.blocks)


def is_over_data(loop: Frame) -> bool:
    return bool(re.search(_DATA, loop.text))


def variables_of(loop: Frame) -> list[str]:
    """Those that a `for` loop sets."""
    return re.findall(r"\w+", "".join(re.findall(r"^for (.*?) in ", loop.text)))


def _blocks(node: ast.AST, line: int) -> Iterator[Block]:
    if isinstance(node, _LOOPS):
        yield _block("loop", node)
        yield from [_block("break", each) for each in _own(node, ast.Break)][:1]
    elif isinstance(node, ast.If):
        yield _block("else" if any(_holds(each, line) for each in node.orelse) else "if", node)
    elif isinstance(node, ast.ExceptHandler):
        yield _block("cleanup" if _gives_up(node) else "if", node)
    elif isinstance(node, ast.Try) and any(_holds(each, line) for each in node.finalbody):
        yield _block("cleanup", node)
    elif isinstance(node, _DEFS):
        yield from filter(tests_the_rank, (_block("if", each) for each in node.decorator_list))
    for way in _ways_out(node, line):
        kind = "continue" if any(_own(way, ast.Continue)) else "return"
        yield _block(kind, next(iter(getattr(way, "handlers", ())), way))


def _block(kind: str, node: ast.stmt | ast.expr | ast.ExceptHandler) -> Block:
    heading = redact.text(ast.unparse(node).partition("\n")[0])
    return Block(kind, node.lineno, shorten(heading, _LONGEST_HEADING))


def _in_its_function(tree: ast.AST, line: int) -> list[ast.AST]:
    """From its function inwards: what surrounds a definition does not surround its calls."""
    nodes = [tree, *_enclosing(tree, line)]
    return nodes[max(at for at, node in enumerate(nodes) if not at or isinstance(node, _DEFS)) :]


def _ways_out(node: ast.AST, line: int) -> list[ast.stmt]:
    """The earlier statements of a body by which a rank may pass over the line."""
    bodies = (getattr(node, name, None) for name in ("body", "orelse"))
    body = next((b for b in bodies if isinstance(b, list) and any(_holds(n, line) for n in b)), [])
    tests = (each for each in body if isinstance(each, (ast.If, ast.Try)) and each.lineno < line)
    return [n for n in tests if not _holds(n, line) and any(_own(n, ast.Return, ast.Continue))]


def _own(node: ast.AST, *kinds: type[ast.stmt]) -> Iterator[ast.stmt]:
    """Those statements inside it, but not in a loop or function of their own."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, kinds):
            yield child
        elif not isinstance(child, (*_LOOPS, *_DEFS)):
            yield from _own(child, *kinds)


def calls_of(tree: ast.AST, name: str, line: int = 0) -> list[int]:
    """The lines that call a method of that name: in the function around a line, or anywhere."""
    calls = (n for n in ast.walk(_in_its_function(tree, line)[0]) if isinstance(n, ast.Call))
    return [call.lineno for call in calls if ast.unparse(call.func).endswith(name)]


def function_at(tree: ast.AST, line: int) -> str:
    return getattr(_in_its_function(tree, line)[0], "name", "<module>")


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line + 1) <= line <= (getattr(node, "end_lineno", 0) or 0)


def _enclosing(tree: ast.AST, line: int) -> list[ast.AST]:
    """Outermost first."""
    inner = first(node for node in ast.iter_child_nodes(tree) if _holds(node, line))
    return [inner, *_enclosing(inner, line)] if inner else []


def _gives_up(handler: ast.ExceptHandler) -> bool:
    exits = re.search(r"\b_?exit\(", ast.unparse(handler))
    return isinstance(handler.body[-1], ast.Raise) or bool(exits)

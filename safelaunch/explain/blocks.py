"""Find the loops, `if`s and exception handlers that enclose a line of source code.

Each of those is a `Block`, and its heading is its text up to the body, such as `if rank == 0:`. A
test is an `if` or `else` block, and a rank test is one whose condition appears to depend on the
rank. source.py attaches the blocks to stack frames, so that a report can say that a collective is
inside `if rank == 0:`. The checks on headings are guesses from names, and affect only reports.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from ..base import redact
from ..base.iterables import first
from ..base.words import shorten
from ..model import Block, Frame, Stack
from ..model.torch_calls import has_frame_matching

TESTS = ("if", "else")  # the values of Block.kind that are tests
LOOPS = (ast.For, ast.AsyncFor, ast.While)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# This matches a condition on the rank. It leaves out a comparison of the rank with -1 or None,
# which only asks whether the job is distributed.
_RANK_TEST = (
    r"(?i)rank\b(?![^ ]* (is|[!=]=|>=?) (not )?(-1|None))|rank_?(0|zero)|is_global_zero|is_main"
    r"|is_master|is_primary|master_process|main_process|process_index|process_zero"
)
# This matches the heading of a loop that probably goes over batches of data.
_DATA = r"(?i)batch|loader|data|sample|step|shard|input|image|iter|\bdl\b|_dl\b"
_MOST_READ = 2000  # characters of a heading that are searched for secrets
_LONGEST_HEADING = 200  # characters that are kept


def around(tree: ast.AST, lines: Sequence[str], line: int) -> tuple[Block, ...]:
    """Return the blocks that enclose a line within its function, outermost first."""
    nodes = in_its_function(tree, line)
    return tuple(block for node in nodes for block in _blocks_of(node, lines, line))


def is_a_rank_test(heading: str) -> bool:
    """Return whether a heading appears to depend on the rank, as `if is_main_process:` does."""
    return bool(re.search(_RANK_TEST, heading))


def tests_the_rank(block: Block) -> bool:
    """Return whether a block is an `if` or `else` that appears to depend on the rank."""
    return block.kind in TESTS and is_a_rank_test(block.text)


def is_guarded(stack: Stack) -> bool:
    """Return whether some line of the stack is inside a rank test or under `rank_zero_only`.

    A collective in such a place is probably made by only some ranks, which would explain a hang.
    """
    is_decorated = has_frame_matching(stack, "/rank_zero.py:")
    return is_decorated or any(tests_the_rank(block) for frame in stack for block in frame.blocks)


def is_over_data(loop: Frame) -> bool:
    """Return whether a loop's heading suggests that it goes over batches of data.

    A report advises differently on uneven numbers of batches than on other loops that differ.
    """
    return bool(re.search(_DATA, loop.text))


def variables_of(loop: Frame) -> list[str]:
    """Return the names that a `for` loop sets: `i` and `x` for `for i, x in enumerate(xs):`.

    Their values show which round of the loop a rank is in, so a report compares and prints them.
    """
    return re.findall(r"\w+", "".join(re.findall(r"^for (.*?) in ", loop.text)))


def heading_of(node: ast.stmt | ast.ExceptHandler, lines: Sequence[str]) -> str:
    """Return a statement's text up to its body, on one line and with any secret hidden."""
    # A heading may span several lines. It ends with its condition, or with what a `for` goes over.
    last_part = getattr(node, "test", None) or getattr(node, "iter", None)
    last_line = (last_part and last_part.end_lineno) or node.lineno
    text = " ".join(line.partition("  #")[0].strip() for line in lines[node.lineno - 1 : last_line])
    return shorten(redact.text(text[:_MOST_READ]), _LONGEST_HEADING)


def _blocks_of(node: ast.AST, lines: Sequence[str], line: int) -> Iterator[Block]:
    """Yield the blocks, if any, that an enclosing node forms around `line`.

    A decorator that tests the rank, such as `@rank_zero_only`, counts as an `if`.
    """
    if isinstance(node, LOOPS):
        ways_out = own_statements(node, ast.Break, ast.Continue, ast.Return, ast.Try)
        yield Block("loop", node.lineno, heading_of(node, lines), any(ways_out))
    elif isinstance(node, ast.If) and line > (node.test.end_lineno or 0):
        kind = "else" if any(contains_line(each, line) for each in node.orelse) else "if"
        yield Block(kind, node.lineno, heading_of(node, lines))
    elif isinstance(node, ast.ExceptHandler) and _gives_up(node):
        yield Block("cleanup", node.lineno, heading_of(node, lines))
    elif isinstance(node, ast.Try) and any(contains_line(each, line) for each in node.finalbody):
        yield Block("cleanup", node.lineno, "try:")
    elif isinstance(node, FUNCTIONS):
        decorators = (
            Block("if", d.lineno, lines[d.lineno - 1].strip()) for d in node.decorator_list
        )
        yield from filter(tests_the_rank, decorators)


def in_its_function(tree: ast.AST, line: int) -> list[ast.AST]:
    """Return the nodes around a line, from its function (or the module) inwards."""
    nodes = [tree, *_enclosing(tree, line)]
    starts = [at for at, node in enumerate(nodes) if isinstance(node, FUNCTIONS)]
    return nodes[max(starts, default=0) :]


def own_statements(node: ast.AST, *kinds: type[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements of those kinds in a node, but not in its inner loops or functions."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, kinds):
            yield child
        if not isinstance(child, (*LOOPS, *FUNCTIONS, ast.expr)):
            yield from own_statements(child, *kinds)


def calls_of(tree: ast.AST, name: str, line: int = 0) -> list[int]:
    """Return the lines that call `name` in the function around `line`, or anywhere if it is 0.

    This finds where the script started work that another thread now does, since that thread's stack
    does not show it.
    """
    nodes = ast.walk(in_its_function(tree, line)[0])
    return [
        node.lineno for node in nodes if isinstance(node, ast.Call) and called_name(node) == name
    ]


def called_name(node: ast.AST) -> str:
    """Return the last part of the called name: "exit" for `sys.exit(1)`, "" if not a call."""
    if not isinstance(node, ast.Call):
        return ""
    return str(getattr(node.func, "attr", None) or getattr(node.func, "id", ""))


def function_at(tree: ast.AST, line: int) -> str:
    """Return the name of the function that contains a line, or "<module>".

    This completes a `Frame` for a line that was found in the source, and not on a stack.
    """
    return getattr(in_its_function(tree, line)[0], "name", "<module>")


def contains_line(node: ast.AST, line: int) -> bool:
    """Return whether a line is part of a statement, an exception handler or a `case`."""
    if isinstance(node, (ast.stmt, ast.ExceptHandler)):
        return node.lineno <= line <= (node.end_lineno or 0)
    body = getattr(node, "body", None)  # A `case` has no lines of its own.
    return isinstance(body, list) and any(contains_line(each, line) for each in body)


def _enclosing(tree: ast.AST, line: int) -> list[ast.AST]:
    """Return the statements around a line, outermost first."""
    inner = first(node for node in ast.iter_child_nodes(tree) if contains_line(node, line))
    return [inner, *_enclosing(inner, line)] if inner else []


def _gives_up(handler: ast.ExceptHandler) -> bool:
    """Return whether an exception handler ends by raising, or exits the process."""
    exits = any(called_name(node) in ("exit", "_exit") for node in ast.walk(handler))
    return isinstance(handler.body[-1], ast.Raise) or exits

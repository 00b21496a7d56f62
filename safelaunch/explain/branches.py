"""Find the branches of the user's code that some ranks ran and others did not.

The evidence is each rank's record of the lines that it has ever run. The source code only groups
those lines into blocks. A block counts if other ranks have run its heading and never its body, so
a rank that merely has not got as far is not taken to differ.
"""

from __future__ import annotations

import ast
import os.path
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..base.iterables import grouped
from ..model import Branch, Evidence, Frame, LinesRun, Rank, numbers
from . import blocks
from .source import Source

_MOST_LINES_KEPT = 60  # of one branch
_JUMPS = {ast.Continue: "continue", ast.Break: "break", ast.Return: "return"}
Span = tuple[int, int]  # a first and a last line


class _Alike(NamedTuple):
    """Ranks that have run exactly the same lines."""

    ranks: list[Rank]
    example: Rank  # the one whose record we have
    bits: dict[str, int]  # for each file, a bit for each line that they have run
    first_run_at: dict[tuple[str, int], int]  # by file and line, for the newest lines

    def has_run(self, path: str, span: Span) -> bool:
        first, last = span
        mask = (1 << (last - first + 1)) - 1
        return bool((self.bits.get(path, 0) >> first) & mask)


class _Body(NamedTuple):
    """The statements that run only if a heading lets them."""

    owner: ast.stmt | ast.ExceptHandler
    decided_at: Span  # the test, or the body of the `try`
    statements: Sequence[ast.stmt]
    is_else: bool = False

    @property
    def span(self) -> Span:
        return _span_of(self.statements)


def files_that_differ(evidence: Evidence) -> set[str]:
    """Return the files that several ranks have run, but not all in the same lines."""
    groups = _groups_in(evidence)
    paths = {path for group in groups for path in group.bits}
    return {p for p in paths if len({group.bits[p] for group in groups if p in group.bits}) > 1}


def find(evidence: Evidence, source: Source) -> Iterator[Branch]:
    groups = _groups_in(evidence)
    is_exclusive = sum(len(group.ranks) for group in groups) == len(evidence.ranks)
    for path in sorted(files_that_differ(evidence)):
        if not (tree := source.tree_of(path)):
            continue
        for body in _bodies_in(tree):
            takers = [group for group in groups if group.has_run(path, body.span)]
            others = _ranks_that_declined(body, path, groups) if takers else []
            if others:
                branch = _as_branch(body, path, takers, source, tree)
                yield branch._replace(others=numbers(others), is_exclusive=is_exclusive)


def _groups_in(evidence: Evidence) -> list[_Alike]:
    groups = []
    known = (rank for rank in evidence.ranks if rank.details.lines_digest)
    for ranks in grouped(known, lambda rank: rank.details.lines_digest).values():
        with_record = [rank for rank in ranks if rank.details.lines]
        # The times of a rank's lines can be set only beside its own calls.
        with_record.sort(key=lambda rank: not _call_times(rank))
        if with_record and (lines := with_record[0].details.lines):
            groups.append(_Alike(ranks, with_record[0], *_decode(lines)))
    return groups


def _decode(lines: LinesRun) -> tuple[dict[str, int], dict[tuple[str, int], int]]:
    bits = {path: int(text, 16) for path, text in lines.files}
    times = {(lines.files[file][0], line): time for file, line, time in lines.newest}
    return bits, times


def _call_times(rank: Rank) -> tuple[int, ...]:
    inspection = rank.details.inspection
    return inspection.history.times if inspection else ()


def _span_of(nodes: Sequence[ast.stmt | ast.expr]) -> Span:
    return nodes[0].lineno, nodes[-1].end_lineno or nodes[-1].lineno


def _bodies_in(tree: ast.AST) -> Iterator[_Body]:
    for node in ast.walk(tree):
        if isinstance(node, (ast.If, *blocks.LOOPS)):
            test = node.test if isinstance(node, (ast.If, ast.While)) else node.iter
            heading = node.lineno, _span_of([test])[1]
            yield _Body(node, heading, node.body)
            is_elif = len(node.orelse) == 1 and node.orelse[0].col_offset == node.col_offset
            if node.orelse and not is_elif:
                yield _Body(node, heading, node.orelse, is_else=True)
        elif isinstance(node, ast.Try):
            for handler in node.handlers:
                yield _Body(handler, _span_of(node.body), handler.body)


def _ranks_that_declined(body: _Body, path: str, groups: list[_Alike]) -> list[Rank]:
    """Return the ranks that have been through the heading, and have never run the body."""
    passers = [
        g for g in groups if g.has_run(path, body.decided_at) and not g.has_run(path, body.span)
    ]
    ranks = [rank for group in passers for rank in group.ranks]
    if isinstance(body.owner, ast.ExceptHandler):
        return ranks
    first, last = body.decided_at
    deciding = {
        id(stack): any(os.path.normpath(f.file) == path and first <= f.line <= last for f in stack)
        for stack in {id(rank.stack): rank.stack for rank in ranks}.values()
    }
    return [rank for rank in ranks if not deciding[id(rank.stack)]]


def _as_branch(
    body: _Body, path: str, takers: list[_Alike], source: Source, tree: ast.AST
) -> Branch:
    group = takers[0]
    first, last = body.span
    function = blocks.function_at(tree, first)
    run = [line for line in range(first, last + 1) if group.has_run(path, (line, line))]
    heading = Frame(path, body.owner.lineno, function)
    jump, jump_line, jumps_past = _jump_in(body, path, group, tree)
    first_run_at = group.first_run_at.get((path, jump_line or run[0]), 0)
    skipped = source.lines_of(path)[max(jumps_past[0] - 1, 0) : jumps_past[1]]
    return Branch(
        ranks=numbers(rank for each in takers for rank in each.ranks),
        others=(),
        heading=heading,
        test=blocks.heading_of(body.owner, source.lines_of(path)).rstrip(":"),
        lines=tuple(Frame(path, line, function) for line in run[:_MOST_LINES_KEPT]),
        shown=Frame(path, jump_line or run[0], function),
        span=body.span,
        is_else=body.is_else,
        jump=jump,
        jumps_past=jumps_past,
        jumps_past_backward=any("backward(" in line.partition("#")[0] for line in skipped),
        first_run_at=first_run_at,
        calls_ago=_calls_since(first_run_at, group.example),
    )


def _jump_in(body: _Body, path: str, group: _Alike, tree: ast.AST) -> tuple[str, int, Span]:
    """Return the kind and line of a jump that has run in the body, and the lines that it skips."""
    around = blocks.in_its_function(tree, body.span[0])
    loops = [node for node in around if isinstance(node, blocks.LOOPS)]
    function_ends = _span_of(getattr(around[0], "body", body.statements))[1]
    holder = ast.Module(list(body.statements), [])
    for statement in blocks.own_statements(holder, *_JUMPS, ast.Expr):
        is_an_exit = blocks.called_name(getattr(statement, "value", holder)) in ("exit", "_exit")
        kind = _JUMPS.get(type(statement), "exit" if is_an_exit else "")
        line = statement.lineno
        if not kind or not group.has_run(path, _span_of([statement])):
            continue
        # A handler has also skipped the rest of its `try`.
        start = body.decided_at[0] if isinstance(body.owner, ast.ExceptHandler) else line
        if kind == "continue" and loops:
            return kind, line, (start, _span_of(loops[-1].body)[1])
        if kind == "break" and loops:
            return kind, line, _span_of([loops[-1]])
        return kind, line, (loops[0].lineno if loops else start, function_ends)
    if isinstance(body.owner, ast.ExceptHandler):
        return "except", 0, body.decided_at
    return "", 0, (0, 0)


def _calls_since(time: int, rank: Rank) -> int | None:
    """Return how many collectives the rank has issued since then, if its history tells."""
    times = _call_times(rank)
    if not time or not times or time < times[0]:
        return None
    return len(times) - bisect_right(times, time)

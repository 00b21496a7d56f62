"""Find the branches of the user's code that some ranks ran and others did not.

A branch is the body of an `if`, `else`, loop or `except`, and its heading is the code that decides
whether the body runs. The probe, safelaunch's code inside each rank, records which lines the rank
has ever run. The source code is used only to group those lines into branches.

A branch counts only if other ranks have run its heading and never its body. So a rank that simply
has not got that far yet is not taken to differ. enrich.py calls `find`, and branch_blame.py then
picks the branches that matter.

An inspection is the detailed reading of a rank (its variables, threads and past calls) that is made
only for a report.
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


class _RankGroup(NamedTuple):
    """Ranks that have run exactly the same lines."""

    ranks: list[Rank]
    example: Rank  # the rank among them whose record of lines we have
    bits: dict[str, int]  # for each file, a bit for each line that they have run
    first_run_at: dict[tuple[str, int], int]  # in µs, by file and line; only for the newest lines

    def has_run(self, path: str, span: Span) -> bool:
        """Return whether these ranks have run any line in the span."""
        first, last = span
        mask = (1 << (last - first + 1)) - 1
        return bool((self.bits.get(path, 0) >> first) & mask)


class _Body(NamedTuple):
    """A branch as it appears in the syntax tree: statements that run only under some condition."""

    owner: ast.stmt | ast.ExceptHandler  # the `if`, loop or handler that they belong to
    decided_at: Span  # the lines of the heading or, for a handler, of the body of the `try`
    statements: Sequence[ast.stmt]
    is_else: bool = False

    @property
    def span(self) -> Span:
        return _span_of(self.statements)


def files_that_differ(evidence: Evidence) -> set[str]:
    """Return the files that several ranks have run, but not all in the same lines."""
    variants: dict[str, set[int]] = {}
    for group in _groups_in(evidence):
        for path, bits in group.bits.items():
            variants.setdefault(path, set()).add(bits)
    return {path for path in variants if len(variants[path]) > 1}


def find(evidence: Evidence, source: Source) -> Iterator[Branch]:
    """Yield every branch that some ranks ran, and that others reached but never ran."""
    groups = _groups_in(evidence)
    is_exclusive = sum(len(group.ranks) for group in groups) == len(evidence.ranks)
    for path in sorted(files_that_differ(evidence)):
        if not (tree := source.tree_of(path)):
            continue
        for body in _bodies_in(tree):
            takers = [group for group in groups if group.has_run(path, body.span)]
            others = _ranks_that_skipped(body, path, groups) if takers else []
            if others:
                branch = _as_branch(body, path, takers, source, tree)
                yield branch._replace(others=numbers(others), is_exclusive=is_exclusive)


def _groups_in(evidence: Evidence) -> list[_RankGroup]:
    """Group the ranks by the digest of the lines that they have run.

    A group is left out if none of its ranks has sent its full record of lines.
    """
    groups = []
    known = (rank for rank in evidence.ranks if rank.details.lines_digest)
    for ranks in grouped(known, lambda rank: rank.details.lines_digest).values():
        with_record = [rank for rank in ranks if rank.details.lines]
        # Prefer a rank whose call history we have too, since the times of a rank's lines can be
        # compared only with the times of its own calls.
        with_record.sort(key=lambda rank: not _call_times(rank))
        if with_record and (lines := with_record[0].details.lines):
            groups.append(_RankGroup(ranks, with_record[0], *_decode(lines)))
    return groups


def _decode(lines: LinesRun) -> tuple[dict[str, int], dict[tuple[str, int], int]]:
    """Return a record of lines as the `bits` and `first_run_at` of a `_RankGroup`."""
    bits = {path: int(text, 16) for path, text in lines.files}
    times = {(lines.files[file][0], line): time for file, line, time in lines.newest}
    return bits, times


def _call_times(rank: Rank) -> tuple[int, ...]:
    """Return the times, in µs, of the rank's past collectives. Empty if they were not read."""
    inspection = rank.details.inspection
    return inspection.history.times if inspection else ()


def _span_of(nodes: Sequence[ast.stmt | ast.expr]) -> Span:
    return nodes[0].lineno, nodes[-1].end_lineno or nodes[-1].lineno


def _bodies_in(tree: ast.AST) -> Iterator[_Body]:
    """Yield every branch in a file. An `elif` counts as an `if` of its own, not as an `else`."""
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


def _ranks_that_skipped(body: _Body, path: str, groups: list[_RankGroup]) -> list[Rank]:
    """Return the ranks that have been through a branch's heading, and have never run its body."""
    ranks = []
    for group in groups:
        if group.has_run(path, body.decided_at) and not group.has_run(path, body.span):
            ranks += group.ranks
    if isinstance(body.owner, ast.ExceptHandler):
        return ranks
    # A rank that is still evaluating the heading may yet enter the body. Many ranks share one stack
    # object, so each is searched only once.
    first, last = body.decided_at
    stacks = {id(rank.stack): rank.stack for rank in ranks}
    is_in_heading = {
        key: any(os.path.normpath(f.file) == path and first <= f.line <= last for f in stack)
        for key, stack in stacks.items()
    }
    return [rank for rank in ranks if not is_in_heading[id(rank.stack)]]


def _as_branch(
    body: _Body, path: str, takers: list[_RankGroup], source: Source, tree: ast.AST
) -> Branch:
    """Describe a branch that the groups in `takers` ran. The caller fills in `others`."""
    group = takers[0]
    first, last = body.span
    function = blocks.function_at(tree, first)
    run = [line for line in range(first, last + 1) if group.has_run(path, (line, line))]
    heading = Frame(path, body.owner.lineno, function)
    jump, jump_line, jumps_past = _jump_in(body, path, group, tree)
    first_run_at = group.first_run_at.get((path, jump_line or run[0]), 0)
    first_skipped, last_skipped = jumps_past
    skipped = source.lines_of(path)[max(first_skipped - 1, 0) : last_skipped]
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


def _jump_in(body: _Body, path: str, group: _RankGroup, tree: ast.AST) -> tuple[str, int, Span]:
    """Return the kind and line of a jump that the group ran in a branch, and the lines it skips.

    `continue` skips the rest of the loop's body, and `break` skips the whole loop. `return` and
    exit() skip the rest of the function, along with any loop that they are in. A handler without a
    jump has the kind "except", and skips the body of its `try`. Otherwise the kind is "".
    """
    around = blocks.in_its_function(tree, body.span[0])
    loops = [node for node in around if isinstance(node, blocks.LOOPS)]
    _, function_end = _span_of(getattr(around[0], "body", body.statements))
    is_handler = isinstance(body.owner, ast.ExceptHandler)
    as_one_node = ast.Module(list(body.statements), [])
    for statement in blocks.own_statements(as_one_node, *_JUMPS, ast.Expr):
        kind = _kind_of_jump(statement)
        if not kind or not group.has_run(path, _span_of([statement])):
            continue
        line = statement.lineno
        # A rank in a handler has also skipped the rest of the `try`.
        start = body.decided_at[0] if is_handler else line
        if kind == "continue" and loops:
            return kind, line, (start, _span_of(loops[-1].body)[1])
        if kind == "break" and loops:
            return kind, line, _span_of([loops[-1]])
        return kind, line, (loops[0].lineno if loops else start, function_end)
    if is_handler:
        return "except", 0, body.decided_at
    return "", 0, (0, 0)


def _kind_of_jump(statement: ast.stmt) -> str:
    """Return "continue", "break", "return" or "exit", or "" for any other statement."""
    if isinstance(statement, ast.Expr) and blocks.called_name(statement.value) in ("exit", "_exit"):
        return "exit"
    return _JUMPS.get(type(statement), "")


def _calls_since(time: int, rank: Rank) -> int | None:
    """Return how many collectives a rank has issued since `time`, or None if that is unknown."""
    times = _call_times(rank)
    if not time or not times or time < times[0]:
        return None
    return len(times) - bisect_right(times, time)

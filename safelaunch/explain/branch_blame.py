"""Choose, among the branches that only some ranks ran, those that explain a hang or a crash.

A branch is the body of an `if`, `else`, loop or `except`. branches.py finds those that some ranks
ran (`Branch.ranks`) and others reached but never ran (`Branch.others`). Most are harmless, such as
logging on rank 0. A branch explains a hang in two cases:

    if loss.isnan():
        continue             # It jumps past a collective, here the one in backward().
    loss.backward()

    if rank == 0:
        dist.all_reduce(x)   # It makes a collective that the other ranks do not make.

The ranks that took such a branch are to blame, wherever the others are waiting by now. If they are
the majority, the ranks that did not take it are blamed. find_parting.py calls `refine`.

An inspection is the detailed reading of a rank (its variables, threads and past calls) that is made
only for a report.
"""

from __future__ import annotations

import os.path
import re
from collections.abc import Iterable, Iterator

from ..model import Branch, Evidence, Frame, PartingKind, Relevance, Stack, Verdict
from ..model.stacks import is_user_frame
from . import parting_kinds
from .blocks import is_a_rank_test

_MOST_SHOWN = 3  # branches in the report of a crash
_MOST_UNEXPLAINED = 2  # branches in the report of a hang that none of them explains
# Words that are too common in loop headings to connect a branch with a particular loop.
_LOOP_WORDS = {"for", "in", "while", "not", "range", "enumerate", "self", "args", "epoch", "step"}
# This matches a line that only prints, logs or writes output, or that continues such a call.
# Lightning's `log(..., sync_dist=True)` is left out, because it makes a collective.
_OUTPUT_LINE = (
    r"(?!.*sync_dist)(pass$|[)\]}'\"]|f['\"]|(\w+\.)*(print|_?log\w*|info|debug|warning|write|flush"
    r"|add_scalars?|set_postfix|set_description|makedirs|mkdir|dump)\()"
)


def refine(verdict: Verdict, evidence: Evidence) -> Verdict:
    """Return the verdict with its relevant branches, and the culprits and line that they show."""
    if not evidence.branches:
        return verdict
    if verdict.cause in ("collective-mismatch", "rank-left"):
        return _refine_mismatch(verdict, evidence)
    if verdict.cause in ("rank-crashed", "stuck-exiting") and verdict.subjects[0].error:
        return verdict._replace(branches=_branches_of_crash(verdict, evidence)[:_MOST_SHOWN])
    if not verdict.subjects:
        return verdict._replace(branches=())
    rank = verdict.subjects[0]
    return verdict._replace(branches=tuple(_leading_to(rank.stack, rank.number, evidence)[:1]))


def is_on_own_branch(stack: Stack, rank: int, other_rank: int, evidence: Evidence) -> bool:
    """Return whether a rank's stack is inside a branch that the other rank reached but skipped.

    If so, a collective on that stack is probably one that the other rank does not make. This helps
    to tell which of two groups of ranks has diverged.
    """
    return any(other_rank in branch.others for branch in _leading_to(stack, rank, evidence))


def _refine_mismatch(verdict: Verdict, evidence: Evidence) -> Verdict:
    """Return the verdict with the branch that made the ranks' collectives differ, if one did."""
    call_lines = set(_lines_that_communicate(evidence))
    skips = [
        branch._replace(relevance=Relevance.SKIPS_A_CALL)
        for branch in evidence.branches
        if _skips_a_call(branch, call_lines)
    ]
    causes = sorted([*skips, *_with_the_odd_call(verdict, evidence)], key=_age_order)
    if not causes:
        return _with_unexplained(verdict, evidence)
    # Take the earliest branch, since whatever its ranks did afterwards is a consequence of it. A
    # rival is a branch that entirely different ranks took, such as the `else` of the same `if`.
    earliest = causes[0]
    rivals = [each for each in causes if not set(each.ranks) & set(earliest.ranks)]
    if earliest.relevance is Relevance.SKIPS_A_CALL:
        rivals = [each for each in rivals if each.relevance is Relevance.SKIPS_A_CALL]
    shown = sorted([earliest, *rivals[:1]], key=lambda branch: len(branch.ranks))
    cause = shown[0]
    is_a_tie = len(shown) > 1 and len(shown[1].ranks) == len(cause.ranks)
    culprits = cause.ranks if len(cause.ranks) <= len(cause.others) else cause.others
    return verdict._replace(
        branches=tuple(shown),
        culprits=verdict.culprits if is_a_tie else culprits,
        where=cause.shown if cause.relevance is Relevance.SKIPS_A_CALL else verdict.where,
    )


def _age_order(branch: Branch) -> tuple[int, bool]:
    """Return a sort key that puts earlier branches first and, among equals, those that skip."""
    return branch.first_run_at, branch.relevance is not Relevance.SKIPS_A_CALL


def _lines_that_communicate(evidence: Evidence) -> Iterator[tuple[str, int]]:
    """Yield each (file, line) of the user's that leads to a current or past collective."""
    # Ranks that do the same share one condition object, so visit each only once.
    conditions = {id(rank.condition): rank.condition for rank in evidence.ranks}
    for condition in conditions.values():
        # `issued_at` is where the rank issued its pending collective, if its stack lacks that.
        stacks = [condition.details.issued_at]
        if condition.inside:
            stacks.append(condition.stack)
        if condition.error:  # The rank lost its peer in a collective, or gloo aborted it there.
            stacks.append(condition.error.stack)
        if inspection := condition.details.inspection:
            stacks += [site.stack for site in inspection.history.sites]
        for stack in stacks:
            for frame in filter(is_user_frame, stack):
                yield os.path.normpath(frame.file), frame.line


def _skips_a_call(branch: Branch, call_lines: set[tuple[str, int]]) -> bool:
    """Return whether a branch jumps past backward(), or past a line that makes a collective."""
    lines = [line for file, line in call_lines if file == branch.heading.file]
    if not branch.jump or any(branch.span[0] <= line <= branch.span[1] for line in lines):
        return False  # If the branch makes a collective of its own, its jump may be intended.
    first, last = branch.jumps_past
    return branch.jumps_past_backward or any(first <= line <= last for line in lines)


def _with_the_odd_call(verdict: Verdict, evidence: Evidence) -> Iterator[Branch]:
    """Yield the outermost branch in which each side makes its first call that the other lacks.

    If the verdict has no parting (see find_parting.py), use the call of the first waiting rank.
    """
    parting = verdict.parting
    if parting:
        calls = [(side.site.stack, side.ranks[0]) for side in (parting.first, parting.second)]
    else:
        waiting = [rank for rank in evidence.ranks if rank.number in verdict.waiting]
        calls = [(parting_kinds.call_stack(waiting[0]), waiting[0].number)] if waiting else []
    # Ranks that have left a loop sooner are simply the first to reach the branches after it. In
    # that case only a test of the rank is evidence of a different path.
    is_only_ahead = parting and parting.way is PartingKind.GOES_ON
    for stack, number in calls:
        branches = _leading_to(stack, number, evidence)
        if branches and (not is_only_ahead or is_a_rank_test(branches[0].test)):
            yield branches[0]._replace(relevance=Relevance.LEADS_TO_THE_CALL)


def _leading_to(stack: Stack, rank: int, evidence: Evidence) -> list[Branch]:
    """Return the branches that the rank ran and that contain a line of its stack.

    The outermost come first. Each has that line as the one to show.
    """
    found = []
    for frame in filter(is_user_frame, reversed(stack)):
        path = os.path.normpath(frame.file)
        for branch in evidence.branches:
            first, last = branch.span
            if branch.heading.file == path and first <= frame.line <= last and rank in branch.ranks:
                found.append(branch._replace(shown=frame))
    return found


def _with_unexplained(verdict: Verdict, evidence: Evidence) -> Verdict:
    """Return the verdict with the newest branches that jump, or that set one side apart.

    This is for a mismatch that no branch explains. The branches are shown only as facts, and do not
    change who is blamed.
    """
    sides = [set(side.ranks) for side in verdict.sides] + [set(verdict.culprits)]
    candidates = [
        branch
        for branch in evidence.branches
        if (set(branch.ranks) in sides or set(branch.others) in sides or branch.jump)
        and not _only_writes_output(branch)
        and not _is_finished_side_task(branch, evidence)
    ]
    # If the sides differ in how long a loop ran, show only branches that can affect that loop.
    loops = [heading for heading, _ in parting_kinds.loops_still_open(verdict, evidence)]
    if verdict.parting and verdict.parting.way is PartingKind.GOES_ON:
        loops += verdict.parting.loop
    if loops:
        candidates = _affecting_loops(candidates, loops)
    candidates.sort(key=lambda branch: (bool(branch.jump), branch.first_run_at), reverse=True)
    return verdict._replace(branches=tuple(candidates[:_MOST_UNEXPLAINED]))


def _affecting_loops(branches: list[Branch], loops: list[Frame]) -> list[Branch]:
    """Return the branches that jump in a loop's function, or that mention what it goes over."""
    looped_over = " ".join(re.sub(r"^for .*? in ", "", loop.text) for loop in loops)
    names = set(re.findall(r"\w+", looped_over)) - _LOOP_WORDS
    functions = {loop.function for loop in loops}
    return [
        branch
        for branch in branches
        if (branch.jump and branch.heading.function in functions)
        or _line_that_names(names, branch.lines)
    ]


def _is_finished_side_task(branch: Branch, evidence: Evidence) -> bool:
    """Return whether a branch is one rank's routine task, such as saving, and is over.

    That is a branch under a rank test that does not jump or set an attribute, in a function that is
    no longer on any rank's stack.
    """
    sets_an_attribute = any(re.match(r"\w+\.[\w.]+ \S?= ", line.text) for line in branch.lines)
    if branch.jump or sets_an_attribute or not is_a_rank_test(branch.test):
        return False
    stacks = {id(rank.condition): parting_kinds.call_stack(rank) for rank in evidence.ranks}
    running = {
        (os.path.normpath(frame.file), frame.function)
        for stack in stacks.values()
        for frame in stack
    }
    return (branch.heading.file, branch.heading.function) not in running


def _only_writes_output(branch: Branch) -> bool:
    """Return whether a branch only prints or logs, or is just `if rank != 0: return`.

    Such a branch is not worth showing. An `except` block always is, even if it only logs, because
    the exception has skipped the rest of its `try` block.
    """
    texts = [line.text for line in branch.lines]
    if texts == ["return"] and is_a_rank_test(branch.test):
        return True
    return branch.jump != "except" and all(re.match(_OUTPUT_LINE, text) for text in texts)


def _branches_of_crash(verdict: Verdict, evidence: Evidence) -> tuple[Branch, ...]:
    """Return the branches that may explain the error of the verdict's first rank.

    Those are the branches that it skipped and that mention a name which its error quotes (as
    `KeyError: 'lr'` does), and the branch in which it raised. Failing both, see `_nearby`.
    """
    rank = verdict.subjects[0]
    error = rank.error
    assert error
    quoted = set(re.findall(r"['\"](\w[\w./-]{2,})['\"]", error.text)) - {"NoneType"}
    found = []
    for branch in evidence.branches:
        if rank.number in branch.others and (line := _line_that_names(quoted, branch.lines)):
            found.append(branch._replace(shown=line, relevance=Relevance.NAMED_BY_THE_ERROR))
    if enclosing := _leading_to(error.stack, rank.number, evidence):
        found.append(enclosing[0]._replace(relevance=Relevance.LEADS_TO_THE_ERROR))
    return tuple(found or _nearby(error.stack, evidence))


def _line_that_names(names: set[str], lines: Iterable[Frame]) -> Frame | None:
    """Return the first line that contains any of the names as a whole word."""
    for line in lines:
        if any(re.search(rf"\b{re.escape(name)}\b", line.text) for name in names):
            return line
    return None


def _nearby(stack: Stack, evidence: Evidence) -> list[Branch]:
    """Return the newest branch that sets the crashed ranks apart, in a function of the stack."""
    functions = {(os.path.normpath(frame.file), frame.function) for frame in stack}
    crashed_alike = {r.number for r in evidence.ranks if r.error and r.error.stack == stack}
    found = [
        branch
        for branch in evidence.branches
        if (branch.heading.file, branch.heading.function) in functions
        and crashed_alike in (set(branch.ranks), set(branch.others))
        and not _only_writes_output(branch)
    ]
    return sorted(found, key=lambda branch: branch.first_run_at)[-1:]

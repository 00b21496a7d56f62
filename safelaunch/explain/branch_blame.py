"""Choose, among the branches that only some ranks ran, those that bear on a fault.

Most such branches are harmless, as rank 0's logging is. A branch explains a hang if it jumps past a
collective, or if the call that the other ranks lack is made in it. The ranks that took such a
branch are to blame, wherever the others wait by now.
"""

from __future__ import annotations

import os.path
import re
from collections.abc import Iterable, Iterator

from ..model import Branch, Evidence, Frame, PartingKind, Relevance, Stack, Verdict
from ..model.stacks import is_user_frame
from . import parting_kinds
from .blocks import is_a_rank_test

_MOST_SHOWN = 3
_MOST_UNEXPLAINED = 2
_LOOP_WORDS = {"for", "in", "while", "not", "range", "enumerate", "self", "args", "epoch", "step"}
_ONLY_REPORTS = (
    r"(?!.*sync_dist)(pass$|[)\]}'\"]|f['\"]|(\w+\.)*(print|_?log\w*|info|debug|warning|write|flush"
    r"|add_scalars?|set_postfix|set_description|makedirs|mkdir|dump)\()"
)


def refine(verdict: Verdict, evidence: Evidence) -> Verdict:
    """Return the verdict with its branches, and with the culprits and line that those show."""
    if not evidence.branches:
        return verdict
    if verdict.cause in ("collective-mismatch", "rank-left"):
        return _of_a_mismatch(verdict, evidence)
    if verdict.cause in ("rank-crashed", "stuck-exiting") and verdict.subjects[0].error:
        return verdict._replace(branches=_of_a_crash(verdict, evidence)[:_MOST_SHOWN])
    own = (_leading_to(rank.stack, rank.number, evidence) for rank in verdict.subjects[:1])
    return verdict._replace(branches=tuple(next(own, []))[:1])


def is_on_own_branch(stack: Stack, rank: int, other_rank: int, evidence: Evidence) -> bool:
    """Return whether a rank's stack passes through a branch that the other rank has declined."""
    return any(other_rank in branch.others for branch in _leading_to(stack, rank, evidence))


def _of_a_mismatch(verdict: Verdict, evidence: Evidence) -> Verdict:
    call_lines = set(_lines_that_communicate(evidence))
    skips = [
        branch._replace(relevance=Relevance.SKIPS_A_CALL)
        for branch in evidence.branches
        if _skips_a_call(branch, call_lines)
    ]
    causes = sorted([*skips, *_with_the_odd_call(verdict, evidence)], key=_age_order)
    if not causes:
        return _with_unexplained(verdict, evidence)
    # What a rank did after it had gone astray is a consequence.
    cause = causes[0]
    rivals = [each for each in causes if not set(each.ranks) & set(cause.ranks)]
    if cause.relevance is Relevance.SKIPS_A_CALL:
        rivals = [each for each in rivals if each.relevance is Relevance.SKIPS_A_CALL]
    shown = sorted([cause, *rivals[:1]], key=lambda branch: len(branch.ranks))
    cause = shown[0]
    is_a_tie = len(shown) > 1 and len(shown[1].ranks) == len(cause.ranks)
    culprits = cause.ranks if len(cause.ranks) <= len(cause.others) else cause.others
    return verdict._replace(
        branches=tuple(shown),
        culprits=verdict.culprits if is_a_tie else culprits,
        where=cause.shown if cause.relevance is Relevance.SKIPS_A_CALL else verdict.where,
    )


def _age_order(branch: Branch) -> tuple[int, bool]:
    return branch.first_run_at, branch.relevance is not Relevance.SKIPS_A_CALL


def _lines_that_communicate(evidence: Evidence) -> Iterator[tuple[str, int]]:
    """Yield the user's lines that lead to a collective, on any rank, now or in its history."""
    for condition in {id(rank.condition): rank.condition for rank in evidence.ranks}.values():
        stacks = [condition.details.issued_at, condition.stack if condition.inside else ()]
        if condition.error:  # It has lost its peer, or gloo has aborted it.
            stacks.append(condition.error.stack)
        if condition.details.inspection:
            stacks += [site.stack for site in condition.details.inspection.history.sites]
        yield from (
            (os.path.normpath(f.file), f.line)
            for stack in stacks
            for f in stack
            if is_user_frame(f)
        )


def _skips_a_call(branch: Branch, call_lines: set[tuple[str, int]]) -> bool:
    lines = [line for file, line in call_lines if file == branch.heading.file]
    if not branch.jump or any(branch.span[0] <= line <= branch.span[1] for line in lines):
        return False  # A branch that makes a call of its own may well be meant to.
    first, last = branch.jumps_past
    return branch.jumps_past_backward or any(first <= line <= last for line in lines)


def _with_the_odd_call(verdict: Verdict, evidence: Evidence) -> Iterator[Branch]:
    """Yield the branch in which each side makes its first call after the parting."""
    parting = verdict.parting
    if parting:
        calls = [(side.site.stack, side.ranks[0]) for side in (parting.first, parting.second)]
    else:
        waiting = [rank for rank in evidence.ranks if rank.number in verdict.waiting]
        calls = [(parting_kinds.call_stack(rank), rank.number) for rank in waiting[:1]]
    for stack, number in calls:
        for branch in _leading_to(stack, number, evidence)[:1]:
            # Ranks that have left a loop sooner come first to whatever follows it.
            is_only_ahead = parting and parting.way is PartingKind.GOES_ON
            if not is_only_ahead or is_a_rank_test(branch.test):
                yield branch._replace(relevance=Relevance.LEADS_TO_THE_CALL)


def _leading_to(stack: Stack, rank: int, evidence: Evidence) -> list[Branch]:
    """Return the rank's branches that hold a line of the stack, outermost first."""
    found = []
    for frame in filter(is_user_frame, reversed(stack)):
        path = os.path.normpath(frame.file)
        for branch in evidence.branches:
            holds_it = (
                branch.heading.file == path and branch.span[0] <= frame.line <= branch.span[1]
            )
            if holds_it and rank in branch.ranks:
                found.append(branch._replace(shown=frame))
    return found


def _with_unexplained(verdict: Verdict, evidence: Evidence) -> Verdict:
    """Add the newest branches that set one side apart. They are facts, and blame nobody."""
    sides = [set(side.ranks) for side in verdict.sides] + [set(verdict.culprits)]
    telling = [
        branch
        for branch in evidence.branches
        if (set(branch.ranks) in sides or set(branch.others) in sides or branch.jump)
        and not _only_reports(branch)
        and not _is_a_finished_chore(branch, evidence)
    ]
    # Where the sides differ in how long a loop ran, only what can bear on that loop is shown.
    loops = [heading for heading, _ in parting_kinds.loops_still_open(verdict, evidence)]
    if verdict.parting and verdict.parting.way is PartingKind.GOES_ON:
        loops += verdict.parting.loop
    if loops:
        looped_over = " ".join(re.sub(r"^for .*? in ", "", loop.text) for loop in loops)
        names = set(re.findall(r"\w+", looped_over)) - _LOOP_WORDS
        functions = {loop.function for loop in loops}
        telling = [
            each
            for each in telling
            if (each.jump and each.heading.function in functions)
            or _line_that_names(names, each.lines)
        ]
    telling.sort(key=lambda branch: (bool(branch.jump), branch.first_run_at), reverse=True)
    return verdict._replace(branches=tuple(telling[:_MOST_UNEXPLAINED]))


def _is_a_finished_chore(branch: Branch, evidence: Evidence) -> bool:
    """Return whether a branch for one rank, such as saving, is over and has set no attribute."""
    sets_an_attribute = any(re.match(r"\w+\.[\w.]+ \S?= ", line.text) for line in branch.lines)
    if branch.jump or sets_an_attribute or not is_a_rank_test(branch.test):
        return False
    stacks = {
        id(rank.condition): parting_kinds.call_stack(rank) for rank in evidence.ranks
    }.values()
    running = {
        (os.path.normpath(frame.file), frame.function) for stack in stacks for frame in stack
    }
    return (branch.heading.file, branch.heading.function) not in running


def _only_reports(branch: Branch) -> bool:
    """Return whether a branch only prints or logs, or is how other ranks leave such a function."""
    texts = [line.text for line in branch.lines]
    if texts == ["return"] and is_a_rank_test(branch.test):
        return True
    return branch.jump != "except" and all(re.match(_ONLY_REPORTS, text) for text in texts)


def _of_a_crash(verdict: Verdict, evidence: Evidence) -> tuple[Branch, ...]:
    """Return the branches that led a rank to its error, or that it lacks and its error names."""
    rank = verdict.subjects[0]
    error = rank.error
    assert error
    quoted = set(re.findall(r"['\"](\w[\w./-]{2,})['\"]", error.text)) - {"NoneType"}
    found = []
    for branch in evidence.branches:
        if rank.number in branch.others and (line := _line_that_names(quoted, branch.lines)):
            found.append(branch._replace(shown=line, relevance=Relevance.NAMED_BY_THE_ERROR))
    for branch in _leading_to(error.stack, rank.number, evidence)[:1]:
        found.append(branch._replace(relevance=Relevance.LEADS_TO_THE_ERROR))
    return tuple(found or _nearby(error.stack, evidence))


def _line_that_names(names: set[str], lines: Iterable[Frame]) -> Frame | None:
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
        and not _only_reports(branch)
    ]
    return sorted(found, key=lambda branch: branch.first_run_at)[-1:]

"""Write the lines of a report that show how the ranks differ: in calls, branches and values.

A "parting" (model/parting.py) is the point at which two groups of ranks, its two "sides", stopped
making the same collective calls. An "inspection" is a detailed reading of a rank, with the values
of its variables, which is made of only a few ranks. text.py and files.py use these lines.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..base import words
from ..base.iterables import grouped
from ..base.types import Json
from ..base.words import count, shorten
from ..explain import parting_kinds, side_values
from ..model import (
    Branch,
    CallSite,
    Evidence,
    Parting,
    PartingKind,
    Rank,
    Relevance,
    Stack,
    Verdict,
)
from ..model.stacks import innermost_user_frame, place_of
from ..model.torch_calls import has_frame_matching

_MOST_VALUE_LINES = 4
_MOST_LOOPS = 3
_WIDTH = 130
_TEST_WIDTH = 70  # for the text of an `if` or a loop
# What a framework is doing, by a regex for a frame's `file:function`. The first match is used.
_PHASES = {
    r"lightning.*/trainer\.py:save_checkpoint$": "in Lightning's save_checkpoint",
    r"lightning.*/trainer\.py:_run_sanity_check$": "in Lightning's sanity check",
    r"lightning.*/trainer\.py:_test_impl$": "in Lightning's test loop",
    r"lightning.*/evaluation_loop\.py:": "in Lightning's validation loop",
    r"lightning.*/prediction_loop\.py:": "in Lightning's prediction loop",
    r"lightning.*/training_epoch_loop\.py:": "in Lightning's training loop",
    r"lightning.*/fit_loop\.py:on_advance_end$": "at the end of a Lightning epoch",
    r"lightning.*/strategies/\w+\.py:setup(_environment)?$": "in Lightning's set-up",
    r"/transformers/trainer\.py:(_save_checkpoint|save_model)$": "in Trainer.save_model",
    r"/transformers/trainer\w*\.py:(evaluate|evaluation_loop)$": "in Trainer.evaluate",
    r"/transformers/trainer\.py:training_step$": "in Trainer.training_step",
    r"/transformers/trainer\.py:_maybe_log_save_evaluate$": "in the Trainer's logging",
}


def parted(verdict: Verdict) -> list[str]:
    """Return the report's `parted:` lines, which say where the ranks' calls began to differ."""
    if not (parting := verdict.parting):
        return []
    lines = []
    # After a skipped call the ranks are out of step, so where their calls differ is mere chance.
    has_skipped = any(branch.relevance is Relevance.SKIPS_A_CALL for branch in verdict.branches)
    if parting.shared is not None and not has_skipped:
        # No punctuation follows a file and line, so that a terminal can link to it.
        lines = [
            f"after {_call(parting.shared[-1])}" if parting.shared else "at their first call",
            _next_call(parting, with_count=parting.way is not PartingKind.UNKNOWN),
            _next_call(parting.with_sides_swapped, with_count=False),
            *_loop_that_was_left(parting),
        ]
    if not verdict.branches:
        lines += _enclosing_test(parting)
    return lines


def _loop_that_was_left(parting: Parting) -> list[str]:
    """Return a line on the loop that the second side has left and the first is still in, if any."""
    if parting.way is not PartingKind.GOES_ON:
        return []
    who_has = words.ranks_that(parting.second.ranks, "has", "have")
    return [
        f"{who_has} left `{loop.text.rstrip(':')}` at {place_of(loop)}"
        for loop in parting.loop
        if loop.line
    ]


def _enclosing_test(parting: Parting) -> list[str]:
    """Return a line on the `if` that only the first side is inside, if one is known."""
    test = parting_kinds.rank_test(parting)
    if not test and parting.way is PartingKind.MAKES_EXTRA:
        tests = parting_kinds.tests_at_the_fork(parting)
        test = tests[-1] if tests else None
    if not test:
        return []
    part = "the `else` of " if test.kind == "else" else ""
    who_is = words.ranks_that(parting.first.ranks, "is", "are")
    return [f"{who_is} inside {part}`{test.text.rstrip(':')}` at {place_of(test)}"]


def still_in(verdict: Verdict, evidence: Evidence) -> list[str]:
    """Return the loops that other ranks are still in, when a rank has exited too early."""
    return [
        f"{words.ranks_that(ranks, 'is', 'are')} still in `{loop.text.rstrip(':')}` at "
        f"{place_of(loop)}"
        for loop, ranks in parting_kinds.loops_still_open(verdict, evidence)[:_MOST_LOOPS]
    ]


def _next_call(parting: Parting, with_count: bool) -> str:
    """Return a line on the first side's next call after the parting.

    With `with_count`, add how many more times it has made that call than the other side.
    """
    side = parting.first
    text = f"{words.ranks(side.ranks)} went on to {_call(side.site)}"
    own_count, other_count = side.counts
    others = words.ranks(parting.second.ranks)
    if parting.way is PartingKind.SAME_LINE or own_count <= other_count:
        return text
    if not other_count:
        # "Never" is certain only if the counts go back to the start of the job.
        return f"{text} (never called by {others})" if parting.is_whole else text
    if with_count:
        return f"{text} ({count(own_count - other_count, 'call')} more than {others})"
    return text


def _call(site: CallSite) -> str:
    """Return a call and its place, such as `all_reduce at train.py:12`."""
    frame = innermost_user_frame(site.stack)
    if not frame:
        return site.operation
    text = f"{site.operation} at {place_of(frame)}"
    # Under a Trainer, the user's innermost line is `fit()` for every call, so name the hook too.
    if frame.function == site.stack[-1].function:
        for each in site.stack:
            if re.fullmatch(r"on_\w+|\w+_step", each.function):
                return f"{text} (in {each.function})"
    return text


def only_some_ran(verdict: Verdict) -> list[str]:
    """Return two report lines for each branch that only some ranks ran."""
    lines = []
    for branch in verdict.branches:
        who = words.ranks(branch.ranks)
        label = f"only {who} ran:" if branch.is_exclusive else f"{who} ran:"
        lines.append(shorten(f"  {label}  {place_of(branch.shown)}   {branch.shown.text}", _WIDTH))
        lines.append(f"      {_circumstances(branch)}")
    return lines


def _circumstances(branch: Branch) -> str:
    """Return the test that leads to a branch, when it first ran, and which ranks never ran it."""
    inside = "in the `else` of" if branch.is_else else "under"
    parts = [f"{inside} `{shorten(branch.test, _TEST_WIDTH)}` at {place_of(branch.heading)} "]
    if branch.calls_ago:
        parts.append(f"(first run {count(branch.calls_ago, 'collective')} ago)")
    if not branch.is_exclusive:
        parts.append(f"(never run by {words.ranks(branch.others)})")
    return "".join(parts).rstrip()


def as_json(branch: Branch) -> Json:
    """Return a branch as an entry of `only_some_ran` in report.json."""
    return {
        "ranks": branch.ranks,
        "not_ranks": branch.others,
        "file": branch.shown.file,
        "line": branch.shown.line,
        "test_line": branch.heading.line,
        "collectives_ago": branch.calls_ago,
    }


def phase_of(stack: Stack) -> str:
    """Return what Lightning or a Hugging Face Trainer is doing, or "" if it is not known.

    A report prints this below a rank's line of code, to say which stage of the run it is in.
    """
    for pattern, phase in _PHASES.items():
        if has_frame_matching(stack, pattern):
            return phase
    return ""


def values_of(group: Sequence[Rank], verdict: Verdict) -> list[str]:
    """Return lines with the current hook and the variables of ranks that are at the same place.

    A line that is true of the whole group names no ranks. Any other starts with its ranks.
    """
    inspected = [rank for rank in group if rank.details.inspection]
    by_text = grouped(inspected, lambda rank: _values_text(rank, verdict))
    by_text.pop("", None)
    lines = []
    for text, ranks in by_text.items():
        if len(ranks) == len(group):
            return [text]
        lines.append(f"{words.ranks(rank.number for rank in ranks)}: {text}")
    return lines[:_MOST_VALUE_LINES]


def _values_text(rank: Rank, verdict: Verdict) -> str:
    """Return what an inspected rank is doing and the values to show, or "" if there is nothing."""
    inspection = rank.details.inspection
    assert inspection
    activities = []
    if inspection.signal:
        activities.append(f"in the handler of {words.signal_name(inspection.signal)}")
    if inspection.hook:
        activities.append(f"in {inspection.hook}")
    if inspection.key:
        activities.append(f"logging {inspection.key!r}")
    values = side_values.shown_values(inspection, rank.stack, verdict)
    return "; ".join(part for part in (", ".join(activities), values) if part)

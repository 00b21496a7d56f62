"""Put into words what tells the ranks apart: their calls, their branches and their values."""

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
# What a framework is doing, by a frame of the stack. The first that fits is used.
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
    """Return the last call that both sides made, and each side's next."""
    if not (found := verdict.parting):
        return []
    lines = []
    # No punctuation follows a file and line, so that a terminal can link to it.
    # After a skipped call the ranks are out of step, and where their calls differ is chance.
    has_skipped = any(branch.relevance is Relevance.SKIPS_A_CALL for branch in verdict.branches)
    if found.shared is not None and not has_skipped:
        lines = [
            f"after {_call(found.shared[-1])}" if found.shared else "at their first call",
            _went_on(found, with_count=found.way is not PartingKind.UNKNOWN),
            _went_on(found.turned, with_count=False),
        ]
        for loop in found.loop if found.way is PartingKind.GOES_ON else ():
            left = words.ranks_that(found.second.ranks, "has", "have")
            lines += (
                [f"{left} left `{loop.text.rstrip(':')}` at {place_of(loop)}"] if loop.line else []
            )
    tests = parting_kinds.tests_at_the_fork(found) if found.way is PartingKind.MAKES_EXTRA else []
    test = parting_kinds.rank_test(found) or next(reversed(tests), None)
    if test and not verdict.branches:
        inside = "the `else` of " if test.kind == "else" else ""
        who = words.ranks_that(found.first.ranks, "is", "are")
        lines.append(f"{who} inside {inside}`{test.text.rstrip(':')}` at {place_of(test)}")
    return lines


def still_in(verdict: Verdict, evidence: Evidence) -> list[str]:
    """Return the loops that other ranks are still in, when a rank has exited too early."""
    return [
        f"{words.ranks_that(ranks, 'is', 'are')} still in `{loop.text.rstrip(':')}` at "
        f"{place_of(loop)}"
        for loop, ranks in parting_kinds.loops_still_open(verdict, evidence)[:_MOST_LOOPS]
    ]


def _went_on(found: Parting, with_count: bool) -> str:
    text = f"{words.ranks(found.first.ranks)} went on to {_call(found.first.site)}"
    own, theirs = found.first.counts
    others = words.ranks(found.second.ranks)
    if found.way is PartingKind.SAME_LINE or own <= theirs:
        return text
    if not theirs:
        return f"{text} (never called by {others})" if found.is_whole else text
    return f"{text} ({count(own - theirs, 'call')} more than {others})" if with_count else text


def _call(site: CallSite) -> str:
    line = innermost_user_frame(site.stack)
    place = f" at {place_of(line)}" if line else ""
    # Under a Trainer, that line is `fit()` for every call.
    hooks = (f.function for f in site.stack if re.fullmatch(r"on_\w+|\w+_step", f.function))
    hook = next(hooks, "") if line and line.function == site.stack[-1].function else ""
    return f"{site.operation}{place}" + (f" (in {hook})" if hook else "")


def only_some_ran(verdict: Verdict) -> list[str]:
    """Return two lines of the screen for each branch that only some ranks ran."""
    lines = []
    for branch in verdict.branches:
        who = words.ranks(branch.ranks)
        label = f"only {who} ran:" if branch.is_exclusive else f"{who} ran:"
        lines.append(shorten(f"  {label}  {place_of(branch.shown)}   {branch.shown.text}", _WIDTH))
        lines.append(f"      {_circumstances(branch)}")
    return lines


def _circumstances(branch: Branch) -> str:
    inside = "in the `else` of" if branch.is_else else "under"
    parts = [f"{inside} `{shorten(branch.test, 70)}` at {place_of(branch.heading)} "]
    if branch.calls_ago:
        parts.append(f"(first run {count(branch.calls_ago, 'collective')} ago)")
    if not branch.is_exclusive:
        parts.append(f"(never run by {words.ranks(branch.others)})")
    return "".join(parts).rstrip()


def as_json(branch: Branch) -> Json:
    return {
        "ranks": branch.ranks,
        "not_ranks": branch.others,
        "file": branch.shown.file,
        "line": branch.shown.line,
        "test_line": branch.heading.line,
        "collectives_ago": branch.calls_ago,
    }


def phase_of(stack: Stack) -> str:
    """Return what Lightning or a Hugging Face Trainer is doing, or an empty text."""
    return next((text for place, text in _PHASES.items() if has_frame_matching(stack, place)), "")


def values_of(group: Sequence[Rank], verdict: Verdict) -> list[str]:
    """Return the hook and the values of ranks that stand at one place.

    A line without ranks is true of the whole group. Any other names the ranks that it is true of.
    """
    inspected = [rank for rank in group if rank.details.inspection]
    by_text = grouped(inspected, lambda rank: _values_text(rank, verdict))
    by_text.pop("", None)
    if [len(ranks) for ranks in by_text.values()] == [len(group)]:
        return list(by_text)
    lines = [f"{words.ranks(r.number for r in ranks)}: {text}" for text, ranks in by_text.items()]
    return lines[:_MOST_VALUE_LINES]


def _values_text(rank: Rank, verdict: Verdict) -> str:
    told = rank.details.inspection
    assert told
    parts = [f"in the handler of {words.signal_name(told.signal)}"] if told.signal else []
    parts += [f"in {told.hook}"] if told.hook else []
    parts += [f"logging {told.key!r}"] if told.key else []
    values = side_values.shown_values(told, rank.stack, verdict)
    return "; ".join(filter(None, (", ".join(parts), values)))

"""Find the variables that set two groups of ranks apart, and that may be the cause of a hang.

A side is a group of ranks that wait at the same place, and a parting is the point at which two
sides stopped making the same collectives (see find_parting.py). The values come from inspecting a
few ranks on each side. Many of them differ in any job, or only because one side is stuck, so these
functions pick out the rest for call_facts.py and for the report.

An inspection is the detailed reading of a rank (its variables, threads and past calls) that is made
only for a report.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

from ..model import Error, Inspection, PartedSide, Parting, Stack, Verdict
from ..model.stacks import have_same_lines
from . import parting_kinds
from .blocks import is_over_data, variables_of

# This matches the names of variables that differ between ranks in a healthy job too.
_ALWAYS_DIFFER = r"(?i)^_$|rank|pid|seed|device|process_index|is_(main|master|global_zero)"
# This matches the usual names of a training step counter.
_STEP_COUNTER = r"(\w+\.)?((global|train|completed|cur|current)_)?(steps?|iter|iter_num|iteration)"
# This gives the start and the end of `range(start, end)`, unless the start is a rank.
_RANGE = r"range\((?!\w*rank)([\w.]+)(?: \+ 1)?, ([\w.]+)(?: \+ 1)?\)"
_STOP_FLAGS = ("should_stop", "should_training_stop")  # in Lightning, and in transformers
_MOST_VALUES = 6  # that are shown for one rank
_STEP_SLACK = 2  # steps by which two sides may differ just because of the hang
_STRING_PREFIX = "text "  # A rank reports a string only as this prefix and a digest.


def shown_values(inspection: Inspection, stack: Stack, verdict: Verdict) -> str:
    """Return one rank's loop counters and other relevant values, such as "epoch=2 step=40".

    The report prints these for each side, so that the user can see how the sides differ.
    """
    names = ["epoch", "step"]
    for loop in parting_kinds.loop_headings(stack):
        names += variables_of(loop)
    if verdict.parting:
        names += _relevant_names(verdict.parting, verdict)
    values = inspection.values_by_name
    pairs = [
        f"{name}={values[name]}"
        for name in dict.fromkeys(names)
        if name in values
        and not re.search(_ALWAYS_DIFFER, name)
        and not values[name].startswith(_STRING_PREFIX)
    ]
    return " ".join(pairs[:_MOST_VALUES])


def _differing(parting: Parting) -> list[str]:
    """Return the names whose values agree within each side, and differ between the sides."""
    return _names_that_differ(parting.first.values, parting.second.values)


def _names_that_differ(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """Return the names that are in both tables, with different values."""
    return [name for name in ours if name in theirs and ours[name] != theirs[name]]


def _relevant_names(parting: Parting, verdict: Verdict) -> list[str]:
    """Return the names whose values differ between the sides, and may explain why they diverged.

    If both sides are at the same line, those are sizes: `x.shape` and `len(x)`. Otherwise they are
    the names used by the enclosing `if`s, by the conditions of branches that only some ranks ran,
    and by the heading of the loop that one side has left.
    """
    ours = parting.first.inspection.values_by_name
    theirs = parting.second.inspection.values_by_name
    differing = _names_that_differ(ours, theirs)
    if have_same_lines(parting.first.stack, parting.second.stack):
        return [name for name in differing if name.endswith((".shape", ")"))]
    headings = [
        *parting_kinds.own_tests(parting),
        *parting_kinds.own_tests(parting.with_sides_swapped),
        *parting.loop,
    ]
    texts = [each.text for each in headings] + [branch.test for branch in verdict.branches]
    read = [*re.findall(r"[\w.]+", " ".join(texts)), "batches_per_epoch"]
    found = [name for name in differing if re.sub(r"^len\(|\)$|\.shape$", "", name) in read]
    return [*found, stop_flag(parting), head_start(parting)]


def stop_flag(parting: Parting) -> str:
    """Return the name of a Trainer's stop flag that only one side has set at this step, or ""."""
    differing = _differing(parting)
    return next((name for name in _STOP_FLAGS if name in differing and "step" not in differing), "")


def head_start(parting: Parting) -> str:
    """Return the name of a counter at which the two sides must have started apart, or "".

    This happens if only some ranks resume from a checkpoint, for example. The counter is either the
    start of a `range`, or a step counter that differs by more than the shared calls can explain.
    """
    loops = parting_kinds.loop_headings(parting.first.stack + parting.second.stack)
    # A loop with a fixed start begins again each time, so its variable may differ by any amount.
    fixed = (loop for loop in loops if not re.search(r"range\([^\d,][^,]*,", loop.text))
    restarted = {name for loop in fixed for name in variables_of(loop)}
    # The number of rounds that both have made is taken from their most frequent shared call.
    rounds = max(Counter(parting.shared or ()).values(), default=0)
    values_are_current = parting_kinds.are_at_their_sites(parting)
    differing = set(_differing(parting))
    # A range whose end differs too is just a rank's share of the work.
    ranges = re.findall(_RANGE, " ".join(loop.text for loop in loops))
    starts = [start for start, end in ranges if end not in differing]
    for name in sorted(differing - restarted):
        values = parting_kinds.counters(parting, [name])
        if not values:
            continue
        if name in starts:
            return name
        if re.fullmatch(_STEP_COUNTER, name) and values_are_current and rounds > 1:
            ours, theirs = values[0]
            steps_per_round = min(ours, theirs) // rounds
            if abs(ours - theirs) > steps_per_round + _STEP_SLACK:
                return name
    return ""


def compare_items(parting: Parting) -> str:
    """Return "differ" or "may differ" if the sides are at different items of a loop, or else "".

    This is for an innermost loop such as `for name in metrics:`, whose items or their order may
    differ between ranks. Loops over batches, ranges or literals, and `while` loops, do not count.
    """
    loops = parting_kinds.loop_headings(parting.first.site.stack)
    if not loops:
        return ""
    loop = loops[-1]
    if is_over_data(loop) or re.search(r"^while| in (range\(|[(\[])", loop.text):
        return ""
    names = set(variables_of(loop))
    our_count, their_count = parting.first.counts
    # A side that has gone on to its next call no longer shows the item at which the calls clashed.
    if our_count != their_count or names.isdisjoint(parting.first.values):
        return "may differ"
    return "differ" if names.intersection(_differing(parting)) else ""


def other_modules(parting: Parting) -> tuple[str, ...]:
    """Return the first pair of FSDP modules that differ between the sides in this step, or ().

    Under FSDP each wrapped module makes a collective, so ranks that run different modules fall out
    of step.
    """
    pairs = zip(parting.first.inspection.modules, parting.second.inspection.modules)
    return next(((ours, theirs) for ours, theirs in pairs if ours != theirs), ())


def caught_on_one_side(parting: Parting) -> tuple[PartedSide, Error] | None:
    """Return the side that has caught an exception, and that exception, if only one side has.

    The exception may have made that side skip a collective, so the report points at where it was
    raised.
    """
    held = ((side, side.inspection.caught) for side in (parting.first, parting.second))
    found = [(side, error) for side, error in held if error and error.is_a_failure]
    return found[0] if len(found) == 1 else None

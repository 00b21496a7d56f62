"""What two sides tell of themselves that sets them apart, and that the hang does not explain."""

from __future__ import annotations

import re
from collections import Counter
from itertools import chain

from ..model import Error, Inspection, PartedSide, Parting, Stack, Verdict
from ..model.stacks import have_same_lines
from . import parting_kinds
from .blocks import is_over_data, variables_of

_ALWAYS_DIFFER = r"(?i)^_$|rank|pid|seed|device|process_index|is_(main|master|global_zero)"
_STEPS = r"(\w+\.)?((global|train|completed|cur|current)_)?(steps?|iter|iter_num|iteration)"
# This gives the start and the end of `range(start, end)`, unless the start is a rank.
_RANGE = r"range\((?!\w*rank)([\w.]+)(?: \+ 1)?, ([\w.]+)(?: \+ 1)?\)"
_STOPS = ("should_stop", "should_training_stop")
_MOST_VALUES = 6
_TEXT = "text "  # The probe gives only a digest of a text, after this word.


def shown_values(inspection: Inspection, stack: Stack, verdict: Verdict) -> str:
    """Return one rank's loop counters, and then its values that bear on the verdict."""
    counters = map(variables_of, parting_kinds.headings(stack))
    names = ["epoch", "step", *chain(*counters)]
    names += _telling(verdict.parting, verdict) if verdict.parting else []
    values = inspection.values_by_name
    names = [n for n in names if n in values and not re.search(_ALWAYS_DIFFER, n)]
    pairs = [f"{n}={values[n]}" for n in dict.fromkeys(names) if not values[n].startswith(_TEXT)]
    return " ".join(pairs[:_MOST_VALUES])


def _differing(parting: Parting) -> list[str]:
    ours = parting.first.values
    theirs = parting.second.values
    return [name for name in ours if ours[name] != theirs.get(name, ours[name])]


def _telling(parting: Parting, verdict: Verdict) -> list[str]:
    """Return the names whose values differ between the sides, and bear on how they parted.

    Between ranks at one place those are sizes. Otherwise they are what the enclosing tests read,
    the tests of the branches that only some ran, and the heading of the loop that one side left.
    """
    ours = parting.first.inspection.values_by_name
    theirs = parting.second.inspection.values_by_name
    differing = [name for name in ours if ours[name] != theirs.get(name, ours[name])]
    if have_same_lines(parting.first.stack, parting.second.stack):
        return [name for name in differing if name.endswith((".shape", ")"))]
    headings = [
        *parting_kinds.own_tests(parting),
        *parting_kinds.own_tests(parting.turned),
        *parting.loop,
    ]
    texts = [each.text for each in headings] + [branch.test for branch in verdict.branches]
    read = [*re.findall(r"[\w.]+", " ".join(texts)), "batches_per_epoch"]
    found = [name for name in differing if re.sub(r"^len\(|\)$|\.shape$", "", name) in read]
    return [*found, stop_flag(parting), head_start(parting)]


def stop_flag(parting: Parting) -> str:
    """A Trainer's, which only one side has at the same step."""
    differing = _differing(parting)
    return next((name for name in _STOPS if name in differing and "step" not in differing), "")


def head_start(parting: Parting) -> str:
    """A counter that differs by more than the calls that both sides have made can explain."""
    loops = parting_kinds.headings(parting.first.stack + parting.second.stack)
    # A loop with a fixed start begins again, so its variable may differ by any amount.
    fixed = (loop for loop in loops if not re.search(r"range\([^\d,][^,]*,", loop.text))
    restarted = set(chain(*map(variables_of, fixed)))
    rounds = max(Counter(parting.shared or ()).values(), default=0)
    # On NCCL the host runs on beyond the call that is stuck.
    stand_there = all(
        have_same_lines(each.stack, each.site.stack) for each in (parting.first, parting.second)
    )
    differing = set(_differing(parting))
    # A range whose end differs too is a rank's share of the work.
    ranges = re.findall(_RANGE, " ".join(loop.text for loop in loops))
    starts = [start for start, end in ranges if end not in differing]
    for name in differing - restarted:
        for ours, theirs in parting_kinds.counters(parting, [name]):
            is_far = rounds > 1 and abs(ours - theirs) > 2 + min(ours, theirs) // rounds
            if name in starts or (re.fullmatch(_STEPS, name) and is_far and stand_there):
                return name
    return ""


def items(parting: Parting) -> str:
    """Whether the sides are at other items of the innermost loop, if that goes over items."""
    own, theirs = parting.first.counts
    for loop in parting_kinds.headings(parting.first.site.stack)[-1:]:
        if is_over_data(loop) or re.search(r"^while| in (range\(|[(\[])", loop.text):
            break
        names = set(variables_of(loop))
        # A side that has gone on to its next call no longer shows the item that clashed.
        if own != theirs or names.isdisjoint(parting.first.values):
            return "may differ"
        if names.intersection(_differing(parting)):
            return "differ"
    return ""


def other_modules(parting: Parting) -> tuple[str, ...]:
    """The first sharded module that each side has run where the other has run another."""
    pairs = zip(parting.first.inspection.modules, parting.second.inspection.modules)
    return next(((ours, theirs) for ours, theirs in pairs if ours != theirs), ())


def catcher(parting: Parting) -> tuple[PartedSide, Error] | None:
    """The side that holds an error, if the other holds none."""
    held = ((side, side.inspection.caught) for side in (parting.first, parting.second))
    found = [(side, error) for side, error in held if error and error.is_a_failure]
    return found[0] if len(found) == 1 else None

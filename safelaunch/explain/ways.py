"""The way in which two sides have parted, from the loops and tests around their next calls."""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from ..base.types import Numbers
from ..model import Block, CallSite, Frame, Inspection, Stack
from ..model.torch_calls import passes
from . import blocks
from .blocks import is_guarded, variables_of
from .stacks import are_one, called_part, is_users, users_frame

# The frames inside a framework's loop over batches or tokens, which stand for a loop of the user's.
_FRAMEWORK_LOOPS = {
    r"/training_epoch_loop\.py:advance$": "for batches in data",
    r"/evaluation_loop\.py:_evaluation_step$": "for val_batches in data",
    r"/transformers/trainer\.py:(training|prediction)_step$": "for _ in data",
    r"/generation/utils\.py:(_sample|_beam_search|_assisted_decoding)$": "for _ in tokens",
}
Loop = tuple[str, int]  # its file and line


class Way(str, Enum):
    """How the first side differs from the second."""

    GOES_ON = "goes on"  # in a loop that the other has left
    MAKES_EXTRA = "extra"  # a call that the other has never made
    WAS_SKIPPED = "skipped"  # The other has left out a call that both made before.
    SAME_LINE = "same line"
    UNKNOWN = "unknown"


class Branch(NamedTuple):
    """One side, from the parting on."""

    ranks: Numbers
    site: CallSite  # its next call
    inspection: Inspection = Inspection()
    stack: Stack = ()  # where it stands, which may be far beyond that call
    counts: tuple[int, int] = (0, 0)  # of calls from that site: its own, and the other side's

    @property
    def values(self) -> dict[str, str]:
        """By name. A framework's own counters win, and then the innermost frame's."""
        return {value.name: value.text for value in reversed(self.inspection.values)}


class Parting(NamedTuple):
    first: Branch
    second: Branch
    shared: Sequence[CallSite] | None  # the calls that both have made; None if there is no record
    way: Way = Way.UNKNOWN
    is_whole: bool = True  # The counts go back to the start of the job.
    loop: Stack = ()  # that the second has left, and then the ways out of it

    @property
    def turned(self) -> Parting:
        return self._replace(first=self.second, second=self.first)

    def was_made(self, branch: Branch) -> bool:
        """Both sides have made its next call before."""
        return branch.site in (self.shared or ())


def of(ours: Branch, theirs: Branch, shared: Sequence[CallSite] | None = None) -> Parting:
    """Each way is tried for both sides, from the strongest evidence to the weakest."""
    parting = Parting(ours, theirs, shared)
    if ours.site.stack and are_one(ours.site.stack, theirs.site.stack):
        return parting._replace(way=Way.SAME_LINE)
    # A side that is behind a test is more likely the one that strays.
    orders = sorted(
        (parting, parting.turned), key=lambda p: (not is_guarded(p.first.site.stack), not turn(p))
    )
    for each in orders:
        if loop := _loop_left(each):
            return _by_rounds(each._replace(loop=loop))
    for way, fits in ((Way.MAKES_EXTRA, _is_extra), (Way.WAS_SKIPPED, _is_skipped)):
        for each in filter(fits, orders):
            return each._replace(way=way)
    return parting if turn(orders[1]) else orders[0]


def _by_rounds(parting: Parting) -> Parting:
    """The first side may have left that loop too, and have come round to it again."""
    other = parting.turned._replace(loop=())
    is_known = parting.was_made(parting.second)
    is_next_round = _is_in_a_later_round(parting)
    if is_next_round is None and not is_known:
        is_tested = bool(turn(other)) and parting.was_made(parting.first)
        is_next_round = is_tested or is_guarded(other.first.site.stack)
    if is_next_round:
        return other._replace(way=Way.WAS_SKIPPED if is_known else Way.MAKES_EXTRA)
    return parting._replace(way=Way.GOES_ON)


def _is_extra(parting: Parting) -> bool:
    """A line of the user's that no test leads to is one that all must reach. A library's is not."""
    ours = parting.first.site.stack
    theirs = parting.second.site.stack
    if parting.shared is None:
        return is_guarded(ours)
    is_passed = parting.was_made(parting.second) or _comes_before(ours, theirs)
    is_tested = is_guarded(ours) or bool(turn(parting)) or (is_passed and _is_a_librarys(ours))
    return is_tested and not parting.was_made(parting.first)


def _is_skipped(parting: Parting) -> bool:
    shared = parting.shared or ()
    usual = {after for before, after in zip(shared, shared[1:]) if before == shared[-1]}
    return parting.first.site in usual and parting.second.site not in usual


def _loop_left(parting: Parting) -> Stack:
    """The innermost that the first side goes round again, and that the second is no longer in."""
    first = parting.first.site.stack
    second = parting.second.site.stack
    ours = loops(first)
    theirs = loops(second)
    left = [loop for loop in ours if loop not in theirs]
    if parting.shared and parting.was_made(parting.first):
        # On a GPU, the calls of the backward pass have no line of the user's.
        last = next((s.stack for s in reversed(parting.shared) if users_frame(s.stack)), ())
        left = [loop for loop in left if loop in loops(last)]
    elif turn(parting) or is_guarded(first) or _comes_before(second, first):
        return ()  # The second may never have entered it, or has yet to reach it.
    elif parting.was_made(parting.second) or theirs.keys() - ours.keys():
        return ()
    breaks = (each for loop in left[:-1] for each in ours[loop] if each.kind == "break")
    return (*ours[left[-1]], *breaks) if left else ()


def _comes_before(ours: Stack, theirs: Stack) -> bool:
    """In the function of the user's where their paths fork, and in no loop that could turn that."""
    for a, b in zip(reversed(ours), reversed(theirs)):
        if any(block.kind == "loop" for block in a.blocks):
            break
        if a[:3] != b[:3]:
            is_one_function = (a.file, a.function) == (b.file, b.function)
            return is_one_function and is_users(a) and a.line < b.line
    return False


def _statements(stack: Stack) -> list[Frame]:
    """Each block on the way to the call as a frame of its own, outermost first."""
    found = []
    for frame in reversed(stack):
        stand_ins = (
            text for each, text in _FRAMEWORK_LOOPS.items() if re.search(each, frame.label)
        )
        for block in (*(Block("loop", 0, text) for text in stand_ins), *frame.blocks):
            found.append(frame._replace(line=block.line, text=block.text, blocks=(block,)))
    return found


def loops(stack: Stack) -> dict[Loop, Stack]:
    """Outermost first. Each comes with the statements between it and the call."""
    found: dict[Loop, Stack] = {}
    for each in _statements(stack):
        if each.kind == "loop":
            found[each.file, each.line] = (each,)
        elif found:
            found[list(found)[-1]] += (each,)
    return found


def headings(stack: Stack) -> Stack:
    """Of the loops around a call, outermost first."""
    return tuple(each for each in _statements(stack) if each.kind == "loop")


def turn(parting: Parting) -> Frame | None:
    """A test on the way to the first side's call that is not on the second's.

    One of the rank is best, then one of the user's, and then the innermost.
    """
    stack = parting.first.site.stack
    theirs = _statements(parting.second.site.stack)
    ours = [each for each in _statements(stack) if each not in theirs]
    tests = [each for each in reversed(ours) if each.kind in blocks.TESTS]
    # A library that calls the user's code, as pytest does, has many tests that part nobody.
    called = {frame.file for frame in called_part(stack)}
    tests = [t for t in tests if is_guarded((t,)) or is_users(t) or t.file in called]
    return max(tests, key=lambda test: (is_guarded((test,)), is_users(test)), default=None)


def _is_a_librarys(stack: Stack) -> bool:
    callers = [frame for frame in stack if "c10d" not in frame.file]
    return not callers or not is_users(callers[0])


def counters(parting: Parting, names: Sequence[str]) -> list[tuple[int, int]]:
    """Both sides' values, of those that are whole numbers on both."""
    ours = parting.first.values
    theirs = parting.second.values
    pairs = ((ours.get(name, ""), theirs.get(name, "")) for name in names)
    return [(int(a), int(b)) for a, b in pairs if a.isdecimal() and b.isdecimal()]


def _outer_counters(parting: Parting) -> list[tuple[int, int]]:
    """Of the loops around the one that was left."""
    every = headings(parting.first.site.stack)
    outer = every[: every.index(parting.loop[0])]
    return counters(parting, [*(n for each in outer for n in variables_of(each)), "epoch"])


def _is_in_a_later_round(parting: Parting) -> bool | None:
    theirs = parting.second.site.stack
    is_in_fit = passes(theirs, "/(fit_loop|trainer).py:")
    if not is_in_fit and not loops(theirs).keys() & loops(parting.first.site.stack).keys():
        return False  # They share no loop that could come round.
    outer = _outer_counters(parting)
    return next((a > b for a, b in outer if a != b), False if outer else None)


def steps(parting: Parting) -> str:
    """Whether the side that left a loop had got as far in it as the other is. Empty if unknown."""
    loop = parting.loop[0]
    inner = counters(parting, variables_of(loop))
    if not inner or any(ours != theirs for ours, theirs in _outer_counters(parting)):
        return ""
    # A framework counts the batches that are done, and a loop's variable names the last begun.
    return "equal" if inner[0][1] - (not loop.line) >= inner[0][0] else "unequal"

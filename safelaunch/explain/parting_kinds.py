"""The way in which two sides have parted, from the loops and tests around their next calls."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import zip_longest

from ..base.iterables import grouped
from ..model import (
    Block,
    CallSite,
    Evidence,
    Frame,
    PartedSide,
    Parting,
    PartingKind,
    Rank,
    Stack,
    Verdict,
)
from ..model.stacks import have_same_lines, innermost_user_frame, is_user_frame
from ..model.torch_calls import has_frame_matching
from . import blocks
from .blocks import is_guarded, variables_of

# The frames inside a framework's loop over batches or tokens, which stand for a loop of the user's.
_FRAMEWORK_LOOPS = {
    r"/training_epoch_loop\.py:advance$": "for batches in data",
    r"/evaluation_loop\.py:_evaluation_step$": "for val_batches in data",
    r"/transformers/trainer\.py:(training|prediction)_step$": "for _ in data",
    r"/generation/utils\.py:(_sample|_beam_search|_assisted_decoding)$": "for _ in tokens",
}
Loop = tuple[str, int]  # its file and line


def of(ours: PartedSide, theirs: PartedSide, shared: Sequence[CallSite] | None = None) -> Parting:
    """Each way is tried for both sides, from the strongest evidence to the weakest."""
    parting = Parting(ours, theirs, shared)
    if ours.site.stack and have_same_lines(ours.site.stack, theirs.site.stack):
        return parting._replace(way=PartingKind.SAME_LINE)
    # A side that has taken a path of its own is more likely the one that strays.
    orders = sorted((parting, parting.turned), key=lambda each: not is_on_own_path(each))
    for each in orders:
        if loop := _loop_left(each):
            return _by_rounds(each._replace(loop=loop))
    for way, fits in ((PartingKind.MAKES_EXTRA, _is_extra), (PartingKind.WAS_SKIPPED, _is_skipped)):
        for each in filter(fits, orders):
            return each._replace(way=way)
    return parting if is_on_own_path(orders[1]) else orders[0]


def _by_rounds(parting: Parting) -> Parting:
    """The first side may have left that loop too, and have come round to it again."""
    other = parting.turned._replace(loop=())
    is_known = parting.was_made(parting.second)
    is_next_round = _is_in_a_later_round(parting)
    if is_next_round is None and not is_known:
        is_next_round = is_on_own_path(other)
    if is_next_round:
        return other._replace(way=PartingKind.WAS_SKIPPED if is_known else PartingKind.MAKES_EXTRA)
    return parting._replace(way=PartingKind.GOES_ON)


def _is_extra(parting: Parting) -> bool:
    """Return whether the first side makes a call that the second has passed by and never made."""
    if parting.shared is None:
        return is_on_own_path(parting)
    ours = parting.first.site.stack
    has_passed_it = parting.was_made(parting.second) or _comes_before(
        ours, parting.second.site.stack
    )
    # The user's own call may be one that all ranks are still to reach. A library's is not.
    is_optional = _is_a_librarys(ours) or _is_behind_any_test(parting)
    is_extra = is_on_own_path(parting) or (
        has_passed_it and is_optional and not _is_ahead_in_its_round(parting)
    )
    return is_extra and not parting.was_made(parting.first)


def _is_ahead_in_its_round(parting: Parting) -> bool:
    """Return whether both sides are in the same round of a loop, and the first is further down."""
    ours, theirs = parting.first.site.stack, parting.second.site.stack
    if not all(
        have_same_lines(side.stack, side.site.stack) for side in (parting.first, parting.second)
    ):
        return False  # They have gone on since, so their counters say nothing of the parting.
    shared = [heading for place, heading in loops(ours).items() if place in loops(theirs)]
    rounds = counters(parting, [name for loop in shared for name in variables_of(loop)])
    if not rounds or any(own != other for own, other in rounds):
        return False
    a, b = _fork(parting)
    return bool(a and b and a.label == b.label and a.line > b.line)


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
        last = next(
            (s.stack for s in reversed(parting.shared) if innermost_user_frame(s.stack)), ()
        )
        left = [loop for loop in left if loop in loops(last)]
    elif _is_behind_any_test(parting) or _comes_before(second, first):
        return ()  # The second may never have entered it, or has yet to reach it.
    elif parting.was_made(parting.second) or theirs.keys() - ours.keys():
        return ()
    return (ours[left[-1]],) if left else ()


def _comes_before(ours: Stack, theirs: Stack) -> bool:
    """In the function of the user's where their paths fork, and in no loop that could turn that."""
    for a, b in zip(reversed(ours), reversed(theirs)):
        if any(block.kind == "loop" for block in a.blocks):
            break
        if a[:3] != b[:3]:
            is_one_function = (a.file, a.function) == (b.file, b.function)
            return is_one_function and is_user_frame(a) and a.line < b.line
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


def loops(stack: Stack) -> dict[Loop, Frame]:
    """Return the headings of the loops around a call by their places, outermost first."""
    return {(each.file, each.line): each for each in headings(stack)}


def headings(stack: Stack) -> Stack:
    """Return the headings of the loops around a call, outermost first."""
    return tuple(each for each in _statements(stack) if each.kind == "loop")


def own_tests(parting: Parting) -> list[Frame]:
    """Return the tests that enclose the first side's call and not the second's, outermost first."""
    theirs = _statements(parting.second.site.stack)
    ours = _statements(parting.first.site.stack)
    return [each for each in ours if each.kind in blocks.TESTS and each not in theirs]


def _is_behind_any_test(parting: Parting) -> bool:
    return is_on_own_path(parting) or any(map(is_user_frame, own_tests(parting)))


def is_on_own_path(parting: Parting) -> bool:
    """Return whether the first side's call is behind a rank test, or a branch that only it ran."""
    is_decorated = has_frame_matching(parting.first.site.stack, "/rank_zero.py:")
    has_a_test = any(is_guarded((test,)) for test in own_tests(parting))
    return parting.first.is_on_own_branch or is_decorated or has_a_test


def _fork(parting: Parting) -> tuple[Frame | None, Frame | None]:
    """Return each side's frame where their call chains part, in the user's code if they do."""
    stacks = parting.first.site.stack, parting.second.site.stack
    users_frames = [tuple(filter(is_user_frame, stack)) for stack in stacks]
    for first, second in (users_frames, stacks):
        for ours, theirs in zip_longest(reversed(first), reversed(second)):
            if not ours or not theirs or ours[:3] != theirs[:3]:
                return ours, theirs
    return None, None


def tests_at_the_fork(parting: Parting) -> list[Frame]:
    """Return the first side's own tests, of the frame in which the two call chains part."""
    fork, _ = _fork(parting)
    return [test for test in own_tests(parting) if fork and test.label == fork.label]


def rank_test(parting: Parting) -> Frame | None:
    """Return a test of the rank that stands in the frame where the two call chains part."""
    return next((test for test in tests_at_the_fork(parting) if is_guarded((test,))), None)


def _is_a_librarys(stack: Stack) -> bool:
    callers = [frame for frame in stack if "c10d" not in frame.file]
    return not callers or not is_user_frame(callers[0])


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
    is_in_fit = has_frame_matching(theirs, "/(fit_loop|trainer).py:")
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
    ours, theirs = inner[0]
    # A framework counts the batches that are done, and a loop's variable names the last begun.
    is_a_frameworks_loop = not loop.line
    last_begun = theirs - 1 if is_a_frameworks_loop else theirs
    return "equal" if last_begun >= ours else "unequal"


def loops_still_open(verdict: Verdict, evidence: Evidence) -> list[tuple[Frame, list[int]]]:
    """Return the user's loops that the culprit has left, each with the ranks that are still in it.

    This is for a rank that has exited while others need it. One of these loops was shorter there.
    """
    if verdict.cause != "rank-left" or not verdict.subjects:
        return []
    leavers_loops = loops(verdict.subjects[0].condition.left_from)
    waiting = set(verdict.waiting)
    ranks_in: dict[Frame, list[int]] = {}
    by_stack = grouped((rank for rank in evidence.ranks if rank.number in waiting), call_stack)
    for stack, ranks in by_stack.items():
        for place, heading in loops(stack).items():
            if is_user_frame(heading) and heading.line and place not in leavers_loops:
                ranks_in.setdefault(heading, []).extend(rank.number for rank in ranks)
    return list(ranks_in.items())


def call_stack(rank: Rank) -> Stack:
    """Return the stack of the call in which a rank waits, or in which it lost its peer."""
    return rank.details.issued_at or (rank.error.stack if rank.error else rank.stack)


def breaks_its_pattern(parting: Parting) -> PartedSide | None:
    """Return the side whose next call departs sooner from the order of the calls so far.

    A training loop repeats itself. If both next calls have been made before, the side that goes on
    as usual has a longer run of calls in common with the past.
    """
    shared = parting.shared or ()
    letters = {site: chr(number) for number, site in enumerate(dict.fromkeys(shared))}
    past = "".join(letters[site] for site in shared)

    def longest_precedent(side: PartedSide) -> int:
        run = past + letters[side.site]
        length = 1
        while length < len(past) and run[-length - 1 :] in past:
            length += 1
        return length

    if not (parting.was_made(parting.first) and parting.was_made(parting.second)):
        return None
    ours, theirs = longest_precedent(parting.first), longest_precedent(parting.second)
    if ours == theirs:
        return None
    return parting.first if ours < theirs else parting.second

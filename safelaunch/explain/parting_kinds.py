"""Classify how two groups of ranks diverged, from the loops and `if`s around their next calls.

A side is a group of ranks that wait at the same place. A parting is the point at which two sides
stopped making the same collectives, and a side's `site` is its first call after that point.
find_parting.py locates the parting and calls `classify`. Take this script:

    for batch in loader:
        loss.backward()              # A
        if rank == 0:
            dist.broadcast(best, 0)  # B
        if loss < limit:
            dist.all_reduce(total)   # C
    dist.barrier()                   # D

- GOES_ON: the first side is at A and the second at D. The second has left the loop sooner.
- MAKES_EXTRA: the first side is at B, a call that the second has passed by and has never made.
- WAS_SKIPPED: the first side is at C, which both used to make here, and the second has left it out.
- SAME_LINE: both sides are at the same line, so the arguments of their calls must differ.

A "test" is an `if` or `else` block. A loop or test is represented by a `Frame` for its heading. All
of this is heuristic, and affects only the report.
"""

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

# Under Lightning or transformers, the loop over batches or tokens is not in the user's code. A
# frame that matches one of these patterns is inside such a loop, which gets the heading given here
# and the line number 0.
_FRAMEWORK_LOOPS = {
    r"/training_epoch_loop\.py:advance$": "for batches in data",
    r"/evaluation_loop\.py:_evaluation_step$": "for val_batches in data",
    r"/transformers/trainer\.py:(training|prediction)_step$": "for _ in data",
    r"/generation/utils\.py:(_sample|_beam_search|_assisted_decoding)$": "for _ in tokens",
}
Loop = tuple[str, int]  # the file and line of a loop's heading


def classify(
    ours: PartedSide, theirs: PartedSide, shared: Sequence[CallSite] | None = None
) -> Parting:
    """Return the parting of two sides, with its kind and with the sides in the order that fits it.

    `shared` has the calls that both made before they diverged, or None if there is no history. Each
    kind is tried with the sides in both orders, from the strongest evidence to the weakest.
    """
    parting = Parting(ours, theirs, shared)
    if ours.site.stack and have_same_lines(ours.site.stack, theirs.site.stack):
        return parting._replace(way=PartingKind.SAME_LINE)
    # A side that has taken a path of its own is more likely to be at fault, so try it first.
    orders = sorted(
        (parting, parting.with_sides_swapped), key=lambda each: not is_on_own_path(each)
    )
    for each in orders:
        if loop := _loop_left(each):
            return _classify_left_loop(each._replace(loop=loop))
    for each in orders:
        if _is_extra(each):
            return each._replace(way=PartingKind.MAKES_EXTRA)
    for each in orders:
        if _is_skipped(each):
            return each._replace(way=PartingKind.WAS_SKIPPED)
    both_are_on_own_paths = is_on_own_path(orders[1])
    return parting if both_are_on_own_paths else orders[0]


def _classify_left_loop(parting: Parting) -> Parting:
    """Classify a parting in which the first side is in a loop, and the second side is past it.

    Usually the first side just has more rounds to go. But it may have finished the loop too, and
    have entered it again, as in the next epoch. Then the difference is the second side's call:
    either the first side skipped it this time, or it is an extra call.
    """
    swapped = parting.with_sides_swapped._replace(loop=())
    both_made_it_before = parting.was_made(parting.second)
    has_reentered = _is_in_a_later_round(parting)
    if has_reentered is None and not both_made_it_before:
        has_reentered = is_on_own_path(swapped)
    if not has_reentered:
        return parting._replace(way=PartingKind.GOES_ON)
    way = PartingKind.WAS_SKIPPED if both_made_it_before else PartingKind.MAKES_EXTRA
    return swapped._replace(way=way)


def _is_extra(parting: Parting) -> bool:
    """Return whether the first side makes a call that the second has passed by and never made."""
    if parting.shared is None:
        return is_on_own_path(parting)
    if parting.was_made(parting.first):
        return False
    if is_on_own_path(parting):
        return True
    ours, theirs = parting.first.site.stack, parting.second.site.stack
    second_has_passed_it = parting.was_made(parting.second) or _comes_before(ours, theirs)
    # An unconditional call in the user's code may be one that all ranks have yet to reach. A call
    # inside a library or behind a test may be made by only some.
    is_optional = _is_issued_by_a_library(ours) or _is_behind_any_test(parting)
    return second_has_passed_it and is_optional and not _is_ahead_in_its_round(parting)


def are_at_their_sites(parting: Parting) -> bool:
    """Return whether both sides are still at their first call after the parting.

    On NCCL, a rank runs on beyond the call that is stuck. Its variables then say nothing about the
    moment of the parting.
    """
    sides = parting.first, parting.second
    return all(have_same_lines(side.stack, side.site.stack) for side in sides)


def _is_ahead_in_its_round(parting: Parting) -> bool:
    """Return whether both sides are in the same round of a loop, and the first is further down."""
    if not are_at_their_sites(parting):
        return False
    our_loops = loops(parting.first.site.stack)
    their_loops = loops(parting.second.site.stack)
    shared = [heading for place, heading in our_loops.items() if place in their_loops]
    rounds = counters(parting, [name for loop in shared for name in variables_of(loop)])
    if not rounds or any(own != other for own, other in rounds):
        return False
    ours, theirs = _fork(parting)
    return bool(ours and theirs and ours.label == theirs.label and ours.line > theirs.line)


def _is_skipped(parting: Parting) -> bool:
    """Return whether the second side has left out the call that usually comes next.

    If the shared calls are A B A B A, then B usually comes next. It was skipped if the first side
    now makes B, and the second makes a call that has never followed A.
    """
    shared = parting.shared or ()
    usual = {after for before, after in zip(shared, shared[1:]) if before == shared[-1]}
    return parting.first.site in usual and parting.second.site not in usual


def _loop_left(parting: Parting) -> Stack:
    """Return the innermost loop that the first side is still in, and that the second has left.

    The result holds that loop's heading, or is empty if there is no such loop.
    """
    our_stack = parting.first.site.stack
    their_stack = parting.second.site.stack
    our_loops = loops(our_stack)
    their_loops = loops(their_stack)
    left = [loop for loop in our_loops if loop not in their_loops]
    if parting.shared and parting.was_made(parting.first):
        # The second side has left a loop only if the last shared call was inside it. Pass over
        # calls with no line of the user's, such as those of the backward pass on a GPU.
        past_stacks = (site.stack for site in reversed(parting.shared))
        last_shared = next(filter(innermost_user_frame, past_stacks), ())
        left = [loop for loop in left if loop in loops(last_shared)]
    elif _is_behind_any_test(parting) or _comes_before(their_stack, our_stack):
        return ()  # The second side may never have entered the loop, or has yet to reach it.
    elif parting.was_made(parting.second) or their_loops.keys() - our_loops.keys():
        return ()  # The second side is repeating an earlier call, or is in a loop of its own.
    return (our_loops[left[-1]],) if left else ()


def may_have_left_a_loop_early(parting: Parting) -> bool:
    """Return whether the first side may be at its call just because its loop ended sooner.

    That is possible if the second side is in a loop that the first is not in, and no test leads to
    the first side's call. It matters only if there is no history of calls, which would settle it.
    """
    if parting.shared is not None or _is_behind_any_test(parting):
        return False
    return bool(loops(parting.second.site.stack).keys() - loops(parting.first.site.stack).keys())


def _comes_before(ours: Stack, theirs: Stack) -> bool:
    """Return whether the script reaches our call before theirs.

    That is known only if the stacks fork within one function of the user's, and outside any loop.
    In a loop, the earlier line could belong to a later round.
    """
    for our_frame, their_frame in zip(reversed(ours), reversed(theirs)):
        if any(block.kind == "loop" for block in our_frame.blocks):
            break
        if not _is_same_place(our_frame, their_frame):
            is_one_function = our_frame.label == their_frame.label
            is_earlier = our_frame.line < their_frame.line
            return is_one_function and is_user_frame(our_frame) and is_earlier
    return False


def _is_same_place(one: Frame, other: Frame) -> bool:
    """Return whether two frames are at the same line, whatever source text has been added."""
    return (one.file, one.line, one.function) == (other.file, other.line, other.function)


def _block_headings(stack: Stack) -> list[Frame]:
    """Return a frame for the heading of each block that encloses a call, outermost first."""
    found = []
    for frame in reversed(stack):
        framework_loops = [
            Block("loop", line=0, text=heading)
            for pattern, heading in _FRAMEWORK_LOOPS.items()
            if re.search(pattern, frame.label)
        ]
        for block in (*framework_loops, *frame.blocks):
            found.append(frame._replace(line=block.line, text=block.text, blocks=(block,)))
    return found


def loops(stack: Stack) -> dict[Loop, Frame]:
    """Return the headings of the loops around a call by their places, outermost first."""
    return {(each.file, each.line): each for each in loop_headings(stack)}


def loop_headings(stack: Stack) -> Stack:
    """Return the headings of the loops around a call, outermost first."""
    return tuple(each for each in _block_headings(stack) if each.kind == "loop")


def own_tests(parting: Parting) -> list[Frame]:
    """Return the tests that enclose the first side's call and not the second's, outermost first."""
    theirs = _block_headings(parting.second.site.stack)
    ours = _block_headings(parting.first.site.stack)
    return [each for each in ours if each.kind in blocks.TESTS and each not in theirs]


def _is_behind_any_test(parting: Parting) -> bool:
    """Return whether the first side's call depends on a condition that the second's does not."""
    return is_on_own_path(parting) or any(map(is_user_frame, own_tests(parting)))


def is_on_own_path(parting: Parting) -> bool:
    """Return whether the first side's call is behind a rank test, or a branch that only it ran."""
    is_decorated = has_frame_matching(parting.first.site.stack, "/rank_zero.py:")
    has_a_test = any(is_guarded((test,)) for test in own_tests(parting))
    return parting.first.is_on_own_branch or is_decorated or has_a_test


def _fork(parting: Parting) -> tuple[Frame | None, Frame | None]:
    """Return each side's outermost frame at which the stacks of their calls differ.

    A difference in the user's code is preferred. A frame is None if that side's stack ends there,
    and both are None if the stacks are the same.
    """
    stacks = parting.first.site.stack, parting.second.site.stack
    users_frames = [tuple(filter(is_user_frame, stack)) for stack in stacks]
    for first, second in (users_frames, stacks):
        for ours, theirs in zip_longest(reversed(first), reversed(second)):
            if not ours or not theirs or not _is_same_place(ours, theirs):
                return ours, theirs
    return None, None


def tests_at_the_fork(parting: Parting) -> list[Frame]:
    """Return those of `own_tests` that are in the function where the two sides' stacks fork."""
    fork, _ = _fork(parting)
    return [test for test in own_tests(parting) if fork and test.label == fork.label]


def rank_test(parting: Parting) -> Frame | None:
    """Return the outermost of `tests_at_the_fork` that tests the rank, if any does.

    A test such as `if rank == 0:` is the likely reason why the sides diverged, so the report points
    at it.
    """
    return next((test for test in tests_at_the_fork(parting) if is_guarded((test,))), None)


def _is_issued_by_a_library(stack: Stack) -> bool:
    """Return whether torch.distributed was called by a library, and not by the user's code."""
    callers = [frame for frame in stack if "c10d" not in frame.file]
    return not callers or not is_user_frame(callers[0])


def counters(parting: Parting, names: Sequence[str]) -> list[tuple[int, int]]:
    """Return the (first side, second side) values of the named variables that are counters.

    A variable is left out unless it is a whole number on both sides.
    """
    ours = parting.first.values
    theirs = parting.second.values
    pairs = ((ours.get(name, ""), theirs.get(name, "")) for name in names)
    return [(int(a), int(b)) for a, b in pairs if a.isdecimal() and b.isdecimal()]


def _outer_counters(parting: Parting) -> list[tuple[int, int]]:
    """Return both sides' counters of the loops around `parting.loop`, and then their epochs."""
    every = loop_headings(parting.first.site.stack)
    outer = every[: every.index(parting.loop[0])]
    names = [name for loop in outer for name in variables_of(loop)]
    return counters(parting, [*names, "epoch"])


def _is_in_a_later_round(parting: Parting) -> bool | None:
    """Return whether the first side is in a later round of an outer loop, or None if unknown."""
    their_stack = parting.second.site.stack
    is_in_a_trainer = has_frame_matching(their_stack, "/(fit_loop|trainer).py:")
    shared_loops = loops(their_stack).keys() & loops(parting.first.site.stack).keys()
    if not is_in_a_trainer and not shared_loops:
        return False  # There is no outer loop that could have started another round.
    outer = _outer_counters(parting)
    if not outer:
        return None
    for ours, theirs in outer:
        if ours != theirs:
            return ours > theirs
    return False


def compare_steps(parting: Parting) -> str:
    """Return "equal" if the side that left a loop had got as far in it as the other side is now.

    Return "unequal" if it left at an earlier step, and "" if the loop's counters do not show which.
    """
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
    # `left_from` is where the rank began to exit, or was last seen before it was killed.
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
    """Return the side whose next call fits the order of the earlier calls less well.

    A training loop repeats itself. Suppose that the shared calls are A A B A A, and that one side
    now makes B and the other A. The sequence A A B has occurred before and A A A has not, so the
    side that makes A is returned. The result is None in a tie, or if either call is new.
    """
    if not (parting.was_made(parting.first) and parting.was_made(parting.second)):
        return None
    # Write each call site as one character, so that sequences can be searched as substrings.
    shared = parting.shared or ()
    letters = {site: chr(number) for number, site in enumerate(dict.fromkeys(shared))}
    past = "".join(letters[site] for site in shared)

    def longest_precedent(side: PartedSide) -> int:
        """Return how many calls, ending with this side's next, have occurred in that order."""
        calls = past + letters[side.site]
        length = 1
        while length < len(past) and calls[-length - 1 :] in past:
            length += 1
        return length

    ours, theirs = longest_precedent(parting.first), longest_precedent(parting.second)
    if ours == theirs:
        return None
    return parting.first if ours < theirs else parting.second

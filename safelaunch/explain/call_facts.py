"""Collect the facts about mismatched collectives that report/advice.toml matches and quotes.

facts.py merges these records with its own. A side is a group of ranks that wait at the same place,
and a parting (see find_parting.py) is the point at which two sides stopped making the same calls.
The first side is the one that makes the call in question. A fact that is unknown is empty.

An inspection is the detailed reading of a rank (its variables, threads and past calls) that is made
only for a report.
"""

from __future__ import annotations

from typing import NamedTuple

from ..base import words
from ..model import Evidence, Frame, Helper, Parting, PartingKind, Rank, Stack, Verdict
from ..model.stacks import (
    frames_below_user_code,
    innermost_user_frame,
    is_at_backward,
    is_user_frame,
    place_of,
    user_frame_as_stack,
)
from ..model.torch_calls import has_frame_matching
from . import blocks, parting_kinds, side_values
from .mismatch import call_of
from .stalls import relevant_helpers


class CallFacts(NamedTuple):
    """The call that the first side makes, and the second does not."""

    call: str = ""  # its operation, such as "all_reduce"
    ours: str = ""  # its stack, as `stack_as_text` gives it
    lone_call: str = ""  # the same, but empty if all ranks make that call in each round of a loop
    is_guarded: bool = False  # The call is inside a test of the rank.
    trains: bool = False  # DDP makes the call in every training step.
    loop: str = ""  # "batches" or "items": what the innermost loop around it goes over


class PartingFacts(NamedTuple):
    """How the two sides diverged. Ranks are given in words, such as "ranks 1-3"."""

    way: str = ""  # the value of a model.PartingKind
    theirs: str = ""  # the stack of the second side's next call
    first: str = ""  # the ranks of the first side
    second: str = ""  # the ranks of the second side
    odd: str = ""  # the ranks of the smaller side; the second side if it is the one blamed
    usual: str = ""  # the ranks of the other side
    more: str = ""  # whether the odd side has made "more" or "fewer" rounds of the loop
    rank_test_at: str = ""  # the place of a rank test in the function where the two stacks fork
    # The loop can be cut short, and without every rank's record of lines we cannot rule that out.
    may_have_jumped: bool = False
    steps: str = ""  # "equal" or "unequal": how far the sides got in the loop that the second left
    items: str = ""  # "differ" or "may differ": the sides' items in the loop that both are in


class SideFacts(NamedTuple):
    """What the variables and threads of the ranks on either side show."""

    head_start: str = ""  # a counter that has differed from the start, with each side's value
    stop_flag: str = ""  # the name of a Trainer's stop flag that only one side has set
    signal: str = ""  # the signal whose handler a rank is in, and that rank
    side_thread: str = ""  # the stack of a thread, not the main one, that issues collectives
    no_gradient: str = ""  # the parameters whose gradients DDP still waits for, and on which rank
    modules: str = ""  # the first FSDP module that the sides do not have in common
    caught: str = ""  # which rank caught which exception, if only one side did


def stack_as_text(stack: Stack) -> str:
    """Return a stack as text for the patterns in advice.toml to search.

    There is a line of `file:function` for each library frame. The two library frames just below the
    user's code are then repeated after `called `. The text of the user's line comes last.
    """
    library_lines = [frame.label for frame in stack if not is_user_frame(frame)]
    below_user_code = library_lines[: len(frames_below_user_code(stack))]
    called = [f"called {line}" for line in below_user_code[-2:]]
    user_lines = [frame.text for frame in user_frame_as_stack(stack)]
    return "\n".join([*library_lines, *called, *user_lines])


def awaited_helper(rank: Rank) -> Helper | None:
    """Return the thread or child process that a rank waits for, if one is known."""
    helpers = relevant_helpers(rank)
    return helpers[0] if helpers and (helpers[0].is_awaited or helpers[0].pid) else None


def of_the_call(verdict: Verdict, evidence: Evidence) -> CallFacts:
    """Return the facts about the call that a verdict concerns.

    That is the first side's call if there is a parting, and the call of the ranks left behind if a
    rank has left. Otherwise it is the culprit's call, or that of a helper that it waits for.
    """
    if verdict.parting:
        return _of_the_first_sides_call(verdict.parting)
    culprit = verdict.subjects[0] if verdict.subjects else None
    operation = call_of(culprit) if culprit else ""
    if verdict.cause == "rank-left":
        left_behind = (rank for rank in evidence.ranks if rank.number in verdict.waiting)
        facts = _of_a_stack(operation, next(map(parting_kinds.call_stack, left_behind), ()))
        return facts._replace(lone_call=facts.ours if facts.is_guarded or not facts.loop else "")
    helper = culprit and awaited_helper(culprit)
    lone_call = stack_as_text(helper.stack) if helper and helper.communicates else ""
    return CallFacts(operation, lone_call=lone_call)


def _of_the_first_sides_call(parting: Parting) -> CallFacts:
    """Return the facts about the first side's next call after the parting."""
    first, second, way = parting.first, parting.second, parting.way
    facts = _of_a_stack(first.site.operation, first.site.stack, parting.loop)
    if way in (PartingKind.GOES_ON, PartingKind.SAME_LINE):
        return facts
    suspects = [first]
    if way is PartingKind.UNKNOWN:
        # Nothing shows which side is wrong, so suspect the smaller one, or both in a tie.
        fewest = min(len(first.ranks), len(second.ranks))
        suspects = [
            each.first
            for each in (parting, parting.with_sides_swapped)
            if len(each.first.ranks) == fewest
            and not parting_kinds.may_have_left_a_loop_early(each)
        ]
    stacks = [side.site.stack for side in suspects]
    if way is not PartingKind.MAKES_EXTRA:
        stacks = [stack for stack in stacks if not _is_ddp_training_call(stack)]
    return facts._replace(lone_call="\n".join(map(stack_as_text, stacks)))


def _of_a_stack(operation: str, stack: Stack, left_loop: Stack = ()) -> CallFacts:
    """Describe a call. `left_loop` has the loop that the other side has left, if that is known."""
    trains = _is_ddp_training_call(stack)
    loops = left_loop or parting_kinds.loop_headings(stack)
    kind_of_loop = ""
    if loops:
        loop = loops[-1]
        # A loop inside a forward pass goes over layers or experts, whatever its heading says.
        is_over_batches = (trains or blocks.is_over_data(loop)) and loop.function != "forward"
        kind_of_loop = "batches" if is_over_batches else "items"
    return CallFacts(
        call=operation,
        ours=stack_as_text(stack),
        is_guarded=blocks.is_guarded(stack),
        trains=trains,
        loop=kind_of_loop,
    )


def _is_ddp_training_call(stack: Stack) -> bool:
    """Return whether a call is one that DDP makes in every training step."""
    if not stack:  # On a GPU, the backward pass issues its calls from a thread with no frames.
        return True
    if has_frame_matching(stack, "/fsdp/|/distributed/tensor/"):
        return False
    is_ddps = has_frame_matching(
        stack, "/torch/autograd/|/parallel/distributed.py:_(pre_forward|sync_buffers)"
    )
    return is_ddps or is_at_backward(stack)


def of_the_parting(parting: Parting, verdict: Verdict, evidence: Evidence) -> PartingFacts:
    """Return the facts about how the two sides diverged."""
    first, second = parting.first, parting.second
    second_is_odd = len(second.ranks) < len(first.ranks) or second.ranks == verdict.culprits
    has_a_way_out = any(loop.blocks[0].can_be_cut_short for loop in parting.loop)
    has_records = all(rank.details.lines_digest for rank in evidence.ranks)
    return PartingFacts(
        way=parting.way.value,
        theirs=stack_as_text(second.site.stack),
        first=words.ranks(first.ranks),
        second=words.ranks(second.ranks),
        odd=words.ranks(second.ranks if second_is_odd else first.ranks),
        usual=words.ranks(first.ranks if second_is_odd else second.ranks),
        more="fewer" if second_is_odd else "more",
        rank_test_at=_place_or_nothing(parting_kinds.rank_test(parting)),
        may_have_jumped=has_a_way_out and not has_records,
        steps=parting_kinds.compare_steps(parting) if parting.way is PartingKind.GOES_ON else "",
        items=side_values.compare_items(parting),
    )


def of_the_sides(parting: Parting) -> SideFacts:
    """Return the facts that the inspections of the two sides' variables and threads show."""
    facts = SideFacts(stop_flag=side_values.stop_flag(parting))
    first, second = parting.first, parting.second
    for side in first, second:
        who = words.ranks(side.inspected[:1])
        inspection = side.inspection
        if inspection.signal:
            facts = facts._replace(signal=f"{words.signal_name(inspection.signal)} on {who}")
        if inspection.no_gradient:
            facts = facts._replace(no_gradient=f"{words.some(inspection.no_gradient)} on {who}")
        for helper in inspection.helpers:
            if helper.communicates:
                facts = facts._replace(side_thread=stack_as_text(helper.stack))
    if name := side_values.head_start(parting):
        ours = f"{first.values[name]} on {words.ranks(first.inspected)}"
        theirs = f"{second.values[name]} on {words.ranks(second.inspected)}"
        facts = facts._replace(head_start=f"{name} is {ours}, and {theirs}")
    if modules := side_values.other_modules(parting):
        ours = f"{words.ranks(first.inspected[:1])} ran {modules[0]}"
        theirs = f"{words.ranks(second.inspected[:1])} ran {modules[1]}"
        facts = facts._replace(modules=f"{ours} where {theirs}")
    if caught := side_values.caught_on_one_side(parting):
        side, error = caught
        who = words.ranks(side.inspected[:1])
        raised_at = _place_or_nothing(innermost_user_frame(error.stack))
        facts = facts._replace(caught=f"{who} caught {error.type} from {raised_at}")
    return facts


def _place_or_nothing(frame: Frame | None) -> str:
    return place_of(frame) if frame else ""

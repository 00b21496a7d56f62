"""Advice on calls that cannot pair up. It follows from how the ranks parted."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ..base import words
from ..explain import aborts, mismatch, parting, stacks
from ..explain.ledger import first_calls
from ..explain.parting import Branch, Parting, Way
from ..model import WAITING, Detail, Rank, Stack, torch_calls
from . import hints
from .case import Advice, Case

_SAME_CALLS = "make every rank issue the same collectives in the same order."
_TOGETHER = "If a branch depends on a rank's own data, all_reduce the decision first."
_SAME_BATCHES = "give every rank the same number of batches"


def advise(case: Case) -> Advice:
    if case.verdict.detail is Detail.CALL_ABORTED:
        return _aborted(case)
    found, waiting = parting.find(case.verdict, case.evidence), case.evidence.having(WAITING)
    culprit, calls = case.culprit, [mismatch.oldest_call(rank) for rank in waiting]
    if found and (advice := _by_inspection(found)):
        return advice
    all_send = {rank.condition.inside for rank in waiting} <= torch_calls.POINT_TO_POINT
    if any(call and call.is_message for call in calls) or (all_send and not any(calls)):
        return _unanswered(waiting)
    if found and found.way is Way.GOES_ON:
        return _goes_on(found)
    if advice := _by_library(case, found):
        return advice
    if culprit.condition.uses_nccl and not culprit.condition.fresh:
        who = words.ranks_that(case.verdict.culprits, "holds", "hold")
        fix = "look for a collective before that line that the other ranks do not call, such as "
        note = f"{who} the GIL, which hides the pending call. A stuck GPU would look the same."
        return Advice(fix=f"{fix}the backward pass of an extra batch.", note=note)
    if case.verdict.detail is Detail.CALL_GROUP and not (found and found.way is Way.WAS_SKIPPED):
        fix = "issue collectives in one order on every rank, on every branch."
        return Advice("the ranks use their process groups in different orders.", fix)
    if found and found.way is Way.SAME_LINE and case.verdict.detail is Detail.CALL_SIZE:
        return _sizes(found.first.site.stack)
    return _by_branch(found) if found else Advice(fix=f"{_SAME_CALLS} {_TOGETHER}")


def _by_inspection(found: Parting) -> Advice | None:
    """What a rank has told of itself outweighs what its stack suggests."""
    branches = found.first, found.second
    if handling := next((each for each in branches if each.inspection.signal), None):
        who = words.ranks_that(handling.ranks, "makes", "make")
        return Advice(
            f"{who} that call in the handler of {words.signal(handling.inspection.signal)}. A "
            "signal finds each rank at another point of a step.",
            "let the handler only set a flag. Between steps, all_reduce the flag, and then save "
            "on every rank.",
        )
    helpers = (each for branch in branches for each in branch.inspection.helpers)
    if thread := next((each for each in helpers if each.communicates), None):
        is_a_save = "/checkpoint/" in hints.sketch(thread.stack)
        how = (
            "dcp.async_save(..., process_group=group)" if is_a_save else "and pass it to its calls"
        )
        return Advice(
            "a second thread issues collectives beside the main one, so the calls come in another "
            "order on each rank.",
            "run that thread on every rank, and give it a group of its own: "
            f'group = dist.new_group(backend="gloo"), {how}.',
        )
    ours, theirs = ({v.name: v.text for v in b.inspection.values if not v.scope} for b in branches)
    for name in (name for name in ours if name.startswith("should_")):
        if ours[name] != theirs.get(name, ours[name]):
            return Advice(
                f"a callback has set {name} on some ranks only.",
                "set it on every rank: decide on one, and broadcast the decision.",
            )
    return None


def _by_library(case: Case, found: Parting | None) -> Advice | None:
    if not found:
        if len({rank.condition.stack for rank in case.evidence.having(WAITING)}) == 1:
            return None  # All make that call, so it is not what only some do.
        known = hints.find(hints.HIDDEN_COLLECTIVES, _issued_at(case.culprit))
        return known and Advice(*known)
    ours, theirs = found.first.site.stack, found.second.site.stack
    if known := hints.find_in_both(ours, theirs):
        return Advice(*known)
    if found.way is Way.SAME_LINE or (found.way is Way.WAS_SKIPPED and _trains(found.first)):
        return None
    if known := hints.find(hints.HIDDEN_COLLECTIVES, ours):
        likely, fix = known
        if likely and parting.turn(found) and not parting.is_guarded(ours):
            return Advice(f"{likely.rstrip('.')}{_by_test(found)}.", f"{fix} {_TOGETHER}")
        return Advice(likely, fix)
    # The other side's call may be an innocent one, at which it waits.
    known = hints.find(hints.HIDDEN_COLLECTIVES, theirs) if found.way is Way.UNKNOWN else None
    return known and Advice(*known)


def _issued_at(rank: Rank) -> Stack:
    return rank.condition.issued_at or rank.condition.stack


def _trains(branch: Branch) -> bool:
    """Its call is one that DDP makes in every step."""
    stack, line = branch.site.stack, stacks.users_frame(branch.site.stack)
    if not line or "/fsdp/" in hints.sketch(stack):
        return not stack
    in_torch = ("/torch/autograd/", "/torch/nn/parallel/distributed.py")
    return "backward" in line.text or any(p in f.file for f in stack for p in in_torch)


def _goes_on(found: Parting) -> Advice:
    going, left, stack = found.first, found.second, found.first.site.stack
    ways = {kind: f"{os.path.basename(at.file)}:{at.line}" for kind, at in parting.ways_out(found)}
    if known := hints.find(hints.UNEVEN_LOOPS, stack):
        return Advice(*known)
    has_run_as_far = parting.has_run_as_far(found)
    if has_run_as_far and "break" not in ways:
        return _skipped(found, "ran as many batches as the others, but skipped one's collective")
    odd, more = (left, "fewer") if len(left.ranks) < len(going.ranks) else (going, "more")
    if _trains(going) or parting.is_over_batches(stack, found.loop):
        likely = f"{words.ranks_that(odd.ranks, 'has', 'have')} {more} batches than the others"
        fix = _SAME_BATCHES + hints.how_to_even_out(stack, _trains(going))
    else:
        who = words.ranks_that(odd.ranks, "goes", "go")
        likely = f"{who} round the loop at {ways['loop']} {more} times than the others"
        fix = hints.SAME_ITEMS
    if "break" in ways:
        early = f"{words.ranks(left.ranks)} left the loop early (by the break at {ways['break']})"
        stop = "stop on all ranks or on none: all_reduce or broadcast the decision before the break"
        return Advice(f"{early}; or {likely}.", f"{stop}.", other_fix=fix)
    if "continue" in ways and has_run_as_far is None:
        likely += f", or {words.ranks(left.ranks)} skipped one (at {ways['continue']})"
        return Advice(f"{likely}.", fix, other_fix=hints.SKIP_TOGETHER)
    return Advice(f"{likely}.", fix)


def _skipped(found: Parting, did: str) -> Advice:
    likely = f"{words.ranks(found.second.ranks)} {did}{_by_test(found)}."
    if not _trains(found.first):
        return Advice(likely, f"make that call on every rank, or on none. {_TOGETHER}")
    unused = (
        "if a parameter gets no gradient on some rank, pass find_unused_parameters=True to DDP. "
        "Use no_sync() in the same steps on every rank."
    )
    return Advice(likely, hints.SKIP_TOGETHER, other_fix=unused)


def _by_test(found: Parting) -> str:
    file, block = parting.turn(found) or ("", None)
    return f" (by the test at {os.path.basename(file)}:{block.line})" if block else ""


def _by_branch(found: Parting) -> Advice:
    if found.way is Way.WAS_SKIPPED:
        return _skipped(found, "skipped one call that all had made before")
    if found.way is not Way.MAKES_EXTRA and not parting.turn(found):
        return Advice(fix=f"{_SAME_CALLS} {_TOGETHER}")
    likely = f"{words.ranks(found.first.ranks)} took a branch that the others did not"
    likely += f"{_by_test(found)}."
    if parting.is_guarded(found.first.site.stack):
        call = found.first.site.operation
        fix = f"let every rank make that {call} call, outside the test of the rank; or remove it."
        return Advice(likely, fix)
    return Advice(likely, f"{_SAME_CALLS} {_TOGETHER}")


def _sizes(stack: Stack) -> Advice:
    return Advice(*hints.find(hints.UNEQUAL_SIZES, stack) or ())


def _aborted(case: Case) -> Advice:
    """The ranks are gone, so only the stacks at which they failed can tell their calls apart."""
    errors = {r.number: r.condition.error for r in case.evidence.ranks if r.condition.error}
    first = errors[case.verdict.subjects[0].number]
    others = [error.stack for error in errors.values() if error.stack and error.type]
    ours, line = first.stack, aborts.line_of(first.stack)
    others = [stack for stack in others if not aborts.has_gone_on(stack, ours)]
    theirs = next((s for s in others if aborts.line_of(s) != line), ours)
    known = hints.find_in_both(ours, theirs)
    if not known and theirs is not ours:
        suspects = sorted((ours, theirs), key=lambda stack: not parting.is_guarded(stack))
        known = hints.find(hints.HIDDEN_COLLECTIVES, suspects[0])
        likely, fix = "the ranks are in different calls", f"{_SAME_CALLS} {_TOGETHER}"
        if torch_calls.distributed_call(ours) == torch_calls.distributed_call(theirs):
            likely += ", or pass tensors of different shapes or types"
            fix += " Give each call's tensor one shape and type on every rank."
        known = known or (f"{likely}.", fix)
    note = "gloo aborts a rank that is sent more than it expects; its message above has both sizes."
    return (Advice(*known) if known else _sizes(ours))._replace(note=note)


def _unanswered(waiting: Sequence[Rank]) -> Advice:
    messages = [(r.number, call) for r in waiting for call in first_calls(r) if call.is_message]
    sent = {(number, call.peer): call.size for number, call in messages if call.operation == "send"}
    for number, call in messages:
        theirs = sent.get((call.peer, number), 0) if call.operation == "recv" else 0
        if call.size and theirs and call.size != theirs:
            likely = f"rank {call.peer} sends {theirs} bytes where rank {number} expects "
            likely += f"{call.size}."
            return Advice(likely, "send the shape first, or pad the tensors to one shape.")
    likely = "a rank waits for a message, or a receiver, that its peer has not got to."
    if any(call.batch for _, call in messages):
        return Advice(likely, "give each send in a batch its receive, in a batch of the peer's.")
    fix = "let one side send first, and check peers and tags; or use batch_isend_irecv."
    return Advice(likely, fix)

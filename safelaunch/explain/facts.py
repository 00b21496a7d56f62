"""What is known of a verdict, as one flat record. report/advice.toml matches it, and quotes it."""

from __future__ import annotations

from typing import NamedTuple

from ..base import words
from ..base.words import some
from ..model import (
    Awaited,
    Bearing,
    Evidence,
    Frame,
    Parting,
    Rank,
    Stack,
    Verdict,
    Way,
    numbers,
)
from ..model import gpu_faults as faults
from ..model.stacks import called_part, is_at_backward, is_users, place_of, users_frame, users_part
from ..model.torch_calls import POINT_TO_POINT, RENDEZVOUS, passes
from . import blocks, contrast, ways
from .blocks import is_over_data
from .mismatch import call_of
from .stalls import callback_of, telling_helpers


class Facts(NamedTuple):
    """Ranks and places are in words, and stacks are sketches. What is not known is empty."""

    cause: str = ""
    detail: str = ""
    is_warning: bool = False
    waiting: str = ""  # the ranks that are held up
    timed_out: str = ""  # and those that torch's own timeout has ended
    peers_errors: str = ""
    lacks_records: bool = False
    all_use_gloo: bool = False
    all_are_joining: bool = False

    # The launch, for a command that would mend it:
    script: str = ""  # with its arguments, but for the --devices that we read after it
    devices_flag: str = ""  # those words
    devices: int = 0  # on each node
    nodes: int = 0
    is_even: bool = False
    is_slurm: bool = False
    has_gpus: bool = False
    maker: str = ""  # Trainer or Fabric
    wanted_devices: int = 0
    wanted_nodes: int = 0

    # The rank in which the fault shows:
    culprits: str = ""
    host: str = ""
    has_joined: bool = False
    code: int = 0
    error: str = ""  # its type, its text and its sketch
    out_of_memory: bool = False
    failed_on_our_flag: bool = False
    holds_the_gil: bool = False
    wait: str = ""  # as model.Awaited names it
    holder: int = 0
    helper: str = ""  # "communicates" or "forked", of the thread or process that it waits for
    stuck_at: str = ""  # its own stack, or that of the worker, callback or helper that it waits for
    gpu: str = ""
    xid: int = 0
    is_hardwares: bool = False

    # The call that the first side makes, and the second does not:
    call: str = ""
    ours: str = ""
    theirs: str = ""  # the second side's next call
    lone_call: str = ""  # `ours`, unless it is one that all make in each round
    is_guarded: bool = False  # by a test of the rank
    trains: bool = False  # DDP makes it in every step.
    loop: str = ""  # "batches" or "items": what the innermost loop around it goes over
    messages: str = ""  # "plain" or "batched", if ranks wait in sends and receives
    uneven_message: str = ""

    # How the sides parted:
    way: str = ""  # as explain.ways.Way names it
    first: str = ""
    second: str = ""
    odd: str = ""  # the smaller side
    usual: str = ""  # the larger side
    more: str = ""  # "more" or "fewer", as the smaller side has gone round the loop
    rank_test_at: str = ""  # a test of the rank, in the function where the call chains part
    loop_at: str = ""
    may_have_jumped: bool = False  # That loop has a way out, and no record shows that none ran.
    steps: str = ""  # "equal" or "unequal", in the loop that the second has left
    items: str = ""  # "differ" or "may differ", in the loop that both are in
    head_start: str = ""  # a counter, with each side's value
    stop_flag: str = ""
    signal: str = ""
    side_thread: str = ""  # that issues collectives beside the main one
    no_gradient: str = ""
    modules: str = ""
    caught: str = ""
    # The branch that only some ranks ran, if one explains the fault:
    stray: str = ""  # those ranks
    bearing: str = ""  # as model.Bearing names it
    jump: str = ""  # by which the culprits skipped a collective
    branch_at: str = ""
    branch_is_rank_test: bool = False
    branch_texts: str = ""  # the lines of all the branches that are shown
    retried: str = ""  # the type of an exception that the culprit keeps catching
    has_old_store_file: bool = False


def of(verdict: Verdict, evidence: Evidence, given: Facts) -> Facts:
    as_they_waited = {rank.number: rank for rank in verdict.timed_out}
    ranks = tuple(as_they_waited.get(rank.number, rank) for rank in evidence.ranks)
    evidence = evidence._replace(ranks=ranks)
    facts = _of_the_job(given, verdict, evidence)
    for rank in verdict.subjects[:1]:
        facts = _of_the_culprit(facts, rank, evidence)
    facts = _of_the_branches(facts, verdict)
    if found := verdict.parting:
        facts = _of_the_sides(_of_the_parting(facts, found, verdict), found)
        has_records = all(rank.condition.lines_digest for rank in ranks)
        return facts._replace(may_have_jumped=facts.may_have_jumped and not has_records)
    if verdict.cause == "rank-left":
        left_behind = (rank for rank in ranks if rank.number in verdict.waiting)
        facts = _of_the_call(facts, next(map(ways.call_stack, left_behind), ()))
        return facts._replace(lone_call=facts.ours if facts.is_guarded or not facts.loop else "")
    return facts


def sketch(stack: Stack) -> str:
    """A line of `file:function` for each library frame, and the text of the user's own line.

    The library's function that the user's code has called stands there again, after `called `.
    """
    lines = [frame.label for frame in stack if not is_users(frame)]
    called = [f"called {line}" for line in lines[: len(called_part(stack))][-2:]]
    return "\n".join([*lines, *called, *(frame.text for frame in users_part(stack))])


def _of_the_job(facts: Facts, verdict: Verdict, evidence: Evidence) -> Facts:
    launch = evidence.launch
    live = evidence.live
    return _of_the_messages(facts, evidence.waiting)._replace(
        cause=verdict.cause or "",
        detail=verdict.detail.name.lower() if verdict.detail else "",
        culprits=words.ranks(verdict.culprits),
        waiting=words.ranks(verdict.waiting),
        timed_out=words.ranks(numbers(verdict.timed_out)),
        peers_errors=evidence.errors,
        lacks_records=verdict.outcome == "stalled"
        and launch.probed
        and not any(r.record.is_whole for r in live),
        all_use_gloo=all(rank.record.is_whole and not rank.condition.uses_nccl for rank in live),
        all_are_joining=all(rank.inside == RENDEZVOUS for rank in live),
        has_old_store_file=any(
            r.join and r.join.has_old_file and not r.join.done for r in evidence.ranks
        ),
        devices=launch.devices,
        nodes=launch.nodes,
        is_even=launch.is_even,
        is_slurm=launch.slurm,
        has_gpus=bool(launch.gpus),
    )


def _of_the_branches(facts: Facts, verdict: Verdict) -> Facts:
    texts = (line.text for branch in verdict.branches for line in branch.lines)
    facts = facts._replace(branch_texts="\n".join(texts))
    if not verdict.branches or (branch := verdict.branches[0]).bearing is Bearing.UNKNOWN:
        return facts
    has_skipped = branch.bearing is Bearing.SKIPS_A_CALL and branch.ranks == verdict.culprits
    return facts._replace(
        stray=words.ranks(branch.ranks),
        bearing=branch.bearing.value,
        jump=branch.jump if has_skipped else "",
        branch_at=place_of(branch.shown),
        branch_is_rank_test=blocks.is_a_rank_test(branch.test),
    )


def _of_the_messages(facts: Facts, waiting: list[Rank]) -> Facts:
    calls = [(rank.number, call) for rank in waiting for call in rank.first_calls]
    messages = [(number, call) for number, call in calls if call.is_message]
    sent = {(number, call.peer): call.size for number, call in messages if call.operation == "send"}
    for number, call in messages:
        size = sent.get((call.peer, number)) if call.operation == "recv" else None
        if size and call.size not in (0, size):
            uneven = f"rank {call.peer} sends {size} bytes where rank {number} expects {call.size}"
            facts = facts._replace(uneven_message=uneven)
    all_send = {rank.inside for rank in waiting} <= POINT_TO_POINT
    if messages or (waiting and all_send and not calls):
        return facts._replace(messages="batched" if any(c.batch for _, c in messages) else "plain")
    return facts


def _of_the_culprit(facts: Facts, rank: Rank, evidence: Evidence) -> Facts:
    condition = rank.condition
    helper = next(iter(telling_helpers(rank)), None)
    stack = condition.worker or callback_of(rank) or rank.stack
    if helper and (helper.is_awaited or helper.pid):
        stack = helper.stack
        if helper.communicates:
            facts = facts._replace(helper="communicates", lone_call=sketch(stack))
        elif helper.is_forked and helper.wait is Awaited.LOCK:
            facts = facts._replace(helper="forked")
    if error := rank.error:
        facts = facts._replace(error=f"{error.label}\n{sketch(error.stack)}")
    if condition.inspection and (retried := condition.inspection.retried):
        facts = facts._replace(retried=retried.type)
    if fault := condition.gpu_fault:
        facts = facts._replace(
            gpu=fault.uuid, xid=fault.xid, is_hardwares=faults.is_hardwares(fault)
        )
    if join := rank.join:
        devices = join.world // max(evidence.launch.nodes, 1)
        facts = facts._replace(has_joined=True, wanted_devices=devices)
    if shape := condition.shape:
        facts = facts._replace(
            maker=shape.maker, wanted_devices=shape.devices, wanted_nodes=shape.nodes
        )
    return facts._replace(
        host=rank.host,
        code=rank.code or 0,
        out_of_memory=condition.out_of_memory,
        failed_on_our_flag=condition.failed_on_our_flag,
        holds_the_gil=condition.uses_nccl and not condition.fresh,
        wait=condition.wait.kind.value,
        holder=condition.wait.holder,
        stuck_at=""
        if condition.wait.kind is Awaited.LOADER and not condition.worker
        else sketch(stack),
        call=call_of(rank),
    )


def _of_the_call(facts: Facts, stack: Stack, left: Stack = ()) -> Facts:
    """`left` begins with the loop that the other side has left, if that is known."""
    trains = _trains(stack)
    for loop in left[:1] or ways.headings(stack)[-1:]:
        # A loop inside a forward pass goes over layers or experts, whatever its heading says.
        is_over_batches = (trains or is_over_data(loop)) and loop.function != "forward"
        facts = facts._replace(loop="batches" if is_over_batches else "items")
    return facts._replace(
        ours=sketch(stack),
        is_guarded=blocks.is_guarded(stack),
        trains=trains,
    )


def _trains(stack: Stack) -> bool:
    """On a GPU, the backward pass issues its calls from a thread that has no frames."""
    is_ddps = passes(stack, "/torch/autograd/|/parallel/distributed.py:_(pre_forward|sync_buffers)")
    return not stack or (
        not passes(stack, "/fsdp/|/distributed/tensor/") and (is_ddps or is_at_backward(stack))
    )


def _at(statement: Frame | None) -> str:
    return place_of(statement) if statement else ""


def _of_the_parting(facts: Facts, found: Parting, verdict: Verdict) -> Facts:
    first, second, way = found.first, found.second, found.way
    facts = _of_the_call(facts, first.site.stack, found.loop)
    loop = found.loop[0] if found.loop else None
    is_fewer = len(second.ranks) < len(first.ranks) or second.ranks == verdict.culprits
    # With no sign of which side strays, only the call of the smaller side is suspect.
    suspects = [first]
    if way is Way.UNKNOWN:
        fewest = min(len(first.ranks), len(second.ranks))
        suspects = [side for side in (first, second) if len(side.ranks) == fewest]
    lone = [b.site.stack for b in suspects if way is Way.MAKES_EXTRA or not _trains(b.site.stack)]
    return facts._replace(
        call=first.site.operation,
        lone_call="" if way in (Way.GOES_ON, Way.SAME_LINE) else "\n".join(map(sketch, lone)),
        steps=ways.steps(found) if way is Way.GOES_ON else "",
        items=contrast.items(found),
        stop_flag=contrast.stop_flag(found),
        theirs=sketch(second.site.stack),
        way=way.value,
        first=words.ranks(first.ranks),
        second=words.ranks(second.ranks),
        odd=words.ranks(second.ranks if is_fewer else first.ranks),
        usual=words.ranks(first.ranks if is_fewer else second.ranks),
        more="fewer" if is_fewer else "more",
        rank_test_at=_at(ways.rank_test(found)),
        loop_at=_at(loop),
        may_have_jumped=bool(loop and loop.blocks[0].can_be_cut_short),
    )


def _of_the_sides(facts: Facts, found: Parting) -> Facts:
    for side in found.first, found.second:
        who = words.ranks(side.inspected[:1])
        told = side.inspection
        if told.signal:
            facts = facts._replace(signal=f"{words.signal(told.signal)} on {who}")
        if told.no_gradient:
            facts = facts._replace(no_gradient=f"{some(told.no_gradient)} on {who}")
        for helper in (each for each in told.helpers if each.communicates):
            facts = facts._replace(side_thread=sketch(helper.stack))
    if name := contrast.head_start(found):
        ours = found.first.values[name]
        theirs = found.second.values[name]
        first, second = words.ranks(found.first.inspected), words.ranks(found.second.inspected)
        facts = facts._replace(head_start=f"{name} is {ours} on {first}, and {theirs} on {second}")
    if pair := contrast.other_modules(found):
        one, other = (words.ranks(side.inspected[:1]) for side in (found.first, found.second))
        facts = facts._replace(modules=f"{one} ran {pair[0]} where {other} ran {pair[1]}")
    if catcher := contrast.catcher(found):
        side, error = catcher
        raised_at = _at(users_frame(error.stack))
        facts = facts._replace(
            caught=f"{words.ranks(side.inspected[:1])} caught {error.type} from {raised_at}"
        )
    return facts

"""Collect what is known of a verdict, under the names that report/advice.toml matches and quotes.

A verdict says why a job stalled or failed and which ranks are to blame. Each record here describes
one aspect of it, and `collect` merges them into one flat table for report/events.py. So a field's
name must be unique among all the records, including those of call_facts.py.

Ranks and places are given in words ("ranks 1-3", "train.py:40"), and stacks as the text of
`stack_as_text`. A fact that is unknown is empty, 0 or False.

An inspection is the detailed reading of a rank (its variables, threads and past calls) that is made
only for a report. A parting is the point at which two groups of ranks stopped making the same
collectives.
"""

from __future__ import annotations

from typing import NamedTuple

from ..base import words
from ..model import Awaited, Evidence, Rank, Relevance, Verdict, numbers
from ..model import gpu_faults as faults
from ..model.stacks import place_of
from ..model.torch_calls import POINT_TO_POINT, RENDEZVOUS
from . import blocks, call_facts
from .call_facts import CallFacts, PartingFacts, SideFacts, stack_as_text
from .stalls import callback_of

Facts = dict[str, object]


class CommandFacts(NamedTuple):
    """What the user typed, for advice that gives a line to copy."""

    script: str = ""  # with its arguments, except a --devices that we read after it
    devices_flag: str = ""  # that --devices, with its value
    is_warning: bool = False  # The job is left running.


class LaunchFacts(NamedTuple):
    """How the job was launched."""

    devices: int = 0  # on each node
    nodes: int = 0
    is_even: bool = False  # Every node has the same number of ranks.
    is_slurm: bool = False
    has_gpus: bool = False


class JobFacts(NamedTuple):
    """The verdict, and what is true of the ranks as a whole."""

    cause: str = ""
    detail: str = ""  # the name of a model.Detail, in lower case
    culprits: str = ""  # the ranks that are blamed
    waiting: str = ""  # the ranks that are held up
    timed_out: str = ""  # the ranks that torch's own timeout has ended
    peers_errors: str = ""  # the type and message of every rank's error
    lacks_records: bool = False  # The job has stalled, and no rank has a Flight Recorder.
    all_use_gloo: bool = False  # Every live rank has a Flight Recorder, and none uses NCCL.
    all_are_joining: bool = False  # Every live rank is in init_process_group.
    has_old_store_file: bool = False  # A rank waits at a file:// store from before this job.


class MessageFacts(NamedTuple):
    """The sends and receives in which ranks wait."""

    messages: str = ""  # "plain" or "batched", if there are any
    uneven_message: str = ""  # a sentence on a send whose size its receive does not expect


class CulpritFacts(NamedTuple):
    """The rank in which the fault shows most clearly."""

    host: str = ""
    has_joined: bool = False  # It has called init_process_group.
    code: int = 0  # its exit code; negative for a signal
    error: str = ""  # the type, message and stack of its exception
    retried: str = ""  # the type of an exception that it keeps catching
    out_of_memory: bool = False
    failed_on_our_flag: bool = False  # Its traceback involves safelaunch's `--devices`.
    holds_the_gil: bool = False  # It uses NCCL, and the probe inside it has stopped answering.


class WaitFacts(NamedTuple):
    """What the culprit waits for, outside torch.distributed."""

    wait: str = ""  # the value of a model.Awaited
    holder: int = 0  # the pid that holds the file lock that it waits for
    # "communicates" if it waits for a thread or process that is in a collective, and "forked" if it
    # waits for a forked process that is stuck on a lock.
    helper: str = ""
    stuck_at: str = ""  # its own stack, or that of the worker, callback or helper that it waits for


class GpuFacts(NamedTuple):
    """The fault of the culprit's GPU."""

    gpu: str = ""  # its UUID
    xid: int = 0  # the error code of NVIDIA's driver
    is_hardware_fault: bool = False


class ShapeFacts(NamedTuple):
    """The devices and nodes that the script asks for."""

    maker: str = ""  # Trainer or Fabric
    wanted_devices: int = 0
    wanted_nodes: int = 0


class BranchFacts(NamedTuple):
    """The branch that only some ranks ran, if one explains the fault."""

    stray: str = ""  # the ranks that ran it
    relevance: str = ""  # the value of a model.Relevance
    jump: str = ""  # how the culprits skipped a collective, such as "continue" or "except"
    branch_at: str = ""  # the file and line to show
    branch_is_rank_test: bool = False  # Its condition appears to depend on the rank.
    branch_texts: str = ""  # the lines of all the branches that are shown


_RECORDS = (
    CommandFacts(),
    LaunchFacts(),
    JobFacts(),
    MessageFacts(),
    BranchFacts(),
    CulpritFacts(),
    WaitFacts(),
    GpuFacts(),
    ShapeFacts(),
    CallFacts(),
    PartingFacts(),
    SideFacts(),
)
# Every fact, with the value that it has when it is unknown.
UNKNOWN: Facts = {name: value for each in _RECORDS for name, value in each._asdict().items()}


def collect(verdict: Verdict, evidence: Evidence, command: CommandFacts) -> Facts:
    """Return every fact by its name."""
    # Describe ranks that torch's timeout has ended as they were while they still waited.
    as_they_waited = {rank.number: rank for rank in verdict.timed_out}
    ranks = tuple(as_they_waited.get(rank.number, rank) for rank in evidence.ranks)
    evidence = evidence._replace(ranks=ranks)
    records: list[NamedTuple] = [
        command,
        _of_the_launch(evidence),
        _of_the_job(verdict, evidence),
        _of_the_messages(evidence.waiting),
        _of_the_branches(verdict),
        call_facts.of_the_call(verdict, evidence),
    ]
    if verdict.subjects:
        rank = verdict.subjects[0]
        records += [_of_the_culprit(rank), _of_the_wait(rank), _of_the_gpu(rank)]
        records.append(_of_the_shape(rank, evidence))
    if parting := verdict.parting:
        records.append(call_facts.of_the_parting(parting, verdict, evidence))
        records.append(call_facts.of_the_sides(parting))
    facts = dict(UNKNOWN)
    for record in records:
        facts.update(record._asdict())
    return facts


def _of_the_launch(evidence: Evidence) -> LaunchFacts:
    launch = evidence.launch
    return LaunchFacts(
        devices=launch.devices,
        nodes=launch.nodes,
        is_even=launch.is_even,
        is_slurm=launch.slurm,
        has_gpus=bool(launch.gpus),
    )


def _of_the_job(verdict: Verdict, evidence: Evidence) -> JobFacts:
    live = evidence.live
    has_a_recorder = any(rank.record.is_whole for rank in live)
    lacks_records = verdict.outcome == "stalled" and evidence.launch.probed and not has_a_recorder
    joins = [rank.join for rank in evidence.ranks if rank.join]
    return JobFacts(
        cause=verdict.cause or "",
        detail=verdict.detail.name.lower() if verdict.detail else "",
        culprits=words.ranks(verdict.culprits),
        waiting=words.ranks(verdict.waiting),
        timed_out=words.ranks(numbers(verdict.timed_out)),
        peers_errors=evidence.errors,
        lacks_records=lacks_records,
        all_use_gloo=all(rank.record.is_whole and not rank.condition.uses_nccl for rank in live),
        all_are_joining=all(rank.inside == RENDEZVOUS for rank in live),
        has_old_store_file=any(join.has_old_file and not join.done for join in joins),
    )


def _of_the_messages(waiting: list[Rank]) -> MessageFacts:
    """Return the facts about the sends and receives that these ranks wait in."""
    calls = [(rank.number, call) for rank in waiting for call in rank.first_calls]
    messages = [(number, call) for number, call in calls if call.is_message]
    # gloo does not record its sends and receives, so there only the stacks show them.
    all_are_unrecorded = waiting and not calls and all(r.inside in POINT_TO_POINT for r in waiting)
    if not messages and not all_are_unrecorded:
        return MessageFacts()
    sent = {(number, call.peer): call.size for number, call in messages if call.operation == "send"}
    uneven = ""
    for number, call in messages:
        size = sent.get((call.peer, number)) if call.operation == "recv" else None
        if size and call.size not in (0, size):
            uneven = f"rank {call.peer} sends {size} bytes where rank {number} expects {call.size}"
    is_batched = any(call.batch for _, call in messages)
    return MessageFacts("batched" if is_batched else "plain", uneven)


def _of_the_branches(verdict: Verdict) -> BranchFacts:
    """Return the facts about the verdict's first branch, or only the texts if none is relevant."""
    texts = "\n".join(line.text for branch in verdict.branches for line in branch.lines)
    if not verdict.branches or verdict.branches[0].relevance is Relevance.UNKNOWN:
        return BranchFacts(branch_texts=texts)
    branch = verdict.branches[0]
    has_skipped = branch.relevance is Relevance.SKIPS_A_CALL and branch.ranks == verdict.culprits
    return BranchFacts(
        stray=words.ranks(branch.ranks),
        relevance=branch.relevance.value,
        jump=branch.jump if has_skipped else "",
        branch_at=place_of(branch.shown),
        branch_is_rank_test=blocks.is_a_rank_test(branch.test),
        branch_texts=texts,
    )


def _of_the_culprit(rank: Rank) -> CulpritFacts:
    error = rank.error
    retried = rank.details.inspection and rank.details.inspection.retried
    return CulpritFacts(
        host=rank.host,
        has_joined=bool(rank.join),
        code=rank.code or 0,
        error=f"{error.label}\n{stack_as_text(error.stack)}" if error else "",
        retried=retried.type if retried else "",
        out_of_memory=rank.failure.out_of_memory,
        failed_on_our_flag=rank.failure.failed_on_our_flag,
        # A rank is not `fresh` if its probe, or its supervisor, has not answered lately.
        holds_the_gil=rank.condition.uses_nccl and not rank.condition.fresh,
    )


def _of_the_wait(rank: Rank) -> WaitFacts:
    """Return what a rank waits for, and the stack that best shows where that is stuck."""
    wait = rank.condition.wait
    stack = rank.details.worker or callback_of(rank) or rank.stack
    kind_of_helper = ""
    if helper := call_facts.awaited_helper(rank):
        stack = helper.stack
        if helper.communicates:
            kind_of_helper = "communicates"
        elif helper.is_forked and helper.wait is Awaited.LOCK:
            kind_of_helper = "forked"
    # The rank's own stack says nothing of why a worker that we cannot see is stuck.
    is_unseen_worker = wait.kind is Awaited.LOADER and not rank.details.worker
    stuck_at = "" if is_unseen_worker else stack_as_text(stack)
    return WaitFacts(wait.kind.value, wait.holder, kind_of_helper, stuck_at)


def _of_the_gpu(rank: Rank) -> GpuFacts:
    fault = rank.failure.gpu_fault
    return GpuFacts(fault.uuid, fault.xid, faults.is_hardware_fault(fault)) if fault else GpuFacts()


def _of_the_shape(rank: Rank, evidence: Evidence) -> ShapeFacts:
    """Return the shape that a rank's Trainer or Fabric asks for, or that its world size implies."""
    if shape := rank.setup.shape:
        return ShapeFacts(shape.maker, shape.devices, shape.nodes)
    if rank.join:
        return ShapeFacts(wanted_devices=rank.join.world // max(evidence.launch.nodes, 1))
    return ShapeFacts()

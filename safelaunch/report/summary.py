"""Summarise a verdict in one sentence, which is the headline of a report.

A verdict (model/verdict.py) is the diagnosis as data. It has a cause, and sometimes a detail that
says which form the cause takes. Its "subjects" are the ranks in which the fault shows, and its
"culprits" are the ranks that are blamed. The evidence is the state of every rank.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from ..base import words
from ..base.console import safe_lines
from ..base.iterables import grouped
from ..base.types import Json
from ..base.words import count, ranks_that, shorten, some
from ..explain.mismatch import call_of
from ..model import (
    GONE,
    Detail,
    Evidence,
    GpuFault,
    Join,
    Rank,
    Relevance,
    Verdict,
    cached_by_condition,
    numbers,
)

_MOST_GROUPS = 3  # of ranks, to describe in one headline
_MOST_VALUES = 4  # of a setting that differs between ranks
_ERROR_WIDTH = 200
# Templates by a verdict's detail, or by its cause if it has no detail. `_terms` gives the values,
# and `words.fill` explains forms such as {who:is|are}.
_HEADLINES: dict[object, str] = {
    "transport-stuck": "{who:has|have all} entered {call}, and it does not finish",
    Detail.MESSAGES: "{who:is|are} in sends and receives that match, and do not finish",
    "rank-left": "{who} {left} while {waiting} still needed {it}",
    "rank-crashed": "{who} {ended}{meanwhile}",
    Detail.KEPT_PEERS_WAITING: "{who:was|were} busy for so long that {timed_out} timed out waiting",
    Detail.PEERS_STILL_WAIT: "{who} failed{meanwhile}",
    "rank-stopped": "{who:is|are} {stopped}{meanwhile}",
    Detail.GPU_STOPPED: "{who:has|have} a call pending that the peers' GPUs have finished",
    "rank-blocked": "{who:is|are} idle{outside}{meanwhile}",
    Detail.IN_CALLBACK: "{who:is|are} held up by a callback{meanwhile}",
    "loader-stuck": "{who:waits|wait} for a stuck DataLoader worker",
    "stuck-exiting": "{who} finished, but Python does not exit{meanwhile}",
    Detail.RAISED: "{who} raised {error.type} and {does} not exit{meanwhile}",
    Detail.RANK_NUMBER: "{who:uses|use} the number of another rank",
    "unreachable-master": "{hosts} ({who}) cannot reach {join.endpoint}: {join.obstacle.text}",
    "missing-ranks": "the rendezvous expects {join.world} ranks, and {absent:has|have} not "
    "come{started}",
    Detail.WHOLE_NODES: "torchrun on {hosts} waits at {join.endpoint} for the other nodes",
    Detail.OWN_GROUPS: "the script starts ranks of its own, in each of the {world} launched",
    "ranks-alone": "each of the {world} ranks has a {shape.maker} that trains by itself",
    "node-lost": "{hosts} ({who}) stopped answering",
    "no-progress": "{who:is|are} busy{meanwhile}",
    Detail.NONE_ADVANCES: "{busy:is|are} busy, but no rank reaches a new line",
    Detail.MAIN_THREAD_IDLE: "{who:stays|stay} idle at one line, although the job shows activity",
    Detail.NO_COLLECTIVE: "no rank has finished a collective within --step-timeout",
    Detail.IN_DEBUGGER: "{who:sits|sit} in a debugger whose input is no terminal{meanwhile}",
}
# Finds the terms of a template whose values may differ between the subjects.
_TERM_OF_ONE_RANK = r"{(ended|left|call|stopped|join|error)\b"
# For settings-differ: the name of each setting, and how to read it from a rank's rendezvous.
_SETTINGS: dict[Detail | None, tuple[str, Callable[[Join], object]]] = {
    Detail.DEBUG_LEVEL: ("TORCH_DISTRIBUTED_DEBUG", lambda join: join.debug),
    Detail.WORLD_SIZE: ("the world size", lambda join: join.world),
    Detail.ENDPOINT: ("the address of the rendezvous", lambda join: join.endpoint),
}
# For collective-mismatch: how to show the value in which calls of the same kind differ.
_CALL_DIFFERENCES: dict[object, str] = {
    Detail.CALL_SIZE: " of {} bytes",
    Detail.CALL_GROUP: " on group {}",
    Detail.CALL_SEQUENCE: " #{}",
}


def summarise(verdict: Verdict, evidence: Evidence) -> str:
    """Return one sentence that says what happened, and to which ranks."""
    if not verdict.cause:
        return _no_fault(verdict)
    if verdict.cause == "unknown":
        return _unknown(evidence)
    if verdict.cause == "no-progress" and any(r.setup.has_no_probe for r in evidence.live):
        return "safelaunch cannot see whether the job advances, because PYTHONPATH was overwritten"
    if verdict.cause == "collective-mismatch":
        text = _aborted(verdict) if verdict.detail is Detail.CALL_ABORTED else _mismatch(verdict)
        return text + _after_a_skip(verdict)
    if verdict.detail in _SETTINGS:
        return _settings_differ(verdict, evidence)
    if template := _HEADLINES.get(verdict.detail or verdict.cause):
        return _fill_for_subjects(template, verdict, evidence)
    if verdict.cause == "gpu-fault":
        return _gpu_fault(verdict)
    return _wrong_shape(verdict, evidence)


def _after_a_skip(verdict: Verdict) -> str:
    """Name the ranks that skipped a collective, since they may now wait among the others."""
    if verdict.branches and verdict.branches[0].relevance is Relevance.SKIPS_A_CALL:
        return f", after {words.ranks(verdict.branches[0].ranks)} skipped a collective"
    return ""


def _unknown(evidence: Evidence) -> str:
    """Summarise a stall with no known cause. If we could not see into the ranks, say why not."""
    idle = "no process uses CPU or moves bytes"
    if not evidence.launch.probed:
        return f"{idle}; --no-probe hides why"
    if any(rank.setup.has_no_probe for rank in evidence.live):
        return f"{idle}; safelaunch cannot see why, because PYTHONPATH was overwritten"
    return "no rank makes progress"


def _fill_for_subjects(template: str, verdict: Verdict, evidence: Evidence) -> str:
    """Fill in the template. If it reads differently for some subjects, give each version."""

    def sentence_for(ranks: Sequence[Rank]) -> str:
        return words.fill(template, _terms(ranks, verdict, evidence))

    def wording(rank: Rank) -> str:
        """Return the sentence for one rank without its number and host, for comparing ranks."""
        terms = {**_terms((rank,), verdict._replace(waiting=()), evidence), "who": "", "hosts": ""}
        return words.fill(template, terms)

    if not re.search(_TERM_OF_ONE_RANK, template):
        return sentence_for(verdict.subjects)
    groups = list(grouped(verdict.subjects, cached_by_condition(wording)).values())
    if verdict.cause == "rank-crashed" and len(groups) > 1:
        # Several error messages would not fit on one line, so only the first is given.
        first_group, *other_groups = groups
        others = words.ranks(rank.number for group in other_groups for rank in group)
        return f"{sentence_for(first_group)}; {others} failed too"
    text = "; ".join(map(sentence_for, groups[:_MOST_GROUPS]))
    return f"{text}; and more" if len(groups) > _MOST_GROUPS else text


def _settings_differ(verdict: Verdict, evidence: Evidence) -> str:
    """List each value of the setting with the ranks that use it, the culprits' first."""
    setting, value_of = _SETTINGS[verdict.detail]
    ranks_by_value: dict[object, list[int]] = {}
    for rank in sorted(evidence.live, key=lambda rank: rank.number not in verdict.culprits):
        if rank.join:
            ranks_by_value.setdefault(value_of(rank.join), []).append(rank.number)
    parts = [
        f"{ranks_that(ranks, 'uses', 'use')} {value}" for value, ranks in ranks_by_value.items()
    ]
    text = f"{setting} differs: {', '.join(parts[:_MOST_VALUES])}"
    return f"{text}, and more" if len(parts) > _MOST_VALUES else text


def _terms(subjects: Sequence[Rank], verdict: Verdict, evidence: Evidence) -> Json:
    """Return the values for the templates in `_HEADLINES`. The first subject stands for all."""
    first = subjects[0]
    are_several = len(subjects) > 1
    waiting = ranks_that(verdict.waiting, "waits", "wait")
    busy = [rank for rank in subjects if rank.condition.is_busy]
    world = evidence.launch.world
    return {
        "join": first.join,
        "error": first.error,
        "shape": first.setup.shape,
        "who": words.ranks(numbers(subjects)),
        "waiting": words.ranks(verdict.waiting),
        "meanwhile": f", while {waiting}" if verdict.waiting else "",
        "timed_out": words.ranks(numbers(verdict.timed_out)),
        "absent": words.ranks(verdict.absent),
        "busy": words.ranks(numbers(busy or subjects)),
        "hosts": some(rank.host for rank in subjects),
        "world": world,
        "started": f": {world} started in all" if len(evidence.ranks) == world else "",
        # Only a stack shows that a rank is in no collective.
        "outside": " outside any collective" if all(rank.stack for rank in subjects) else "",
        "call": call_of(first),
        "does": "do" if are_several else "does",
        "it": "them" if are_several else "it",
        "ended": how_it_ended(first, plural=are_several),
        "left": "exited with code 0" if first.state == GONE else "left the group",
        "stopped": "in uninterruptible sleep" if first.condition.uninterruptible else "stopped",
    }


def how_it_ended(rank: Rank, plural: bool = False) -> str:
    """Return a phrase such as `raised KeyError: 'lr'` or `was killed by SIGKILL`."""
    error = rank.error
    if error and error.type:
        if error.type == "SystemExit":
            what = f"exited with code {rank.code or error.code}"
        else:
            what = f"raised {error.type}"
        message = _one_line_message(error.text, is_from_a_worker=bool(error.worker))
        message = message.removeprefix(f"{error.type}: ")
        return f"{what}: {message}".removesuffix(": ")
    if error and error.text:
        return f"could not start: {' '.join(error.text.split())}"
    if rank.code is None:
        return "exited"
    if rank.code >= 0:
        return f"exited with code {rank.code}"
    memory = " when memory ran out" if rank.failure.out_of_memory else ""
    return f"{'were' if plural else 'was'} killed by {words.signal_name(-rank.code)}{memory}"


def _one_line_message(text: str, is_from_a_worker: bool) -> str:
    """Return the most useful line of an error's message, shortened for a headline."""
    first_line, _, rest = safe_lines(text).strip().partition("\n")
    # gloo starts its messages with a place in its own source, which does not help the user.
    first_line = re.sub(r"^\[\S+\.(cc|cpp|h):[0-9]+\] ", "", first_line)
    # An error that is passed on from a worker ends with the traceback of the original error.
    _, _, last_line = rest.rpartition("\n")
    if is_from_a_worker and last_line:
        return shorten(f"{last_line} ({first_line.rstrip('.')})", _ERROR_WIDTH)
    return shorten(first_line, _ERROR_WIDTH)


def _no_fault(verdict: Verdict) -> str:
    """Summarise a verdict that has no cause: the job exited, or a signal ended it."""
    if verdict.outcome != "interrupted":
        return f"exit code {verdict.exit_code}"
    text = f"ended by {words.signal_name(verdict.exit_code - 128)}"
    if verdict.is_at_time_limit:
        text += " at Slurm's time limit"
    if verdict.detail:
        why = "a second Ctrl-C" if verdict.detail is Detail.SECOND_CTRL_C else "no work in --grace"
        text += f"; after {why}, killed {count(len(verdict.subjects), 'rank')}"
    return text


def _mismatch(verdict: Verdict) -> str:
    """Summarise a mismatch by the call in which each group of ranks waits."""
    parts: list[str] = []
    for side in verdict.sides[:_MOST_GROUPS]:
        # Only the first part has a verb: "rank 0 waits in barrier, ranks 1-2 in all_reduce".
        who = words.ranks(side.ranks) if parts else ranks_that(side.ranks, "waits", "wait")
        detail = "" if side.value is None else _CALL_DIFFERENCES[verdict.detail].format(side.value)
        parts.append(f"{who} in {side.call}{detail}")
    if len(verdict.sides) > _MOST_GROUPS:
        parts.append("and others elsewhere")
    return ", ".join(parts)


def _aborted(verdict: Verdict) -> str:
    """Summarise a mismatch over which gloo aborted a rank, with the tensors' shapes if known."""
    text = f"gloo aborted {words.ranks(numbers(verdict.subjects))} in {verdict.sides[0].call}"
    shapes = [
        f"{words.ranks(side.ranks)} passed {side.value}"
        for side in verdict.sides[:_MOST_GROUPS]
        if side.value not in (None, "[]")
    ]
    return f"{text}: {', '.join(shapes)}" if shapes and len(verdict.sides) > 1 else text


def _gpu_fault(verdict: Verdict) -> str:
    """Summarise the first subject's GPU fault, and name all the ranks that share it."""
    first = verdict.subjects[0]
    fault = first.failure.gpu_fault
    assert fault
    on_its_host = (rank for rank in verdict.subjects if rank.host == first.host)
    who = words.ranks(numbers(rank for rank in on_its_host if rank.failure.gpu_fault == fault))
    return f"GPU {fault.gpu} on {first.host} ({who}) {describe_gpu_fault(fault)}"


def describe_gpu_fault(fault: GpuFault) -> str:
    """Return what happened to a GPU, as a phrase such as `raised Xid 79`."""
    events = []
    if fault.is_lost:
        events.append("has fallen off the bus")
    if fault.xid:
        events.append(f"raised Xid {fault.xid}")
    if fault.ecc_errors:
        events.append(f"had {count(fault.ecc_errors, 'uncorrected ECC error')}")
    return " and ".join(events)


def _wrong_shape(verdict: Verdict, evidence: Evidence) -> str:
    """Compare the devices and nodes that a Trainer or Fabric wants with those launched."""
    launch = evidence.launch
    shape = verdict.subjects[0].setup.shape
    assert shape
    wants = count(shape.devices * shape.nodes, "rank")
    wants += f" (devices={shape.devices}, num_nodes={shape.nodes})"
    has = count(launch.world, "rank")
    if launch.nodes:
        if not launch.is_even:
            has += ", unevenly,"
        has += f" on {count(launch.nodes, 'node')}"
    return f"the {shape.maker} wants {wants}, but the job has {has}"

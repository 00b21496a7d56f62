"""A verdict in one sentence."""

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

# By a verdict's detail, or else by its cause. words.fill explains the braces.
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
_SETTINGS: dict[Detail | None, tuple[str, Callable[[Join], object]]] = {
    Detail.DEBUG_LEVEL: ("TORCH_DISTRIBUTED_DEBUG", lambda join: join.debug),
    Detail.WORLD_SIZE: ("the world size", lambda join: join.world),
    Detail.ENDPOINT: ("the address of the rendezvous", lambda join: join.endpoint),
}
_TOLD_APART: dict[object, str] = {
    Detail.CALL_SIZE: " of {} bytes",
    Detail.CALL_GROUP: " on group {}",
    Detail.CALL_SEQUENCE: " #{}",
}


def summarise(verdict: Verdict, evidence: Evidence) -> str:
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
        return _for_each_kind(template, verdict, evidence)
    return _gpu_fault(verdict) if verdict.cause == "gpu-fault" else _shape(verdict, evidence)


def _after_a_skip(verdict: Verdict) -> str:
    """Name the ranks that skipped a collective, since they may now wait among the others."""
    if verdict.branches and verdict.branches[0].relevance is Relevance.SKIPS_A_CALL:
        return f", after {words.ranks(verdict.branches[0].ranks)} skipped a collective"
    return ""


def _unknown(evidence: Evidence) -> str:
    idle = "no process uses CPU or moves bytes"
    if not evidence.launch.probed:
        return f"{idle}; --no-probe hides why"
    if any(rank.setup.has_no_probe for rank in evidence.live):
        return f"{idle}; safelaunch cannot see why, because PYTHONPATH was overwritten"
    return "no rank makes progress"


def _for_each_kind(template: str, verdict: Verdict, evidence: Evidence) -> str:
    """Fill the template for the subjects. Where it reads differently for some, say each version."""
    if not re.search(r"{(ended|left|call|stopped|join|error)\b", template):
        return words.fill(template, _terms(verdict.subjects, verdict, evidence))

    def wording(rank: Rank) -> str:
        terms = {**_terms((rank,), verdict._replace(waiting=()), evidence), "who": "", "hosts": ""}
        return words.fill(template, terms)

    kinds = list(grouped(verdict.subjects, cached_by_condition(wording)).values())
    if verdict.cause == "rank-crashed" and kinds[1:]:  # Several messages would not fit one line.
        rest = words.ranks(rank.number for ranks in kinds[1:] for rank in ranks)
        return f"{words.fill(template, _terms(kinds[0], verdict, evidence))}; {rest} failed too"
    sentences = [words.fill(template, _terms(ranks, verdict, evidence)) for ranks in kinds[:3]]
    return "; ".join(sentences) + ("; and more" if kinds[3:] else "")


def _settings_differ(verdict: Verdict, evidence: Evidence) -> str:
    """List each value of the setting with the ranks that use it, the culprits' first."""
    what, value_of = _SETTINGS[verdict.detail]
    joins = [(rank.number, rank.join) for rank in evidence.live if rank.join]
    joins.sort(key=lambda pair: pair[0] not in verdict.culprits)
    by_value = grouped(joins, lambda pair: value_of(pair[1]))
    parts = [
        f"{ranks_that([number for number, _ in pairs], 'uses', 'use')} {value}"
        for value, pairs in by_value.items()
    ]
    return f"{what} differs: {', '.join(parts[:4])}" + (", and more" if parts[4:] else "")


def _terms(subjects: Sequence[Rank], verdict: Verdict, evidence: Evidence) -> Json:
    first = subjects[0]
    waiting = ranks_that(verdict.waiting, "waits", "wait")
    return {
        "join": first.join,
        "error": first.error,
        "shape": first.setup.shape,
        "who": words.ranks(numbers(subjects)),
        "waiting": words.ranks(verdict.waiting),
        "meanwhile": f", while {waiting}" if verdict.waiting else "",
        "timed_out": words.ranks(numbers(verdict.timed_out)),
        "absent": words.ranks(verdict.absent),
        "busy": words.ranks(numbers([r for r in subjects if r.condition.is_busy] or subjects)),
        "hosts": some(rank.host for rank in subjects),
        "world": evidence.launch.world,
        "started": f": {evidence.launch.world} started in all"
        if len(evidence.ranks) == evidence.launch.world
        else "",
        # Only a stack shows that a rank is in no collective.
        "outside": " outside any collective" if all(rank.stack for rank in subjects) else "",
        "call": call_of(first),
        "does": "do" if subjects[1:] else "does",
        "it": "them" if subjects[1:] else "it",
        "ended": how_it_ended(first, plural=bool(subjects[1:])),
        "left": "exited with code 0" if first.state == GONE else "left the group",
        "stopped": "in uninterruptible sleep" if first.condition.uninterruptible else "stopped",
    }


def how_it_ended(rank: Rank, plural: bool = False) -> str:
    error = rank.error
    if error and error.type:
        first, _, rest = safe_lines(error.text).strip().partition("\n")
        first = re.sub(r"^\[\S+\.(cc|cpp|h):[0-9]+\] ", "", first)  # gloo's own place is no help.
        # An error that has been passed on ends in the traceback of the real one.
        last = rest.rpartition("\n")[2] if error.worker else ""
        text = shorten(f"{last} ({first.rstrip('.')})" if last else first, 200)
        is_an_exit = error.type == "SystemExit"
        what = (
            f"exited with code {rank.code or error.code}" if is_an_exit else f"raised {error.type}"
        )
        return f"{what}: {text.removeprefix(f'{error.type}: ')}".removesuffix(": ")
    if error and error.text:
        return f"could not start: {' '.join(error.text.split())}"
    if rank.code is None:
        return "exited"
    if rank.code >= 0:
        return f"exited with code {rank.code}"
    memory = " when memory ran out" if rank.failure.out_of_memory else ""
    return f"{'were' if plural else 'was'} killed by {words.signal_name(-rank.code)}{memory}"


def _no_fault(verdict: Verdict) -> str:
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
    parts: list[str] = []
    for side in verdict.sides[:3]:
        who = words.ranks(side.ranks) if parts else ranks_that(side.ranks, "waits", "wait")
        detail = "" if side.value is None else _TOLD_APART[verdict.detail].format(side.value)
        parts.append(f"{who} in {side.call}{detail}")
    return ", ".join(parts) + (", and others elsewhere" if verdict.sides[3:] else "")


def _aborted(verdict: Verdict) -> str:
    text = f"gloo aborted {words.ranks(numbers(verdict.subjects))} in {verdict.sides[0].call}"
    shapes = [
        f"{words.ranks(s.ranks)} passed {s.value}"
        for s in verdict.sides[:3]
        if s.value not in (None, "[]")
    ]
    return f"{text}: {', '.join(shapes)}" if shapes and verdict.sides[1:] else text


def _gpu_fault(verdict: Verdict) -> str:
    first = verdict.subjects[0]
    fault = first.failure.gpu_fault
    assert fault
    alike = (r for r in verdict.subjects if (r.host, r.failure.gpu_fault) == (first.host, fault))
    who = words.ranks(numbers(alike))
    return f"GPU {fault.gpu} on {first.host} ({who}) {describe_gpu_fault(fault)}"


def describe_gpu_fault(fault: GpuFault) -> str:
    events = {
        "has fallen off the bus": fault.is_lost,
        f"raised Xid {fault.xid}": fault.xid,
        f"had {count(fault.ecc_errors, 'uncorrected ECC error')}": fault.ecc_errors,
    }
    return " and ".join(event for event, has_happened in events.items() if has_happened)


def _shape(verdict: Verdict, evidence: Evidence) -> str:
    launch = evidence.launch
    shape = verdict.subjects[0].setup.shape
    assert shape
    wants = count(shape.devices * shape.nodes, "rank")
    wants += f" (devices={shape.devices}, num_nodes={shape.nodes})"
    has = count(launch.world, "rank")
    if launch.nodes:
        has += f"{'' if launch.is_even else ', unevenly,'} on {count(launch.nodes, 'node')}"
    return f"the {shape.maker} wants {wants}, but the job has {has}"

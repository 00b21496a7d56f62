"""A verdict in one sentence."""

from __future__ import annotations

import re
from collections.abc import Callable

from ..base import console, words
from ..explain.mismatch import call_of, oldest_call
from ..model import GONE, Detail, Evidence, GpuFault, Rank, Verdict, numbers

_TOLD_APART: dict[Detail | None, str] = {Detail.CALL_SIZE: " of {} bytes"}
_TOLD_APART |= {Detail.CALL_GROUP: " on group {}", Detail.CALL_SEQUENCE: " #{}"}


def summarise(verdict: Verdict, evidence: Evidence) -> str:
    return _BY_CAUSE[verdict.cause](verdict, evidence)


def how_it_ended(rank: Rank, plural: bool = False) -> str:
    condition = rank.condition
    if condition.error and condition.error.type == "SystemExit":
        said = words.shorten(console.safe(condition.error.text.strip().partition("\n")[0]), 200)
        return f"exited with code {condition.code or condition.error.code}" + (
            f": {said}" if said else ""
        )
    if condition.error and condition.error.type:
        first, _, rest = console.safe_lines(condition.error.text).strip().partition("\n")
        first = re.sub(r"^\[\S+\.(cc|cpp|h):[0-9]+\] ", "", first)  # gloo's own place is no help.
        # An error that has been passed on ends in the traceback of the real one.
        last = rest.rpartition("\n")[2] if condition.error.worker else ""
        text = words.shorten(f"{last} ({first.rstrip('.')})" if last else first, 200)
        text = text.removeprefix(f"{condition.error.type}: ")
        return f"raised {condition.error.type}" + (f": {text}" if text else "")
    if condition.error and condition.error.text:
        return f"could not start: {' '.join(condition.error.text.split())}"
    if condition.code is None:
        return "exited"
    if condition.code >= 0:
        return f"exited with code {condition.code}"
    memory = " when memory ran out" if condition.out_of_memory else ""
    return f"{'were' if plural else 'was'} killed by {words.signal(-condition.code)}{memory}"


def _they(verdict: Verdict, singular: str, plural: str, rest: str = "") -> str:
    """What the verdict's subjects do, and who waits meanwhile."""
    text = f"{words.ranks_that(numbers(verdict.subjects), singular, plural)} {rest}".rstrip()
    if verdict.waiting:
        text += f", while {words.ranks_that(verdict.waiting, 'waits', 'wait')}"
    return text


def _blocked(verdict: Verdict, _: Evidence) -> str:
    if verdict.detail is Detail.IN_CALLBACK:
        return _they(verdict, "is", "are", "held up by a callback")
    return _they(verdict, "is", "are", "idle outside any collective")


def _hosts(verdict: Verdict) -> str:
    return f"{words.some(r.host for r in verdict.subjects)} ({words.ranks(verdict.culprits)})"


def _no_fault(verdict: Verdict, _: Evidence) -> str:
    if verdict.outcome != "interrupted":
        return f"exit code {verdict.exit_code}"
    text = f"ended by {words.signal(verdict.exit_code - 128)}"
    if verdict.detail:
        why = "a second Ctrl-C" if verdict.detail is Detail.SECOND_CTRL_C else "no work in --grace"
        text += f"; after {why}, killed {words.count(len(verdict.subjects), 'rank')}"
    return text


def _mismatch(verdict: Verdict, _: Evidence) -> str:
    if verdict.detail is Detail.CALL_ABORTED:
        return _aborted(verdict)
    parts: list[str] = []
    for side in verdict.sides[:3]:
        who = words.ranks(side.ranks) if parts else words.ranks_that(side.ranks, "waits", "wait")
        detail = "" if side.value is None else _TOLD_APART[verdict.detail].format(side.value)
        parts.append(f"{who} in {side.call}{detail}")
    return ", ".join(parts) + (", and others elsewhere" if verdict.sides[3:] else "")


def _aborted(verdict: Verdict) -> str:
    text = f"gloo aborted {words.ranks(numbers(verdict.subjects))} in {verdict.sides[0].call}"
    shapes = [f"{words.ranks(s.ranks)} passed {s.value or 'less'}" for s in verdict.sides[:3]]
    return f"{text}: {', '.join(shapes)}" if len(shapes) > 1 else text


def _transport(verdict: Verdict, _: Evidence) -> str:
    if (call := oldest_call(verdict.subjects[0])) and call.is_message:
        return _they(verdict, "is", "are", "in sends and receives that match, and do not finish")
    entered = f"entered {call_of(verdict.subjects[0])}, and it does not finish"
    return _they(verdict, "has", "have all", entered)


def _left(verdict: Verdict, _: Evidence) -> str:
    left = verdict.subjects
    how = "exited with code 0" if all(rank.state == GONE for rank in left) else "left the group"
    needed = f"{words.ranks(verdict.waiting)} still needed {'it' if len(left) == 1 else 'them'}"
    return f"{words.ranks(verdict.culprits)} {how} while {needed}"


def _crashed(verdict: Verdict, _: Evidence) -> str:
    if verdict.detail is Detail.KEPT_PEERS_WAITING:
        victims = words.ranks(numbers(verdict.timed_out))
        return _they(verdict, "was", "were", f"busy for so long that {victims} timed out waiting")
    if verdict.detail is Detail.PEERS_STILL_WAIT:
        return _they(verdict, "failed", "failed")
    first = verdict.subjects[0]
    return _they(verdict, how_it_ended(first), how_it_ended(first, plural=True))


def _gpu_fault(verdict: Verdict, _: Evidence) -> str:
    first = verdict.subjects[0]
    fault = first.condition.gpu_fault
    assert fault
    alike = (r for r in verdict.subjects if (r.host, r.condition.gpu_fault) == (first.host, fault))
    return f"GPU {fault.gpu} on {first.host} ({words.ranks(numbers(alike))}) {what_befell(fault)}"


def what_befell(fault: GpuFault) -> str:
    facts = ["has fallen off the bus"] if fault.is_lost else []
    facts += [f"raised Xid {fault.xid}"] if fault.xid else []
    facts += (
        [f"had {words.count(fault.ecc_errors, 'uncorrected ECC error')}"]
        if fault.ecc_errors
        else []
    )
    return " and ".join(facts)


def _stopped(verdict: Verdict, _: Evidence) -> str:
    asleep = verdict.subjects[0].condition.uninterruptible
    return _they(verdict, "is", "are", "in uninterruptible sleep" if asleep else "stopped")


def _exiting(verdict: Verdict, _: Evidence) -> str:
    if verdict.detail is Detail.RAISED and (error := verdict.subjects[0].condition.error):
        raised = f"raised {error.type} and"
        return _they(verdict, f"{raised} does", f"{raised} do", "not exit")
    return _they(verdict, "finished,", "finished,", "but Python does not exit")


def _settings(verdict: Verdict, _: Evidence) -> str:
    rank, join = verdict.subjects[0], verdict.subjects[0].condition.join
    assert join and verdict.detail
    setting = {
        Detail.DEBUG_LEVEL: f"TORCH_DISTRIBUTED_DEBUG={join.debug}",
        Detail.WORLD_SIZE: f"world size {join.world}",
        Detail.ENDPOINT: f"the rendezvous at {join.endpoint}",
        Detail.RANK_NUMBER: f"another's rank number ({rank.number + join.offset})",
    }[verdict.detail]
    return _they(verdict, "uses", "use", f"{setting}, unlike the others")


def _unreachable(verdict: Verdict, _: Evidence) -> str:
    join = verdict.subjects[0].condition.join
    assert join and join.obstacle
    return f"{_hosts(verdict)} cannot reach {join.endpoint}: {join.obstacle.text}"


def _missing(verdict: Verdict, evidence: Evidence) -> str:
    rank, join = verdict.subjects[0], verdict.subjects[0].condition.join
    assert join
    if verdict.detail is Detail.WHOLE_NODES:
        return f"torchrun on {rank.host} waits at {join.endpoint} for the other nodes"
    text = f"the rendezvous expects {words.count(join.world, 'rank')}, and "
    text += f"{words.ranks_that(verdict.absent, 'has', 'have')} not come"
    if len(evidence.ranks) == evidence.launch.world:
        text += f": {words.count(evidence.launch.world, 'rank')} started in all"
    return text


def _shape(verdict: Verdict, evidence: Evidence) -> str:
    launch, shape = evidence.launch, verdict.subjects[0].condition.shape
    if verdict.detail is Detail.OWN_GROUPS or not shape:
        return f"the script starts ranks of its own, in each of the {launch.world} launched"
    wants = words.count(shape.devices * shape.nodes, "rank")
    wants += f" (devices={shape.devices}, num_nodes={shape.nodes})"
    has = words.count(launch.world, "rank")
    if launch.nodes:
        has += f"{'' if launch.is_even else ', unevenly,'} on {words.count(launch.nodes, 'node')}"
    return f"the {shape.maker} wants {wants}, but the job has {has}"


def _alone(verdict: Verdict, _: Evidence) -> str:
    shape = verdict.subjects[0].condition.shape
    assert shape
    return f"each of the {len(verdict.subjects)} ranks has a {shape.maker} that trains by itself"


def _no_progress(verdict: Verdict, evidence: Evidence) -> str:
    if verdict.detail is Detail.NO_COLLECTIVE:
        return "no rank has finished a collective within --step-timeout"
    if verdict.detail is Detail.IN_DEBUGGER:
        return _they(verdict, "sits", "sit", "in a debugger whose input is no terminal")
    if verdict.detail is Detail.NONE_ADVANCES:
        busy = [rank.number for rank in evidence.live if rank.condition.is_busy]
        if 0 < len(busy) < len(evidence.live):
            return f"{words.ranks_that(busy, 'is', 'are')} busy, but no rank reaches a new line"
        return _they(verdict, "is busy, but reaches", "are busy, but reach", "no new line")
    return _they(verdict, "is", "are", "busy")


def _unknown(_: Verdict, evidence: Evidence) -> str:
    if evidence.launch.probed:
        return "no rank makes progress"
    return "no process uses CPU or moves bytes; --no-probe hides why"


_BY_CAUSE: dict[str | None, Callable[[Verdict, Evidence], str]] = {
    None: _no_fault,
    "collective-mismatch": _mismatch,
    "transport-stuck": _transport,
    "rank-left": _left,
    "rank-crashed": _crashed,
    "rank-stopped": _stopped,
    "gpu-fault": _gpu_fault,
    "rank-blocked": _blocked,
    "loader-stuck": lambda v, _: _they(v, "waits", "wait", "for a stuck DataLoader worker"),
    "stuck-exiting": _exiting,
    "settings-differ": _settings,
    "unreachable-master": _unreachable,
    "missing-ranks": _missing,
    "wrong-shape": _shape,
    "ranks-alone": _alone,
    "node-lost": lambda v, _: f"{_hosts(v)} stopped answering",
    "no-progress": _no_progress,
    "unknown": _unknown,
}

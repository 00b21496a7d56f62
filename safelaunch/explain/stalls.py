"""Why a job stands still, or gets nowhere. The first rule that fits wins."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..model import (
    Awaited,
    Detail,
    Evidence,
    Helper,
    Phase,
    Rank,
    Stack,
    Verdict,
    numbers,
    torch_calls,
)
from ..model.states import DEBUGGER, GONE, IDLE, LOST, SPINNING, STOPPED, UNKNOWN, WAITING, WORKING
from . import collectives, faults, joining, stacks
from .blame import blame
from .ledger import Ledger, has_left


def _holding_up(evidence: Evidence, cause: str, culprits: Sequence[Rank], *at: Stack) -> Verdict:
    verdict = blame(cause, culprits, *at)
    waiting = set(numbers(evidence.having(WAITING))) - set(verdict.culprits)
    return verdict._replace(waiting=tuple(sorted(waiting)))


def node_lost(evidence: Evidence) -> Verdict | None:
    lost = evidence.having(LOST)
    return blame("node-lost", lost) if lost else None


def gpu_fault(evidence: Evidence) -> Verdict | None:
    """Only of a rank that may be waiting for its GPU, or has died. Any other has its own reason."""
    faulty = [rank for rank in evidence.ranks if faults.stops_a_job(rank.condition.gpu_fault)]
    in_a_driver = (Awaited.LOCK, Awaited.FILES)
    ranks = [r for r in faulty if r.state != IDLE or r.condition.wait.kind in in_a_driver]
    return _holding_up(evidence, "gpu-fault", ranks, ranks[0].condition.stack) if ranks else None


def rank_stopped(evidence: Evidence) -> Verdict | None:
    if not (ranks := evidence.having(STOPPED)):
        return None
    return _holding_up(evidence, "rank-stopped", ranks, ranks[0].condition.stack)


def rank_died(evidence: Evidence) -> Verdict | None:
    """The script's own launcher has seen a rank fail, and has not ended the others."""
    if not (ranks := [rank for rank in evidence.having(GONE) if rank.condition.code]):
        return None
    error = ranks[0].condition.error
    verdict = _holding_up(evidence, "rank-crashed", ranks, error.stack if error else ())
    return verdict._replace(detail=Detail.PEERS_STILL_WAIT)


def raised_and_stuck(evidence: Evidence) -> Verdict | None:
    ranks = sorted((r for r in evidence.live if r.condition.error), key=lambda rank: rank.left_at)
    if not ranks or not (error := ranks[0].condition.error):
        return None
    ranks = [r for r in ranks if r.condition.error and r.condition.error.type == error.type]
    verdict = _holding_up(evidence, "stuck-exiting", ranks, error.stack, ranks[0].condition.stack)
    return verdict._replace(detail=Detail.RAISED)


def loader_stuck(evidence: Evidence) -> Verdict | None:
    ranks = [r for r in evidence.having(IDLE) if r.condition.wait.kind is Awaited.LOADER]
    if not ranks:
        return None
    return blame("loader-stuck", ranks, ranks[0].condition.worker, ranks[0].condition.stack)


def _is_exiting(rank: Rank) -> bool:
    return rank.condition.phase is Phase.EXITING or stacks.shutting_down(rank.condition.stack)


def rank_blocked(evidence: Evidence) -> Verdict | None:
    ranks = [rank for rank in evidence.having(IDLE) if not _is_exiting(rank)]
    ranks = [rank for rank in ranks if not callback_of(rank)]  # That says more than its line.
    if not ranks:
        return None
    if not evidence.having(WAITING):
        # Most ranks at one line are likely waiting, by means of their own, for the rest.
        lines = [stacks.users_frame(rank.condition.stack) for rank in ranks]
        usual, count = Counter(lines).most_common(1)[0]
        ledger = Ledger(evidence)  # Another thread of a peer's may be in a call that they lack.
        absent = {number for key in ledger.pending for number in ledger.absent(key)}
        if awaited := [rank for rank in ranks if rank.number in absent]:
            ranks = awaited
        elif len(ranks) / 2 < count < len(ranks):
            ranks = [rank for rank, line in zip(ranks, lines) if line != usual]
    return _holding_up(evidence, "rank-blocked", ranks, ranks[0].condition.stack)


def callback_of(rank: Rank) -> Stack:
    """The user's code that one of gloo's threads runs. Its call is not over until that returns."""
    condition = rank.condition
    helpers = condition.inspection.helpers if condition.inspection and rank.record.pending else ()
    found = [h.stack for h in helpers if not h.name and stacks.users_frame(h.stack)]
    found.sort(key=lambda stack: bool(torch_calls.distributed_call(stack)))
    return found[0] if found and not condition.uses_nccl else ()


def telling_helpers(rank: Rank) -> list[Helper]:
    """Those in a collective. For an idle rank, then those that it may be waiting for."""
    condition = rank.condition
    helpers = condition.inspection.helpers if condition.inspection else ()
    found = [each for each in helpers if each.communicates and each.name]
    if rank.state != IDLE or condition.worker:
        return found
    users = [each for each in helpers if stacks.users_frame(each.stack) and each not in found]
    if condition.wait.kind in (Awaited.CHILD, Awaited.PROCESS, Awaited.RESULT, Awaited.THREAD):
        users = [each for each in users if each.pid or each.is_awaited]
    elif condition.wait.kind not in (Awaited.QUEUE, Awaited.EVENT, Awaited.LOCK):
        users = []
    return sorted(found + users, key=lambda each: not each.is_awaited)


def callback_blocked(evidence: Evidence) -> Verdict | None:
    """One that waits in a collective is at fault only if no rank is absent from that."""
    every = list(filter(callback_of, evidence.having(WAITING, IDLE)))
    ranks = [rank for rank in every if not torch_calls.distributed_call(callback_of(rank))]
    if every and not ranks:
        otherwise = collectives.explain(evidence)
        ranks = every if not otherwise or not otherwise.culprits or evidence.having(IDLE) else []
    if not ranks:
        return None
    verdict = _holding_up(evidence, "rank-blocked", ranks, callback_of(ranks[0]))
    return verdict._replace(detail=Detail.IN_CALLBACK)


def finished_and_stuck(evidence: Evidence) -> Verdict | None:
    ranks = evidence.having(IDLE)
    if not ranks and all(map(has_left, evidence.ranks)):
        ranks = evidence.live
    if not ranks:
        return None
    condition = ranks[0].condition
    return _holding_up(evidence, "stuck-exiting", ranks, condition.stack, condition.left_from)


def explain(evidence: Evidence) -> Verdict:
    if not evidence.launch.probed:
        return Verdict("unknown")
    rules = [node_lost, gpu_fault, rank_stopped, rank_died, raised_and_stuck]
    rules += [joining.settings_differ, loader_stuck, rank_blocked, callback_blocked]
    rules += [finished_and_stuck, joining.unreachable, joining.missing, collectives.explain]
    return next(filter(None, (rule(evidence) for rule in rules)), Verdict("unknown"))


def no_progress(evidence: Evidence) -> Verdict:
    """Those that others wait for; if nobody waits, all."""
    if paused := evidence.having(DEBUGGER):
        verdict = _holding_up(evidence, "no-progress", paused, paused[0].condition.stack)
        return verdict._replace(detail=Detail.IN_DEBUGGER)
    if not evidence.having(WAITING):
        verdict = blame("no-progress", evidence.live, evidence.live[0].condition.stack)
        return verdict._replace(detail=Detail.NONE_ADVANCES)
    busy = evidence.having(WORKING, SPINNING, UNKNOWN)
    busy = busy or [rank for rank in evidence.ranks if rank.condition.helped]
    busy = busy or evidence.having(IDLE, STOPPED) or evidence.live
    return _holding_up(evidence, "no-progress", busy, busy[0].condition.stack)

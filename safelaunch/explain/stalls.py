"""Why a job stands still, or gets nowhere. The first rule that fits wins."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..base.iterables import first
from ..model import Awaited, Detail, Evidence, Helper, Phase, Rank, Stack, Verdict, numbers
from ..model.gpu_faults import stops_a_job
from ..model.stacks import innermost_user_frame, is_shutting_down
from ..model.states import DEBUGGER, GONE, IDLE, LOST, SPINNING, STOPPED, UNKNOWN, WAITING, WORKING
from ..model.torch_calls import distributed_call
from . import collectives, joining
from .blame import blame
from .pending_calls import PendingCalls, has_left


def _holding_up(
    evidence: Evidence,
    cause: str,
    culprits: Sequence[Rank],
    *at: Stack,
    detail: Detail | None = None,
) -> Verdict:
    waiting = {*numbers(evidence.waiting)} - {*numbers(culprits)}
    return blame(cause, culprits, *at, detail=detail, waiting=tuple(sorted(waiting)))


def node_lost(evidence: Evidence) -> Verdict | None:
    lost = evidence.having(LOST)
    return blame("node-lost", lost) if lost else None


def gpu_fault(evidence: Evidence) -> Verdict | None:
    """Only of a rank that may be waiting for its GPU, or has died. Any other has its own reason."""
    faulty = [rank for rank in evidence.ranks if stops_a_job(rank.failure.gpu_fault)]
    in_a_driver = (Awaited.LOCK, Awaited.FILES)
    ranks = [r for r in faulty if r.state != IDLE or r.condition.wait.kind in in_a_driver]
    return _holding_up(evidence, "gpu-fault", ranks, ranks[0].stack) if ranks else None


def rank_stopped(evidence: Evidence) -> Verdict | None:
    ranks = evidence.having(STOPPED)
    return _holding_up(evidence, "rank-stopped", ranks) if ranks else None


def rank_died(evidence: Evidence) -> Verdict | None:
    """The script's own launcher has seen a rank fail, and has not ended the others."""
    ranks = [rank for rank in evidence.having(GONE) if rank.code]
    if not evidence.waiting:  # Nobody misses them, so the stall has another cause.
        ranks = [rank for rank in ranks if not rank.condition.is_scripts_child]
    if not ranks:
        return None
    error = ranks[0].error
    return _holding_up(
        evidence,
        "rank-crashed",
        ranks,
        error.stack if error else (),
        detail=Detail.PEERS_STILL_WAIT,
    )


def raised_and_stuck(evidence: Evidence) -> Verdict | None:
    ranks = sorted((r for r in evidence.live if r.error), key=lambda rank: rank.left_at)
    if not ranks or not (error := ranks[0].error):
        return None
    ranks = [r for r in ranks if r.error and r.error.type == error.type]
    return _holding_up(evidence, "stuck-exiting", ranks, error.stack, detail=Detail.RAISED)


def loader_stuck(evidence: Evidence) -> Verdict | None:
    ranks = [r for r in evidence.having(IDLE) if r.condition.wait.kind is Awaited.LOADER]
    return blame("loader-stuck", ranks, ranks[0].details.worker) if ranks else None


def _is_exiting(rank: Rank) -> bool:
    return rank.condition.phase is Phase.EXITING or is_shutting_down(rank.stack)


def rank_blocked(evidence: Evidence) -> Verdict | None:
    # A callback says more than the line of its rank.
    ranks = [r for r in evidence.having(IDLE) if not _is_exiting(r) and not callback_of(r)]
    if not ranks:
        return None
    awaited = PendingCalls(evidence).awaited()  # Any other may only be waiting for those.
    ranks = [rank for rank in ranks if rank.number in awaited] or ranks
    lines = [innermost_user_frame(rank.stack) for rank in ranks]
    usual, count = Counter(lines).most_common(1)[0]
    if not evidence.waiting and len(ranks) / 2 < count < len(ranks):
        # Most ranks at one line are likely waiting, by means of their own, for the rest.
        ranks = [rank for rank, line in zip(ranks, lines) if line != usual]
    return _holding_up(evidence, "rank-blocked", ranks)


def helpers_of(rank: Rank) -> tuple[Helper, ...]:
    inspection = rank.details.inspection
    return inspection.helpers if inspection else ()


def callback_of(rank: Rank) -> Stack:
    """The user's code that one of gloo's threads runs. Its call is not over until that returns."""
    if rank.condition.uses_nccl or not rank.record.pending:
        return ()
    found = (h.stack for h in helpers_of(rank) if not h.name and innermost_user_frame(h.stack))
    return min(found, key=distributed_call, default=())


def relevant_helpers(rank: Rank) -> list[Helper]:
    """Those in a collective. For an idle rank, then those that it may be waiting for."""
    condition = rank.condition
    helpers = helpers_of(rank)
    found = [each for each in helpers if each.communicates and each.name]
    if not (rank.state == IDLE or condition.details.main_is_idle) or condition.details.worker:
        return found
    users = [each for each in helpers if innermost_user_frame(each.stack) and each not in found]
    if condition.wait.kind in (Awaited.CHILD, Awaited.PROCESS, Awaited.RESULT, Awaited.THREAD):
        users = [each for each in users if each.pid or each.is_awaited]
    elif condition.wait.kind not in (Awaited.QUEUE, Awaited.EVENT, Awaited.LOCK):
        users = []
    return sorted(found + users, key=lambda each: not each.is_awaited)


def callback_blocked(evidence: Evidence) -> Verdict | None:
    """One that waits in a collective is at fault only if no rank is absent from that."""
    every = list(filter(callback_of, evidence.having(WAITING, IDLE)))
    ranks = [rank for rank in every if not distributed_call(callback_of(rank))]
    if every and not ranks:
        otherwise = collectives.explain(evidence)
        ranks = every if not otherwise or not otherwise.culprits or evidence.having(IDLE) else []
    if not ranks:
        return None
    return _holding_up(
        evidence, "rank-blocked", ranks, callback_of(ranks[0]), detail=Detail.IN_CALLBACK
    )


def finished_and_stuck(evidence: Evidence) -> Verdict | None:
    ranks = evidence.having(IDLE)
    if not ranks and all(map(has_left, evidence.ranks)):
        ranks = evidence.live
    if not ranks:
        return None
    condition = ranks[0].condition
    awaited = (helper.stack for helper in relevant_helpers(ranks[0]))
    places = condition.stack, *awaited, condition.left_from
    return _holding_up(evidence, "stuck-exiting", ranks, *places)


_RULES = (
    node_lost,
    gpu_fault,
    rank_stopped,
    rank_died,
    raised_and_stuck,
    joining.settings_differ,
    loader_stuck,
    rank_blocked,
    callback_blocked,
    finished_and_stuck,
    joining.unreachable,
    joining.missing,
    collectives.explain,
)


def explain(evidence: Evidence) -> Verdict:
    if not evidence.launch.probed or any(rank.setup.has_no_probe for rank in evidence.live):
        return Verdict("unknown")
    return first(rule(evidence) for rule in _RULES) or Verdict("unknown")


def no_progress(evidence: Evidence) -> Verdict:
    """Those that others wait for; if nobody waits, all."""
    if paused := evidence.having(DEBUGGER):
        return _holding_up(evidence, "no-progress", paused, detail=Detail.IN_DEBUGGER)
    if not evidence.waiting:
        all_idle = all(r.state == IDLE or r.details.main_is_idle for r in evidence.live)
        detail = Detail.MAIN_THREAD_IDLE if all_idle else Detail.NONE_ADVANCES
        return blame("no-progress", evidence.live, detail=detail)
    helped = [rank for rank in evidence.ranks if rank.condition.helped]
    busy = (
        evidence.having(WORKING, SPINNING, UNKNOWN)
        or helped
        or evidence.having(IDLE, STOPPED)
        or evidence.live
    )
    return _holding_up(evidence, "no-progress", busy)

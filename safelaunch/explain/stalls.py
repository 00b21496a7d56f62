"""Find the cause of a job that is hung, or that is busy but makes no progress.

`explain` tries the functions in `_RULES` in order. Each checks for one cause, and returns a
`Verdict` (the cause, the ranks to blame and a line of code) or None. The first verdict wins, so a
rank with a problem of its own is blamed before the ranks that only wait for it.

A rank is WAITING if it is in a distributed call, and IDLE if it is blocked in anything else. Its
helpers are its other threads and its child processes. verdicts.py is the main caller.

An inspection is the detailed reading of a rank (its variables, threads and past calls) that is made
only for a report.
"""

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
    """Return a verdict that blames the culprits, and lists the other waiting ranks as held up."""
    waiting = {*numbers(evidence.waiting)} - {*numbers(culprits)}
    return blame(cause, culprits, *at, detail=detail, waiting=tuple(sorted(waiting)))


def node_lost(evidence: Evidence) -> Verdict | None:
    """Blame the ranks whose supervisor has stopped answering."""
    lost = evidence.having(LOST)
    return blame("node-lost", lost) if lost else None


def gpu_fault(evidence: Evidence) -> Verdict | None:
    """Blame the ranks whose GPU has reported a fault, if they have died or may be waiting for it.

    A rank that is idle for a reason unrelated to the GPU's driver is left to the other rules.
    """
    faulty = [rank for rank in evidence.ranks if stops_a_job(rank.failure.gpu_fault)]
    in_a_driver = (Awaited.LOCK, Awaited.FILES)
    ranks = [r for r in faulty if r.state != IDLE or r.condition.wait.kind in in_a_driver]
    return _holding_up(evidence, "gpu-fault", ranks, ranks[0].stack) if ranks else None


def rank_stopped(evidence: Evidence) -> Verdict | None:
    """Blame the ranks that are stopped by a signal, or are stuck in the kernel."""
    ranks = evidence.having(STOPPED)
    return _holding_up(evidence, "rank-stopped", ranks) if ranks else None


def rank_died(evidence: Evidence) -> Verdict | None:
    """Blame the ranks that have failed while the script's own launcher left the others running."""
    ranks = [rank for rank in evidence.having(GONE) if rank.code]
    if not evidence.waiting:
        # No rank is waiting for the script's dead children, so they are not the cause.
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
    """Blame the first rank that has raised and cannot exit, and others with that type of error."""
    ranks = sorted((r for r in evidence.live if r.error), key=lambda rank: rank.left_at)
    error = ranks[0].error if ranks else None
    if not error:
        return None
    ranks = [r for r in ranks if r.error and r.error.type == error.type]
    return _holding_up(evidence, "stuck-exiting", ranks, error.stack, detail=Detail.RAISED)


def loader_stuck(evidence: Evidence) -> Verdict | None:
    """Blame the ranks that wait for a DataLoader, and point at the line that its worker is on."""
    ranks = [r for r in evidence.having(IDLE) if r.condition.wait.kind is Awaited.LOADER]
    return blame("loader-stuck", ranks, ranks[0].details.worker) if ranks else None


def _is_exiting(rank: Rank) -> bool:
    return rank.condition.phase is Phase.EXITING or is_shutting_down(rank.stack)


def rank_blocked(evidence: Evidence) -> Verdict | None:
    """Blame the ranks that are blocked outside torch.distributed, as on a lock or a socket."""
    # Ranks with a stuck callback are left to `callback_blocked`, which shows a more useful line.
    ranks = [r for r in evidence.having(IDLE) if not _is_exiting(r) and not callback_of(r)]
    if not ranks:
        return None
    # Prefer the ranks that a pending call needs. The other idle ranks may just be waiting for them.
    awaited = PendingCalls(evidence).awaited()
    ranks = [rank for rank in ranks if rank.number in awaited] or ranks
    lines = [innermost_user_frame(rank.stack) for rank in ranks]
    usual, count = Counter(lines).most_common(1)[0]
    if not evidence.waiting and len(ranks) / 2 < count < len(ranks):
        # A majority at one line is probably waiting for the rest, by the script's own means.
        ranks = [rank for rank, line in zip(ranks, lines) if line != usual]
    return _holding_up(evidence, "rank-blocked", ranks)


def helpers_of(rank: Rank) -> tuple[Helper, ...]:
    """Return a rank's other threads and child processes, or () if it has not been inspected."""
    inspection = rank.details.inspection
    return inspection.helpers if inspection else ()


def callback_of(rank: Rank) -> Stack:
    """Return the stack of a user's callback that one of gloo's threads is running, or ().

    The rank's collective does not finish until that callback returns. gloo's threads are recognized
    by having no Python name. A callback that is not itself in a distributed call is preferred.
    """
    if rank.condition.uses_nccl or not rank.record.pending:
        return ()
    found = (h.stack for h in helpers_of(rank) if not h.name and innermost_user_frame(h.stack))
    return min(found, key=distributed_call, default=())


def relevant_helpers(rank: Rank) -> list[Helper]:
    """Return the threads and child processes of a rank that are worth showing in a report.

    Those in a collective always are. If the main thread is idle, so are those in the user's code
    that it may be waiting for. Helpers that it is known to wait for then come first.
    """
    helpers = helpers_of(rank)
    communicating = [each for each in helpers if each.communicates and each.name]
    is_idle = rank.state == IDLE or rank.details.main_is_idle
    if not is_idle or rank.details.worker:
        return communicating
    in_user_code = [h for h in helpers if innermost_user_frame(h.stack) and h not in communicating]
    waits_for = rank.condition.wait.kind
    if waits_for in (Awaited.CHILD, Awaited.PROCESS, Awaited.RESULT, Awaited.THREAD):
        maybe_awaited = [each for each in in_user_code if each.pid or each.is_awaited]
    elif waits_for in (Awaited.QUEUE, Awaited.EVENT, Awaited.LOCK):
        maybe_awaited = in_user_code
    else:
        maybe_awaited = []
    return sorted(communicating + maybe_awaited, key=lambda each: not each.is_awaited)


def callback_blocked(evidence: Evidence) -> Verdict | None:
    """Blame the ranks on which a Future's callback does not return.

    A callback that waits in a collective may only be waiting for an absent rank. It is blamed only
    if the pending calls show no other culprit, or if some rank is idle.
    """
    with_callback = list(filter(callback_of, evidence.having(WAITING, IDLE)))
    ranks = [rank for rank in with_callback if not distributed_call(callback_of(rank))]
    if with_callback and not ranks:
        by_calls = collectives.explain(evidence)
        has_other_culprit = by_calls and by_calls.culprits
        if not has_other_culprit or evidence.having(IDLE):
            ranks = with_callback
    if not ranks:
        return None
    return _holding_up(
        evidence, "rank-blocked", ranks, callback_of(ranks[0]), detail=Detail.IN_CALLBACK
    )


def finished_and_stuck(evidence: Evidence) -> Verdict | None:
    """Blame the ranks that have finished their script or left their group, but do not exit.

    This relies on the order of `_RULES`: idle ranks that are not exiting have been blamed already.
    """
    ranks = evidence.having(IDLE)
    if not ranks and all(map(has_left, evidence.ranks)):
        ranks = evidence.live
    if not ranks:
        return None
    condition = ranks[0].condition
    awaited = (helper.stack for helper in relevant_helpers(ranks[0]))
    # `left_from` is where the rank began to exit.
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
    """Return the verdict on a job that shows no sign of life.

    The cause is "unknown" if no rule fits, or if a rank lacks the probe that reports its stack.
    """
    if not evidence.launch.probed or any(rank.setup.has_no_probe for rank in evidence.live):
        return Verdict("unknown")
    return first(rule(evidence) for rule in _RULES) or Verdict("unknown")


def no_progress(evidence: Evidence) -> Verdict:
    """Return the verdict on a job that is active, but makes no progress.

    It blames the ranks that the others are waiting for, or all ranks if none is waiting.
    """
    if paused := evidence.having(DEBUGGER):
        return _holding_up(evidence, "no-progress", paused, detail=Detail.IN_DEBUGGER)
    if not evidence.waiting:
        all_idle = all(r.state == IDLE or r.details.main_is_idle for r in evidence.live)
        detail = Detail.MAIN_THREAD_IDLE if all_idle else Detail.NONE_ADVANCES
        return blame("no-progress", evidence.live, detail=detail)
    # A rank is `helped` if its other threads or processes are working, or its GPU is.
    helped = [rank for rank in evidence.ranks if rank.condition.helped]
    busy = (
        evidence.having(WORKING, SPINNING, UNKNOWN)
        or helped
        or evidence.having(IDLE, STOPPED)
        or evidence.live
    )
    return _holding_up(evidence, "no-progress", busy)

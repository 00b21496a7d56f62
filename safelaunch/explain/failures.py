"""Which rank a failure began with. The first to die is often one that was only waiting."""

from __future__ import annotations

import re
import signal

from ..base import errors, iterables, timings
from ..judge.outcomes import failed
from ..model import GONE, NOW, Error, Evidence, Rank, Verdict, numbers
from ..model.gpu_faults import is_hardware_fault
from . import aborts, stalls, timeouts
from .blame import blame, was_stopped_by_the_script
from .collectives import ranks_left

_FROM_A_PEER = (
    r"(?is)\A(RuntimeError|Dist(Backend|Network|Store)?Error): .*"
    r"(gloo/transport|connection (closed|reset)|broken pipe|socket closed|failed to (recv|send)"
    r"|remote process exited|ncclRemoteError|communicator was aborted|watchdog caught"
    r"|timed out|wait timeout|socket timeout|monitoredBarrier)"
)
_CONNECTION_LOST = (
    r"^(RuntimeError: \[\S*gloo/transport|Dist(Network|Backend)Error)"
    r"(?s:.*)(Connection (closed|reset|was likely closed)|Broken pipe|remote process exited)"
)
_FROM_A_GPU = r"CUDA(?! out of memory)|NCCL|CUBLAS|CUDNN|cuDNN|HIP error|cudaError"


def _is_failing(rank: Rank) -> bool:
    return bool(rank.code or (rank.error and rank.state != GONE))


def has_lost_its_peer(error: Error | None) -> bool:
    """It says nothing but that a connection to another rank has closed."""
    return bool(error and re.search(_CONNECTION_LOST, error.label))


def _follows_from_a_peer(rank: Rank) -> bool:
    if rank.code == -signal.SIGABRT and rank.inside:
        return True  # NCCL's watchdog aborts a rank whose collective fails or times out.
    error = rank.error
    return bool(error and re.search(_FROM_A_PEER, error.label))


def origins(evidence: Evidence) -> list[Rank]:
    """The ranks that failed by themselves, earliest first; some may still be cleaning up."""
    ranks = [r for r in evidence.ranks if _is_failing(r) and not _follows_from_a_peer(r)]
    if any(rank.error and not rank.condition.is_scripts_child for rank in ranks):
        ranks = [rank for rank in ranks if not was_stopped_by_the_script(rank)]
    # One that has only raised may yet go on, so those that are certain to die come first.
    ranks = [r for r in ranks if r.code or r.condition.phase.is_leaving] or ranks
    victims = filter(_follows_from_a_peer, failed(evidence))
    first_victim = min((rank.left_at for rank in victims), default=NOW)
    # A launcher of the script's own kills the rest once it sees a victim die.
    late = 0 if _quitters(evidence, first_victim) else timings.EXIT_NOTICED_LATE
    ended = (-signal.SIGTERM, -signal.SIGKILL)
    ranks = [r for r in ranks if r.code not in ended or r.left_at <= first_victim + late]
    return sorted(ranks, key=lambda rank: rank.left_at)


def _quitters(evidence: Evidence, before: float) -> list[Rank]:
    """Those that had left by then, with no error."""
    left = (r for r in evidence.ranks if r.state == GONE or r.condition.phase.is_leaving)
    return [r for r in left if r.left_at <= before and not (r.code or r.error)]


def _may_have_timed_out(rank: Rank, before: Evidence) -> bool:
    """torch aborts a rank whose time is up. Its call returns meanwhile, and it may crash first."""
    if rank.code == -signal.SIGSEGV:
        return rank.number in numbers(timeouts.having_waited(before, share=1))
    return rank.code == -signal.SIGABRT


def _is_the_scripts_own(rank: Rank) -> bool:
    """It has exited, or raised an error that no fault of a GPU would bring about."""
    error = rank.error
    if not error or not error.type:
        return (rank.code or 0) > 0
    return not re.search(_FROM_A_GPU, error.text)


def explain(evidence: Evidence, before: Evidence | None = None) -> Verdict:
    """`before` is the job as it stood while a wait neared its timeout."""
    own = origins(evidence)
    victims = sorted(failed(evidence), key=lambda rank: rank.left_at)
    first = (own or victims)[0]
    a_little_later = first.left_at + timings.EXIT_NOTICED_LATE
    only_aborted = all(rank.code == -signal.SIGABRT for rank in own)
    by_torch = before and all(_may_have_timed_out(rank, before) for rank in own)
    broken = [rank for rank in evidence.ranks if is_hardware_fault(rank.failure.gpu_fault)]
    if broken and not (own and _is_the_scripts_own(first)):
        verdict = blame("gpu-fault", broken)
    elif before and by_torch and (late := timeouts.explain(before, victims)):
        verdict = late
    elif only_aborted and (mismatch := aborts.over_a_size(evidence)):
        verdict = mismatch
    elif own:
        verdict = _crashed(own)
    elif lost := stalls.node_lost(evidence):
        verdict = lost
    elif left := _quitters(evidence, first.left_at) or _quitters(evidence, a_little_later):
        verdict = ranks_left(left, victims)
    else:  # The backend's own timeout may have run out, for a rank that is still stuck.
        rules = (stalls.rank_stopped, stalls.loader_stuck, stalls.rank_blocked)
        verdict = iterables.first(rule(evidence) for rule in rules) or _crashed(victims)
    return verdict._replace(outcome="failed", exit_code=_code(first))


def _code(rank: Rank) -> int:
    """Or the one that it would have had, if it has not finished dying."""
    error = rank.error
    # Its launcher may send it SIGTERM while it is still exiting after its own error.
    was_cut_short = bool(error and error.type) and rank.code == -signal.SIGTERM
    code = None if was_cut_short else rank.code
    return errors.exit_code(code or (error and error.code % 256) or 1)


def _crashed(ranks: list[Rank]) -> Verdict:
    first = ranks[0].condition
    alike = [rank for rank in ranks if _manner(rank) == _manner(ranks[0])]
    raised_at = (first.error.worker, first.error.stack) if first.error else ()
    return blame("rank-crashed", alike, *raised_at, first.left_from)


def _manner(rank: Rank) -> object:
    error = rank.error
    return (error.type, error.stack[:1]) if error else rank.code

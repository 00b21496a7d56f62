"""Find the rank that a job's failure began with.

The first rank to die is often not the one at fault. When rank 3 raises an exception, for example,
the others may exit with "Connection closed by peer" while it is still cleaning up. Here an origin
is a rank that failed by itself, and a victim is one that failed because of another rank.
verdicts.py calls `explain`.
"""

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

# This matches the errors that a rank gets when another rank has died or never arrived.
_FROM_A_PEER = (
    r"(?is)\A(RuntimeError|Dist(Backend|Network|Store)?Error): .*"
    r"(gloo/transport|connection (closed|reset)|broken pipe|socket closed|failed to (recv|send)"
    r"|remote process exited|ncclRemoteError|communicator was aborted|watchdog caught"
    r"|timed out|wait timeout|socket timeout|monitoredBarrier)"
)
# This matches only the errors that say that a connection to another rank has closed.
_CONNECTION_LOST = (
    r"^(RuntimeError: \[\S*gloo/transport|Dist(Network|Backend)Error)"
    r"(?s:.*)(Connection (closed|reset|was likely closed)|Broken pipe|remote process exited)"
)
# This matches the errors that a faulty GPU could cause.
_FROM_A_GPU = r"CUDA(?! out of memory)|NCCL|CUBLAS|CUDNN|cuDNN|HIP error|cudaError"


def _is_failing(rank: Rank) -> bool:
    """Return whether a rank has exited with a failure, or has an error and is still running."""
    return bool(rank.code or (rank.error and rank.state != GONE))


def has_lost_its_peer(error: Error | None) -> bool:
    """Return whether an error says only that a connection to another rank has closed.

    Such an error is usually a consequence of another rank's failure. So its traceback can be kept
    off the terminal, and the report can cover all such ranks in one line.
    """
    return bool(error and re.search(_CONNECTION_LOST, error.label))


def _follows_from_a_peer(rank: Rank) -> bool:
    """Return whether a rank's failure looks like the result of another rank's."""
    if rank.code == -signal.SIGABRT and rank.inside:
        return True  # NCCL's watchdog aborts a rank whose collective fails or times out.
    error = rank.error
    return bool(error and re.search(_FROM_A_PEER, error.label))


def origins(evidence: Evidence) -> list[Rank]:
    """Return the ranks that failed by themselves, earliest first. Some may still be cleaning up."""
    ranks = [r for r in evidence.ranks if _is_failing(r) and not _follows_from_a_peer(r)]
    # If a rank that is not the script's child has raised, children that were killed are its
    # cleanup.
    if any(rank.error and not rank.condition.is_scripts_child for rank in ranks):
        ranks = [rank for rank in ranks if not was_stopped_by_the_script(rank)]
    # A rank that has only raised may still recover, so prefer those that are certain to die.
    ranks = [r for r in ranks if r.code or r.condition.phase.is_leaving] or ranks
    # The script's own launcher kills the remaining ranks once it sees a victim die, so a rank that
    # was killed after the first victim is no origin. Allow for an exit that we noticed late, unless
    # a rank that left cleanly already explains that victim.
    victims = filter(_follows_from_a_peer, failed(evidence))
    first_victim_at = min((rank.left_at for rank in victims), default=NOW)
    slack = 0 if _left_cleanly(evidence, first_victim_at) else timings.EXIT_NOTICED_LATE
    killed = (-signal.SIGTERM, -signal.SIGKILL)
    ranks = [r for r in ranks if r.code not in killed or r.left_at <= first_victim_at + slack]
    return sorted(ranks, key=lambda rank: rank.left_at)


def _left_cleanly(evidence: Evidence, before: float) -> list[Rank]:
    """Return the ranks that had exited or begun to leave by the time `before`, with no error."""
    left = (r for r in evidence.ranks if r.state == GONE or r.condition.phase.is_leaving)
    return [r for r in left if r.left_at <= before and not (r.code or r.error)]


def _may_have_timed_out(rank: Rank, before: Evidence) -> bool:
    """Return whether the way in which a rank died is consistent with torch's own timeout.

    torch aborts a rank whose timeout has expired. The rank's call returns in the meantime, so it
    may crash with SIGSEGV before the abort. That counts only if it had waited for its whole
    timeout.
    """
    if rank.code == -signal.SIGSEGV:
        return rank.number in numbers(timeouts.having_waited(before, share=1))
    return rank.code == -signal.SIGABRT


def _is_unrelated_to_gpu(rank: Rank) -> bool:
    """Return whether a rank exited by itself, or raised an error that no GPU fault would cause."""
    error = rank.error
    if not error or not error.type:
        return (rank.code or 0) > 0
    return not re.search(_FROM_A_GPU, error.text)


def explain(evidence: Evidence, before: Evidence | None = None) -> Verdict:
    """Return the verdict on a job in which a rank has failed.

    `before` is an earlier snapshot from a time when some wait was nearing torch's timeout, if there
    was one just before the failure (see `timeouts.LongWaits`).
    """
    origin_ranks = origins(evidence)
    dead = sorted(failed(evidence), key=lambda rank: rank.left_at)
    first = (origin_ranks or dead)[0]
    a_little_later = first.left_at + timings.EXIT_NOTICED_LATE
    # These two also hold if there is no origin at all.
    only_aborted = all(rank.code == -signal.SIGABRT for rank in origin_ranks)
    may_be_timeout = before and all(_may_have_timed_out(rank, before) for rank in origin_ranks)
    broken = [rank for rank in evidence.ranks if is_hardware_fault(rank.failure.gpu_fault)]
    if broken and not (origin_ranks and _is_unrelated_to_gpu(first)):
        verdict = blame("gpu-fault", broken)
    elif before and may_be_timeout and (timeout := timeouts.explain(before, dead)):
        verdict = timeout
    elif only_aborted and (mismatch := aborts.explain(evidence)):
        verdict = mismatch
    elif origin_ranks:
        verdict = _crashed(origin_ranks)
    elif lost := stalls.node_lost(evidence):
        verdict = lost
    elif left := _left_cleanly(evidence, first.left_at) or _left_cleanly(evidence, a_little_later):
        verdict = ranks_left(left, dead)
    else:  # The backend's own timeout may have expired while waiting for a rank that is stuck.
        rules = (stalls.rank_stopped, stalls.loader_stuck, stalls.rank_blocked)
        verdict = iterables.first(rule(evidence) for rule in rules) or _crashed(dead)
    return verdict._replace(outcome="failed", exit_code=_exit_code(first))


def _exit_code(rank: Rank) -> int:
    """Return a failed rank's exit code, or the one that it would have had if left to finish."""
    error = rank.error
    # The rank's launcher may send it SIGTERM while it is still exiting after its own error.
    was_cut_short = bool(error and error.type) and rank.code == -signal.SIGTERM
    if rank.code and not was_cut_short:
        return errors.exit_code(rank.code)
    system_exit_code = error.code % 256 if error else 0  # An exit status has only 8 bits.
    return errors.exit_code(system_exit_code or 1)


def _crashed(ranks: list[Rank]) -> Verdict:
    """Return a verdict that blames the first of these ranks, and all that failed the same way."""
    first = ranks[0].condition
    alike = [rank for rank in ranks if _failure_signature(rank) == _failure_signature(ranks[0])]
    raised_at = (first.error.worker, first.error.stack) if first.error else ()
    # `left_from` is where the rank began to exit, or was last seen before it was killed.
    return blame("rank-crashed", alike, *raised_at, first.left_from)


def _failure_signature(rank: Rank) -> object:
    """Return a key that is equal for the same exception at the same line, or the same exit code."""
    error = rank.error
    return (error.type, error.stack[:1]) if error else rank.code

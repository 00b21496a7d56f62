"""Which rank a failure began with. The first to die is often one that was only waiting."""

from __future__ import annotations

import re
import signal

from ..base import timings
from ..base.errors import exit_code
from ..model.evidence import GONE, NOW, Evidence, Rank
from ..model.verdict import Verdict
from . import stalls
from .blame import blame
from .collectives import ranks_left

_FROM_A_PEER = (
    r"(?i)gloo/transport|connection (closed|reset)|broken pipe|socket closed|failed to (recv|send)"
    r"|remote process exited|ncclRemoteError|communicator was aborted|watchdog caught"
    r"|timed out|wait timeout|socket timeout|monitoredBarrier"
)
_TORCH_ERRORS = r"RuntimeError|Dist(Backend|Network|Store)?Error"


def failed(evidence: Evidence) -> list[Rank]:
    return [rank for rank in evidence.ranks if rank.condition.code]


def _is_failing(rank: Rank) -> bool:
    return bool(rank.condition.code or (rank.condition.error and rank.state != GONE))


def _follows_from_a_peer(rank: Rank) -> bool:
    condition = rank.condition
    if condition.code == -signal.SIGABRT and condition.inside:
        return True  # NCCL's watchdog aborts a rank whose collective fails or times out
    error = condition.error
    if not error or not re.fullmatch(_TORCH_ERRORS, error.type):
        return False
    return bool(re.search(_FROM_A_PEER, error.text))


def origins(evidence: Evidence) -> list[Rank]:
    """The ranks that failed by themselves, earliest first; some may still be cleaning up."""
    ranks = [
        rank for rank in evidence.ranks if _is_failing(rank) and not _follows_from_a_peer(rank)
    ]
    # One that has only raised may yet go on, so those that are certain to die come first.
    ranks = [r for r in ranks if r.condition.code or r.condition.phase.is_leaving] or ranks
    victims = filter(_follows_from_a_peer, failed(evidence))
    first_victim = min((rank.left_at for rank in victims), default=NOW)
    # A launcher of the script's own kills the rest once it sees a victim die.
    late = 0 if _quitters(evidence, first_victim) else timings.EXIT_NOTICED_LATE
    ended = (-signal.SIGTERM, -signal.SIGKILL)
    ranks = [r for r in ranks if r.condition.code not in ended or r.left_at <= first_victim + late]
    return sorted(ranks, key=lambda rank: rank.left_at)


def _quitters(evidence: Evidence, before: float) -> list[Rank]:
    return [
        rank
        for rank in evidence.ranks
        if (rank.state == GONE or rank.condition.phase.is_leaving)
        and not (rank.condition.code or rank.condition.error)
        and rank.left_at <= before
    ]


def explain(evidence: Evidence) -> Verdict:
    """There must be a rank that has failed."""
    own, victims = origins(evidence), sorted(failed(evidence), key=lambda rank: rank.left_at)
    first = (own or victims)[0]
    a_little_later = first.left_at + timings.EXIT_NOTICED_LATE
    if own:
        verdict = _crashed(own)
    elif lost := stalls.node_lost(evidence):
        verdict = lost
    elif left := _quitters(evidence, first.left_at) or _quitters(evidence, a_little_later):
        verdict = ranks_left(left, victims)
    else:  # the backend's own timeout, perhaps, for a rank that is still stuck
        rules = (stalls.rank_stopped, stalls.loader_stuck, stalls.rank_blocked)
        verdict = next(filter(None, (rule(evidence) for rule in rules)), None) or _crashed(victims)
    return verdict._replace(outcome="failed", exit_code=_code(first))


def _code(rank: Rank) -> int:
    """Or the one that it would have had, if it has not finished dying."""
    error = rank.condition.error
    if not rank.condition.code and error and error.type == "SystemExit" and error.text.isdecimal():
        return int(error.text) % 256 or 1
    return exit_code(rank.condition.code or 1)


def _crashed(ranks: list[Rank]) -> Verdict:
    first = ranks[0].condition
    alike = [rank for rank in ranks if _manner(rank) == _manner(ranks[0])]
    raised_at = first.error.stack if first.error else ()
    return blame("rank-crashed", alike, raised_at, first.left_from)


def _manner(rank: Rank) -> object:
    error = rank.condition.error
    return (error.type, error.stack[:1]) if error else rank.condition.code

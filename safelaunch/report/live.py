"""What `safelaunch status` shows of a job that is running."""

from __future__ import annotations

import math
from typing import Any

from ..base import words
from ..explain import pace as paces
from ..explain import stacks
from ..model import GONE, SPINNING, UNKNOWN, WAITING, WORKING, Evidence, Gpu, Rank, Verdict
from . import files, pace, text, waits
from .summary import summarise


def status(run_id: str, evidence: Evidence, stall: Verdict | None) -> dict[str, Any]:
    def describe(rank: Rank) -> dict[str, Any]:
        age = None if rank.state == GONE else round(evidence.age(rank.progressed), 1)
        frame = stacks.users_frame(rank.condition.stack)
        who = {
            "rank": rank.number,
            "host": rank.host,
            "pid": rank.pid,
            "state": text.state_of(rank),
        }
        place: dict[str, object] = {
            "where": frame and files.place(frame),
            "waits": waits.of(rank.condition),
        }
        place["gpu"] = rank.condition.gpu.value
        return {**who, **place, "seconds_since_progress": age}

    summary, found = _hung_or_slow(evidence), paces.of(evidence.spending)
    if found.held_by and summary.startswith(("working", "slow")):
        summary = f"slow, not hung: {pace.holder(found)}".rstrip(".")
    if stall:
        kind = "proven deadlock" if stall.proven else "stalled"
        summary = f"{kind} [{stall.cause}]: {summarise(stall, evidence)}"
    shown = "\n".join([summary, *text.ranks(evidence, stall), "", *pace.table(found)]).rstrip()
    ranks = list(map(describe, evidence.ranks))
    verdict = {"cause": stall and stall.cause, "proven": bool(stall and stall.proven)}
    told = {"run": run_id, "summary": summary, "stalled": bool(stall), **verdict}
    return {**told, "pace": files.pace_of(found), "ranks": ranks, "text": shown}


def _hung_or_slow(evidence: Evidence) -> str:
    if any(rank.condition.error or rank.condition.code for rank in evidence.ranks):
        return "failing: a rank has raised an error or has died"
    gpu_works = any(rank.condition.gpu is Gpu.WORKS for rank in evidence.live)
    if evidence.having(WORKING, SPINNING, UNKNOWN) or gpu_works:
        some_wait = evidence.having(WAITING)
        return "slow, not hung: some ranks work while others wait" if some_wait else "working"
    if still := evidence.age(max((rank.active for rank in evidence.live), default=math.inf)):
        return f"possibly hung: no rank has worked for {words.duration(still)}"
    return "paused, starting or ending"

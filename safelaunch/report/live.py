"""What `safelaunch status` shows of a job that is running."""

import math
from typing import Any

from ..base import words
from ..judge import stacks
from ..model import GONE, SPINNING, UNKNOWN, WAITING, WORKING, Evidence, Gpu, Rank
from . import files, text, waits


def status(run_id: str, evidence: Evidence) -> dict[str, Any]:
    def describe(rank: Rank) -> dict[str, Any]:
        age = None if rank.state == GONE else round(evidence.age(rank.progressed), 1)
        frame = stacks.users_frame(rank.condition.stack)
        who = {"rank": rank.number, "host": rank.host, "pid": rank.pid, "state": rank.state}
        place: dict[str, object] = {
            "where": frame and files.place(frame),
            "waits": waits.of(rank.condition),
        }
        place["gpu"] = rank.condition.gpu.value
        return {**who, **place, "seconds_since_progress": age}

    summary = _hung_or_slow(evidence)
    shown = "\n".join([summary, *text.ranks(evidence)])
    ranks = list(map(describe, evidence.ranks))
    return {"run": run_id, "summary": summary, "ranks": ranks, "text": shown}


def _hung_or_slow(evidence: Evidence) -> str:
    gpu_works = any(rank.condition.gpu is Gpu.WORKS for rank in evidence.live)
    if evidence.having(WORKING, SPINNING, UNKNOWN) or gpu_works:
        some_wait = evidence.having(WAITING)
        return "slow, not hung: some ranks work while others wait" if some_wait else "working"
    if still := evidence.age(max((rank.active for rank in evidence.live), default=math.inf)):
        return f"possibly hung: no rank has worked for {words.duration(still)}"
    return "paused, starting or ending"

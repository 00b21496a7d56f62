"""What `safelaunch status` shows of a job that is running."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from ..base import timings
from ..base.types import Json
from ..base.words import duration, ranks_that
from ..explain import slowness
from ..explain.blame import was_stopped_by_the_script
from ..explain.inquiries import busy_without_progress
from ..model import (
    GONE,
    SPINNING,
    UNKNOWN,
    WAITING,
    WORKING,
    Evidence,
    Gpu,
    JobWarning,
    Rank,
    Verdict,
    numbers,
)
from ..model.stacks import innermost_user_frame, name_of, user_frame_as_stack
from . import files, pace_text, text
from .summary import summarise


def status(run_id: str, evidence: Evidence, stall: Verdict | None, with_stacks: bool) -> Json:
    summary = _hung_or_slow(evidence)
    found = slowness.of_job(evidence)
    if found.held_by and summary.startswith(("working", "slow")):
        summary = f"slow, not hung: {pace_text.holder(found)}".rstrip(".")
    if stall:
        kind = "proven deadlock" if stall.proven else "stalled"
        summary = f"{kind} [{stall.cause}]: {summarise(stall, evidence)}"
    reply = _reply(summary, evidence, stall or Verdict(), with_stacks)
    reply["text"] = "\n".join([reply["text"], "", *pace_text.table(found)]).rstrip()
    return {**reply, "run": run_id, "stalled": bool(stall), "pace": files.pace_of(found)}


def with_warnings(reply: Json, warnings: Sequence[JobWarning]) -> Json:
    lines = [line for warning in warnings for line in ("", *text.warning_lines(warning))]
    return {
        **reply,
        "warnings": [warning._asdict() for warning in warnings],
        "text": "\n".join([reply["text"], *lines]),
    }


def of_a_foreign_job(evidence: Evidence, with_stacks: bool) -> Json:
    """One look cannot tell whether it hangs, so this says only where its ranks are."""
    odd, *others = sorted(
        text.fold(evidence.ranks, text.look),
        key=lambda alike: (len(alike), alike[0].state == WAITING),
    )
    summary = (
        "its ranks are at different places, and none stands out"
        if others
        else "its ranks on this host are all at one line"
    )
    if not others or (len(odd), odd[0].state) == (len(others[0]), others[0][0].state):
        return _reply(summary, evidence, Verdict(), with_stacks)
    verdict = Verdict(culprits=numbers(odd))
    summary = f"{ranks_that(verdict.culprits, 'is the odd one', 'are the odd ones')} out"
    lines = (f", at {name_of(line)}" for line in user_frame_as_stack(odd[0].stack))
    return _reply(summary + "".join(lines), evidence, verdict, with_stacks)


def _reply(summary: str, evidence: Evidence, verdict: Verdict, with_stacks: bool) -> Json:
    lines = [
        summary,
        *text.ranks(evidence, verdict),
        *(text.full_stacks(evidence) if with_stacks else ()),
    ]
    return {
        "summary": summary,
        "cause": verdict.cause,
        "proven": verdict.proven,
        "ranks": [_describe(rank, evidence) for rank in evidence.ranks],
        "text": "\n".join(lines),
    }


def _describe(rank: Rank, evidence: Evidence) -> Json:
    frame = innermost_user_frame(rank.stack)
    is_timed = evidence.now and rank.state != GONE  # Another launcher's job has no clock of ours.
    return {
        **files.state_of(rank),
        "where": frame and files.place(frame),
        "seconds_since_progress": round(evidence.age(rank.last_working_at), 1)
        if is_timed
        else None,
    }


def _hung_or_slow(evidence: Evidence) -> str:
    watched = (rank for rank in evidence.ranks if not was_stopped_by_the_script(rank))
    if any(rank.error or rank.code for rank in watched):
        return "failing: a rank has raised an error or has died"
    gpu_works = any(rank.condition.gpu is Gpu.WORKS for rank in evidence.live)
    if evidence.having(WORKING, SPINNING, UNKNOWN) or gpu_works:
        if stuck := busy_without_progress(evidence):
            seconds = min(
                evidence.age(r.last_progress_at) for r in evidence.ranks if r.number in stuck
            )
            busy = ranks_that(stuck, "is busy, but has", "are busy, but have")
            if not any(evidence.age(rank.last_progress_at) < seconds / 2 for rank in evidence.live):
                return f"{busy} reached no new line for {duration(seconds)}"
        some_wait = evidence.waiting
        return "slow, not hung: some ranks work while others wait" if some_wait else "working"
    if still := evidence.age(max((rank.last_alive_at for rank in evidence.live), default=inf)):
        state = "possibly hung" if still >= timings.NO_PROGRESS else "paused"
        return f"{state}: no rank has worked for {duration(still)}"
    return "paused, starting or ending"

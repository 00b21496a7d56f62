"""Build the reply that `safelaunch status` shows for a running job.

A reply is a JSON object. Its key `text` is for the user, and the other keys are for programs.
The evidence is the current state of every rank, and the pace is how fast the job advances.
"""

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
from ..model.stacks import innermost_user_frame, name_of
from . import files, pace_text, text
from .summary import summarise


def status(run_id: str, evidence: Evidence, stall: Verdict | None, with_stacks: bool) -> Json:
    """Return the status of a supervised job. `stall` is None unless the job is stalled."""
    summary = _activity(evidence)
    pace = slowness.of_job(evidence)
    if pace.held_by and summary.startswith(("working", "slow")):
        summary = f"slow, not hung: {pace_text.holder(pace)}".rstrip(".")
    if stall:
        kind = "proven deadlock" if stall.proven else "stalled"
        summary = f"{kind} [{stall.cause}]: {summarise(stall, evidence)}"
    reply = _reply(summary, evidence, stall or Verdict(), with_stacks)
    reply["text"] = "\n".join([reply["text"], "", *pace_text.table(pace)]).rstrip()
    return {**reply, "run": run_id, "stalled": bool(stall), "pace": files.pace_as_json(pace)}


def with_warnings(reply: Json, warnings: Sequence[JobWarning]) -> Json:
    """Return the reply with the run's warnings added, both as data and to its text."""
    lines = text.as_paragraphs(map(text.warning_lines, warnings))
    return {
        **reply,
        "warnings": [warning._asdict() for warning in warnings],
        "text": "\n".join([reply["text"], *lines]),
    }


def status_of_foreign_job(evidence: Evidence, with_stacks: bool) -> Json:
    """Return the status of a job that another launcher started.

    A single sample cannot show whether such a job hangs. So this says only where its ranks are, and
    names a group of ranks that differs from the rest.
    """
    # The smallest group comes first. Among groups of one size, ranks that wait come last.
    odd, *others = sorted(
        text.group_alike(evidence.ranks, text.appearance),
        key=lambda group: (len(group), group[0].state == WAITING),
    )
    verdict = Verdict()
    if not others:
        summary = "its ranks on this host are all at one line"
    elif _size_and_state(odd) == _size_and_state(others[0]):
        summary = "its ranks are at different places, and none stands out"
    else:
        verdict = Verdict(culprits=numbers(odd))
        summary = f"{ranks_that(verdict.culprits, 'is the odd one', 'are the odd ones')} out"
        if frame := innermost_user_frame(odd[0].stack):
            summary += f", at {name_of(frame)}"
    return _reply(summary, evidence, verdict, with_stacks)


def _size_and_state(group: Sequence[Rank]) -> tuple[int, str]:
    return len(group), group[0].state


def _reply(summary: str, evidence: Evidence, verdict: Verdict, with_stacks: bool) -> Json:
    """Return the keys that every reply has."""
    lines = [summary, *text.ranks(evidence, verdict)]
    if with_stacks:
        lines += text.full_stacks(evidence)
    return {
        "summary": summary,
        "cause": verdict.cause,
        "proven": verdict.proven,
        "ranks": [_rank_as_json(rank, evidence) for rank in evidence.ranks],
        "text": "\n".join(lines),
    }


def _rank_as_json(rank: Rank, evidence: Evidence) -> Json:
    frame = innermost_user_frame(rank.stack)
    seconds_since_progress = None
    # For another launcher's job `now` is 0, since no supervisor has been timing its ranks.
    if evidence.now and rank.state != GONE:
        seconds_since_progress = round(evidence.age(rank.last_working_at), 1)
    return {
        **files.rank_state_as_json(rank),
        "where": files.frame_as_json(frame) if frame else None,
        "seconds_since_progress": seconds_since_progress,
    }


def _activity(evidence: Evidence) -> str:
    """Return a phrase that says whether the job is failing, working, slow, paused or maybe hung."""
    watched = (rank for rank in evidence.ranks if not was_stopped_by_the_script(rank))
    if any(rank.error or rank.code for rank in watched):
        return "failing: a rank has raised an error or has died"
    gpu_works = any(rank.condition.gpu is Gpu.WORKS for rank in evidence.live)
    if evidence.having(WORKING, SPINNING, UNKNOWN) or gpu_works:
        return _activity_while_busy(evidence)
    last_alive_at = max((rank.last_alive_at for rank in evidence.live), default=inf)
    if idle_for := evidence.age(last_alive_at):
        state = "possibly hung" if idle_for >= timings.NO_PROGRESS else "paused"
        return f"{state}: no rank has worked for {duration(idle_for)}"
    return "paused, starting or ending"


def _activity_while_busy(evidence: Evidence) -> str:
    """Return the phrase for a job in which some rank or GPU is busy."""
    if stuck := busy_without_progress(evidence):
        seconds = min(
            evidence.age(rank.last_progress_at) for rank in evidence.ranks if rank.number in stuck
        )
        some_rank_advances = any(
            evidence.age(rank.last_progress_at) < seconds / 2 for rank in evidence.live
        )
        if not some_rank_advances:
            busy = ranks_that(stuck, "is busy, but has", "are busy, but have")
            return f"{busy} reached no new line for {duration(seconds)}"
    return "slow, not hung: some ranks work while others wait" if evidence.waiting else "working"

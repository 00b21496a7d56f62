"""What is said once of a job that goes on, and may well be as its owner meant it."""

from __future__ import annotations

from ..base import timings
from ..base.console import say
from ..model import Evidence, Pace
from . import pace

_said: set[str] = set()  # This outlasts an attempt.


def remark_on(evidence: Evidence, seconds: float, has_succeeded: bool = False) -> None:
    """`seconds` is for how long the ranks have run."""
    remarks = {"debug": _late_debug(evidence)}
    if has_succeeded or seconds >= timings.NOTE_AFTER:
        remarks["alone"] = _never_met(evidence, has_succeeded)
    for name, text in remarks.items():
        if text and name not in _said:
            _said.add(name)
            say(text)


def remark_on_step_timeout(evidence: Evidence) -> None:
    if "steps" not in _said and not all(rank.condition.counts_calls for rank in evidence.ranks):
        _said.add("steps")
        say("warning: --step-timeout is not used, since this backend does not count its calls")


def remark_on_pace(found: Pace) -> None:
    if found.held_by and "pace" not in _said:
        _said.add("pace")
        lines = [f"note: {pace.holder(found)} The job is left running.", *pace.table(found)]
        say("\n".join(lines))


def _late_debug(evidence: Evidence) -> str:
    joins = (rank.condition.join for rank in evidence.ranks)
    if not (join := next((each for each in joins if each and each.late_debug), None)):
        return ""
    setting = f"TORCH_DISTRIBUTED_DEBUG={join.late_debug}"
    late = f"the script set {setting} after importing torch"
    if join.debug == join.late_debug:
        return f"{late}; all ranks use {join.debug}, since those that it started inherit it"
    return f"{late}, which is too late; all ranks stay at {join.debug}. Use --env {setting}"


def _never_met(evidence: Evidence, is_over: bool) -> str:
    launch, ranks = evidence.launch, evidence.ranks
    is_multiplied = launch.ours and len(ranks) == launch.world > 1
    if not is_multiplied or not all(rank.condition.is_alone for rank in ranks):
        return ""
    did = f"no rank joined a process group, so all {launch.world} ran"
    if any(rank.condition.join for rank in ranks):
        did = f"the ranks never used their process group, so all {launch.world} ran"
    elif not is_over:
        did = f"no rank has joined a process group yet, so all {launch.world} run"
    alone = "ask for one task (#SBATCH --ntasks=1)" if launch.slurm else "leave --devices out"
    return (
        f"warning: {did} the script by themselves. Unless it divides the work by RANK, they repeat "
        f"it and write over each other's files. To run it once, {alone}."
    )

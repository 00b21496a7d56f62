"""What is said once of a job that goes on, and may well be as its owner meant it."""

from __future__ import annotations

from ..base import timings
from ..base.console import say
from ..base.iterables import first
from ..model import Evidence, Pace
from . import pace_text

_said: set[str] = set()  # This outlasts an attempt.


def _once(name: str, text: str) -> None:
    if text and name not in _said:
        _said.add(name)
        say(text)


def note_on_launch(evidence: Evidence, seconds: float, has_succeeded: bool = False) -> None:
    """`seconds` is for how long the ranks have run."""
    _once("debug", _late_debug(evidence))
    if has_succeeded or seconds >= timings.NOTE_AFTER:
        _once("alone", _never_met(evidence, has_succeeded))


def note_on_devices_flag(evidence: Evidence, flag: str) -> None:
    """Warn if the script has used the `--devices` after its name to start ranks of its own."""
    if len(evidence.ranks) > 1 and all(rank.setup.own_group for rank in evidence.ranks):
        _once(
            "flag",
            f"warning: safelaunch has read `{flag}` too, so the script runs {len(evidence.ranks)} "
            "times, and each copy has started ranks of its own. To run it once, give the script's "
            "option another name",
        )


def note_on_step_timeout(evidence: Evidence) -> None:
    if not all(rank.condition.counts_calls for rank in evidence.ranks):
        _once(
            "steps",
            "warning: --step-timeout is not used, since this backend does not count its calls",
        )


def note_on_pace(found: Pace) -> None:
    if found.held_by:
        lines = [
            f"note: {pace_text.holder(found)} The job is left running.",
            *pace_text.table(found),
        ]
        _once("pace", "\n".join(lines))


def _late_debug(evidence: Evidence) -> str:
    joins = (rank.join for rank in evidence.ranks)
    if not (join := first(each for each in joins if each and each.late_debug)):
        return ""
    setting = f"TORCH_DISTRIBUTED_DEBUG={join.late_debug}"
    late = f"the script set {setting} after importing torch"
    if join.debug == join.late_debug:
        return f"{late}; all ranks use {join.debug}, since those that it started inherit it"
    return f"{late}, which is too late; all ranks stay at {join.debug}. Use --env {setting}"


def _never_met(evidence: Evidence, is_over: bool) -> str:
    launch = evidence.launch
    ranks = evidence.ranks
    is_multiplied = launch.ours and len(ranks) == launch.world > 1
    if not is_multiplied or not all(rank.setup.is_alone for rank in ranks):
        return ""
    did, ran = "no rank joined a process group", "ran"
    if any(rank.join for rank in ranks):
        did = "the ranks never used their process group"
    elif not is_over:
        did, ran = "no rank has joined a process group yet", "run"
    alone = (
        "ask for one task (#SBATCH --ntasks=1)"
        if launch.slurm
        else "ask for one rank, or leave --devices out"
    )
    return (
        f"warning: {did}, so all {launch.world} {ran} the script by themselves. Unless it divides "
        "the work by RANK, they repeat it and write over each other's files. To run it once, "
        f"{alone}."
    )

"""Print notes and warnings about a job that keeps running, and that may be just as intended.

Each is printed at most once, so the callers may check at every sample of the ranks.
"""

from __future__ import annotations

from ..base import timings
from ..base.console import say
from ..base.iterables import first
from ..model import Evidence, Pace
from . import pace_text

_printed: set[str] = set()  # the names of the notes so far, kept across restarts of the ranks


def _once(name: str, text: str) -> None:
    """Print the text, unless it is empty or a note of this name has been printed before."""
    if text and name not in _printed:
        _printed.add(name)
        say(text)


def note_on_launch(evidence: Evidence, seconds: float, has_succeeded: bool = False) -> None:
    """Warn if TORCH_DISTRIBUTED_DEBUG was set too late, or if the ranks never work together.

    `seconds` is how long the ranks have run.
    """
    _once("debug", _late_debug_note(evidence))
    if has_succeeded or seconds >= timings.NOTE_AFTER:
        _once("alone", _independent_ranks_warning(evidence, has_succeeded))


def note_on_devices_flag(evidence: Evidence, flag: str) -> None:
    """Warn if the script has used the `--devices` after its name to start ranks of its own."""
    # `own_group` is set if several processes below a rank have joined a group, as after mp.spawn.
    if len(evidence.ranks) > 1 and all(rank.setup.own_group for rank in evidence.ranks):
        _once(
            "flag",
            f"warning: safelaunch has read `{flag}` too, so the script runs {len(evidence.ranks)} "
            "times, and each copy has started ranks of its own. To run it once, give the script's "
            "option another name",
        )


def note_on_step_timeout(evidence: Evidence) -> None:
    """Warn if --step-timeout cannot work, because some rank's collectives are not counted."""
    if not all(rank.condition.counts_calls for rank in evidence.ranks):
        _once(
            "steps",
            "warning: --step-timeout is not used, since this backend does not count its calls",
        )


def note_on_pace(pace: Pace) -> None:
    """Say which ranks, DataLoaders or GPUs slow the job down, if any do."""
    if pace.held_by:
        lines = [
            f"note: {pace_text.holder(pace)} The job is left running.",
            *pace_text.table(pace),
        ]
        _once("pace", "\n".join(lines))


def _late_debug_note(evidence: Evidence) -> str:
    """Return a note if the script set TORCH_DISTRIBUTED_DEBUG after torch had read it."""
    join = first(rank.join for rank in evidence.ranks if rank.join and rank.join.late_debug)
    if not join:
        return ""
    setting = f"TORCH_DISTRIBUTED_DEBUG={join.late_debug}"
    late = f"the script set {setting} after importing torch"
    if join.debug == join.late_debug:
        return f"{late}; safelaunch has applied it, so all ranks use {join.debug}"
    return f"{late}, which is too late; all ranks stay at {join.debug}. Use --env {setting}"


def _independent_ranks_warning(evidence: Evidence, is_over: bool) -> str:
    """Return a warning if safelaunch started several ranks and they never communicated."""
    launch = evidence.launch
    ranks = evidence.ranks
    we_started_several = launch.ours and launch.world > 1 and len(ranks) == launch.world
    if not we_started_several or not all(rank.setup.is_alone for rank in ranks):
        return ""
    if any(rank.join for rank in ranks):
        problem, verb = "the ranks never used their process group", "ran"
    elif is_over:
        problem, verb = "no rank joined a process group", "ran"
    else:
        problem, verb = "no rank has joined a process group yet", "run"
    if launch.slurm:
        fix = "ask for one task (#SBATCH --ntasks=1)"
    else:
        fix = "ask for one rank, or leave --devices out"
    return (
        f"warning: {problem}, so all {launch.world} {verb} the script by themselves. Unless it "
        "divides the work by RANK, they repeat it and write over each other's files. To run it "
        f"once, {fix}."
    )

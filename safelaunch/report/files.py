"""Format and write a run's report.json and report.txt.

The functions that touch files can block, so the supervisor calls them in a thread. The keys of
report.json are a public interface. `safelaunch status` shares some of them (live.py).

The index is the list of recent reports in which `safelaunch status` looks.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial

from ..base import blocking, timings
from ..base.console import safe, safe_json, say
from ..base.errors import Refusal
from ..base.folders import make_folder, remove_if_empty
from ..base.iterables import first
from ..base.types import Environ, Json
from ..model import Evidence, Frame, Pace, Rank, Stack, Verdict
from ..sites.machine import cache_folder
from . import differences, index, pace_text, text, wait_text

SCHEMA = 1  # the version of report.json's format
# The report of a launch that was refused lacks most of these keys, so they have defaults.
_RUN_DEFAULTS = {
    "command": (),
    "python": None,
    "job_id": None,
    "log_file": None,
    "started": None,
    "ended": None,
}
_FILES = ("report.json", "report.txt")
# A report lists the environment variables whose names start with one of these.
_LISTED_VARIABLES = """MASTER_ NCCL_ GLOO_ TORCH_NCCL_ TORCH_DISTRIBUTED_ TORCH_FR_
    CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES CUDA_LAUNCH_BLOCKING
    OMP_NUM_THREADS WORLD_SIZE SLURM_JOB_ID SLURM_JOB_NODELIST SAFELAUNCH_RUN_ID
    SAFELAUNCH_RESTART_COUNT""".split()


def frame_as_json(frame: Frame) -> Json:
    return {"file": frame.file, "line": frame.line, "function": frame.function}


def _stack_as_json(stack: Stack) -> list[object]:
    return list(map(frame_as_json, stack))


def pace_as_json(pace: Pace) -> Json:
    """Return how fast the job advances, what slows it down, and how each rank spends its time."""
    return {
        "collectives_per_second": round(pace.collectives_per_second, 2),
        "steps_per_second": round(pace.steps_per_second, 2) if pace.step else None,
        "held_by": pace.held_by,
        "ranks": pace.ranks,
        "cost": round(pace.cost, 2),
        "where": frame_as_json(pace.where) if pace.where else None,
        "shares": [
            {
                "rank": shares.number,
                "own": round(shares.own, 2),
                "loader": round(shares.loader, 2),
                "peers": round(shares.peers, 2),
            }
            for shares in pace.shares
        ],
    }


def rank_state_as_json(rank: Rank) -> Json:
    """Return the keys of a rank that report.json and `safelaunch status` have in common."""
    return {
        "rank": rank.number,
        "host": rank.host,
        "pid": rank.pid,
        "state": text.state_of(rank),
        "step": rank.step,
        "waits": wait_text.describe(rank.condition),
        "gpu": rank.condition.gpu.value,
    }


def _rank_as_json(rank: Rank) -> Json:
    """Return a rank's entry in report.json."""
    condition = rank.condition
    gpu_fault = rank.failure.gpu_fault
    if error := rank.error:
        stack = condition.stack or error.stack
        worker_stack = rank.details.worker or error.worker
        error_json = {"type": error.type, "text": error.text, "stack": _stack_as_json(error.stack)}
    else:
        # `left_from` is where the rank began to exit, or was last seen before it was killed.
        stack = condition.stack or condition.left_from
        worker_stack = rank.details.worker
        error_json = None
    return {
        **rank_state_as_json(rank),
        "stack": _stack_as_json(stack),
        "exit_status": condition.code,
        "error": error_json,
        "worker_stack": _stack_as_json(worker_stack),
        "seen": rank.failure.seen,
        "gpu_fault": gpu_fault._asdict() if gpu_fault else None,
    }


def timestamp(seconds: float | None = None) -> str:
    """Return a Unix time, or else the present time, in ISO format with the local time zone."""
    return datetime.fromtimestamp(seconds or time.time()).astimezone().isoformat(timespec="seconds")


def as_json(report: text.Report, variables: Environ) -> str:
    """Return the contents of report.json."""
    verdict = report.verdict
    where = verdict.where
    advice = [" ".join([f"{line.label}:", line.text, *line.to_copy]) for line in report.advice]
    fields = {
        "schema": SCHEMA,
        "outcome": verdict.outcome,
        "exit_code": verdict.exit_code,
        "cause": verdict.cause,
        "proven": verdict.proven,
        "culprits": verdict.culprits,
        "where": {"file": where.file, "line": where.line} if where else None,
        "summary": report.summary,
        "advice": advice,
        "fix": first(each.removeprefix("fix: ") for each in advice if each.startswith("fix")),
        "parted": "; ".join(differences.parted(verdict)) or None,
        "only_some_ran": list(map(differences.as_json, verdict.branches)),
        "pace": pace_as_json(report.pace),
        "hosts": verdict.hosts,
        "warnings": [warning._asdict() for warning in report.warnings],
        **_RUN_DEFAULTS,
        **report.about,
        "variables": dict(variables),
    }
    # The ranks are appended by hand, one to a line. Indenting them would take a large job minutes.
    head = json.dumps(safe_json(fields), indent=1).removesuffix("\n}")
    rank_lines = (json.dumps(safe_json(_rank_as_json(rank))) for rank in report.evidence.ranks)
    ranks = ",\n  ".join(rank_lines)
    return f'{head},\n "ranks": [\n  {ranks}\n ]\n}}\n'


def as_text(report: text.Report, variables: Environ) -> str:
    """Return the contents of report.txt: the short report, followed by all the details."""
    sections = [
        *(text.warning_lines(warning) for warning in report.warnings),
        _run_lines(report),
        pace_text.table(report.pace),
        text.full_stacks(report.evidence)[1:],  # without its first line, which is blank
        [f"{name}={value}" for name, value in variables.items()],
    ]
    details = "".join(safe(line) + "\n" for line in text.as_paragraphs(sections))
    return text.screen(report) + details


def _run_lines(report: text.Report) -> list[str]:
    """Return the lines of report.txt that give the command, the job, the times and bad hosts."""
    fields = {**report.about, "at fault": ", ".join(report.verdict.hosts)}
    fields["command"] = shlex.join(fields.get("command", ()))
    lines = []
    for key, value in fields.items():
        if value:
            label = re.sub("_id$|_file$", "", key) + ":"
            lines.append(f"{label:10}{value}")
    return lines


def write(folder: str, report: text.Report, environ: Environ, root: str = "") -> str:
    """Write both report files, each atomically. Return the folder that has them, or "" on failure.

    If `folder` cannot be written in time, a new folder in the user's cache or in the temporary
    directory is used. `root` is the run's own folder, of which `folder` may be a subfolder.
    """
    variables = {
        name: environ[name] for name in sorted(environ) if name.startswith(tuple(_LISTED_VARIABLES))
    }
    report_json = as_json(report, variables)

    def write_to(target: str, parent: str | None) -> str:
        """Write into `target`, or if that is empty, into a new folder under `parent`."""
        try:
            if not target:
                os.makedirs(parent or tempfile.gettempdir(), 0o700, exist_ok=True)
                target = tempfile.mkdtemp(prefix="safelaunch-report-", dir=parent)
            else:  # A fallback must not touch the run folder, which may be on a hung mount.
                requeues = environ.get("SLURM_RESTART_COUNT", "")
                _move_reports_from_before_requeue(root or target, report.about, requeues)
            make_folder(target)
            blocking.replace(f"{target}/report.json", report_json)
            blocking.replace(f"{target}/report.txt", as_text(report, variables))
        except OSError as error:
            say(f"the report could not be written to {target or parent}: {error.strerror}")
            return ""
        return target

    # The cache in the home folder is tried before /tmp, which only this node can see.
    for target, parent in ((folder, None), ("", cache_folder(environ)), ("", None)):
        written_to = blocking.within(timings.REPORT_WRITTEN, partial(write_to, target, parent))
        if written_to:
            if not target:
                say(f"the report is kept in {written_to}, in place of {folder}")
            to_index = root if target and root else written_to
            blocking.within(timings.FILE_ANSWERS, partial(index.add, to_index, environ))
            return written_to
    return ""


def prepare_for_final_report(folder: str, since: float) -> bool:
    """Prepare the folder for a final report, and return whether one should be written.

    `since` is the Unix time at which this run started. If the run has its final report already,
    return False. If it has only a warning, move that into the subfolder `warning`.
    """
    earlier = index.read(folder)
    if earlier.get("folder") != folder or earlier["written"] < since:
        return True
    if earlier["ended"]:
        return False
    with suppress(OSError):
        for name in _FILES:
            os.renames(f"{folder}/{name}", f"{folder}/warning/{name}")
    return True


def _move_reports_from_before_requeue(
    folder: str, about: Mapping[str, object], requeues: str
) -> None:
    """Move the reports of this Slurm job's earlier run into `before-requeue-N`.

    A requeued job has the same --run-dir as before, and would otherwise overwrite them.
    """
    if not requeues.isdecimal() or not os.path.isdir(folder):
        return
    earlier = index.read(folder)
    if earlier.get("job_id") == about["job_id"] and earlier.get("started") != about.get("started"):
        archive = f"{folder}/before-requeue-{requeues}"
        os.makedirs(archive, exist_ok=True)
        for name in os.listdir(folder):
            if name in (*_FILES, "warning") or name.startswith("attempt-"):
                os.rename(f"{folder}/{name}", f"{archive}/{name}")


def report_of_refusal(refusal: Refusal, job_id: str) -> text.Report:
    """Return the report of a run that ended in a `Refusal`. It has a message, but no ranks.

    This lets a refused run leave report files and send a notification, as a failed one does.
    """
    verdict = Verdict(outcome=refusal.outcome, exit_code=refusal.code, hosts=refusal.hosts)
    about = {"job_id": job_id or None, "ended": timestamp()}
    summary = " ".join(str(refusal).split())
    return text.Report(verdict, Evidence(), summary, about=about)


def remove(folder: str, environ: Environ) -> None:
    """Delete a report and its entry in the index, and the folder too if it is then empty.

    This is for a job that was reported as stalled, and has then succeeded after all.
    """
    with suppress(OSError):
        for name in _FILES:
            os.unlink(os.path.join(folder, name))
        index.drop(folder, environ)
    remove_if_empty(folder)

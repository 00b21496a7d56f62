"""report.json and report.txt. These calls block, so the supervisor makes them in a thread."""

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

SCHEMA = 1
_OF_NO_RUN = {"command": (), **dict.fromkeys(("python", "job_id", "log_file", "started", "ended"))}
_FILES = ("report.json", "report.txt")
_BEAR_ON_THE_LAUNCH = """MASTER_ NCCL_ GLOO_ TORCH_NCCL_ TORCH_DISTRIBUTED_ TORCH_FR_
    CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES CUDA_LAUNCH_BLOCKING
    OMP_NUM_THREADS WORLD_SIZE SLURM_JOB_ID SLURM_JOB_NODELIST SAFELAUNCH_RUN_ID
    SAFELAUNCH_RESTART_COUNT""".split()


def place(frame: Frame) -> Json:
    return {"file": frame.file, "line": frame.line, "function": frame.function}


def _places(stack: Stack) -> list[object]:
    return list(map(place, stack))


def pace_of(found: Pace) -> Json:
    return {
        "collectives_per_second": round(found.collectives_per_second, 2),
        "steps_per_second": round(found.steps_per_second, 2) if found.step else None,
        "held_by": found.held_by,
        "ranks": found.ranks,
        "cost": round(found.cost, 2),
        "where": found.where and place(found.where),
        "shares": [
            {
                "rank": number,
                "own": round(own, 2),
                "loader": round(loader, 2),
                "peers": round(peers, 2),
            }
            for number, own, loader, peers in found.shares
        ],
    }


def state_of(rank: Rank) -> Json:
    """The keys that `status` has too."""
    return {
        "rank": rank.number,
        "host": rank.host,
        "pid": rank.pid,
        "state": text.state_of(rank),
        "step": rank.step,
        "waits": wait_text.of(rank.condition),
        "gpu": rank.condition.gpu.value,
    }


def _describe(rank: Rank) -> Json:
    condition, error, fault = rank.condition, rank.error, rank.failure.gpu_fault
    return {
        **state_of(rank),
        "stack": _places(condition.stack or (error.stack if error else condition.left_from)),
        "exit_status": condition.code,
        "error": error and {"type": error.type, "text": error.text, "stack": _places(error.stack)},
        "worker_stack": _places(condition.details.worker or (error.worker if error else ())),
        "seen": condition.failure.seen,
        "gpu_fault": fault and fault._asdict(),
    }


def timestamp(seconds: float | None = None) -> str:
    """Of now, if no time is given."""
    return datetime.fromtimestamp(seconds or time.time()).astimezone().isoformat(timespec="seconds")


def as_json(account: text.Report, variables: Environ) -> str:
    verdict = account.verdict
    where = verdict.where
    advice = [" ".join([f"{label}:", text, *more]) for label, text, more in account.advice]
    report = {
        "schema": SCHEMA,
        "outcome": verdict.outcome,
        "exit_code": verdict.exit_code,
        "cause": verdict.cause,
        "proven": verdict.proven,
        "culprits": verdict.culprits,
        "where": where and {"file": where.file, "line": where.line},
        "summary": account.summary,
        "advice": advice,
        "fix": first(each.removeprefix("fix: ") for each in advice if each.startswith("fix")),
        "parted": "; ".join(differences.parted(verdict)) or None,
        "only_some_ran": list(map(differences.as_json, verdict.branches)),
        "pace": pace_of(account.pace),
        "hosts": verdict.hosts,
        "warnings": [warning._asdict() for warning in account.warnings],
        **_OF_NO_RUN,
        **account.about,
        "variables": dict(variables),
    }
    head = json.dumps(safe_json(report), indent=1).removesuffix("\n}")
    # Each rank gets one line. Indented in full, a large job's would take minutes.
    ranks = ",\n  ".join(json.dumps(safe_json(_describe(rank))) for rank in account.evidence.ranks)
    return f'{head},\n "ranks": [\n  {ranks}\n ]\n}}\n'


def as_text(account: text.Report, variables: Environ) -> str:
    told = {**account.about, "at fault": ", ".join(account.verdict.hosts)}
    told["command"] = shlex.join(told.get("command", ()))
    parts = [
        *(text.warning_lines(warning) for warning in account.warnings),
        [
            f"{re.sub('_id$|_file$', '', name) + ':':10}{value}"
            for name, value in told.items()
            if value
        ],
        pace_text.table(account.pace),
        text.full_stacks(account.evidence)[1:],
        [f"{n}={v}" for n, v in variables.items()],
    ]
    lines = (safe(line) + "\n" for part in parts if part for line in ("", *part))
    return "".join([text.screen(account), *lines])


def write(folder: str, account: text.Report, environ: Environ, root: str = "") -> str:
    """Each file whole or not at all. Gives the folder that has them, or nothing.

    `root` is the run's own folder, of which `folder` may be a part.
    """
    variables = {
        name: environ[name]
        for name in sorted(environ)
        if name.startswith(tuple(_BEAR_ON_THE_LAUNCH))
    }
    report = as_json(account, variables)

    def write_to(place: str, parent: str | None = None) -> str:
        try:
            if not place:
                os.makedirs(parent or tempfile.gettempdir(), 0o700, exist_ok=True)
                place = tempfile.mkdtemp(prefix="safelaunch-report-", dir=parent)
            _set_aside(root or place, account.about, environ.get("SLURM_RESTART_COUNT", ""))
            make_folder(place)
            blocking.replace(f"{place}/report.json", report)
            blocking.replace(f"{place}/report.txt", as_text(account, variables))
        except OSError as error:
            say(f"the report could not be written to {place or parent}: {error.strerror}")
            return ""
        return place

    # The home folder comes before /tmp, which only this node can see.
    for place, parent in ((folder, None), ("", cache_folder(environ)), ("", None)):
        if kept := blocking.within(timings.REPORT_WRITTEN, partial(write_to, place, parent)):
            if not place:
                say(f"the report is kept in {kept}, in place of {folder}")
            listed = root if place and root else kept
            blocking.within(timings.FILE_ANSWERS, partial(index.add, listed, environ))
            return kept
    return ""


def make_way(folder: str, since: float) -> bool:
    """Sets a warning of this run aside. Says no if the run has its last report already."""
    earlier = index.read(folder)
    if earlier.get("folder") != folder or earlier["written"] < since:
        return True
    if earlier["ended"]:
        return False
    with suppress(OSError):
        for name in _FILES:
            os.renames(f"{folder}/{name}", f"{folder}/warning/{name}")
    return True


def _set_aside(folder: str, run: Mapping[str, object], requeues: str) -> None:
    """A job that has been requeued finds its own earlier reports in its --run-dir."""
    if not requeues.isdecimal() or not os.path.isdir(folder):
        return
    earlier = index.read(folder)
    if earlier.get("job_id") == run["job_id"] and earlier.get("started") != run.get("started"):
        os.makedirs(aside := f"{folder}/before-requeue-{requeues}", exist_ok=True)
        for name in os.listdir(folder):
            if name in (*_FILES, "warning") or name.startswith("attempt-"):
                os.rename(f"{folder}/{name}", f"{aside}/{name}")


def report_of_refusal(refusal: Refusal, job_id: str) -> text.Report:
    verdict = Verdict(outcome=refusal.outcome, exit_code=refusal.code, hosts=refusal.hosts)
    about = {"job_id": job_id or None, "ended": timestamp()}
    return text.Report(verdict, Evidence(), " ".join(str(refusal).split()), about=about)


def remove(folder: str, environ: Environ) -> None:
    with suppress(OSError):
        for name in _FILES:
            os.unlink(os.path.join(folder, name))
        index.drop(folder, environ)
    remove_if_empty(folder)

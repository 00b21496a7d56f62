"""report.json and report.txt. These calls block, so the supervisor makes them in a thread."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import tempfile
import time
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import partial
from typing import Any

from ..base import blocking, errors, timings
from ..base.console import safe, safe_json, say
from ..base.folders import make_folder, remove_if_empty
from ..model import Evidence, Frame, Pace, Rank, Stack, Verdict
from ..sites.machine import cache_folder
from . import differences, index, pace, text, waits

SCHEMA = 1
_FILES = ("report.json", "report.txt")
_BEAR_ON_THE_LAUNCH = """MASTER_ NCCL_ GLOO_ TORCH_NCCL_ TORCH_DISTRIBUTED_ TORCH_FR_
    CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES CUDA_LAUNCH_BLOCKING
    OMP_NUM_THREADS WORLD_SIZE SLURM_JOB_ID SLURM_JOB_NODELIST SAFELAUNCH_RUN_ID
    SAFELAUNCH_RESTART_COUNT""".split()


def place(frame: Frame) -> dict[str, object]:
    return {"file": frame.file, "line": frame.line, "function": frame.function}


def _places(stack: Stack) -> list[object]:
    return list(map(place, stack))


def pace_of(found: Pace) -> dict[str, object]:
    told = {"collectives_per_second": round(found.collectives_per_second, 2)}
    held = {"held_by": found.held_by, "ranks": found.ranks, "cost": round(found.cost, 2)}
    shares = [
        {"rank": number, "own": round(own, 2), "loader": round(loader, 2), "peers": round(peers, 2)}
        for number, own, loader, peers in found.shares
    ]
    return {**told, **held, "where": found.where and place(found.where), "shares": shares}


def _describe(rank: Rank) -> dict[str, object]:
    condition, error, fault = rank.condition, rank.condition.error, rank.condition.gpu_fault
    told = error and {"type": error.type, "text": error.text}
    who = {"rank": rank.number, "host": rank.host, "pid": rank.pid, "state": text.state_of(rank)}
    return {
        **who,
        "stack": _places(condition.stack or (error.stack if error else condition.left_from)),
        "exit_status": condition.code,
        "error": {**told, "stack": _places(error.stack)} if error and told else None,
        "worker_stack": _places(condition.worker or (error.worker if error else ())),
        "waits": waits.of(condition),
        "seen": condition.seen,
        "gpu": condition.gpu.value,
        "gpu_fault": fault and fault._asdict(),
    }


def _time(seconds: float | None) -> str | None:
    return (
        datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")
        if seconds
        else None
    )


def document(account: text.Account, variables: Mapping[str, str]) -> dict[str, Any]:
    verdict, where, advice = account.verdict, account.verdict.where, account.advice
    facts = account.facts
    report = {
        "schema": SCHEMA,
        "outcome": verdict.outcome,
        "exit_code": verdict.exit_code,
        "cause": verdict.cause,
        "proven": verdict.proven,
        "culprits": verdict.culprits,
        "where": where and {"file": where.file, "line": where.line},
        "summary": account.summary,
        "advice": [" ".join([f"{a}: {b}", *more]) for a, b, more in advice.items()],
        "fix": " ".join([advice.fix, *advice.to_copy]) or None,
        "parted": "; ".join(differences.parted(verdict, account.evidence)) or None,
        "pace": pace_of(account.pace),
        "hosts": verdict.hosts,
        "command": facts.command,
        "python": facts.python or None,
        "job_id": facts.job_id or None,
        "started": _time(facts.started),
        "ended": _time(facts.ended),
        "variables": dict(variables),
        "ranks": list(map(_describe, account.evidence.ranks)),
    }
    return dict(safe_json(report))


def _json(report: dict[str, Any]) -> Iterator[str]:
    """A line for each key and each rank. Indented in full, a large job's would take minutes."""
    keys = (f" {json.dumps(key)}: {json.dumps(report[key])},\n" for key in report if key != "ranks")
    yield from ("{\n", *keys, ' "ranks": [')
    for at, rank in enumerate(report["ranks"]):
        yield f"{',' if at else ''}\n  {json.dumps(rank)}"
    yield "\n ]\n}\n"


def as_text(account: text.Account, variables: Mapping[str, str] = {}) -> str:
    facts = account.facts
    told = {"command": shlex.join(facts.command), "python": facts.python, "job": facts.job_id}
    told |= {"started": _time(facts.started) or "", "ended": _time(facts.ended) or ""}
    told["at fault"] = ", ".join(account.verdict.hosts)
    parts = [[f"{name + ':':10}{value}" for name, value in told.items() if value]]
    parts += [
        pace.table(account.pace),
        text.full_stacks(account.evidence)[1:],
        [f"{n}={v}" for n, v in variables.items()],
    ]
    lines = (safe(line) + "\n" for part in parts if part for line in ("", *part))
    return "".join([text.screen(account), *lines])


def write(folder: str, account: text.Account, environ: Mapping[str, str], root: str = "") -> str:
    """Each file whole or not at all. Gives the folder that has them, or nothing.

    `root` is the run's own folder, of which `folder` may be a part.
    """
    names = sorted(name for name in environ if name.startswith(tuple(_BEAR_ON_THE_LAUNCH)))
    variables = {name: environ[name] for name in names}
    report = document(account, variables)

    def write_to(place: str, parent: str | None = None) -> str:
        try:
            if not place:
                os.makedirs(parent or tempfile.gettempdir(), 0o700, exist_ok=True)
                place = tempfile.mkdtemp(prefix="safelaunch-report-", dir=parent)
            _set_aside(root or place, report, environ.get("SLURM_RESTART_COUNT", ""))
            make_folder(place)
            blocking.replace(f"{place}/report.json", _json(report))
            blocking.replace(f"{place}/report.txt", [as_text(account, variables)])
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
    with contextlib.suppress(OSError):
        for name in _FILES:
            os.renames(f"{folder}/{name}", f"{folder}/warning/{name}")
    return True


def _set_aside(folder: str, report: dict[str, Any], requeues: str) -> None:
    """A job that has been requeued finds its own earlier reports in its --run-dir."""
    if not requeues.isdecimal() or not os.path.isdir(folder):
        return
    earlier = index.read(folder)
    if earlier.get("job_id") == report["job_id"] and earlier["started"] != report["started"]:
        os.makedirs(aside := f"{folder}/before-requeue-{requeues}", exist_ok=True)
        for name in os.listdir(folder):
            if name in (*_FILES, "warning") or name.startswith("attempt-"):
                os.rename(f"{folder}/{name}", f"{aside}/{name}")


def account_of(refusal: errors.Refusal, job_id: str) -> text.Account:
    verdict = Verdict(outcome=refusal.outcome, exit_code=refusal.code, hosts=refusal.hosts)
    facts = text.Facts(job_id=job_id, ended=time.time())
    return text.Account(verdict, Evidence(0, ()), " ".join(str(refusal).split()), facts=facts)


def remove(folder: str, environ: Mapping[str, str]) -> None:
    with contextlib.suppress(OSError):
        for name in _FILES:
            os.unlink(os.path.join(folder, name))
        index.drop(folder, environ)
    remove_if_empty(folder)

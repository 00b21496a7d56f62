"""report.json and report.txt. These calls block, so the supervisor makes them in a thread."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shlex
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from ..base import blocking, errors, timings
from ..base.console import printable, redact, say
from ..model import Evidence, Frame, Pace, Rank, Stack, Verdict
from . import differences, index, pace, text, waits

SCHEMA = 1
_BEAR_ON_THE_LAUNCH = """MASTER_ NCCL_ GLOO_ TORCH_NCCL_ TORCH_DISTRIBUTED_ TORCH_FR_
    CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES CUDA_LAUNCH_BLOCKING
    OMP_NUM_THREADS WORLD_SIZE SLURM_JOB_ID SLURM_JOB_NODELIST SAFELAUNCH_RUN_ID
    SAFELAUNCH_RESTART_COUNT""".split()


def place(frame: Frame) -> dict[str, object]:
    file, function = printable(frame.file), printable(frame.function)
    return {"file": file, "line": frame.line, "function": function}


@functools.lru_cache(maxsize=64)  # Thousands of ranks share a stack.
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
    told = error and {"type": printable(error.type), "text": printable(error.text)}
    who = {"rank": rank.number, "host": printable(rank.host), "pid": rank.pid, "state": rank.state}
    return {
        **who,
        "stack": _places(condition.stack or (error.stack if error else condition.left_from)),
        "exit_status": condition.code,
        "error": {**told, "stack": _places(error.stack)} if error and told else None,
        "worker_stack": _places(condition.worker or (error.worker if error else ())),
        "waits": list(map(printable, waits.of(condition))),
        "gpu": condition.gpu.value,
        "gpu_fault": fault and {**fault._asdict(), "uuid": printable(fault.uuid)},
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
    return {
        "schema": SCHEMA,
        "outcome": verdict.outcome,
        "exit_code": verdict.exit_code,
        "cause": verdict.cause,
        "proven": verdict.proven,
        "culprits": verdict.culprits,
        "where": where and {"file": printable(where.file), "line": where.line},
        "summary": printable(account.summary),
        "advice": [printable(" ".join([f"{a}: {b}", *more])) for a, b, more in advice.items()],
        "fix": printable(" ".join([advice.fix, *advice.to_copy])) or None,
        "parted": printable("; ".join(differences.parted(verdict, account.evidence))) or None,
        "pace": pace_of(account.pace),
        "hosts": list(map(printable, verdict.hosts)),
        "command": list(map(printable, facts.command)),
        "python": printable(facts.python) or None,
        "job_id": printable(facts.job_id) or None,
        "started": _time(facts.started),
        "ended": _time(facts.ended),
        "variables": dict(variables),
        "ranks": list(map(_describe, account.evidence.ranks)),
    }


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
    lines = (printable(line) + "\n" for part in parts if part for line in ("", *part))
    return "".join([text.screen(account), *lines])


def write(folder: str, account: text.Account, environ: Mapping[str, str], root: str = "") -> bool:
    """Each file whole or not at all. A failure is said, and changes nothing else.

    `root` is the run's own folder, of which `folder` may be a part.
    """
    names = sorted(name for name in environ if name.startswith(tuple(_BEAR_ON_THE_LAUNCH)))
    variables = {printable(name): printable(redact(name, environ[name])) for name in names}
    report = document(account, variables)

    def attempt() -> str:
        try:
            _set_aside(root or folder, report, environ.get("SLURM_RESTART_COUNT", ""))
            os.makedirs(folder, exist_ok=True)
            blocking.replace(f"{folder}/report.json", _json(report))
            blocking.replace(f"{folder}/report.txt", [as_text(account, variables)])
        except OSError as error:
            return error.strerror or str(error)
        return ""

    if (why := blocking.within(timings.REPORT_WRITTEN, attempt)) != "":
        say(f"the report could not be written to {folder}: {why or 'it does not respond'}")
    elif environ:
        blocking.within(timings.FILE_ANSWERS, functools.partial(index.add, root or folder, environ))
    return why == ""


def _set_aside(folder: str, report: dict[str, Any], requeues: str) -> None:
    """A job that has been requeued finds its own earlier reports in its --run-dir."""
    if not requeues.isdecimal() or not os.path.isdir(folder):
        return
    earlier = index.read(folder)
    if earlier.get("job_id") == report["job_id"] and earlier["started"] != report["started"]:
        os.makedirs(aside := f"{folder}/before-requeue-{requeues}", exist_ok=True)
        for name in os.listdir(folder):
            if name in ("report.json", "report.txt", "warning") or name.startswith("attempt-"):
                os.rename(f"{folder}/{name}", f"{aside}/{name}")


def refuse(refusal: errors.Refusal, folder: str | None) -> int:
    """Say it, keep it if the user has named a folder, and give its exit code."""
    say(str(refusal))
    if folder:
        write(folder, account_of(refusal), {})
    return refusal.code


def account_of(refusal: errors.Refusal) -> text.Account:
    verdict = Verdict(outcome="refused", exit_code=refusal.code, hosts=refusal.hosts)
    return text.Account(verdict, Evidence(0, ()), " ".join(str(refusal).split()))


def remove(folder: str, environ: Mapping[str, str]) -> None:
    with contextlib.suppress(OSError):  # A folder that holds anything else stays.
        for name in ("report.json", "report.txt"):
            os.unlink(os.path.join(folder, name))
        index.drop(folder, environ)
        os.rmdir(folder)
        os.rmdir(os.path.dirname(folder))

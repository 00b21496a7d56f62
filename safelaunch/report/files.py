"""report.json and report.txt. These calls block, so the supervisor makes them in a thread."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ..base import blocking, errors, timings
from ..base.console import printable, redact, say
from ..model import Evidence, Frame, Rank, Stack, Verdict
from . import text, waits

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


def _describe(rank: Rank) -> dict[str, object]:
    condition, error, fault = rank.condition, rank.condition.error, rank.condition.gpu_fault
    told = error and {"type": printable(error.type), "text": printable(error.text)}
    who = {"rank": rank.number, "host": printable(rank.host), "pid": rank.pid, "state": rank.state}
    return {
        **who,
        "stack": _places(condition.stack or (error.stack if error else condition.left_from)),
        "exit_status": condition.code,
        "error": {**told, "stack": _places(error.stack)} if error and told else None,
        "worker_stack": _places(condition.worker),
        "waits": list(map(printable, waits.of(condition))),
        "gpu": condition.gpu.value,
        "gpu_fault": fault and {**fault._asdict(), "uuid": printable(fault.uuid)},
    }


def document(account: text.Account, variables: Mapping[str, str]) -> dict[str, Any]:
    verdict, where, advice = account.verdict, account.verdict.where, account.advice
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


def write(folder: str, account: text.Account, environ: Mapping[str, str]) -> bool:
    """Each file whole or not at all. A failure is said, and changes nothing else."""
    names = sorted(name for name in environ if name.startswith(tuple(_BEAR_ON_THE_LAUNCH)))
    variables = {printable(name): printable(redact(name, environ[name])) for name in names}
    lines = text.full_stacks(account.evidence)
    if variables:
        lines += ["", *(f"{name}={value}" for name, value in variables.items())]
    whole = [text.screen(account), *(printable(line) + "\n" for line in lines)]

    def attempt() -> str:
        try:
            os.makedirs(folder, exist_ok=True)
            blocking.replace(f"{folder}/report.json", _json(document(account, variables)))
            blocking.replace(f"{folder}/report.txt", whole)
        except OSError as error:
            return error.strerror or str(error)
        return ""

    if (why := blocking.within(timings.REPORT_WRITTEN, attempt)) != "":
        say(f"the report could not be written to {folder}: {why or 'it does not respond'}")
    return why == ""


def refuse(refusal: errors.Refusal, folder: str | None) -> int:
    """Say it, keep it if the user has named a folder, and give its exit code."""
    say(str(refusal))
    if folder:
        verdict = Verdict(outcome="refused", exit_code=refusal.code)
        write(folder, text.Account(verdict, Evidence(0, ()), " ".join(str(refusal).split())), {})
    return refusal.code


def remove(folder: str) -> None:
    with contextlib.suppress(OSError):  # A folder that holds anything else stays.
        for name in ("report.json", "report.txt"):
            os.unlink(os.path.join(folder, name))
        os.rmdir(folder)
        os.rmdir(os.path.dirname(folder))

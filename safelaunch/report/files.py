"""report.json and report.txt."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence

from ..base.console import printable, say
from ..base.errors import Refusal
from ..base.redact import hide
from ..base.timeouts import within
from ..judge.verdict import Verdict
from ..model.evidence import Evidence, Frame, Rank, Stack

SCHEMA = 1
_BEAR_ON_THE_LAUNCH = (
    *("MASTER_", "NCCL_", "GLOO_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_", "TORCH_FR_"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "OMP_NUM_THREADS", "WORLD_SIZE"),
    *("SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SAFELAUNCH_RUN_ID", "SAFELAUNCH_RESTART_COUNT"),
)


def launch_variables(environ: Mapping[str, str]) -> dict[str, str]:
    names = sorted(name for name in environ if name.startswith(_BEAR_ON_THE_LAUNCH))
    return {printable(name): printable(hide(name, environ[name])) for name in names}


def place(frame: Frame | None) -> dict[str, object] | None:
    return frame and {
        "file": printable(frame.file),
        "line": frame.line,
        "function": printable(frame.function),
    }


def document(
    verdict: Verdict, evidence: Evidence, advice: Sequence[str], variables: Mapping[str, str]
) -> dict[str, object]:
    listed: dict[int, list[object]] = {}

    def frames(stack: Stack) -> list[object]:
        if id(stack) not in listed:
            listed[id(stack)] = list(map(place, stack))
        return listed[id(stack)]

    def describe(rank: Rank) -> dict[str, object]:
        condition, error = rank.condition, rank.condition.error
        return {
            "rank": rank.number,
            "host": printable(rank.host),
            "pid": rank.pid,
            "state": rank.state,
            "stack": frames(condition.stack or (error.stack if error else condition.left_from)),
            "exit_status": condition.code,
            "error": error
            and {
                "type": printable(error.type),
                "text": printable(error.text),
                "stack": frames(error.stack),
            },
            "worker_stack": frames(condition.worker),
        }

    where = verdict.where
    return {
        "schema": SCHEMA,
        "outcome": verdict.outcome,
        "exit_code": verdict.exit_code,
        "cause": verdict.cause,
        "proven": verdict.proven,
        "culprits": verdict.culprits,
        "where": where and {"file": printable(where.file), "line": where.line},
        "summary": printable(verdict.summary),
        "advice": [printable(item.replace("\n", " ")) for item in advice],
        "ranks": list(map(describe, evidence.ranks)),
        "variables": dict(variables),
    }


def write(folder: str, report: Mapping[str, object], text: str) -> bool:
    """Each file whole or not at all. A failure is said, and changes nothing else."""
    contents = {"report.json": _json(report), "report.txt": iter([text])}

    def attempt() -> str:
        try:
            os.makedirs(folder, exist_ok=True)
            for name, content in contents.items():
                _replace(os.path.join(folder, name), content)
        except OSError as error:
            return error.strerror or str(error)
        return ""

    if (why := within(20, attempt)) != "":
        say(f"the report could not be written to {folder}: {why or 'it does not respond'}")
    return why == ""


def _json(report: Mapping[str, object]) -> Iterator[str]:
    """A line for each rank. Thousands of them share a stack, which is encoded once."""
    texts: dict[int, str] = {}

    def member(key: str, value: object) -> str:
        if isinstance(value, list) and id(value) not in texts:
            texts[id(value)] = json.dumps(value)
        return f'"{key}": {texts.get(id(value)) or json.dumps(value)}'

    ranks = report["ranks"]
    assert isinstance(ranks, list)
    yield "{\n" + "".join(f" {member(*pair)},\n" for pair in report.items() if pair[0] != "ranks")
    yield ' "ranks": ['
    for at, rank in enumerate(ranks):
        yield f"{',' * bool(at)}\n  {{{', '.join(member(*pair) for pair in rank.items())}}}"
    yield "\n ]\n}\n"


def _replace(path: str, content: Iterator[str]) -> None:
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(draft, "w", encoding="utf-8") as file:
            file.writelines(content)
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.unlink(draft)


def write_refusal(folder: str, refusal: Refusal) -> None:
    summary = " ".join(str(refusal).split())
    verdict = Verdict(None, summary, outcome="refused", exit_code=refusal.code)
    write(
        folder,
        document(verdict, Evidence(0, ()), [], {}),
        f"safelaunch: refused: {printable(summary)}\n",
    )


def remove(folder: str) -> None:
    """A warning's report, once the job has succeeded after all."""
    try:
        for name in ("report.json", "report.txt"):
            os.unlink(os.path.join(folder, name))
        os.rmdir(folder)
        os.rmdir(os.path.dirname(folder))
    except OSError:
        return

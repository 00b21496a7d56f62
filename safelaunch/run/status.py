"""`safelaunch status`: a job's ranks while it runs, and its report afterwards."""

from __future__ import annotations

import json
import os
import re
import shlex
import socket
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..base import blocking, console, errors, procfs, timings, wire
from ..base.words import shorten
from ..observe.probes import credentials
from ..plan import ENTRY, SOCKET_PREFIX
from ..report import index
from ..sites import controller

HELP = """\
usage: safelaunch status [--json] [--all] [--check] [JOB]

Shows what each rank of a running job does, or the report of a job that has ended. It only reads.

  JOB      a Slurm job's id, from the login node too; or a run's id or pid, on its host
  --all    also list the recent runs that left a report
  --check  exit 1 only if the job has shown no sign of life for 30 s
  --json   print JSON

examples:
  safelaunch status 1234
  safelaunch status --check 1234; [ $? != 1 ] || scancel 1234"""
_MOST_LISTED = 20
Reply = dict[str, Any]


def status(words: Sequence[str]) -> int:
    named = [word for word in words if word not in ("--json", "--all", "--check")]
    if "--help" in words or "-h" in words:
        return console.show(HELP)
    if len(named) > 1 or any(word.startswith("-") for word in named):
        raise errors.Refusal(HELP.partition("\n")[0])
    name = "".join(named)
    found, lines = _here(name, asks_all="--check" in words)
    if name and not found["jobs"]:
        if (code := _through_slurm(name, words)) is not None:
            return code
        found, lines = _afterwards(name, may_refuse="--check" not in words)
    elif not lines:
        lines = [f"You have no safelaunch job on {os.uname().nodename}.", *_slurm_jobs()]
    if "--all" in words:
        found["recent"] = recent = list(map(_listed, index.recent(os.environ).items()))
        lines += ["", "Recent reports:" if recent else "No run has left a report."]
        lines += [
            "{time}  {outcome:11}  {folder}\n  {summary}".format_map(r)
            for r in recent[:_MOST_LISTED]
        ]
    if "--json" in words:
        console.show(json.dumps(console.safe_json(found), indent=1))
    else:
        console.show(console.safe_lines("\n".join(lines)))
    return int("--check" in words and bool(found.get("stalled")))


def _here(name: str, asks_all: bool) -> tuple[Reply, list[str]]:
    sockets = procfs.abstract_sockets(f"{SOCKET_PREFIX}{os.getuid()}-")
    questions = [partial(_ask, each, "identify") for each in sockets]
    replies = blocking.each_within(timings.JOB_IDENTIFIES, questions)
    found = [(each, reply) for each, reply in zip(sockets, replies) if reply and reply.get("run")]
    # The supervisors of one job on one host all speak for the whole of it.
    jobs = {reply["run"]: (each, reply) for each, reply in _named(name, found)}
    listed = [reply for _, reply in jobs.values()]
    asked = [partial(_ask, each, "status") for each, _ in jobs.values()]
    details = blocking.each_within(
        timings.JOB_DESCRIBES, asked if asks_all or len(jobs) == 1 else []
    )
    lines = [f"{job['run']}  pid {job['pid']}  {shlex.join(job['command'])}" for job in listed]
    shown: Reply = (
        {"stalled": any(each and each.get("stalled") for each in details)} if details else {}
    )
    if len(jobs) == 1 and details[0]:
        lines += ["", details[0].pop("text")]
        shown = details[0]
    elif len(jobs) == 1:
        lines.append("The job does not answer: it is ending, or its leader is suspended.")
    elif jobs:
        lines.append("Name one to see its ranks: safelaunch status RUN")
    if (silent := replies.count(None)) and not name:
        lines.append(f"{silent} more did not answer, and may be suspended.")
    return {"jobs": listed, **shown}, lines


def _named(name: str, found: list[tuple[str, Reply]]) -> list[tuple[str, Reply]]:
    for key in ("job_id", "run", "pid"):
        if exact := [pair for pair in found if str(pair[1].get(key)) == name]:
            return exact
    # A run's id begins with the date, which must not be taken for a short job id.
    is_a_start = not name or not name.isdecimal() or len(name) == len("20260101")
    return [pair for pair in found if is_a_start and pair[1]["run"].startswith(name)]


def _ask(name: str, kind: str) -> Reply | None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("\0" + name)
        if credentials(connection)[1] != os.geteuid():  # Anybody may bind such a name.
            return {}
        connection.sendall(wire.encode({"kind": kind}))
        try:
            return wire.decode(dict, wire.parse(connection.makefile("rb").readline()))
        except wire.Malformed:
            return {}


def _is_a_job_id(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,10}(_[0-9]{1,10})?", name))


def _through_slurm(job: str, words: Sequence[str]) -> int | None:
    """Run this very command in a small step of the job, since firewalls may bar any other way."""
    if not _is_a_job_id(job) or controller.field(job, "State") != "RUNNING":
        return None
    number, host = controller.field(job, "JobID"), controller.field(job, "BatchHost")
    if "SLURM_STEP_ID" in os.environ and os.environ.get("SLURM_JOB_ID") == number:
        return None  # This is that step.
    step = ["srun", f"--jobid={number}", "--overlap", "--quiet", "-N1", "-n1", "--chdir=/"]
    step += [f"--nodelist={host}"] if host and host != "n/a" else []
    env = {n: v for n, v in os.environ.items() if not n.startswith("SLURM_") or n == "SLURM_CONF"}
    argv = [*step, sys.executable, ENTRY, "status", *words]
    result = blocking.run(argv, timings.STEP_ANSWERS, env=env)
    if result.code not in (0, 1) or not result.output:
        return None
    return console.show(result.output.rstrip("\n")) or result.code


def _afterwards(name: str, may_refuse: bool) -> tuple[Reply, list[str]]:
    state = controller.field(name, "State").lower() if _is_a_job_id(name) else ""
    for folder, report in index.recent(os.environ).items():
        if name in (report["job_id"], os.path.basename(folder)):
            path = os.path.join(report.pop("folder"), "report.txt")
            lines = [f"Job {name} is {state}. This is its last report.", ""] if state else []
            # The part that fits a screen ends where the facts of the run begin.
            text = re.split(r"\n\n(?=\S)", procfs.read(path).decode(errors="replace"))[0]
            # A job that Slurm still holds, or says nothing of, may be working again.
            is_over = state == "failed" if report["job_id"] else path == f"{folder}/report.txt"
            stalled = bool(is_over and report["outcome"] == "stalled" and report.get("ended"))
            found = {"jobs": [], "stalled": stalled, "report": report}
            return found, [*lines, text.rstrip(), "", f"Full stacks: {path}"]
    if not state and not may_refuse and _is_a_job_id(name) and blocking.which("squeue"):
        return {"jobs": []}, [f"Slurm says nothing of job {name}: it has ended, or Slurm is slow."]
    if not state:
        problem = f"you have no job {shorten(name, 60)!r} on this host, and no report of one"
        raise errors.Refusal(problem, fix="`safelaunch status --all` lists those that are known")
    why = "No safelaunch answers in it" if state == "running" else "It has left no report"
    return {"jobs": []}, [f"Job {name} is {state}. {why}."]


def _listed(entry: tuple[str, Reply]) -> Reply:
    folder, report = entry
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(report["written"]))
    told = {key: report.get(key) for key in ("job_id", "outcome", "cause", "summary")}
    return {"folder": folder, "time": when, **told}


def _slurm_jobs() -> list[str]:
    jobs = blocking.ask(["squeue", "-h", "-u", str(os.getuid()), "-o", "  %i  %T  %j"]).splitlines()
    hint = "Your Slurm jobs; see one with `safelaunch status JOBID`:"
    return [hint, *jobs[:_MOST_LISTED]] if jobs else []

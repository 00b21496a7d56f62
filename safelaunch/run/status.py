"""`safelaunch status`: a job's ranks while it runs, and its report afterwards."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import socket
import sys
import time
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import starmap

from ..base import blocking, console, procfs, timings, wire
from ..base.blocking import each_within
from ..base.console import safe_json, safe_lines
from ..base.errors import Refusal
from ..base.iterables import first, without
from ..base.procfs import abstract_sockets
from ..base.types import Json
from ..base.wire import Malformed
from ..base.words import duration, shorten
from ..explain import enrich
from ..explain.source import Source
from ..observe import foreign
from ..observe.probes import credentials
from ..plan import ENTRY, SOCKET_PREFIX
from ..report import index, live
from ..sites import controller
from . import source_files

HELP = """\
usage: safelaunch status [--stacks] [--watch] [--json] [--all] [--check] [JOB]

Shows what each rank of a running job does, or the report of a job that has ended. It only reads.

  JOB       a Slurm job's id, from the login node too; a run's id; or the pid of any job here,
            also of one that safelaunch did not start (that needs py-spy); or `last`, for the
            newest report
  --stacks  also show every thread's whole stack
  --watch   redraw until Ctrl-C
  --all     also list the recent runs that left a report
  --check   exit 1 only if the job has shown no sign of life for 30 s
  --json    print JSON

examples:
  safelaunch status 1234
  safelaunch status --check 1234; [ $? != 1 ] || scancel 1234"""
_IS_SILENT = "The job does not answer: it is ending, or its leader is suspended."
_FLAGS = ("--stacks", "--watch", "--json", "--all", "--check")
_LAST = "last"
_MOST_LISTED = 20
_CLEAR = "\x1b[H\x1b[2J"


def status(words: Sequence[str]) -> int:
    named = [word for word in words if word not in _FLAGS]
    if "--help" in words or "-h" in words:
        return console.show(HELP)
    if len(named) > 1 or any(word.startswith("-") for word in named):
        raise Refusal(HELP.partition("\n")[0])
    flags = [word for word in words if word in _FLAGS and word != "--watch"]
    while True:
        began = time.monotonic()
        text, code = _look("".join(named), flags)
        console.show(_CLEAR + text if "--watch" in words and os.isatty(1) else text)
        console.stdout.flush(None)
        if code or "--watch" not in words or console.stdout.has_lost_its_reader:
            return code
        # A look that takes long, as through Slurm, is taken seldom.
        time.sleep(timings.TICK + timings.WATCH_RESTS * (time.monotonic() - began))


def _look(name: str, flags: Sequence[str]) -> tuple[str, int]:
    """The text to show, and the exit code."""
    found, lines = _afterwards(name, flags) if name == _LAST else _here(name, flags)
    if name not in ("", _LAST) and not found["jobs"]:
        if answer := _through_slurm(name, flags):
            return answer
        found, lines = _afterwards(name, flags)
    elif not lines:
        lines = [f"You have no safelaunch job on {os.uname().nodename}.", *_slurm_jobs()]
    if "--all" in flags:
        found["recent"] = recent = list(starmap(_listed, index.recent(os.environ).items()))
        lines += ["", "Recent reports:" if recent else "No run has left a report."]
        lines += map(_entry_in_list, recent[:_MOST_LISTED])
    code = int("--check" in flags and bool(found.get("stalled")))
    if "--json" in flags:
        return json.dumps(safe_json(found), indent=1), code
    return safe_lines("\n".join(lines)), code


def _here(name: str, flags: Sequence[str]) -> tuple[Json, list[str]]:
    sockets = abstract_sockets(f"{SOCKET_PREFIX}{os.getuid()}-")
    replies = _ask_each(sockets, "identify", timings.JOB_IDENTIFIES)
    found = {each: reply for each, reply in zip(sockets, replies) if reply and reply.get("run")}
    # The supervisors of one job on one host all speak for the whole of it.
    named = {found[each]["run"]: each for each in _named(name, found)}.values()
    jobs = [found[each] for each in named]
    lines = [f"{job['run']}  pid {job['pid']}  {shlex.join(job['command'])}" for job in jobs]
    shown: Json = {}
    if jobs[1:]:
        lines.append("Name one to see its ranks: safelaunch status RUN")
        if "--check" in flags:
            details = _ask_each(named, "status", timings.JOB_DESCRIBES)
            shown["stalled"] = any(each and each.get("stalled") for each in details)
    elif jobs:
        kind = "stacks" if "--stacks" in flags else "status"
        shown = first(_ask_each(named, kind, timings.JOB_DESCRIBES)) or {"stalled": False}
        lines += ["", shown.pop("text", _IS_SILENT)]
        if jobs[0].get("scheduler") == "slurm":
            span = controller.start_and_end(jobs[0]["job_id"])
            left = max(0, round(span[1] - time.time())) if span else None
            shown["seconds_left"] = left
            if left is not None:
                lines.append(f"time left: {duration(left)}")
    if (silent := replies.count(None)) and not name:
        lines.append(f"{silent} more did not answer, and may be suspended.")
    return {"jobs": jobs, **shown}, lines


def _ask_each(sockets: Iterable[str], kind: str, seconds: float) -> list[Json | None]:
    return each_within(seconds, [partial(_ask, each, kind) for each in sockets])


def _named(name: str, jobs: dict[str, Json]) -> list[str]:
    for key in ("job_id", "run", "pid"):
        if exact := [each for each in jobs if str(jobs[each].get(key)) == name]:
            return exact
    # A run's id begins with the date, which must not be taken for a short job id.
    is_a_start = not name.isdecimal() or len(name) == len("20260101")
    return [each for each in jobs if is_a_start and jobs[each]["run"].startswith(name)]


def _ask(name: str, kind: str) -> Json | None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("\0" + name)
        if credentials(connection)[1] != os.geteuid():  # Anybody may bind such a name.
            return {}
        connection.sendall(wire.encode({"kind": kind}))
        try:
            return wire.decode(dict, wire.parse(connection.makefile("rb").readline()))
        except Malformed:
            return {}


def _is_a_job_id(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,10}(_[0-9]{1,10})?", name))


def _through_slurm(job: str, flags: Sequence[str]) -> tuple[str, int] | None:
    """Run this very command in a small step of the job, since firewalls may bar any other way."""
    if not _is_a_job_id(job) or controller.field(job, "State") != "RUNNING":
        return None
    number = controller.field(job, "JobID")
    host = controller.field(job, "BatchHost")
    if "SLURM_STEP_ID" in os.environ and os.environ.get("SLURM_JOB_ID") == number:
        return None  # This is that step.
    step = ["srun", f"--jobid={number}", "--overlap", "--quiet", "-N1", "-n1", "--chdir=/"]
    step += [f"--nodelist={host}"] if host and host != "n/a" else []
    env = without(os.environ, "SLURM_(?!CONF$).*")
    argv = [*step, sys.executable, ENTRY, "status", *flags, job]
    result = blocking.run(argv, timings.STEP_ANSWERS, env=env)
    return (
        (result.output.rstrip("\n"), result.code)
        if result.code in (0, 1) and result.output
        else None
    )


def _afterwards(name: str, flags: Sequence[str]) -> tuple[Json, list[str]]:
    state = controller.field(name, "State").lower() if _is_a_job_id(name) else ""
    for folder, report in index.recent(os.environ).items():
        if name in (report["job_id"], os.path.basename(folder), _LAST):
            path = os.path.join(report.pop("folder"), "report.txt")
            lines = [f"Job {name} is {state}. This is its last report.", ""] if state else []
            # The part that fits a screen ends where the facts of the run begin.
            text = re.split(r"\n\n(?=\S)", procfs.read(path).decode(errors="replace"))[0]
            if name == _LAST:
                lines = [_entry_in_list(_listed(folder, report)).rpartition("\n")[0], ""]
            for warning in report.get("warnings", ()):
                text += "\n\nwarning [{cause}]: {summary}".format_map(warning)
            if log_file := report.get("log_file"):
                text += f"\n\nThe job's output: {log_file}"
            # A job that Slurm still holds, or says nothing of, may be working again.
            is_over = state == "failed" if report["job_id"] else path == f"{folder}/report.txt"
            stalled = bool(is_over and report["outcome"] == "stalled" and report.get("ended"))
            found = {"jobs": [], "stalled": stalled, "report": report}
            return found, [*lines, text.rstrip(), "", f"Full stacks: {path}"]
    if name == _LAST:
        raise Refusal("no run has left a report", fix="use --run-dir to get one from every run")
    if state:
        why = "No safelaunch answers in it" if state == "running" else "It has left no report"
        return {"jobs": []}, [f"Job {name} is {state}. {why}."]
    # One look cannot tell whether a job has stalled, so --check takes no other launcher's.
    checks = "--check" in flags
    if checks and _is_a_job_id(name) and shutil.which("squeue"):
        return {"jobs": []}, [f"Slurm says nothing of job {name}: it has ended, or Slurm is slow."]
    if not checks and name.isdecimal() and (evidence := foreign.evidence_of(int(name))):
        source = Source(source_files.read(enrich.files_needed(evidence), time.time()))
        evidence = enrich.with_source(evidence, source)
        reply = live.of_a_foreign_job(evidence, with_stacks="--stacks" in flags)
        lines = [f"No safelaunch answers for pid {name}. At this moment:", "", reply.pop("text")]
        return {"jobs": [], **reply}, lines
    raise Refusal(
        f"you have no job {shorten(name, 60)!r} on this host, and no report of one",
        fix="`safelaunch status --all` lists those that are known. For another launcher's job, "
        "give the pid of a rank",
    )


def _listed(folder: str, report: Json) -> Json:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(report["written"]))
    keys = "job_id", "outcome", "cause", "summary", "command", "started", "ended", "exit_code"
    return {"folder": folder, "time": when, **{key: report.get(key) for key in keys}}


def _entry_in_list(run: Json) -> str:
    """Return three lines: when a run began and where its report is, its command, and its end."""
    began = run["started"][:16].replace("T", " ") if run["started"] else run["time"]
    job = f"job {run['job_id']}  " if run["job_id"] else ""
    program, *arguments = run["command"] or ["(no command was started)"]
    command = shorten(" ".join([os.path.basename(program), shlex.join(arguments)]).strip(), 200)
    cause = f" [{run['cause']}]" if run["cause"] else ""
    return (
        f"{began}  {job}{run['folder']}\n  {command}\n  {run['outcome']}{cause}: {run['summary']}"
    )


def _slurm_jobs() -> list[str]:
    jobs = blocking.ask("squeue", "-h", "-u", str(os.getuid()), "-o", "  %i  %T  %j").splitlines()
    hint = "Your Slurm jobs; see one with `safelaunch status JOBID`:"
    return [hint, *jobs[:_MOST_LISTED]] if jobs else []

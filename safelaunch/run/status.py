"""`safelaunch status`: shows a job's ranks while it runs, and its report afterwards.

main.py runs this as a command of its own, with no event loop, so the calls here block. It looks for
the job in this order:

1. on this host, by asking each supervisor (a safelaunch process that watches ranks) over the Unix
   socket on which it also listens for its ranks;
2. in Slurm, by running this same command inside the job;
3. among the reports of earlier runs;
4. as the pid of a job that safelaunch did not start.

Most functions return the same result twice: as data for --json, and as lines of text.

The index is the list of recent reports in which `safelaunch status` looks.
"""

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

  JOB       a Slurm job's id, from the login node too; a run's id; the pid of a job that is running
            here, even if safelaunch did not start it (that needs py-spy); or `last`, for the
            newest report
  --stacks  also show every thread's whole stack
  --watch   redraw until Ctrl-C
  --all     also list the recent runs that left a report
  --check   exit 1 only if the job has shown no sign of life for 30 s, or was ended as hung
  --json    print JSON

examples:
  safelaunch status 1234
  safelaunch status --check 1234; [ $? != 1 ] || scancel 1234"""
_NO_ANSWER = "The job does not answer: it is ending, or its safelaunch process is suspended."
_FLAGS = ("--stacks", "--watch", "--json", "--all", "--check")
_LAST = "last"  # as JOB, it means the newest report
_MAX_LISTED = 20  # recent runs, or Slurm jobs
_MAX_NAME_LENGTH = 60
_MAX_COMMAND_LENGTH = 200
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
# The keys of a report that `--all --json` shows for each run.
_LISTED_KEYS = ("job_id", "outcome", "cause", "summary", "command", "started", "ended", "exit_code")


def status(words: Sequence[str]) -> int:
    """Run the command with the arguments after `status`, and return its exit code."""
    names = [word for word in words if word not in _FLAGS]
    if "--help" in words or "-h" in words:
        return console.show(HELP)
    if len(names) > 1 or any(word.startswith("-") for word in names):
        usage_line = HELP.splitlines()[0]
        raise Refusal(usage_line)
    name = names[0] if names else ""
    watches = "--watch" in words
    flags = [word for word in words if word in _FLAGS and word != "--watch"]
    while True:
        started_at = time.monotonic()
        text, code = _query(name, flags)
        console.show(_CLEAR_SCREEN + text if watches and os.isatty(1) else text)
        console.stdout.flush(None)
        if code or not watches or console.stdout.has_lost_its_reader:
            return code
        # A slow query, as through Slurm, is followed by a longer pause, so it is made seldom.
        time.sleep(timings.TICK + timings.WATCH_PAUSE_FACTOR * (time.monotonic() - started_at))


def _query(name: str, flags: Sequence[str]) -> tuple[str, int]:
    """Look the job up once. Return the text to show and the exit code. An empty name means any."""
    data, lines = (
        _without_supervisor(name, flags) if name == _LAST else _running_on_this_host(name, flags)
    )
    if name not in ("", _LAST) and not data["jobs"]:
        if answer := _through_slurm(name, flags):
            return answer
        data, lines = _without_supervisor(name, flags)
    elif not lines:
        lines = [f"You have no safelaunch job on {os.uname().nodename}.", *_list_slurm_jobs()]
    if "--all" in flags:
        reports = index.recent(os.environ)
        recent = [_summarise_run(folder, report) for folder, report in reports.items()]
        data["recent"] = recent
        lines += ["", "Recent reports:" if recent else "No run has left a report."]
        for run in recent[:_MAX_LISTED]:
            lines += [*_heading_of(run), _ending_of(run)]
    code = 1 if "--check" in flags and data.get("stalled") else 0
    if "--json" in flags:
        return json.dumps(safe_json(data), indent=1), code
    return safe_lines("\n".join(lines)), code


def _running_on_this_host(name: str, flags: Sequence[str]) -> tuple[Json, list[str]]:
    """List this user's running jobs on this host that match `name`. If one does, show its ranks."""
    sockets = abstract_sockets(f"{SOCKET_PREFIX}{os.getuid()}-")
    replies = _ask_each(sockets, "identify", timings.JOB_IDENTIFIES)
    identities = {
        address: reply for address, reply in zip(sockets, replies) if reply and reply.get("run")
    }
    # A job may have several supervisors on this host. Each answers for the whole job, so keep one.
    socket_of_run = {identities[address]["run"]: address for address in _matching(name, identities)}
    chosen = list(socket_of_run.values())
    jobs = [identities[address] for address in chosen]
    lines = [f"{job['run']}  pid {job['pid']}  {shlex.join(job['command'])}" for job in jobs]
    details: Json = {}
    if len(jobs) > 1:
        lines.append("Name one to see its ranks: safelaunch status RUN")
        if "--check" in flags:
            statuses = _ask_each(chosen, "status", timings.JOB_DESCRIBES)
            details["stalled"] = any(reply and reply.get("stalled") for reply in statuses)
    elif jobs:
        details, job_lines = _describe_job(chosen[0], jobs[0], with_stacks="--stacks" in flags)
        lines += ["", *job_lines]
    unanswered = replies.count(None)
    if unanswered and not name:
        lines.append(f"{unanswered} more did not answer, and may be suspended.")
    return {"jobs": jobs, **details}, lines


def _describe_job(address: str, job: Json, with_stacks: bool) -> tuple[Json, list[str]]:
    """Ask one supervisor for its job's status. For a Slurm job, add the time that is left."""
    kind = "stacks" if with_stacks else "status"
    details = first(_ask_each([address], kind, timings.JOB_DESCRIBES)) or {"stalled": False}
    lines = [details.pop("text", _NO_ANSWER)]
    if job.get("scheduler") == "slurm":
        details["seconds_left"] = None
        if start_and_end := controller.start_and_end(job["job_id"]):
            _, ends_at = start_and_end
            details["seconds_left"] = max(0, round(ends_at - time.time()))
            lines.append(f"time left: {duration(details['seconds_left'])}")
    return details, lines


def _matching(name: str, identities: dict[str, Json]) -> list[str]:
    """Return the sockets of the jobs with that job id, run id or pid, or whose run id begins so."""
    for key in ("job_id", "run", "pid"):
        exact = [address for address, job in identities.items() if str(job.get(key)) == name]
        if exact:
            return exact
    # A run's id begins with the date, so a short job id such as 2026 must not count as a prefix.
    if name.isdecimal() and len(name) != len("YYYYMMDD"):
        return []
    return [address for address, job in identities.items() if job["run"].startswith(name)]


def _ask_each(sockets: Iterable[str], kind: str, seconds: float) -> list[Json | None]:
    """Send a request to each supervisor at once. The reply is None if none has come in time."""
    return each_within(seconds, [partial(_ask, address, kind) for address in sockets])


def _ask(address: str, kind: str) -> Json | None:
    """Send a request to an abstract socket. Return the reply, or {} if it cannot be trusted."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("\0" + address)
        _, user = credentials(connection)
        if user != os.geteuid():  # Any user can bind an abstract socket of any name.
            return {}
        connection.sendall(wire.encode({"kind": kind}))
        try:
            return wire.decode(dict, wire.parse(connection.makefile("rb").readline()))
        except Malformed:
            return {}


def _is_a_job_id(name: str) -> bool:
    """Return whether a name has the form of a Slurm job's id: 1234, or 1234_5 in an array."""
    return bool(re.fullmatch(r"[0-9]{1,10}(_[0-9]{1,10})?", name))


def _through_slurm(job: str, flags: Sequence[str]) -> tuple[str, int] | None:
    """Run this same command in a small step of a running Slurm job. Return its output and code.

    A step is used because firewalls may block any other way in. Return None if that fails.
    """
    if not _is_a_job_id(job) or controller.field(job, "State") != "RUNNING":
        return None
    job_number = controller.field(job, "JobID")
    host = controller.field(job, "BatchHost")
    if "SLURM_STEP_ID" in os.environ and os.environ.get("SLURM_JOB_ID") == job_number:
        return None  # We are that step already.
    srun = ["srun", f"--jobid={job_number}", "--overlap", "--quiet", "-N1", "-n1", "--chdir=/"]
    if host and host != "n/a":
        srun.append(f"--nodelist={host}")
    env = without(os.environ, "SLURM_(?!CONF$).*")  # all of Slurm's variables but SLURM_CONF
    argv = [*srun, sys.executable, ENTRY, "status", *flags, job]
    result = blocking.run(argv, timings.SLURM_COMMAND_TIMEOUT, env=env)
    if result.code not in (0, 1) or not result.output:  # --check exits with 1 for a stalled job.
        return None
    return result.output.rstrip("\n"), result.code


def _without_supervisor(name: str, flags: Sequence[str]) -> tuple[Json, list[str]]:
    """Describe a job for which no supervisor answers: by its report, by Slurm or by its pid.

    Raise `Refusal` if nothing is known of it.
    """
    slurm_state = controller.field(name, "State").lower() if _is_a_job_id(name) else ""
    for folder, report in index.recent(os.environ).items():
        run_id = report.get("variables", {}).get("SAFELAUNCH_RUN_ID")
        if name in (report["job_id"], run_id, os.path.basename(folder), _LAST):
            return _show_report(name, slurm_state, folder, report)
    if name == _LAST:
        raise Refusal("no run has left a report", fix="use --run-dir to get one from every run")
    if slurm_state:
        why = "No safelaunch answers in it" if slurm_state == "running" else "It has left no report"
        return {"jobs": []}, [f"Job {name} is {slurm_state}. {why}."]
    if "--check" in flags:
        # One sample cannot show a stall, so --check does not read another launcher's job by pid.
        if _is_a_job_id(name) and shutil.which("squeue"):
            line = f"Slurm says nothing of job {name}: it has ended, or Slurm is slow."
            return {"jobs": []}, [line]
    elif name.isdecimal():
        if described := _describe_foreign_job(name, with_stacks="--stacks" in flags):
            return described
    raise Refusal(
        f"you have no job {shorten(name, _MAX_NAME_LENGTH)!r} on this host, and no report of one",
        fix="`safelaunch status --all` lists those that are known. For another launcher's job, "
        "give the pid of a rank",
    )


def _show_report(name: str, slurm_state: str, folder: str, report: Json) -> tuple[Json, list[str]]:
    """Return the summary of a run's latest report, with its warnings.

    `folder` is the run's folder. The report itself may be in a subfolder of it.
    """
    path = os.path.join(report.pop("folder"), "report.txt")
    heading = []
    if name == _LAST:
        heading = [*_heading_of(_summarise_run(folder, report)), ""]
    elif slurm_state:
        heading = [f"Job {name} is {slurm_state}. This is its last report.", ""]
    # The summary, which fits a screen, ends at the first later paragraph that is not indented.
    text = re.split(r"\n\n(?=\S)", procfs.read(path).decode(errors="replace"))[0]
    for warning in report.get("warnings", ()):
        text += f"\n\nwarning [{warning['cause']}]: {warning['summary']}"
    if log_file := report.get("log_file"):
        text += f"\n\nThe job's output: {log_file}"
    # A job that Slurm still holds, or says nothing of, may be working again. So may a job outside
    # Slurm whose latest report is in a subfolder.
    is_over = slurm_state == "failed" if report["job_id"] else path == f"{folder}/report.txt"
    stalled = bool(is_over and report["outcome"] == "stalled" and report.get("ended"))
    data = {"jobs": [], "stalled": stalled, "report": report}
    return data, [*heading, text.rstrip(), "", f"Full stacks: {path}"]


def _describe_foreign_job(pid: str, with_stacks: bool) -> tuple[Json, list[str]] | None:
    """Sample a job that safelaunch did not start. Return None if there is none with that pid."""
    evidence = foreign.evidence_of(int(pid))
    if not evidence:
        return None
    source = Source(source_files.read(enrich.files_needed(evidence), time.time()))
    reply = live.status_of_foreign_job(
        enrich.with_source(evidence, source), with_stacks=with_stacks
    )
    lines = [f"No safelaunch answers for pid {pid}. At this moment:", "", reply.pop("text")]
    return {"jobs": [], **reply}, lines


def _summarise_run(folder: str, report: Json) -> Json:
    """Return a run's entry in the list of recent runs. Its "time" is that of the report."""
    written = time.strftime("%Y-%m-%d %H:%M", time.localtime(report["written"]))
    return {"folder": folder, "time": written, **{key: report.get(key) for key in _LISTED_KEYS}}


def _heading_of(run: Json) -> list[str]:
    """Return two lines on a run: when it began and where its report is, and its command."""
    if run["started"]:
        began = run["started"][: len("YYYY-MM-DDThh:mm")].replace("T", " ")
    else:
        began = run["time"]
    job = f"job {run['job_id']}  " if run["job_id"] else ""
    program, *arguments = run["command"] or ["(no command was started)"]
    command = f"{os.path.basename(program)} {shlex.join(arguments)}".strip()
    return [f"{began}  {job}{run['folder']}", f"  {shorten(command, _MAX_COMMAND_LENGTH)}"]


def _ending_of(run: Json) -> str:
    """Return the line of a run's entry that says how it ended."""
    cause = f" [{run['cause']}]" if run["cause"] else ""
    return f"  {run['outcome']}{cause}: {run['summary']}"


def _list_slurm_jobs() -> list[str]:
    """Return lines that list this user's Slurm jobs, or no lines if there are none."""
    jobs = blocking.ask("squeue", "-h", "-u", str(os.getuid()), "-o", "  %i  %T  %j").splitlines()
    hint = "Your Slurm jobs; see one with `safelaunch status JOBID`:"
    return [hint, *jobs[:_MAX_LISTED]] if jobs else []

"""Queries and changes a Slurm job, through squeue, sinfo and scontrol.

Every function here blocks until Slurm's controller answers or a timeout passes, so the event loop
must call them in a thread. A change that cannot be made raises `Refusal`.
"""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from ..base import blocking, timings
from ..base.errors import Refusal
from .slurm import expand_hosts

# Matches a job comment that `set_comment` has written.
_OUR_COMMENT = r"safelaunch: [a-z]+( \[[a-z-]+\].*)?"


def field(job: str, name: str) -> str:
    """Return one of squeue's fields for a job. Empty if it is unset or Slurm does not answer."""
    text = blocking.ask("squeue", "-h", "-tall", "-j", job, "-O", f"{name}:").strip()
    return "" if text == "(null)" else text


def lost_hosts(job: str, hosts: Collection[str]) -> set[str]:
    """Return those of the hosts that are down, or that Slurm has taken away from the job.

    A node that went down and has come back is no longer the job's, so it counts too.
    """
    down_now = blocking.ask("sinfo", "-haN", "-tdown", "-o%N", "-n", ",".join(hosts)).split()
    host_lists = blocking.ask("squeue", "-h", "-tR", "-j", job, "-o%N").split()
    still_held = set(expand_hosts(host_lists[0])) if len(host_lists) == 1 else set()
    # If the answer names none of our hosts, it says nothing about which of them were lost.
    taken_away = set(hosts) - still_held if still_held & set(hosts) else set()
    return taken_away | (set(down_now) & set(hosts))


def _scontrol(*words: str, within: float = timings.SLURM_COMMAND_TIMEOUT) -> None:
    """Run scontrol, and raise `Refusal` if it fails. `within` is a time limit in seconds."""
    deadline = time.monotonic() + within
    run = partial(blocking.run, ["scontrol", *words], within, with_errors=True)
    result = run()
    # A job that has just lost a node cannot be changed until Slurm's database has caught up.
    while "not available right now" in result.output and time.monotonic() < deadline:
        time.sleep(timings.TICK)
        result = run()
    if result.code != 0:
        raise Refusal(result.last_line or "scontrol does not answer")


def set_comment(job: str, text: str, within: float) -> None:
    """Set a job's comment, unless the user has set one: some clusters keep settings there."""
    if field(job, "State") not in ("RUNNING", ""):
        return  # Slurm accepts no comment for a job that it is ending.
    # The `=` in the format distinguishes an empty comment from no answer.
    shown = blocking.ask("squeue", "-h", "-j", job, "-o", "=%k").removesuffix("\n")
    if not shown:
        raise Refusal("squeue does not answer")
    if re.fullmatch(rf"=(|\(null\)|{_OUR_COMMENT})", shown):
        _scontrol("update", f"JobId={job}", f"Comment=safelaunch: {text}", within=within)


def exclusions(job: str, hosts: Collection[str]) -> list[str]:
    """Return the nodes that a requeued job must avoid: those it already excludes, and `hosts`.

    Raise `Refusal` if the job cannot be requeued, or could never start without those nodes.
    """
    fields = details(job)
    if not fields:
        raise Refusal("Slurm does not answer")
    if fields.get("BatchFlag", "0") == "0":
        raise Refusal("only a job from sbatch can be requeued")
    excluded = list(dict.fromkeys([*_hosts_in(fields, "ExcNodeList"), *sorted(hosts)]))
    if required := sorted(set(_hosts_in(fields, "ReqNodeList")) & set(hosts)):
        raise Refusal(f"its --nodelist asks for {required[0]}")
    in_partition = set(blocking.ask("sinfo", "-hN", "-o%N", "-p", fields["Partition"]).split())
    if len(in_partition - set(excluded)) < _nodes_needed(fields):
        raise Refusal(f"partition {fields['Partition']} has too few other nodes")
    return excluded


def _hosts_in(fields: dict[str, str], name: str) -> tuple[str, ...]:
    """Return the hosts that one of a job's fields lists."""
    text = fields.get(name, "(null)")
    return () if text == "(null)" else expand_hosts(text)


def _nodes_needed(fields: dict[str, str]) -> int:
    """Return how many nodes a job needs in order to start again.

    NumNodes no longer counts a node that has gone down, so the original request is read too.
    """
    held = int(fields["NumNodes"].partition("-")[0])
    requested = re.search(r"node=([0-9]+)", fields.get("ReqTRES", fields.get("TRES", "")))
    return max(held, int(requested[1]) if requested else 0)


def requeue(job: str, has_timed_out: bool = False) -> None:
    """Put a job back into the queue, unless it has been cancelled or requeued meanwhile.

    scontrol would also requeue a job that has ended. `Incomplete` prevents that, with no race.
    It is left out for a job that has reached its time limit, which has ended already.
    """
    words = ["requeue", job] if has_timed_out else ["requeue", "Incomplete", job]
    with _log_set_aside(job):
        try:
            _scontrol(*words)
        except Refusal:  # The job may have --no-requeue, which is the default on some clusters.
            if field(job, "State") != "RUNNING":
                raise
            _scontrol("update", f"JobId={job}", "Requeue=1")
            _scontrol(*words)


@contextmanager
def _log_set_aside(job: str) -> Iterator[None]:
    """Rename the job's log, which Slurm would empty when the job starts again.

    With `#SBATCH --open-mode=append` that is not needed. If the block fails, the name is restored.
    """
    fields = {} if os.environ.get("SLURM_OPEN_MODE") == "a" else details(job)
    suffix = f".before-requeue-{int(fields.get('Restarts', 0)) + 1}"
    renamed = []
    for path in {fields.get("StdOut", ""), fields.get("StdErr", "")}:
        with suppress(OSError):
            if os.path.isfile(path) and not os.path.lexists(path + suffix):
                os.rename(path, path + suffix)
                renamed.append(path)
    try:
        yield
    except Refusal:
        for path in renamed:
            with suppress(OSError):
                os.rename(path + suffix, path)
        raise


def requeue_without(job: str, excluded: Collection[str]) -> None:
    """Requeue a job, and keep it off the excluded nodes.

    Slurm takes exclusions only while a job is pending, and then lets it wait two minutes. To hold
    the job meanwhile would be surer, but it would stay held if we were killed.
    """
    requeue(job)
    _scontrol("update", f"JobId={job}", f"ExcNodeList={','.join(excluded)}")


def start_and_end(job: str) -> tuple[int, int] | None:
    """Return a job's start and its time limit, as Unix times. None if there is no limit or answer.

    squeue's own TimeLeft is rounded to minutes if the job's EndTime has been changed.
    """
    argv = ["squeue", "-h", "-j", job, "-o", "%S %e %l"]
    answer = blocking.ask("env", "SLURM_TIME_FORMAT=%s", *argv)
    found = re.fullmatch(r"([0-9]+) ([0-9]+) [0-9:-]+\s*", answer)
    return (int(found[1]), int(found[2])) if found else None


def details(job: str) -> dict[str, str]:
    """Return the fields of `scontrol show job`, or none if Slurm does not answer."""
    text = blocking.ask("scontrol", "show", "job", job)
    fields = dict(reversed(re.findall(r"(\w+)=(\S*)", text)))  # The first of each name wins.
    log_paths = dict(re.findall(r"(?m)^ *(StdOut|StdErr)=(.*)$", text))  # These may have spaces.
    return {**fields, **log_paths}


def log_file(job: str) -> str:
    """Return the path of the file that gets the job's output, or an empty string.

    A report records it, so that the job's output can be found from the report.
    """
    with suppress(OSError):
        if stat.S_ISREG(os.fstat(1).st_mode):
            return os.readlink("/proc/self/fd/1")
    return details(job).get("StdOut", "")

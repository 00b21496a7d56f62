"""What Slurm's controller is asked about a job, and told. These calls block."""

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

_OUR_COMMENT = r"safelaunch: [a-z]+( \[[a-z-]+\].*)?"


def field(job: str, name: str) -> str:
    """Empty if it is not set, or the controller does not answer."""
    text = blocking.ask("squeue", "-h", "-tall", "-j", job, "-O", f"{name}:").strip()
    return "" if text == "(null)" else text


def down(job: str, hosts: Collection[str]) -> set[str]:
    """A node that has come back since is no longer the job's, and so counts too."""
    listed = blocking.ask("sinfo", "-haN", "-tdown", "-o%N", "-n", ",".join(hosts)).split()
    held = blocking.ask("squeue", "-h", "-tR", "-j", job, "-o%N").split()
    kept = set(expand_hosts(held[0])) if len(held) == 1 else set()
    taken = set(hosts) - kept if kept & set(hosts) else set()
    return taken | (set(listed) & set(hosts))


def _control(*words: str, within: float = timings.STEP_ANSWERS) -> None:
    deadline = time.monotonic() + within
    run = partial(blocking.run, ["scontrol", *words], within, with_errors=True)
    # A job that has just lost a node cannot be changed until the database has caught up.
    while "not available right now" in (result := run()).output and time.monotonic() < deadline:
        time.sleep(timings.TICK)
    if result.code != 0:
        raise Refusal(result.last_line or "scontrol does not answer")


def set_comment(job: str, text: str, within: float) -> None:
    """A comment of the user's stays as it is: some sites keep settings there."""
    if field(job, "State") not in ("RUNNING", ""):
        return  # Slurm takes no comment for a job that it is ending.
    shown = blocking.ask("squeue", "-h", "-j", job, "-o", "=%k").removesuffix("\n")
    if not shown:
        raise Refusal("squeue does not answer")
    if re.fullmatch(rf"=(|\(null\)|{_OUR_COMMENT})", shown):
        _control("update", f"JobId={job}", f"Comment=safelaunch: {text}", within=within)


def exclusions(job: str, hosts: Collection[str]) -> list[str]:
    """The user's, and these. A `Refusal` if the job could then never start."""
    fields = details(job)
    if fields.get("BatchFlag", "0") == "0":
        raise Refusal(
            "only a job from sbatch can be requeued" if fields else "Slurm does not answer"
        )
    lists = (fields.get(name, "(null)") for name in ("ExcNodeList", "ReqNodeList"))
    excluded, required = (() if each == "(null)" else expand_hosts(each) for each in lists)
    every = list(dict.fromkeys([*excluded, *sorted(hosts)]))
    if asked_for := sorted(set(required) & set(hosts)):
        raise Refusal(f"its --nodelist asks for {asked_for[0]}")
    others = set(blocking.ask("sinfo", "-hN", "-o%N", "-p", fields["Partition"]).split())
    # A node that has gone down is no longer among the job's, but has still to be replaced.
    asked = re.search(r"node=([0-9]+)", fields.get("ReqTRES", fields.get("TRES", "")))
    if len(others - set(every)) < max(
        int(fields["NumNodes"].partition("-")[0]), int(asked[1]) if asked else 0
    ):
        raise Refusal(f"partition {fields['Partition']} has too few other nodes")
    return every


def requeue(job: str, has_timed_out: bool = False) -> None:
    """Put a job back into the queue, unless it has been cancelled or requeued meanwhile.

    scontrol would also requeue a job that has ended. `Incomplete` prevents that, with no race.
    """
    words = ["requeue", job] if has_timed_out else ["requeue", "Incomplete", job]
    with _log_set_aside(job):
        try:
            _control(*words)
        except Refusal:  # It may have been submitted with --no-requeue, the default on some sites.
            if field(job, "State") != "RUNNING":
                raise
            _control("update", f"JobId={job}", "Requeue=1")
            _control(*words)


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
    """Requeue a job, and keep it off those nodes.

    Slurm takes exclusions only while a job is pending, and then lets it wait two minutes. To hold
    the job meanwhile would be surer, but it would stay held if we were killed.
    """
    requeue(job)
    _control("update", f"JobId={job}", f"ExcNodeList={','.join(excluded)}")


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
    fields = dict(reversed(re.findall(r"(\w+)=(\S*)", text)))
    return {**fields, **dict(re.findall(r"(?m)^ *(StdOut|StdErr)=(.*)$", text))}  # with spaces


def log_file(job: str) -> str:
    """Return the path of the file that gets the job's output, or an empty text."""
    with suppress(OSError):
        if stat.S_ISREG(os.fstat(1).st_mode):
            return os.readlink("/proc/self/fd/1")
    return details(job).get("StdOut", "")

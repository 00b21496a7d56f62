"""What Slurm's controller is asked about a job, and told. These calls block."""

from __future__ import annotations

import re
import time
from collections.abc import Collection
from functools import partial
from time import monotonic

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
    deadline = monotonic() + within
    run = partial(blocking.run, ["scontrol", *words], within, with_errors=True)
    # A job that has just lost a node cannot be changed until the database has caught up.
    while "not available right now" in (result := run()).output and monotonic() < deadline:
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
    details = dict(re.findall(r"(\w+)=(\S*)", blocking.ask("scontrol", "show", "job", job))[::-1])
    if details.get("BatchFlag", "0") == "0":
        raise Refusal(
            "only a job from sbatch can be requeued" if details else "Slurm does not answer"
        )
    lists = (details.get(name, "(null)") for name in ("ExcNodeList", "ReqNodeList"))
    excluded, required = (() if each == "(null)" else expand_hosts(each) for each in lists)
    every = list(dict.fromkeys([*excluded, *sorted(hosts)]))
    if asked_for := sorted(set(required) & set(hosts)):
        raise Refusal(f"its --nodelist asks for {asked_for[0]}")
    others = set(blocking.ask("sinfo", "-hN", "-o%N", "-p", details["Partition"]).split())
    # A node that has gone down is no longer among the job's, but has still to be replaced.
    asked = re.search(r"node=([0-9]+)", details.get("ReqTRES", details.get("TRES", "")))
    if len(others - set(every)) < max(
        int(details["NumNodes"].partition("-")[0]), int(asked[1]) if asked else 0
    ):
        raise Refusal(f"partition {details['Partition']} has too few other nodes")
    return every


def requeue(job: str, excluded: Collection[str]) -> None:
    """Slurm takes exclusions only while a job is pending, and then lets it wait two minutes.

    To hold the job meanwhile would be surer, but it would stay held if we were killed.
    """
    try:
        _control("requeue", job)
    except Refusal:  # It was submitted with --no-requeue, or the cluster's default is so.
        _control("update", f"JobId={job}", "Requeue=1")
        _control("requeue", job)
    _control("update", f"JobId={job}", f"ExcNodeList={','.join(excluded)}")

"""A process of its own for each message, so that no command, server or controller holds us up."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import time
from functools import partial
from typing import NamedTuple

from ..base import console, timings
from ..base.errors import Refusal
from ..process import children
from ..sites import controller
from . import webhook


class Parcel(NamedTuple):
    event: str = ""
    summary: str = ""
    screen: str = ""
    whole: str = ""  # with every stack
    run: str = ""
    cause: str = ""
    report: str = ""
    recipient: str = ""  # a command or a URL; empty for Slurm's controller
    slurm_job: str = ""
    excluded: tuple[str, ...] = ()  # If there are any, the job is to be requeued without them.


def send(parcels: list[Parcel]) -> None:
    for parcel in parcels:
        try:
            children.fork_a_courier(partial(_deliver, parcel))
        except OSError as error:
            _was_not_told(parcel, error.strerror)


def _was_not_told(parcel: Parcel, why: object) -> None:
    """A command's arguments may hold a URL too, so only its name is shown."""
    name = "the --notify URL" if parcel.recipient else "Slurm"
    if parcel.recipient and not _is_a_url(parcel.recipient):
        name = f"--notify {shlex.split(parcel.recipient)[0]}"
    console.say(f"{name} was not told: {why}")


def _deliver(parcel: Parcel) -> None:
    children.prctl(children.SUBREAPER, 1)  # A mailer leaves a child behind to do the sending.
    signal.signal(signal.SIGALRM, _give_up)
    signal.setitimer(signal.ITIMER_REAL, timings.NOTICE_TAKES)
    try:
        if not parcel.recipient:
            _tell_slurm(parcel)
        elif _is_a_url(parcel.recipient):
            facts = {"run": parcel.run, "cause": parcel.cause, "report": parcel.report}
            webhook.post(parcel.recipient, parcel.event, parcel.screen, facts)
        else:
            _run(parcel)
    except Exception as error:
        why = getattr(getattr(error, "reason", error), "strerror", None) or getattr(
            error, "code", 0
        )
        # Any other text of the error's might quote the URL.
        _was_not_told(parcel, error if isinstance(error, Refusal) else why or type(error).__name__)
    children.kill_all()


def _give_up(*_: object) -> None:
    raise Refusal("it took too long")


def _is_a_url(recipient: str) -> bool:
    return recipient.lower().startswith(("http://", "https://"))


def _tell_slurm(parcel: Parcel) -> None:
    within = timings.COMMENT_DELAYS_REQUEUE if parcel.excluded else timings.STEP_ANSWERS
    try:
        controller.set_comment(parcel.slurm_job, parcel.summary, within)
    finally:
        if parcel.excluded:
            controller.requeue(parcel.slurm_job, parcel.excluded)


def _run(parcel: Parcel) -> None:
    told = {"EVENT": parcel.event, "SUMMARY": parcel.summary, "REPORT": parcel.report}
    env = {**os.environ, **{f"SAFELAUNCH_{name}": value for name, value in told.items()}}
    words, null = shlex.split(parcel.recipient), subprocess.DEVNULL
    words[0] = os.path.expanduser(words[0])
    text = parcel.whole.encode()
    code = subprocess.run(words, input=text, env=env, stdout=null, stderr=null).returncode
    if code:
        raise Refusal(f"it exited with code {code}")
    while children.alive():
        time.sleep(timings.POLL)

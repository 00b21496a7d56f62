"""A process of its own for each message, so that no command, server or controller holds us up."""

from __future__ import annotations

import os
import shlex
import signal
import time
from collections.abc import Sequence
from functools import partial
from os.path import expanduser
from signal import SIGALRM
from subprocess import DEVNULL, run
from typing import NamedTuple

from ..base import timings
from ..base.console import say
from ..base.errors import Refusal
from ..base.types import Texts
from ..process import children
from ..process.children import kill_all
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
    comment: str = ""
    slurm_job: str = ""
    excluded: Texts = ()  # If there are any, the job is to be requeued without them.


def send(parcel: Parcel, recipients: Sequence[str]) -> None:
    """Slurm's controller gets one too, if there is a comment for it."""
    for recipient in (*recipients, "") if parcel.comment else recipients:
        addressed = parcel._replace(recipient=recipient)
        try:
            children.fork_a_courier(partial(_deliver, addressed))
        except OSError as error:
            _was_not_told(addressed, error.strerror)


def _was_not_told(parcel: Parcel, why: object) -> None:
    """A command's arguments may hold a URL too, so only its name is shown."""
    name = "the --notify URL" if parcel.recipient else "Slurm"
    if parcel.recipient and not _is_a_url(parcel.recipient):
        name = f"--notify {shlex.split(parcel.recipient)[0]}"
    say(f"{name} was not told: {why}")


def _deliver(parcel: Parcel) -> None:
    children.prctl(children.SUBREAPER, 1)  # A mailer leaves a child behind to do the sending.
    signal.signal(SIGALRM, _give_up)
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
    kill_all()


def _give_up(*_: object) -> None:
    raise Refusal("it took too long")


def _is_a_url(recipient: str) -> bool:
    return recipient.lower().startswith(("http://", "https://"))


def _tell_slurm(parcel: Parcel) -> None:
    within = timings.COMMENT_DELAYS_REQUEUE if parcel.excluded else timings.STEP_ANSWERS
    try:
        controller.set_comment(parcel.slurm_job, parcel.comment, within)
    finally:
        if parcel.excluded:
            controller.requeue_without(parcel.slurm_job, parcel.excluded)


def _run(parcel: Parcel) -> None:
    os.environ.update(
        SAFELAUNCH_EVENT=parcel.event,
        SAFELAUNCH_SUMMARY=parcel.summary,
        SAFELAUNCH_REPORT=parcel.report,
    )
    program, *arguments = shlex.split(parcel.recipient)
    argv = [expanduser(program), *arguments]
    code = run(argv, input=parcel.whole.encode(), stdout=DEVNULL, stderr=DEVNULL).returncode
    if code:
        raise Refusal(f"it exited with code {code}")
    while children.alive():
        time.sleep(timings.POLL)

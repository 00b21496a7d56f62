"""A process of its own for each message, so that no command, server or controller holds us up."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ..base import timings
from ..base.console import say
from ..base.errors import Refusal
from ..process import children
from ..process.children import kill_all
from ..sites import controller
from . import webhook


class Notification(NamedTuple):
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
    excluded: tuple[str, ...] = ()  # If there are any, the job is to be requeued without them.


def send(notification: Notification, recipients: Sequence[str]) -> None:
    """Slurm's controller gets one too, if there is a comment for it."""
    for recipient in (*recipients, "") if notification.comment else recipients:
        addressed = notification._replace(recipient=recipient)
        try:
            children.fork_a_sender(partial(_deliver, addressed))
        except OSError as error:
            _was_not_told(addressed, error.strerror)


def _was_not_told(notification: Notification, why: object) -> None:
    """A command's arguments may hold a URL too, so only its name is shown."""
    name = "the --notify URL" if notification.recipient else "Slurm"
    if notification.recipient and not _is_a_url(notification.recipient):
        name = f"--notify {shlex.split(notification.recipient)[0]}"
    say(f"{name} was not told: {why}")


def _deliver(notification: Notification) -> None:
    children.prctl(children.SUBREAPER, 1)  # A mailer leaves a child behind to do the sending.
    signal.signal(signal.SIGALRM, _give_up)
    signal.setitimer(signal.ITIMER_REAL, timings.NOTICE_TAKES)
    try:
        if not notification.recipient:
            _tell_slurm(notification)
        elif _is_a_url(notification.recipient):
            facts = {
                "run": notification.run,
                "cause": notification.cause,
                "report": notification.report,
            }
            webhook.post(notification.recipient, notification.event, notification.screen, facts)
        else:
            _run(notification)
    except Exception as error:
        why = getattr(getattr(error, "reason", error), "strerror", None) or getattr(
            error, "code", 0
        )
        # Any other text of the error's might quote the URL.
        _was_not_told(
            notification, error if isinstance(error, Refusal) else why or type(error).__name__
        )
    kill_all()


def _give_up(*_: object) -> None:
    raise Refusal("it took too long")


def _is_a_url(recipient: str) -> bool:
    return recipient.lower().startswith(("http://", "https://"))


def _tell_slurm(notification: Notification) -> None:
    within = timings.COMMENT_DELAYS_REQUEUE if notification.excluded else timings.STEP_ANSWERS
    try:
        controller.set_comment(notification.slurm_job, notification.comment, within)
    finally:
        if notification.excluded:
            controller.requeue_without(notification.slurm_job, notification.excluded)


def _run(notification: Notification) -> None:
    os.environ.update(
        SAFELAUNCH_EVENT=notification.event,
        SAFELAUNCH_SUMMARY=notification.summary,
        SAFELAUNCH_REPORT=notification.report,
    )
    program, *arguments = shlex.split(notification.recipient)
    argv = [os.path.expanduser(program), *arguments]
    code = subprocess.run(
        argv,
        input=notification.whole.encode(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ).returncode
    if code:
        raise Refusal(f"it exited with code {code}")
    while children.alive():
        time.sleep(timings.POLL_INTERVAL)

"""Deliver a notification to each --notify command or URL, and to Slurm as the job's comment.

Each delivery runs in a forked process of its own, so that a slow command, server or Slurm
controller cannot hold up the supervisor. notifier.py decides what to send, and when.
"""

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

_SLURM = ""  # the recipient that stands for Slurm's controller


class Notification(NamedTuple):
    """One message about a job, in each of the forms that its recipients need."""

    event: str = ""  # such as "stalled", "recovered", "restarted", "ended" or "warning"
    summary: str = ""  # the report's headline
    screen: str = ""  # the short report, for a URL
    whole: str = ""  # the report with every stack, for a command's standard input
    run: str = ""  # the run's id
    cause: str = ""
    report: str = ""  # the path of report.txt; empty if none was written
    recipient: str = _SLURM  # a command or a URL; `send` fills this in
    comment: str = ""  # the comment to set on the Slurm job; if empty, Slurm is not contacted
    slurm_job: str = ""
    excluded: tuple[str, ...] = ()  # If any hosts are listed, the job is requeued without them.


def send(notification: Notification, recipients: Sequence[str]) -> None:
    """Start a delivery to each recipient, and to Slurm if there is a comment. Do not wait."""
    if notification.comment:
        recipients = (*recipients, _SLURM)
    for recipient in recipients:
        addressed = notification._replace(recipient=recipient)
        try:
            children.fork_notification_sender(partial(_deliver, addressed))
        except OSError as error:
            _report_failure(addressed, error.strerror)


def _report_failure(notification: Notification, why: object) -> None:
    """Print why a delivery failed, without showing a URL, which may be a secret.

    A command's arguments may hold a URL too, so only the command's name is shown.
    """
    if notification.recipient == _SLURM:
        name = "Slurm"
    elif _is_a_url(notification.recipient):
        name = "the --notify URL"
    else:
        name = f"the --notify command {shlex.split(notification.recipient)[0]}"
    say(f"could not send to {name}: {why}")


def _deliver(notification: Notification) -> None:
    """Deliver to one recipient, with a timeout. This runs in the forked process."""
    # Adopt orphans, since a mail program may exit and leave a child behind to do the sending.
    children.prctl(children.SUBREAPER, 1)
    signal.signal(signal.SIGALRM, _give_up)
    signal.setitimer(signal.ITIMER_REAL, timings.NOTIFICATION_TIMEOUT)
    try:
        if notification.recipient == _SLURM:
            _update_slurm_job(notification)
        elif _is_a_url(notification.recipient):
            facts = {
                "run": notification.run,
                "cause": notification.cause,
                "report": notification.report,
            }
            webhook.post(notification.recipient, notification.event, notification.screen, facts)
        else:
            _run_command(notification)
    except Exception as error:
        _report_failure(notification, _reason_without_url(error))
    kill_all()


def _reason_without_url(error: Exception) -> object:
    """Return our own message, the system's message, the HTTP status, or else the error's type.

    Any other text of the error might quote the URL.
    """
    if isinstance(error, Refusal):
        return error
    underlying = getattr(error, "reason", error)  # urllib wraps an OSError in a URLError.
    system_message = getattr(underlying, "strerror", None)
    http_status = getattr(error, "code", 0)
    return system_message or http_status or type(error).__name__


def _give_up(*_: object) -> None:
    """Handle SIGALRM by aborting the delivery."""
    raise Refusal("it took too long")


def _is_a_url(recipient: str) -> bool:
    return recipient.lower().startswith(("http://", "https://"))


def _update_slurm_job(notification: Notification) -> None:
    """Set the job's comment. If hosts are excluded, requeue the job, even if the comment failed."""
    timeout = (
        timings.COMMENT_DELAYS_REQUEUE if notification.excluded else timings.SLURM_COMMAND_TIMEOUT
    )
    try:
        controller.set_comment(notification.slurm_job, notification.comment, timeout)
    finally:
        if notification.excluded:
            controller.requeue_without(notification.slurm_job, notification.excluded)


def _run_command(notification: Notification) -> None:
    """Run a --notify command with the report as its input, and wait for it and its children."""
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

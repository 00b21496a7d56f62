"""The events that the reporter publishes, and how a `Report` is built from one.

An event is something that the user may need to know: a stall, a recovery, a signal, a restart or
the end of an attempt (one start of the ranks). It carries the verdict, which is the diagnosis as
data, and the evidence, which is the state of every rank. reporter.py passes each event to the
"sinks", which write the report files, print to the terminal and send notifications.
"""

from __future__ import annotations

import shlex
import signal
from typing import NamedTuple

from ..base import redact
from ..base.types import Json
from ..config.command import Command
from ..explain import facts, slowness
from ..explain.facts import CommandFacts
from ..model import END, SIGNALLED, Evidence, JobWarning, Verdict
from ..plan import Plan, Request, Run, resume_args
from .advice import AdviceLine, advise
from .files import timestamp
from .summary import summarise
from .text import Report


class Event(NamedTuple):
    """Something that has happened to the job."""

    action: str  # END, RESTART, RECOVERED, SIGNALLED, NOTE, EXPLAIN or WARN; see model/verdict.py
    verdict: Verdict = Verdict()
    evidence: Evidence = Evidence()
    # For a stall, the time until the job is ended, or inf. For a NOTE, the time without progress.
    seconds: float = 0
    next_plan: Plan | None = None  # the plan of the next attempt; None if there is no restart
    excluded: tuple[str, ...] = ()  # If any hosts are listed, the job is requeued without them.
    requeues: bool = False  # The job goes back into the queue, as at its time limit.
    is_our_signal: bool = False  # safelaunch sent the signal, so no SIGKILL is about to follow.
    leads: bool = True  # This supervisor reports for the whole job.
    note: str = ""  # something that safelaunch or the scheduler did, which may have caused this
    # The stall that was reported before a signal or the script's own failure ended the job.
    earlier: Event | None = None
    report: str = ""  # the path of report.txt, once a sink has written it
    # The report that was written. Building it again would take a second for a large job.
    saved_report: Report | None = None

    @property
    def is_final(self) -> bool:
        """Whether the attempt has ended or was asked to stop, as opposed to a warning."""
        return self.action in (END, SIGNALLED)


class Context(NamedTuple):
    """What every event of one attempt has in common."""

    request: Request
    run: Run
    variables: dict[str, str]  # the ranks' environment variables, some of which the report lists
    warnings: list[JobWarning]  # of the whole run so far, including earlier attempts

    def needs_report(self, event: Event) -> bool:
        """Return whether a report would tell the user anything that the job's output does not.

        When a single script simply fails, its own traceback and exit code say it all, as they do
        under `python`.
        """
        verdict = event.verdict
        ranks = event.evidence.ranks
        if has_quit_the_debugger(verdict) or not verdict.cause:
            return False
        if verdict.outcome != "failed" or len(ranks) != 1:
            return True
        (rank,) = ranks
        status = rank.code or 0
        was_killed = status < 0 and -status not in (signal.SIGINT, signal.SIGPIPE)
        request = self.request
        may_involve_safelaunch = (
            request.command.devices_words or request.fault or request.settings.show_ranks
        )
        return bool(
            was_killed or rank.join or may_involve_safelaunch or verdict.hosts or rank.failure.seen
        )

    def report_for(self, event: Event) -> Report:
        """Build the report of an event, with its summary and advice.

        If the job ended during a stall, the report describes the stall and adds how the job ended.
        """
        if event.saved_report:
            return event.saved_report
        described = event.earlier or event
        verdict = described.verdict
        evidence = described.evidence
        advice = self._advice_for(described)
        if event.note:
            advice += (AdviceLine("note", event.note),)
        summary = summarise(verdict, evidence)
        if event.earlier or (verdict.cause and verdict.outcome == "interrupted"):
            summary = f"{summary}; then {_how_the_stall_ended(event)}"
            ending = event.verdict
            verdict = verdict._replace(outcome=ending.outcome, exit_code=ending.exit_code)
        return Report(
            verdict,
            evidence,
            summary,
            advice,
            is_warning=not event.is_final,
            about=self._about_the_run(event),
            pace=slowness.of_job(evidence),
            warnings=tuple(self.warnings),
        )

    def _advice_for(self, event: Event) -> tuple[AdviceLine, ...]:
        command = self.request.command
        command_facts = CommandFacts(
            is_warning=event.action != END,
            devices_flag=" ".join(command.devices_words),
            script=_script_as_typed(command),
        )
        return advise(facts.collect(event.verdict, event.evidence, command_facts))

    def _about_the_run(self, event: Event) -> Json:
        """Return the keys of report.json that identify the run."""
        command = self.request.command
        return {
            "command": redact.words([*command.argv, *resume_args(self.request, self.run)]),
            "python": command.python,
            "job_id": self.request.job_id or None,
            "log_file": None,  # The report writer asks Slurm for this.
            "started": timestamp(self.run.started),
            "ended": timestamp() if event.is_final else None,
        }


def _how_the_stall_ended(event: Event) -> str:
    """Return the end of a summary that begins with a stall, such as `ended by SIGTERM`."""
    ending = event.verdict
    if ending.cause and ending.outcome == "interrupted":
        # Leave the cause out, or this would describe the stall again and not the signal.
        ending = ending._replace(cause=None, detail=None)
    return summarise(ending, event.evidence)


def has_quit_the_debugger(verdict: Verdict) -> bool:
    """Return whether the job has ended because somebody typed `q` in pdb."""
    if verdict.cause != "rank-crashed" or not verdict.subjects:
        return False
    rank = verdict.subjects[0]
    had_no_terminal = bool(rank.failure.seen)  # In that case a report must say what to do.
    return bool(rank.error and rank.error.type == "BdbQuit") and not had_no_terminal


def _script_as_typed(command: Command) -> str:
    """Return the script and its arguments as typed, less any --devices that safelaunch read there.

    The result is for advice that gives a command to copy. Secrets in it are hidden.
    """
    typed = shlex.join(redact.words(command.typed))
    flag = shlex.join(command.devices_words)
    if flag:
        before, _, after = f"{typed} ".rpartition(f" {flag} ")
        typed = f"{before} {after}"
    return typed.strip().replace("\n", " ")

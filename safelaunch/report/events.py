"""What happens to a job, as the sinks are told of it."""

from __future__ import annotations

import shlex
import signal
from typing import NamedTuple

from ..base import redact
from ..config.command import Command
from ..explain import facts, slowness
from ..explain.facts import CommandFacts
from ..model import END, SIGNALLED, Evidence, JobWarning, Verdict
from ..plan import Plan, Request, Run
from .advice import AdviceLine, advise
from .files import timestamp
from .summary import summarise
from .text import Report


class Event(NamedTuple):
    action: str  # as model/verdict.py names them
    verdict: Verdict = Verdict()
    evidence: Evidence = Evidence()
    seconds: float = 0  # until the job is ended, which may be never; for a note, its age
    next_plan: Plan | None = None  # if another attempt follows this one
    excluded: tuple[str, ...] = ()  # if the job is to be requeued, the nodes that it is not to get
    requeues: bool = False  # The job goes back into the queue, as at its time limit.
    is_our_signal: bool = False  # We have sent it, so no SIGKILL is about to follow.
    leads: bool = True  # this supervisor speaks for the whole job
    note: str = ""  # on something of ours, or of the scheduler's, that may have caused this
    earlier: Event | None = None  # the stall in which a signal, or a failure of its own, found it
    report: str = ""  # the path of report.txt, once a sink has written it
    saved_report: Report | None = None  # Wording it again would take a large job a second.

    @property
    def is_final(self) -> bool:
        return self.action in (END, SIGNALLED)


class Context(NamedTuple):
    """What every event of one attempt has in common."""

    request: Request
    run: Run
    variables: dict[str, str]
    warnings: list[JobWarning]  # of the whole run so far

    def is_news(self, event: Event) -> bool:
        """A lone script's own traceback and exit code say it all, as under python."""
        verdict, ranks, request = event.verdict, event.evidence.ranks, self.request
        if has_quit_the_debugger(verdict):
            return False
        if verdict.outcome != "failed" or not verdict.cause or len(ranks) != 1:
            return bool(verdict.cause)
        status = ranks[0].code or 0
        joined = ranks[0].join
        was_killed = status < 0 and -status not in (signal.SIGINT, signal.SIGPIPE)
        is_about_us = request.command.devices_words or request.fault or request.settings.show_ranks
        return bool(was_killed or joined or is_about_us or verdict.hosts or ranks[0].failure.seen)

    def account(self, event: Event) -> Report:
        if event.saved_report:
            return event.saved_report
        shown = event.earlier or event
        command = self.request.command
        verdict = shown.verdict
        evidence = shown.evidence
        given = CommandFacts(
            is_warning=shown.action != END,
            devices_flag=" ".join(command.devices_words),
            script=_script(command),
        )
        advice = advise(facts.collect(verdict, evidence, given))
        advice += (AdviceLine("note", event.note),) if event.note else ()
        summary = summarise(verdict, evidence)
        if event.earlier or (verdict.cause and verdict.outcome == "interrupted"):
            ending = event.verdict
            is_a_signal = ending.cause and ending.outcome == "interrupted"
            last = ending._replace(cause=None, detail=None) if is_a_signal else ending
            summary = f"{summary}; then {summarise(last, event.evidence)}"
            verdict = verdict._replace(outcome=ending.outcome, exit_code=ending.exit_code)
        about = {
            "command": redact.words(command.argv),
            "python": command.python,
            "job_id": self.request.job_id or None,
            "log_file": None,
            "started": timestamp(self.run.started),
            "ended": timestamp() if event.is_final else None,
        }
        return Report(
            verdict,
            evidence,
            summary,
            advice,
            not event.is_final,
            about,
            slowness.of_job(evidence),
            tuple(self.warnings),
        )


def has_quit_the_debugger(verdict: Verdict) -> bool:
    """Return whether the job has ended because somebody typed `q` in pdb."""
    if verdict.cause != "rank-crashed" or not verdict.subjects:
        return False
    rank = verdict.subjects[0]
    had_no_terminal = bool(rank.failure.seen)  # Then the report says what to do.
    return bool(rank.error and rank.error.type == "BdbQuit") and not had_no_terminal


def _script(command: Command) -> str:
    """The user's words, less the --devices that we read after the script."""
    typed = shlex.join(redact.words(command.typed))
    flag = shlex.join(command.devices_words)
    before, _, after = f"{typed} ".rpartition(f" {flag} ") if flag else (typed, "", "")
    return f"{before} {after}".strip().replace("\n", " ")

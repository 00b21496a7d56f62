"""What happens to a job, as the sinks are told of it."""

from __future__ import annotations

import time
from signal import SIGINT, SIGPIPE
from typing import NamedTuple, Protocol

from ..base import redact
from ..explain import pace
from ..model import END, SIGNALLED, Decision, Evidence
from ..plan import Plan, Request, Run
from .advice import advise
from .case import Case
from .summary import summarise
from .text import Account, Facts


class Event(NamedTuple):
    decision: Decision
    evidence: Evidence = Evidence(0, ())
    next_plan: Plan | None = None  # if another attempt follows this one
    excluded: tuple[str, ...] = ()  # if the job is to be requeued, the nodes that it is not to get
    leads: bool = True  # this supervisor speaks for the whole job
    note: str = ""  # on something of ours, or of the scheduler's, that may have caused this
    earlier: Event | None = None  # the stall in which a signal, or a failure of its own, found it
    report: str = ""  # the path of report.txt, once a sink has written it
    saved_account: Account | None = None  # Wording it again would take a large job a second.

    @property
    def is_final(self) -> bool:
        return self.decision.action in (END, SIGNALLED)


class Sink(Protocol):
    async def take(self, event: Event) -> Event:
        """Gives the event for the sinks that follow, with whatever this one has added."""


class Context(NamedTuple):
    """What every event of one attempt has in common."""

    request: Request
    run: Run
    variables: dict[str, str]

    def is_news(self, event: Event) -> bool:
        """A lone script's own traceback and exit code say it all, as under python."""
        verdict, ranks, request = event.decision.verdict, event.evidence.ranks, self.request
        if verdict.outcome != "failed" or not verdict.cause or len(ranks) != 1:
            return bool(verdict.cause)
        status, joined = ranks[0].condition.code or 0, ranks[0].condition.join
        was_killed = status < 0 and -status not in (SIGINT, SIGPIPE)
        is_about_us = request.command.devices_words or request.fault or request.settings.show_ranks
        return bool(was_killed or joined or is_about_us or verdict.hosts or ranks[0].condition.seen)

    def account(self, event: Event) -> Account:
        if event.saved_account:
            return event.saved_account
        shown, ending, command = (
            event.earlier or event,
            event.decision.verdict,
            self.request.command,
        )
        verdict, evidence = shown.decision.verdict, shown.evidence
        is_warning, typed = shown.decision.action != END, tuple(redact.words(command.typed))
        advice = advise(Case(verdict, evidence, typed, command.devices_words, is_warning))
        advice = advice._replace(note=f"{advice.note} {event.note}".strip())
        summary = summarise(verdict, evidence)
        if event.earlier or (verdict.cause and verdict.outcome == "interrupted"):
            last = ending._replace(cause=None, detail=None) if shown is event else ending
            summary = f"{summary}; then {summarise(last, event.evidence)}"
            verdict = verdict._replace(outcome=ending.outcome, exit_code=ending.exit_code)
        ended = time.time() if event.is_final else None
        words = tuple(redact.words(command.argv))
        facts = Facts(words, command.python, self.request.job_id, self.run.started, ended)
        return Account(
            verdict,
            evidence,
            summary,
            advice,
            not event.is_final,
            facts,
            pace.of(evidence.spending),
        )

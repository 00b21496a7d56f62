"""What is said and kept of one job, and when."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Mapping
from signal import SIGINT, SIGPIPE
from typing import TYPE_CHECKING, Any

from ..base import console, words
from ..base.console import printable, say
from ..base.errors import Refusal
from ..judge import stacks
from ..judge.judge import NOTE, WARN, Decision, Judge, out_of_sight
from ..judge.verdict import Verdict
from ..model.evidence import Evidence
from ..plan.request import Request
from ..plan.variables import LEADER

if TYPE_CHECKING:
    from ..run.post import Ending

_RUNS = "safelaunch-runs"


class Reporter:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.variables: Mapping[str, str] = request.environ
        self.stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getppid()}"
        self.run_id = request.common_id or self.stamp
        self._warned = self._told_debug_level = False
        if LEADER in request.environ:
            self.agree_on(request.environ["SAFELAUNCH_RUN_ID"])

    def agree_on(self, run_id: str) -> None:
        if run_id:
            self.run_id = self.stamp = run_id

    @property
    def folder(self) -> str:
        return self.request.settings.run_dir or os.path.join(_RUNS, self.stamp)

    def refuse(self, refusal: Refusal) -> int:
        from .files import write_refusal

        say(str(refusal))
        if self.request.settings.run_dir:
            write_refusal(self.request.settings.run_dir, refusal)
        return refusal.code

    def remark_on(self, evidence: Evidence) -> None:
        if self._told_debug_level:
            return
        joins = (rank.condition.join for rank in evidence.ranks)
        if join := next((join for join in joins if join and join.late_debug), None):
            self._told_debug_level = True
            late = f"the script set TORCH_DISTRIBUTED_DEBUG={join.late_debug} after importing torch"
            if join.debug == join.late_debug:
                say(f"{late}; all ranks use {join.debug}, since those that it started inherit it")
            else:
                fix = f"--env TORCH_DISTRIBUTED_DEBUG={join.late_debug}"
                say(f"{late}, which is too late; all ranks stay at {join.debug}. Use {fix}")

    def interim(self, decision: Decision, evidence: Evidence, judge: Judge) -> None:
        from .text import headline

        verdict = decision.verdict
        if not verdict:
            return say("the job has recovered, and is working again")
        if decision.action == NOTE:
            return say(_note(verdict, evidence, judge))
        keeps = decision.action == WARN and not judge.limits.kill and not out_of_sight(evidence)
        self._warned |= keeps
        foot = _what_next(evidence, judge)
        self._publish(
            headline(verdict, warning=True), verdict, evidence, foot, self.folder if keeps else ""
        )

    def final(self, ending: Ending, attempt: int, leads: bool) -> None:
        verdict, evidence, settings = ending.verdict, ending.evidence, self.request.settings
        if not verdict:
            return
        folder = os.path.join(self.folder, f"attempt-{attempt}") if ending.again else self.folder
        asked = leads and bool(settings.run_dir or settings.log_ranks or attempt or ending.again)
        if self._is_news(verdict, evidence):
            from .text import headline

            ended = len(evidence.live) - len(evidence.having("lost"))
            foot = f"Ended {words.count(ended, 'rank')}." if ended else ""
            return self._publish(
                headline(verdict), verdict, evidence, foot, folder if leads else ""
            )
        if verdict.outcome == "interrupted" and "killed" in verdict.summary:
            say(verdict.summary)
        if asked:
            self._publish(f"{verdict.outcome}: {verdict.summary}", verdict, evidence, None, folder)
        elif self._warned:
            from .files import remove

            remove(self.folder)

    def _is_news(self, verdict: Verdict, evidence: Evidence) -> bool:
        """A lone script's own traceback and exit code say it all, as under python."""
        if verdict.outcome != "failed" or not verdict.cause or len(evidence.ranks) != 1:
            return bool(verdict.cause)
        condition = evidence.ranks[0].condition
        was_killed = (condition.code or 0) < 0 and -(condition.code or 0) not in (SIGINT, SIGPIPE)
        return was_killed or bool(
            condition.join or self.request.command.devices_words or self.request.fault
        )

    def _publish(
        self, head: str, verdict: Verdict, evidence: Evidence, foot: str | None, folder: str
    ) -> None:
        """Write to the folder, if there is one, and print, if there is a foot."""
        from . import advice, files, text

        command = self.request.command
        advised = advice.advise(
            advice.Case(verdict, evidence, command.typed, command.devices_words)
        )
        if folder:
            variables = files.launch_variables(self.variables)
            lines = [*text.full_stacks(evidence), "", *(f"{k}={v}" for k, v in variables.items())]
            whole = text.screen(head, verdict, evidence, advised, "", colour=False)
            whole += "".join(printable(line) + "\n" for line in lines)
            if (
                files.write(folder, files.document(verdict, evidence, advised, variables), whole)
                and foot is not None
            ):
                foot = f"{foot} Full stacks: {os.path.join(folder, 'report.txt')}".strip()
        if foot is not None:
            screen = text.screen(head, verdict, evidence, advised, foot, console.wants_colour(2))
            console.stderr.write(b"\n" + screen.encode())

    def status(self, evidence: Evidence) -> dict[str, Any]:
        from .live import status

        return status(self.run_id, evidence)


def _note(verdict: Verdict, evidence: Evidence, judge: Judge) -> str:
    busy = (rank.condition.stack for rank in evidence.ranks if rank.number in verdict.culprits)
    frame = stacks.users_frame(next(busy, ()))
    place = f" (at {os.path.basename(frame.file)}:{frame.line})" if frame else ""
    ends = "; only --progress-timeout ends that" * (judge.limits.progress == math.inf)
    return f"note: for {words.duration(judge.waited)}, {verdict.summary}{place}{ends}"


def _what_next(evidence: Evidence, judge: Judge) -> str:
    if not judge.limits.kill:
        return "The job is left running (--on-stall warn)."
    if judge.may_end(evidence) and judge.limits.stall < math.inf:
        left = words.duration(judge.limits.stall - judge.quiet)
        return f"Unless it recovers, the job is ended in {left} (--stall-timeout)."
    if out_of_sight(evidence) and not any(
        r.condition.inside == stacks.AGENT for r in evidence.ranks
    ):
        from ..link.invitation import MEND

        return (
            "The job is left running: some ranks' supervisors never linked with this one. To "
            f"mend that, {MEND}."
        )
    hint = "; set --stall-timeout to have it ended" if evidence.launch.probed else " (--no-probe)"
    return f"The job is left running{hint}."

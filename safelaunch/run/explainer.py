"""Explains a decision of run/decider.py, in one guarded step on a copy of the evidence.

Evidence is the state of all the job's ranks at one moment, and the result is a verdict: the cause,
and the ranks to blame. Explaining reads and parses arbitrary source code, and asks a few ranks for
an inspection, the detailed reading that is made only for a report. If any of that fails, the report
says less, and supervision goes on as before.

The coroutines run in the supervisor's main task. They wait for the ranks, for the other supervisors
and for source files, each with a time limit.
"""

from __future__ import annotations

import time
from collections.abc import Coroutine
from functools import partial
from typing import Any

from ..base import timings
from ..base.debug_log import report_internal_error
from ..base.iterables import T
from ..base.types import Json
from ..explain import enrich, inquiries, timeouts
from ..explain.source import Source
from ..judge import outcomes
from ..model import END, DetailRequest, Evidence, Verdict
from ..report import live
from . import source_files
from .cluster import ClusterView
from .decider import Decision, Explanation


async def guarded(step: Coroutine[Any, Any, T], fallback: T) -> T:
    """Await a step that supervision can do without. If it raises, say so and return `fallback`."""
    try:
        return await step
    except Exception as error:
        report_internal_error(error, "the report says less")
        return fallback


class Explainer:
    """Turns decisions into verdicts, for one attempt. None of its public methods raises."""

    def __init__(self, view: ClusterView) -> None:
        self._view = view
        self._loop = view.loop
        self._started_at = time.time()  # Source files that change after this are not quoted.

    async def explain(self, decision: Decision, evidence: Evidence) -> tuple[Verdict, Evidence]:
        """Inspect the ranks. Return the verdict, and the evidence that it rests on."""
        return await guarded(self._explain(decision, evidence), (decision.fallback, evidence))

    async def explain_without_inspection(
        self, explanation: Explanation, evidence: Evidence, fallback: Verdict
    ) -> tuple[Verdict, Evidence]:
        """Return a verdict and its evidence when the ranks have exited, and cannot be asked.

        It is for the report on independent runs of which some have failed. If explaining fails,
        `fallback` is the verdict.
        """

        async def explain() -> tuple[Verdict, Evidence]:
            enriched = await self._with_source(evidence)
            return explanation(enriched), enriched

        return await guarded(explain(), (fallback, evidence))

    async def with_source(self, evidence: Evidence) -> Evidence:
        """Return the evidence with the source text of its frames, or unchanged if that fails."""
        return await guarded(self._with_source(evidence), evidence)

    async def status(
        self, run_id: str, explain_stall: Explanation | None, with_stacks: bool
    ) -> Json:
        """Return the reply to `safelaunch status`. `explain_stall` is None if there is no stall."""

        async def reply() -> Json:
            stuck = inquiries.busy_without_progress(self._view.evidence())
            inquiry = DetailRequest(inspected=stuck, with_threads=with_stacks)
            evidence = await self._with_source(await self._view.describe(inquiry))
            verdict = explain_stall(evidence) if explain_stall else None
            return live.status(run_id, evidence, verdict, with_stacks)

        fallback = {
            "stalled": bool(explain_stall),
            "text": "safelaunch has failed to describe this job.",
        }
        return await guarded(reply(), fallback)

    async def _explain(self, decision: Decision, evidence: Evidence) -> tuple[Verdict, Evidence]:
        """Explain twice: first to choose the ranks to inspect, and then with their details."""
        first_verdict = decision.explain(evidence)
        described = await self._inspect(first_verdict, evidence, is_ending=decision.action == END)
        described = await self._with_source(described)
        if decision.before:
            decision = decision._replace(before=await self._with_source(decision.before))
        verdict = decision.explain(described)
        return verdict, timeouts.where_they_waited(described, verdict)

    async def _inspect(self, verdict: Verdict, evidence: Evidence, is_ending: bool) -> Evidence:
        """Return new evidence, with the details of the ranks that matter to a first verdict."""
        if verdict.outcome == "refused":
            return evidence
        # Each rank records which lines it has run. In a large job, digests of those records are
        # fetched first, so that only one record of each kind need be sent.
        with_digests = evidence
        if len(evidence.ranks) > inquiries.MOST_LINE_RECORDS:
            with_digests = await self._view.describe(DetailRequest(with_digests=True))
        inquiry = inquiries.for_verdict(verdict, evidence, is_ending)
        inquiry = inquiry._replace(with_lines=inquiries.to_compare(verdict, with_digests))
        described = await self._view.describe(inquiry)
        # The ranks may have exited or been replaced meanwhile. Then the older evidence says more.
        is_unchanged = outcomes.failed(described) if verdict.outcome == "failed" else described.live
        return described if is_unchanged else evidence

    async def _with_source(self, evidence: Evidence) -> Evidence:
        """Add source text to the evidence. If the files are slow to read, go on without them."""
        read = partial(source_files.read, enrich.files_needed(evidence), self._started_at)
        texts = await self._loop.within(timings.SCRIPT_IS_READ, read)
        return enrich.with_source(evidence, Source(texts or {}))

"""Explain what the judge has decided, in one guarded step on a copy of the evidence.

Explaining reads and parses arbitrary source code, and asks the ranks for more details. If any of
that fails, the report says less, and supervision goes on as before.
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
    """Run a step that only explains. If it raises, say so and return the fallback."""
    try:
        return await step
    except Exception as error:
        report_internal_error(error, "the report says less")
        return fallback


class Explainer:
    """Turns rulings into verdicts, for one attempt."""

    def __init__(self, view: ClusterView) -> None:
        self._view = view
        self._started_at = time.time()

    async def explain(self, decision: Decision, evidence: Evidence) -> tuple[Verdict, Evidence]:
        """Look closer at the ranks. Return the verdict, and the evidence that it rests on."""
        return await guarded(self._explain(decision, evidence), (decision.fallback, evidence))

    async def explain_as_it_is(
        self, explanation: Explanation, evidence: Evidence, fallback: Verdict
    ) -> tuple[Verdict, Evidence]:
        """Do the same for evidence from the past, when the ranks can no longer be asked."""

        async def explain() -> tuple[Verdict, Evidence]:
            enriched = await self._with_source(evidence)
            return explanation(enriched), enriched

        return await guarded(explain(), (fallback, evidence))

    async def with_source(self, evidence: Evidence) -> Evidence:
        """Return the evidence with the text of its lines."""
        return await guarded(self._with_source(evidence), evidence)

    async def status(self, run_id: str, stall: Explanation | None, with_stacks: bool) -> Json:
        """Return the reply to `safelaunch status`."""

        async def reply() -> Json:
            stuck = inquiries.busy_without_progress(self._view.evidence())
            inquiry = DetailRequest(inspected=stuck, with_threads=with_stacks)
            evidence = await self._with_source(await self._view.describe(inquiry))
            return live.status(run_id, evidence, stall and stall(evidence), with_stacks)

        failed = {"stalled": bool(stall), "text": "safelaunch has failed to describe this job."}
        return await guarded(reply(), failed)

    async def _explain(self, decision: Decision, evidence: Evidence) -> tuple[Verdict, Evidence]:
        first_verdict = decision.explain(evidence)  # It shows which ranks are worth a closer look.
        described = await self._look_closer(first_verdict, evidence, decision.action == END)
        described = await self._with_source(described)
        if decision.before:
            decision = decision._replace(before=await self._with_source(decision.before))
        verdict = decision.explain(described)
        return verdict, timeouts.where_they_waited(described, verdict)

    async def _look_closer(self, verdict: Verdict, evidence: Evidence, ending: bool) -> Evidence:
        if verdict.outcome == "refused":
            return evidence
        digests = evidence
        if len(evidence.ranks) > inquiries.MOST_COMPARED:
            digests = await self._view.describe(DetailRequest(with_digests=True))
        inquiry = inquiries.for_verdict(verdict, evidence, ending)
        inquiry = inquiry._replace(with_lines=inquiries.to_compare(verdict, digests))
        described = await self._view.describe(inquiry)
        # The job may have ended or begun anew meanwhile, and then the older evidence says more.
        is_unchanged = outcomes.failed(described) if verdict.outcome == "failed" else described.live
        return described if is_unchanged else evidence

    async def _with_source(self, evidence: Evidence) -> Evidence:
        read = partial(source_files.read, enrich.files_needed(evidence), self._started_at)
        texts = await self._view.loop.within(timings.SCRIPT_IS_READ, read)
        return enrich.with_source(evidence, Source(texts or {}))

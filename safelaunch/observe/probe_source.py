"""The probes as a source of evidence: where each main thread is, and what it has pending."""

from __future__ import annotations

from collections.abc import Sequence

from ..base import timings
from ..judge import recorder, stacks
from ..model import IDLE, SPINNING, WAITING, Answer, Phase, Sample
from .probes import DEEP_POLL, POLL, RECORDER, Probe, Probes
from .roster import LocalRank
from .script_text import ScriptText


class ProbeSource:
    def __init__(self, probes: Probes, text: ScriptText) -> None:
        self.probes, self.text = probes, text
        self.collectives = 0  # the most that any rank has issued

    async def poll(self, ranks: Sequence[LocalRank], samples: list[Sample], deep: bool) -> None:
        probes = [rank.probe for rank in ranks if rank.probe]
        await self.probes.ask(probes, DEEP_POLL if deep else POLL, timings.PROBE_ANSWERS)
        # Inside another safelaunch's job, a process that waits quietly may have ranks that work.
        is_nested = any(probe.is_safelaunch for probe in self.probes.by_pid.values())
        for at, rank in enumerate(ranks):
            samples[at] = samples[at]._replace(opaque=is_nested)
            if rank.probe:
                samples[at] = await self._sample(rank, rank.probe, samples[at])

    async def _sample(self, rank: LocalRank, probe: Probe, sample: Sample) -> Sample:
        answer, before = probe.answer, probe.sampled
        probe.sampled, probe.is_fresh = answer, answer is not before
        sample = sample._replace(joining=probe.life.phase is Phase.JOINING)
        if answer and probe.is_fresh:
            self.collectives = max(self.collectives, sum(answer.sequences))
            if _has_advanced(answer, before):  # This is the usual case, and the cheapest.
                probe.record_is_current = False
                return sample._replace(stack=answer.stack, advanced=True)
            stack = await self.text.added_to(answer.stack)
            sample = sample._replace(stack=stack, attended=answer.debugger)
        if probe.join:
            calls = probe.record.pending if probe.record and probe.record_is_current else ()
            queued = any(call.queued for call in calls[:1])
            sample = sample._replace(pending=_pending(probe), queued=queued)
        if not rank.activity.needs_helpers:
            return sample
        probe.worker = None
        if stacks.waits_for_loader(sample.stack or ()):
            return sample._replace(workers=await self._ask_workers(probe))
        return sample

    async def _ask_workers(self, probe: Probe) -> tuple[int, ...]:
        """Gives its DataLoader's workers, and notes the one that it seems to wait for."""
        below = self.probes.below(probe.pid)
        await self.probes.ask(below, POLL, timings.PROBE_ANSWERS)
        workers = [p for p in below if p.answer and stacks.is_loader_worker(p.answer.stack)]
        stuck = [p for p in workers if p.answer and not stacks.awaits_an_index(p.answer.stack)]
        probe.worker = next(iter(stuck or [p for p in below if p.owes_an_answer]), None)
        return tuple(worker.pid for worker in workers)

    async def read_recorders(self, ranks: Sequence[LocalRank]) -> None:
        """A dump holds the GIL and may spoil a CUDA graph's capture, so the rank must be still."""
        due = []
        for rank in ranks:
            probe, state = rank.probe, rank.activity.state
            if not probe or not probe.join or probe.join.state != "done":
                continue
            if state not in (WAITING, IDLE, SPINNING):
                probe.record_is_current = False
            is_still = state in (WAITING, IDLE) or (state == SPINNING and _pending(probe) == "gloo")
            if is_still and not probe.record_is_current:
                due.append(probe)
        await self.probes.ask(due, RECORDER, timings.RECORDER_ANSWERS)


def _has_advanced(answer: Answer, before: Answer | None) -> bool:
    if answer.sequences != (before.sequences if before else ()):
        return True
    statuses = answer.status, before and before.status  # A busy probe leaves its status out.
    return None not in statuses and statuses[0] != statuses[1]


def _pending(probe: Probe) -> str:
    status, backends = probe.sampled and probe.sampled.status, {"?"}
    if probe.record_is_current and probe.record:
        backends = {call.backend for call in probe.record.pending}
    elif not probe.record_is_current and status:
        backends = recorder.pending_backends(status)
    return "nccl" if "nccl" in backends else next(iter(backends), "")

"""The probes as a source of evidence: where each main thread is, and what it has pending."""

from __future__ import annotations

from collections.abc import Sequence

from ..base import timings
from ..base.iterables import first
from ..model.torch_calls import awaits_an_index, is_loader_worker, waits_for_loader
from .probes import ASK_PROGRESS, ASK_PROGRESS_AND_SOCKETS, ASK_RECORDER, Probe
from .roster import LocalRank, Roster
from .wait_kinds import FOR_PROCESSES

_MOST_WORKERS = 4  # that are asked for their line while the job trains


async def poll(roster: Roster, ranks: Sequence[LocalRank]) -> None:
    """A rank's workers and drivers are asked only while what they do could matter."""
    probes = roster.probes
    now = probes.loop.now()
    own = {rank.probe: rank for rank in ranks if rank.probe}
    still = {
        p for p, rank in own.items() if now - rank.activity.last_busy_at >= timings.STILL_FOR_WATCH
    }
    await probes.ask(
        {probe: ASK_PROGRESS_AND_SOCKETS if probe in still else ASK_PROGRESS for probe in own}
    )
    questions = {probe: ASK_PROGRESS for probe in probes.by_pid.values() if probe.is_watched}
    for probe, rank in own.items():
        probe.take_sample()
        if probe in still and rank.activity.wait.kind in FOR_PROCESSES:
            questions |= dict.fromkeys(probes.below(probe.pid), ASK_PROGRESS_AND_SOCKETS)
        elif waits_for_loader(probe.stack or ()):
            questions |= dict.fromkeys(probes.below(probe.pid)[-_MOST_WORKERS:], ASK_PROGRESS)
    if still:
        questions |= dict.fromkeys(
            filter(None, map(probes.by_pid.get, roster.above_ranks())), ASK_PROGRESS
        )
    await probes.ask({probe: each for probe, each in questions.items() if probe not in own})
    for probe in own:
        waits = waits_for_loader(probe.stack or ())
        _find_busy_workers(probe, probes.below(probe.pid) if waits else ())


def _find_busy_workers(rank: Probe, below: Sequence[Probe]) -> None:
    """Those of its DataLoader that have a batch to make, or that hold the GIL."""
    silent = [probe for probe in below if probe.owes_an_answer]
    workers = [probe for probe in below if is_loader_worker(probe.answer.stack)]
    busy = [probe for probe in workers if not awaits_an_index(probe.answer.stack)]
    rank.worker = first(busy or silent)
    rank.workers = [probe.pid for probe in (*workers, *silent) if probe.channel.open]


async def read_recorders(roster: Roster, ranks: Sequence[LocalRank]) -> None:
    """A dump holds the GIL for a while, so the rank must stand in one place."""
    due = []
    now = roster.loop.now()
    for rank in ranks:
        probe = rank.probe
        activity = rank.activity
        if not probe or not probe.join or now < probe.record_holds_until:
            continue
        # On NCCL, only its record tells a rank that waits from one that computes.
        works = activity.signs.computes and not (activity.inside or probe.uses_nccl)
        stood_for = now - activity.at_this_line_since
        # The work on its GPU may be a neighbour's, so that only delays the dump.
        delay = timings.STILL_FOR_DUMP_BESIDE_WORK if rank.gpu_works else timings.STILL_FOR_DUMP
        if stood_for >= delay and not works:
            due.append(probe)
            # Calls may finish, and other threads may issue more, while the main one stands.
            probe.record_holds_until = now + min(stood_for / 2, timings.LONGEST_BETWEEN_DUMPS)
    await roster.probes.ask(dict.fromkeys(due, ASK_RECORDER), timings.RECORDER_ANSWERS)

"""The probes as a source of evidence: where each main thread is, and which calls are pending.

A probe is safelaunch's code inside one of the job's Python processes. This module decides which
probes are asked what at each sample, and probes.py does the asking and stores the answers. Every
answer holds the process's GIL for a moment, so the costly questions go only to ranks that are idle.

The roster lists which of this supervisor's processes are ranks.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..base import timings
from ..base.iterables import first
from ..model.torch_calls import awaits_an_index, is_loader_worker, waits_for_loader
from .probes import ASK_PROGRESS, ASK_PROGRESS_AND_SOCKETS, ASK_RECORDER, Probe
from .roster import LocalRank, Roster
from .wait_kinds import FOR_PROCESSES

_MOST_WORKERS = 4  # DataLoader workers of one rank that are asked for their stack while it trains


async def poll(roster: Roster, ranks: Sequence[LocalRank]) -> None:
    """Ask the ranks' probes for this sample's answer, and then any other probes that matter."""
    probes = roster.probes
    now = roster.loop.now()
    rank_by_probe = {rank.probe: rank for rank in ranks if rank.probe}
    idle = {
        probe
        for probe, rank in rank_by_probe.items()
        if now - rank.activity.last_busy_at >= timings.IDLE_BEFORE_COUNTING_BYTES
    }
    questions = {
        probe: ASK_PROGRESS_AND_SOCKETS if probe in idle else ASK_PROGRESS
        for probe in rank_by_probe
    }
    await probes.ask(questions)
    for probe in rank_by_probe:
        probe.take_sample()

    await probes.ask(_questions_for_other_processes(roster, rank_by_probe, idle))
    for probe in rank_by_probe:
        below = probes.below(probe.pid) if waits_for_loader(probe.stack or ()) else []
        _note_loader_workers(probe, below)


def _questions_for_other_processes(
    roster: Roster, rank_by_probe: dict[Probe, LocalRank], idle: set[Probe]
) -> dict[Probe, bytes]:
    """Return what to ask the processes below and above the ranks. `idle` has the idle ranks.

    They are asked only while what they do could matter: the children of a rank that waits for them,
    and the processes above the ranks if any rank is idle.
    """
    probes = roster.probes
    # A plain question makes a probe stop counting the bytes on its sockets.
    questions = {probe: ASK_PROGRESS for probe in probes.by_pid.values() if probe.counts_sockets}
    for probe, rank in rank_by_probe.items():
        if probe in idle and rank.activity.wait.kind in FOR_PROCESSES:
            for child in probes.below(probe.pid):
                questions[child] = ASK_PROGRESS_AND_SOCKETS
        elif waits_for_loader(probe.stack or ()):
            for child in probes.below(probe.pid)[-_MOST_WORKERS:]:
                questions[child] = ASK_PROGRESS
    if idle:
        for pid in roster.above_ranks():
            if pid in probes.by_pid:
                questions[probes.by_pid[pid]] = ASK_PROGRESS
    return {probe: question for probe, question in questions.items() if probe not in rank_by_probe}


def _note_loader_workers(rank_probe: Probe, below: Sequence[Probe]) -> None:
    """Record which of the processes below a rank are DataLoader workers, and one that is busy.

    A worker is busy if it has a batch to make. A process whose probe does not answer may be a
    worker that holds the GIL, so it is counted too.
    """
    silent = [probe for probe in below if probe.has_open_question]
    workers = [probe for probe in below if is_loader_worker(probe.answer.stack)]
    busy = [probe for probe in workers if not awaits_an_index(probe.answer.stack)]
    rank_probe.busy_worker = first(busy or silent)
    rank_probe.worker_pids = [probe.pid for probe in (*workers, *silent) if probe.is_connected]


async def read_recorders(roster: Roster, ranks: Sequence[LocalRank]) -> None:
    """Ask each rank that has stayed at one line for its pending calls, from its Flight Recorder.

    The Flight Recorder is torch's buffer of recent collectives. Dumping it holds the GIL for a
    while, so a rank that is moving is not asked.
    """
    due = []
    now = roster.loop.now()
    for rank in ranks:
        probe = rank.probe
        activity = rank.activity
        if not probe or not probe.join or now < probe.next_dump_at:
            continue
        # On NCCL a waiting rank uses the CPU too, so only its pending calls tell it from one that
        # computes.
        surely_computes = activity.signs.computes and not (activity.inside or probe.uses_nccl)
        seconds_at_line = now - activity.at_this_line_since
        # The work on its GPU may be another job's, so that only delays the dump.
        delay = timings.STILL_FOR_DUMP_BESIDE_WORK if rank.gpu_works else timings.STILL_FOR_DUMP
        if seconds_at_line >= delay and not surely_computes:
            due.append(probe)
            # Dump again at growing intervals. Calls may finish, and other threads may issue more,
            # while the main thread does not move.
            probe.next_dump_at = now + min(seconds_at_line / 2, timings.LONGEST_BETWEEN_DUMPS)
    await roster.probes.ask(dict.fromkeys(due, ASK_RECORDER), timings.RECORDER_ANSWERS)

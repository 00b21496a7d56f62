"""Who holds a job back: the ranks that hardly wait while their peers do. It never ends a job."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from math import comb

from ..base import timings
from ..model import Evidence, Frame, GpuLoad, Pace, Period, ProfileSummary, Shares

_LEAST_COST, _STILL_COSTS = 0.25, 0.1  # shares of the job's time
_CHANCE = 0.015  # that the samples of an even job single out some rank
_LEAST_MEMORY_GAP = 0.1
_CHECKS = 10
_CHECKS_THAT_AGREE = 7


def of_job(evidence: Evidence) -> Pace:
    """Return the job's pace, with its optimizer steps if it has made any."""
    pace = of(evidence.profiles)
    if pace.held_by == "loader":
        without_workers = {each.number for each in evidence.profiles if each.has_no_workers}
        pace = pace._replace(has_no_workers=without_workers >= set(pace.ranks))
    stepping = sorted((rank.step, rank.steps_per_second) for rank in evidence.ranks if rank.step)
    if not stepping:
        return pace
    step, steps_per_second = stepping[len(stepping) // 2]
    return pace._replace(step=step, steps_per_second=steps_per_second)


def of(every: Sequence[ProfileSummary]) -> Pace:
    """By the last half minute. A longer time shows a smaller cost, if that still goes on."""
    if not every:
        return Pace()
    recent = _Periods(every, is_long=False)
    long = _Periods(every, is_long=True)
    if not recent.holders() and set(long.holders()) & set(recent.costing(_STILL_COSTS)):
        return long.pace()
    return recent.pace()


def in_the_long_run(every: Sequence[ProfileSummary]) -> Pace:
    return _Periods(every, is_long=True).pace()


class _Periods:
    """One period, of every rank."""

    def __init__(self, every: Sequence[ProfileSummary], is_long: bool) -> None:
        self.every = every = sorted(every, key=lambda each: each.number)
        self.periods = {each.number: each.long if is_long else each.recent for each in every}
        self.on_gpus = any(each.uses_nccl for each in every)
        loads = [period.gpu for period in self.periods.values() if period.gpu]
        # On NCCL the host runs ahead, so only the GPUs show who waits.
        self.is_seen = not self.on_gpus or len(loads) == len(every)
        extremes = _extremes(loads) if self.on_gpus and self.is_seen else None
        self.shares = {n: _shares(n, period, extremes) for n, period in self.periods.items()}
        self.usual = sorted(self.shares.values(), key=lambda each: each.peers)[len(every) // 2]

    def cost(self, number: int) -> float:
        return self.usual.peers - self.shares[number].peers

    def costing(self, share: float) -> list[int]:
        """To save a checkpoint is a rank's duty, and a pipeline's stages wait by design."""
        if not self.is_seen or any(each.is_a_stage for each in self.every):
            return []
        saving = {n: p.counts.saving / sum(p.counts) for n, p in self.periods.items()}
        extra = {n: max(0, saving[n] - saving[self.usual.number]) for n in saving}
        return [number for number in self.periods if self.cost(number) - extra[number] >= share]

    def holders(self) -> list[int]:
        usual = self.periods[self.usual.number].counts
        most = _CHANCE / len(self.every)

        def is_no_chance(number: int) -> bool:
            own = self.periods[number].counts
            return _chance(own.peers, sum(own), usual.peers, sum(usual)) <= most

        costly = self.costing(_LEAST_COST)
        return costly if self.on_gpus or any(map(is_no_chance, costly)) else []

    def pace(self) -> Pace:
        rates = sorted(each.collectives_per_second for each in self.every)
        seconds = min(period.seconds for period in self.periods.values())
        pace = Pace(rates[len(rates) // 2], tuple(self.shares.values()), seconds)
        if not (holders := self.holders()):
            return self._if_all_starve(pace)
        worst = max(holders, key=self.cost)
        holders = [number for number in holders if self.cost(number) > self.cost(worst) * 0.7]
        held_by = self._held_by(worst)
        usual = self.periods[self.usual.number]
        where = None if held_by == "gpu" else self._line(worst, held_by == "loader", usual)
        return pace._replace(
            held_by=held_by, ranks=tuple(holders), where=where, cost=self.cost(worst)
        )

    def _if_all_starve(self, pace: Pace) -> Pace:
        """No rank stands out when each waits for its own DataLoader."""
        cost = min(each.loader for each in pace.shares)
        # In a job's first seconds, every loader is slow, since it starts its workers.
        if cost < _LEAST_COST or pace.seconds < timings.RECENT_PACE / 2:
            return pace
        where = self._line(self.usual.number, loads=True, usual=Period())
        return pace._replace(held_by="loader", ranks=tuple(self.periods), where=where, cost=cost)

    def _held_by(self, number: int) -> str:
        gpu = self.periods[number].gpu
        if self.shares[number].loader - self.usual.loader >= self.cost(number) / 2:
            return "loader"
        return "gpu" if self.on_gpus and gpu and gpu.throttled > 0.5 and gpu.busy > 0.75 else "rank"

    def _line(self, number: int, loads: bool, usual: Period) -> Frame | None:
        """The one at which it spends the most time beyond what its peers do."""
        own = self.periods[number]
        theirs = {line[:2]: count / sum(usual.counts) for line, count, _ in usual.lines}
        lines = [(line, count) for line, count, is_loaders in own.lines if is_loaders == loads]
        excess = {line: count / sum(own.counts) - theirs.get(line[:2], 0) for line, count in lines}
        return max(excess, key=excess.__getitem__, default=None)


def _extremes(loads: Sequence[GpuLoad]) -> GpuLoad:
    """Those of a GPU that never waits for its peers. Only a throttled one's clock counts."""
    clocks = (each.megahertz for each in loads if each.throttled > 0.5 and each.megahertz)
    least_busy = min(e.busy for e in loads)
    most_memory = max(e.memory for e in loads)
    return GpuLoad(least_busy, most_memory, 0, min(clocks, default=0))


def _shares(number: int, period: Period, extremes: GpuLoad | None) -> Shares:
    counts = period.counts
    gpu = period.gpu
    loader = counts.loader / sum(counts)
    peers = counts.peers / sum(counts)
    if extremes and gpu:
        # A GPU that waits in a collective is busy, and touches no memory.
        signs = [gpu.busy - extremes.busy]
        if extremes.memory - gpu.memory >= _LEAST_MEMORY_GAP:
            signs.append(1 - gpu.memory / extremes.memory)
        if gpu.megahertz > extremes.megahertz > 0:
            signs.append(1 - extremes.megahertz / gpu.megahertz)
        peers = min(max(signs), 1 - loader)
    return Shares(number, max(0, 1 - loader - peers), loader, peers)


@lru_cache(maxsize=256)
def _chance(own: int, of_own: int, usual: int, of_usual: int) -> float:
    """That a rank is seen waiting so seldom, if it waits as much as the other: Fisher's test."""
    waits = own + usual
    ways = sum(comb(of_own, few) * comb(of_usual, waits - few) for few in range(own + 1))
    return ways / comb(of_own + of_usual, waits)


class SlownessMonitor:
    """It is asked once a minute. One long pause can cost as much as a rank that is always slow."""

    def __init__(self) -> None:
        self._suspects: deque[set[int]] = deque(maxlen=_CHECKS)
        self._has_spoken = False

    def is_due(self, every: Sequence[ProfileSummary]) -> bool:
        """Once, when the same ranks have cost the job a quarter of its time for ten minutes."""
        if self._has_spoken or len(every) < 2:
            return False
        recent = _Periods(every, is_long=False)
        self._suspects.append({*recent.costing(_STILL_COSTS), *recent.pace().ranks})
        if min(each.long.seconds for each in every) < timings.LONG_PACE:
            return False
        pace = in_the_long_run(every)
        agreeing = sum(not suspects.isdisjoint(pace.ranks) for suspects in self._suspects)
        self._has_spoken = agreeing >= _CHECKS_THAT_AGREE
        return self._has_spoken

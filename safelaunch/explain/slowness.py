"""Find the ranks that slow a running job down. This only informs the user, and never ends a job.

In synchronous training every rank waits for the slowest, so a straggler is a rank that hardly waits
while the others do. Each rank's profile counts the samples in which it was computing, waiting for
its DataLoader, waiting for other ranks ("peers"), or saving.

A rank's cost is the share of time that the median rank spends waiting for peers, minus its own
share. If most ranks wait 40% of the time and rank 3 waits 5%, rank 3 costs the job 35% of its time.
The result is a `Pace`, which `safelaunch status` and the reports show.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from math import comb

from ..base import timings
from ..model import Evidence, Frame, GpuLoad, Pace, Period, ProfileSummary, Shares

_LEAST_COST = 0.25  # the share of the job's time that a rank must cost to be named
_LEAST_ONGOING_COST = 0.1  # the recent cost that shows that a long-term straggler is still slow
_NEAR_THE_WORST = 0.7  # Ranks that cost more than this share of the worst cost are named with it.
_SIGNIFICANCE = 0.015  # the accepted chance that sampling noise singles out a rank of an even job
_LEAST_MEMORY_GAP = 0.1  # Smaller differences in the GPUs' memory activity are ignored.
_OFTEN_THROTTLED = 0.5  # the share of its readings above which a GPU counts as throttled
_MOSTLY_BUSY = 0.75  # the utilization above which a throttled GPU is the bottleneck
# SlownessMonitor reports only if most of its latest checks have suspected the same ranks.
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


def of(profiles: Sequence[ProfileSummary]) -> Pace:
    """Return the pace that the ranks' profiles show, normally over the last half minute.

    The long period has more samples, and so can show a straggler that the recent one cannot. It is
    used in that case, provided that the rank is still somewhat slow.
    """
    if not profiles:
        return Pace()
    recent = _Comparison(profiles, is_long=False)
    long = _Comparison(profiles, is_long=True)
    if recent.stragglers():
        return recent.pace()
    still_slow = set(long.stragglers()) & set(recent.costing(_LEAST_ONGOING_COST))
    return long.pace() if still_slow else recent.pace()


def in_the_long_run(profiles: Sequence[ProfileSummary]) -> Pace:
    """Return the pace over the long period, which is about ten minutes."""
    return _Comparison(profiles, is_long=True).pace()


class _Comparison:
    """Compares how all the ranks spent one period, either the recent or the long one."""

    def __init__(self, profiles: Sequence[ProfileSummary], is_long: bool) -> None:
        self.profiles = sorted(profiles, key=lambda each: each.number)
        self.periods = {p.number: p.long if is_long else p.recent for p in self.profiles}
        self.on_gpus = any(each.uses_nccl for each in profiles)
        loads = [period.gpu for period in self.periods.values() if period.gpu]
        # On NCCL the Python code runs ahead of the GPU, so only GPU readings show who waits.
        self.can_see_waits = not self.on_gpus or len(loads) == len(profiles)
        baseline = _never_waiting_load(loads) if self.on_gpus and self.can_see_waits else None
        self.shares = {n: _shares(n, period, baseline) for n, period in self.periods.items()}
        by_waiting = sorted(self.shares.values(), key=lambda each: each.peers)
        self.median = by_waiting[len(profiles) // 2]

    def cost(self, number: int) -> float:
        """Return the share of the job's time that is lost in waiting for this rank."""
        return self.median.peers - self.shares[number].peers

    def costing(self, share: float) -> list[int]:
        """Return the ranks that cost at least this share of the job's time.

        Time spent saving checkpoints does not count, since some rank has to do that. No rank of a
        pipeline is returned, because its stages wait by design.
        """
        if not self.can_see_waits or any(each.is_a_stage for each in self.profiles):
            return []
        saving = {n: p.counts.saving / sum(p.counts) for n, p in self.periods.items()}
        extra_saving = {n: max(0, saving[n] - saving[self.median.number]) for n in saving}
        return [n for n in self.periods if self.cost(n) - extra_saving[n] >= share]

    def stragglers(self) -> list[int]:
        """Return the ranks that cost enough to be named, unless that may be sampling noise."""
        median = self.periods[self.median.number].counts
        threshold = _SIGNIFICANCE / len(self.profiles)  # Each rank is a chance of a false alarm.

        def is_significant(number: int) -> bool:
            own = self.periods[number].counts
            return _p_value(own.peers, sum(own), median.peers, sum(median)) <= threshold

        costly = self.costing(_LEAST_COST)
        return costly if self.on_gpus or any(map(is_significant, costly)) else []

    def pace(self) -> Pace:
        """Return the pace over this period, with what holds the job back if anything does."""
        rates = sorted(each.collectives_per_second for each in self.profiles)
        seconds = min(period.seconds for period in self.periods.values())
        pace = Pace(rates[len(rates) // 2], tuple(self.shares.values()), seconds)
        stragglers = self.stragglers()
        if not stragglers:
            return self._with_slow_loaders(pace)
        worst = max(stragglers, key=self.cost)
        cost = self.cost(worst)
        named = tuple(number for number in stragglers if self.cost(number) > cost * _NEAR_THE_WORST)
        held_by = self._bottleneck(worst)
        where = None
        if held_by != "gpu":
            median = self.periods[self.median.number]
            where = self._slowest_line(worst, in_loader=held_by == "loader", compared_to=median)
        return pace._replace(held_by=held_by, ranks=named, where=where, cost=cost)

    def _with_slow_loaders(self, pace: Pace) -> Pace:
        """Return the pace with the DataLoaders blamed, if every rank waits long for its own.

        No single rank stands out in that case.
        """
        cost = min(each.loader for each in pace.shares)
        # In a job's first seconds, every loader is slow, since it starts its workers.
        if cost < _LEAST_COST or pace.seconds < timings.RECENT_PACE / 2:
            return pace
        where = self._slowest_line(self.median.number, in_loader=True, compared_to=Period())
        return pace._replace(held_by="loader", ranks=tuple(self.periods), where=where, cost=cost)

    def _bottleneck(self, number: int) -> str:
        """Return what makes a straggler slow: its "loader", a throttled "gpu", or else "rank"."""
        if self.shares[number].loader - self.median.loader >= self.cost(number) / 2:
            return "loader"
        gpu = self.periods[number].gpu
        if self.on_gpus and gpu and gpu.throttled > _OFTEN_THROTTLED and gpu.busy > _MOSTLY_BUSY:
            return "gpu"
        return "rank"

    def _slowest_line(self, number: int, in_loader: bool, compared_to: Period) -> Frame | None:
        """Return the line at which a rank spends the most time beyond that in `compared_to`.

        `in_loader` chooses between the lines that load data and all the others.
        """
        usual_shares = {
            (frame.file, frame.line): samples / sum(compared_to.counts)
            for frame, samples, _ in compared_to.lines
        }
        own = self.periods[number]
        excess = {
            frame: samples / sum(own.counts) - usual_shares.get((frame.file, frame.line), 0)
            for frame, samples, loads_data in own.lines
            if loads_data == in_loader
        }
        return max(excess, key=lambda frame: excess[frame], default=None)


def _never_waiting_load(loads: Sequence[GpuLoad]) -> GpuLoad:
    """Estimate the readings of a GPU that never waits for its peers, from the job's extremes.

    It has the lowest utilization, the most memory activity and the slowest clock. Only the clocks
    of throttled GPUs count, and the clock is 0 if none is throttled.
    """
    clocks = (e.megahertz for e in loads if e.throttled > _OFTEN_THROTTLED and e.megahertz)
    return GpuLoad(
        busy=min(each.busy for each in loads),
        memory=max(each.memory for each in loads),
        throttled=0,
        megahertz=min(clocks, default=0),
    )


def _shares(number: int, period: Period, baseline: GpuLoad | None) -> Shares:
    """Split a rank's time into its own work, waiting for its loader, and waiting for its peers.

    On NCCL, the wait for peers is estimated from how its GPU differs from `baseline`.
    """
    counts = period.counts
    gpu = period.gpu
    loader = counts.loader / sum(counts)
    peers = counts.peers / sum(counts)
    if baseline and gpu:
        # A GPU that waits in a collective is busy, but touches no memory. A GPU with a faster clock
        # than a throttled one finishes sooner, and waits for the difference.
        estimates = [gpu.busy - baseline.busy]
        if baseline.memory - gpu.memory >= _LEAST_MEMORY_GAP:
            estimates.append(1 - gpu.memory / baseline.memory)
        if baseline.megahertz > 0 and gpu.megahertz > baseline.megahertz:
            estimates.append(1 - baseline.megahertz / gpu.megahertz)
        peers = min(max(estimates), 1 - loader)
    return Shares(number, own=max(0, 1 - loader - peers), loader=loader, peers=peers)


@lru_cache(maxsize=256)
def _p_value(own_waits: int, own_samples: int, other_waits: int, other_samples: int) -> float:
    """Return the probability of seeing a rank wait so seldom, if it waits as much as the other.

    This is Fisher's exact test, one-sided.
    """
    waits = own_waits + other_waits
    ways = sum(comb(own_samples, k) * comb(other_samples, waits - k) for k in range(own_waits + 1))
    return ways / comb(own_samples + other_samples, waits)


class SlownessMonitor:
    """Decides when to tell the user about a lasting straggler. run/leader.py asks once a minute.

    One long pause can cost as much on average as a rank that is always slow. To tell them apart,
    the monitor remembers which ranks were slow at each of its latest checks.
    """

    def __init__(self) -> None:
        self._suspects: deque[set[int]] = deque(maxlen=_CHECKS)
        self._has_reported = False

    def is_due(self, profiles: Sequence[ProfileSummary]) -> bool:
        """Record one check, and return whether to report now. That happens at most once.

        It is due when the same ranks have cost the job a quarter of its time for ten minutes.
        """
        if self._has_reported or len(profiles) < 2:
            return False
        recent = _Comparison(profiles, is_long=False)
        self._suspects.append({*recent.costing(_LEAST_ONGOING_COST), *recent.pace().ranks})
        if min(each.long.seconds for each in profiles) < timings.LONG_PACE:
            return False
        pace = in_the_long_run(profiles)
        agreeing = [suspects for suspects in self._suspects if suspects.intersection(pace.ranks)]
        self._has_reported = len(agreeing) >= _CHECKS_THAT_AGREE
        return self._has_reported

"""Describe a job's pace: how fast it advances, and which ranks slow it down."""

from __future__ import annotations

from collections.abc import Sequence

from ..base import timings, words
from ..base.iterables import grouped
from ..base.words import duration
from ..model import Pace, Shares
from ..model.stacks import name_of

_MOST_ROWS = 8  # With more ranks than this, the table averages the slow ones and the rest.


def holder(pace: Pace) -> str:
    """Return a sentence on the ranks, DataLoaders or GPUs that slow the job, or "" if none do.

    It explains a slow job in `safelaunch status`, in reports, and in a note while the job runs.
    """
    # `held_by` is "rank" (a rank's own code), "loader" or "gpu", or None if nothing stands out.
    if not pace.held_by:
        return ""
    who = words.ranks(pace.ranks)
    is_one = len(pace.ranks) == 1
    if pace.held_by != "rank":
        part = "DataLoader" if pace.held_by == "loader" else "throttled GPU"
        who = f"the {part}{'' if is_one else 's'} of {who}"
    where = f", mostly at {name_of(pace.where)}" if pace.where else ""
    holds_back = "holds the job back, and costs" if is_one else "hold the job back, and cost"
    hint = " With num_workers=0, no batch is loaded ahead." if pace.has_no_workers else ""
    return f"{who} {holds_back} it {pace.cost:.0%} of its time{where}.{hint}"


def rate(pace: Pace) -> str:
    """Return the step and the steps a second, or else the collectives a second, or nothing."""
    if pace.step and pace.steps_per_second:
        return f"step {pace.step}, {pace.steps_per_second:.2f} steps a second"
    if pace.step:
        return f"step {pace.step}"
    return f"{pace.collectives_per_second:.2f} collectives a second" if pace.seconds else ""


def table(pace: Pace) -> list[str]:
    """Return a line with the job's rate, and a table of how the ranks spend their time."""
    rate_line = [f"pace: {rate(pace)}"] if rate(pace) else []
    if pace.seconds < timings.SHORTEST_PACE:  # Shares of a few samples would mean nothing.
        return rate_line
    rows = [[each] for each in pace.shares]
    if len(rows) > _MOST_ROWS:
        slow_ranks = set(pace.ranks)
        rows = list(grouped(pace.shares, lambda each: each.number in slow_ranks).values())
    period = f"in the last {duration(pace.seconds)}"
    return [
        *rate_line,
        f"  {period:24}own work   DataLoader   waiting for peers",
        *map(_row, rows),
    ]


def _row(group: Sequence[Shares]) -> str:
    """Return a row of the table, with the average shares of a group of ranks."""
    who = words.ranks(shares.number for shares in group)
    own = sum(shares.own for shares in group) / len(group)
    loader = sum(shares.loader for shares in group) / len(group)
    peers = sum(shares.peers for shares in group) / len(group)
    return f"  {who:24}{own:8.0%}{loader:13.0%}{peers:20.0%}"

"""A job's pace, in words."""

from __future__ import annotations

from collections.abc import Sequence

from ..base import timings, words
from ..base.iterables import grouped
from ..base.words import duration
from ..model import Pace, Shares
from ..model.stacks import name_of

_MOST_ROWS = 8


def holder(pace: Pace) -> str:
    """Empty if nobody holds the job back."""
    if not pace.held_by:
        return ""
    who = words.ranks(pace.ranks)
    is_one = len(pace.ranks) == 1
    if pace.held_by != "rank":
        part = "DataLoader" if pace.held_by == "loader" else "throttled GPU"
        who = f"the {part}{'' if is_one else 's'} of {who}"
    where = f", mostly at {name_of(pace.where)}" if pace.where else ""
    does = "holds the job back, and costs" if is_one else "hold the job back, and cost"
    hint = " With num_workers=0, no batch is loaded ahead." if pace.has_no_workers else ""
    return f"{who} {does} it {pace.cost:.0%} of its time{where}.{hint}"


def rate(pace: Pace) -> str:
    """Return the step and the steps a second, or else the collectives a second, or nothing."""
    if pace.step and pace.steps_per_second:
        return f"step {pace.step}, {pace.steps_per_second:.2f} steps a second"
    if pace.step:
        return f"step {pace.step}"
    return f"{pace.collectives_per_second:.2f} collectives a second" if pace.seconds else ""


def table(pace: Pace) -> list[str]:
    heading = [f"pace: {rate(pace)}"] if rate(pace) else []
    if pace.seconds < timings.SHORTEST_PACE:  # Shares of a few samples would mean nothing.
        return heading
    rows = [[each] for each in pace.shares]
    if len(rows) > _MOST_ROWS:
        holders = set(pace.ranks)
        rows = list(grouped(pace.shares, lambda each: each.number in holders).values())
    head = f"in the last {duration(pace.seconds)}"
    return [
        *heading,
        f"  {head:24}own work   DataLoader   waiting for peers",
        *map(_row, rows),
    ]


def _row(alike: Sequence[Shares]) -> str:
    _, own, loader, peers = (sum(column) / len(alike) for column in zip(*alike))
    return f"  {words.ranks(each.number for each in alike):24}{own:8.0%}{loader:13.0%}{peers:20.0%}"

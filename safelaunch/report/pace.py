"""A job's pace, in words."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ..base import words
from ..model import Pace, Shares

_MOST_ROWS = 8


def holder(pace: Pace) -> str:
    """Empty if nobody holds the job back."""
    if not pace.held_by:
        return ""
    who, is_one = words.ranks(pace.ranks), len(pace.ranks) == 1
    if pace.held_by != "rank":
        part = "DataLoader" if pace.held_by == "loader" else "throttled GPU"
        who = f"the {part}{'' if is_one else 's'} of {who}"
    text = f"{who} {'holds' if is_one else 'hold'} the job back, and "
    text += f"{'costs' if is_one else 'cost'} it {pace.cost:.0%} of its time"
    if line := pace.where:
        return f"{text}, mostly at {os.path.basename(line.file)}:{line.line} in {line.function}."
    return f"{text}."


def table(pace: Pace) -> list[str]:
    if not pace.shares:
        return []
    rows = [[each] for each in pace.shares]
    if len(rows) > _MOST_ROWS:
        holders = set(pace.ranks)
        rows = [[s for s in pace.shares if (s.number in holders) is it] for it in (True, False)]
    head = f"in the last {words.duration(pace.seconds)}"
    return [
        f"pace: {pace.collectives_per_second:.2f} collectives a second",
        f"  {head:24}own work   DataLoader   waiting for peers",
        *map(_row, filter(None, rows)),
    ]


def _row(alike: Sequence[Shares]) -> str:
    _, own, loader, peers = (sum(column) / len(alike) for column in zip(*alike))
    return f"  {words.ranks(each.number for each in alike):24}{own:8.0%}{loader:13.0%}{peers:20.0%}"

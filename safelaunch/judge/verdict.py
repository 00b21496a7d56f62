"""What the judge concludes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..base.errors import STALLED
from ..model.evidence import Frame, Rank, Stack
from .stacks import users_frame


class Verdict(NamedTuple):
    cause: str | None
    summary: str
    culprits: tuple[int, ...] = ()
    where: Frame | None = None
    outcome: str = "stalled"
    exit_code: int = STALLED
    proven: bool = False


def blame(cause: str, summary: str, culprits: Sequence[Rank], *stacks: Stack) -> Verdict:
    """`where` is the user's line in the first of `stacks` that has one."""
    where = next(filter(None, map(users_frame, stacks)), None)
    return Verdict(cause, summary, tuple(sorted({rank.number for rank in culprits})), where)


def numbers(ranks: Sequence[Rank]) -> list[int]:
    return [rank.number for rank in ranks]


def exit_code(status: int) -> int:
    return status if status >= 0 else 128 - status

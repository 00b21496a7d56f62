"""What every rule needs in order to state its verdict."""

from typing import Any

from ..base.iterables import first
from ..model import Ranks, Stack, Verdict, numbers
from .stacks import users_frame


def blameless(cause: str, subjects: Ranks, *stacks: Stack, **fields: Any) -> Verdict:
    """It points at the user's line in the first of `stacks` that has one; else the first rank's."""
    own = (stack for rank in subjects[:1] for stack in (rank.condition.issued_at, rank.stack))
    where = first(map(users_frame, (*stacks, *own)))
    return Verdict(cause, subjects=tuple(subjects), where=where, **fields)


def blame(cause: str, culprits: Ranks, *stacks: Stack, **fields: Any) -> Verdict:
    return blameless(cause, culprits, *stacks, culprits=numbers(culprits), **fields)

"""What every rule needs in order to state its verdict."""

from collections.abc import Sequence

from ..model import Rank, Stack, Verdict, numbers
from .stacks import users_frame


def blameless(cause: str, subjects: Sequence[Rank], *stacks: Stack) -> Verdict:
    """The verdict points at the user's line in the first of `stacks` that has one."""
    where = next(filter(None, map(users_frame, stacks)), None)
    return Verdict(cause, subjects=tuple(subjects), where=where)


def blame(cause: str, culprits: Sequence[Rank], *stacks: Stack) -> Verdict:
    return blameless(cause, culprits, *stacks)._replace(culprits=numbers(culprits))

"""What every rule needs in order to state its verdict."""

import signal
from collections.abc import Sequence
from typing import Any

from ..base.iterables import first
from ..model import Rank, Stack, Verdict, numbers
from ..model.stacks import innermost_user_frame


def blameless(cause: str, subjects: Sequence[Rank], *stacks: Stack, **fields: Any) -> Verdict:
    """It points at the user's line in the first of `stacks` that has one; else the first rank's."""
    own = (stack for rank in subjects[:1] for stack in (rank.details.issued_at, rank.stack))
    where = first(map(innermost_user_frame, (*stacks, *own)))
    return Verdict(cause, subjects=tuple(subjects), where=where, **fields)


def blame(cause: str, culprits: Sequence[Rank], *stacks: Stack, **fields: Any) -> Verdict:
    return blameless(cause, culprits, *stacks, culprits=numbers(culprits), **fields)


def was_stopped_by_the_script(rank: Rank) -> bool:
    """Return whether the script's own child died as `terminate()` or `kill()` makes it die."""
    condition = rank.condition
    was_signalled = (
        rank.code in (-signal.SIGTERM, -signal.SIGKILL) and not condition.failure.out_of_memory
    )
    return condition.is_scripts_child and was_signalled

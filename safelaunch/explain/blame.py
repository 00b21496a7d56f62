"""Helpers with which the other modules of explain/ build a `Verdict`.

A verdict's subjects are the ranks in which the fault shows, the clearest first. Its culprits are
the ranks that are blamed for it, and there may be none.
"""

import signal
from collections.abc import Sequence
from typing import Any

from ..base.iterables import first
from ..model import Rank, Stack, Verdict, numbers
from ..model.stacks import innermost_user_frame


def blameless(cause: str, subjects: Sequence[Rank], *stacks: Stack, **fields: Any) -> Verdict:
    """Return a verdict about these ranks that blames none of them.

    It points at the user's line in the first of `stacks` that has one. Failing that, it points at
    where the first subject issued its pending call, or else at that rank's current line.
    """
    candidates = list(stacks)
    if subjects:
        candidates += [subjects[0].details.issued_at, subjects[0].stack]
    where = first(map(innermost_user_frame, candidates))
    return Verdict(cause, subjects=tuple(subjects), where=where, **fields)


def blame(cause: str, culprits: Sequence[Rank], *stacks: Stack, **fields: Any) -> Verdict:
    """Return a verdict that blames these ranks. Its line is chosen as in `blameless`."""
    return blameless(cause, culprits, *stacks, culprits=numbers(culprits), **fields)


def was_stopped_by_the_script(rank: Rank) -> bool:
    """Return whether a rank that the script started seems to have been stopped by the script.

    `terminate()` and `kill()` send SIGTERM and SIGKILL. A kill for lack of memory does not count.
    """
    condition = rank.condition
    was_signalled = (
        rank.code in (-signal.SIGTERM, -signal.SIGKILL) and not condition.failure.out_of_memory
    )
    return condition.is_scripts_child and was_signalled

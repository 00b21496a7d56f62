"""A rank's phases, and the error that it is dying of, from what its probe has said."""

from __future__ import annotations

from typing import NamedTuple

from ..model import NOW, Error, Join, Phase
from ..model.stacks import is_shutting_down
from ..model.torch_calls import BACKWARD, possible_wait
from .messages import Answer, Leaving


class PhaseRecord(NamedTuple):
    """A process's phase, with the messages that brought it there."""

    phase: Phase = Phase.STARTED
    join: Join | None = None
    leaving: Leaving | None = None
    left_at: float = NOW


def after_join(join: Join | None) -> PhaseRecord:
    """From any phase: a rank that joins has not left, whatever it said before."""
    if not join or join.has_failed:
        return PhaseRecord(join=join)
    return PhaseRecord(Phase.JOINED if join.done else Phase.JOINING, join)


def after_answer(life: PhaseRecord, answer: Answer) -> PhaseRecord:
    """One that is back in its script after it began to exit has caught its SystemExit."""
    if not (leaving := life.leaving) or answer.at <= leaving.at:
        return life
    is_back = not answer.handling and not is_shutting_down(answer.stack)
    goes_on = answer.sequences > leaving.sequences or (leaving.how == "exit" and is_back)
    return after_join(life.join) if goes_on else life


def after_leaving(life: PhaseRecord, told: Leaving, at: float) -> PhaseRecord:
    """A rank may say so several times. The first gives the place, the time and the error."""
    first = life.leaving or told
    errors = (error for error in (first.error, told.error) if error and error.type != "SystemExit")
    leaving = first._replace(
        code=first.code if told.code is None else told.code,
        error=next(errors, None),
        step=told.step,
        groups=told.groups or first.groups,
        message=told.message or first.message,
    )
    phase = Phase.LEFT_GROUP if told.how == "destroy" else Phase.EXITING
    return PhaseRecord(phase, life.join, leaving, life.left_at if life.leaving else at)


def dying_of(life: PhaseRecord, answer: Answer) -> Error | None:
    """Return the error with which the rank has begun to exit, if there is one."""
    leaving = life.leaving
    if leaving and leaving.error:
        return leaving.error
    if leaving and leaving.code:
        return Error("SystemExit", leaving.message, leaving.stack, code=leaving.code)
    if answer.uncaught and is_shutting_down(answer.stack):
        return answer.uncaught
    return None


def has_finished_collective(answer: Answer, before: Answer) -> bool:
    """Its main thread has issued or finished a collective. Another thread's do not count."""
    if answer.finished != before.finished or len(answer.sequences) != len(before.sequences):
        return True
    issued = abs(sum(answer.sequences) - sum(before.sequences))
    # On a GPU, the backward pass issues its calls while the main thread sleeps.
    is_in_backward = possible_wait(answer.stack) == BACKWARD
    if issued and answer.cpu == before.cpu > 0 and not is_in_backward:
        return False
    statuses = answer.status, before.status  # A busy probe leaves its status out.
    has_completed = None not in statuses and statuses[0] != statuses[1]
    by_others = answer.side_calls - before.side_calls
    return issued > by_others or (has_completed and not answer.side_calls)

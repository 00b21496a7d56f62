"""Follow a process through its phases, from the messages of its probe (safelaunch's code in it).

The usual order is STARTED, JOINING, JOINED, and then LEFT_GROUP or EXITING (see `model.Phase`).
Each `after_...` function returns the record that follows one kind of message, and probes.py calls
them. This module also reads two facts from those messages: the error with which a process is
exiting, and whether it has finished a collective.
"""

from __future__ import annotations

from typing import NamedTuple

from ..model import NOW, Error, Join, Phase
from ..model.stacks import has_left_its_target, is_shutting_down
from ..model.torch_calls import BACKWARD, possible_wait
from .messages import Answer, Leaving


class PhaseRecord(NamedTuple):
    """A process's phase, with the messages that brought it there."""

    phase: Phase = Phase.STARTED
    join: Join | None = None  # its latest init_process_group; None if it has made none
    leaving: Leaving | None = None  # its messages of leaving, merged; None unless it is leaving
    left_at: float = NOW  # when it began to leave, on the loop's clock; NOW if it has not


def after_join(join: Join | None) -> PhaseRecord:
    """Return the record of a process whose latest init_process_group is `join`.

    The earlier phase does not matter: a process that joins has not left, whatever it said before.
    """
    if not join or join.has_failed:
        return PhaseRecord(join=join)
    return PhaseRecord(Phase.JOINED if join.done else Phase.JOINING, join)


def after_answer(record: PhaseRecord, answer: Answer) -> PhaseRecord:
    """Return the record after a routine answer, which may show that the process is not leaving.

    It is not if it has made more calls since, or if it is back in its script after `sys.exit`,
    which means that it has caught the SystemExit.
    """
    leaving = record.leaving
    if not leaving or answer.at <= leaving.at:
        return record
    has_made_more_calls = answer.sequences > leaving.sequences
    is_exiting = is_shutting_down(answer.stack) or has_left_its_target(answer.stack)
    is_back_in_script = not answer.handling and not is_exiting
    if has_made_more_calls or (leaving.how == "exit" and is_back_in_script):
        return after_join(record.join)
    return record


def after_leaving(record: PhaseRecord, latest: Leaving, at: float) -> PhaseRecord:
    """Return the record after a message of leaving, which was sent at `at` on the loop's clock.

    A process may send several, as for destroy_process_group, then sys.exit, then atexit. The first
    gives the place, the time and the error, and the later ones fill in the rest.
    """
    earliest = record.leaving or latest
    errors = [
        error for error in (earliest.error, latest.error) if error and error.type != "SystemExit"
    ]
    merged = earliest._replace(
        code=earliest.code if latest.code is None else latest.code,
        error=errors[0] if errors else None,
        step=latest.step,
        groups=latest.groups or earliest.groups,
        message=latest.message or earliest.message,
    )
    return PhaseRecord(
        phase=Phase.LEFT_GROUP if latest.how == "destroy" else Phase.EXITING,
        join=record.join,
        leaving=merged,
        left_at=record.left_at if record.leaving else at,
    )


def fatal_error(record: PhaseRecord, answer: Answer) -> Error | None:
    """Return the error with which the process has begun to exit, if there is one.

    It becomes the rank's error in the evidence, even while the process has yet to finish exiting.
    """
    leaving = record.leaving
    if leaving and leaving.error:
        return leaving.error
    if leaving and leaving.code:
        return Error("SystemExit", leaving.message, leaving.stack, code=leaving.code)
    if answer.uncaught and is_shutting_down(answer.stack):
        return answer.uncaught
    return None


def has_finished_collective(answer: Answer, before: Answer) -> bool:
    """Return whether the main thread has issued or finished a collective between two answers.

    The collectives of other threads do not count.
    """
    has_finished_a_wait = answer.finished != before.finished
    has_other_groups = len(answer.sequences) != len(before.sequences)
    if has_finished_a_wait or has_other_groups:
        return True

    issued = abs(sum(answer.sequences) - sum(before.sequences))
    # A main thread that has used no CPU time cannot have issued those calls. The exception is a
    # backward pass on a GPU, which issues the main thread's calls while that thread sleeps.
    has_main_thread_slept = before.cpu > 0 and answer.cpu == before.cpu
    if issued and has_main_thread_slept and possible_wait(answer.stack) != BACKWARD:
        return False
    issued_by_other_threads = answer.side_calls - before.side_calls
    if issued > issued_by_other_threads:
        return True

    # The Flight Recorder's counters change when a call of any thread completes. A probe leaves them
    # out while calls are being issued.
    if answer.status is None or before.status is None:
        return False
    return answer.status != before.status and not answer.side_calls

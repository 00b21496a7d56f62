"""A rank's phases, and from what is seen of it to its part of the evidence."""

from __future__ import annotations

from ..model import NOW, Condition, Error, Join, Rank
from ..model.observations import Answer, Joining, Leaving, Life, Observation
from ..model.states import GONE, WORKING, Phase
from . import openness, stacks
from .activity import Activity

_NOT_FAILURES = ("SystemExit", "GeneratorExit", "StopIteration")
_PHASE_OF_JOIN = {"joining": Phase.JOINING, "done": Phase.JOINED}


def after_join(join: Joining | None) -> Life:
    """From any phase: a rank that joins has not left, whatever it said before."""
    return Life(_PHASE_OF_JOIN.get(join.state if join else "", Phase.STARTED), join)


def after_answer(life: Life, answer: Answer) -> Life:
    """One that is back in its script after it began to exit has caught its SystemExit."""
    if not (leaving := life.leaving):
        return life
    is_later = bool(answer.standing and answer.standing.at > leaving.at)
    is_back = is_later and not answer.handling and not stacks.shutting_down(answer.stack)
    goes_on = answer.sequences > leaving.sequences or (leaving.how == "exit" and is_back)
    return after_join(life.join) if goes_on else life


def has_advanced(answer: Answer, before: Answer | None) -> bool:
    """Its main thread has issued or finished a collective. Another thread's do not count."""
    before = before or Answer(0, (), ())
    if answer.finished != before.finished or len(answer.sequences) != len(before.sequences):
        return True
    issued = abs(sum(answer.sequences) - sum(before.sequences))
    by_others = answer.side_waits - before.side_waits
    if answer.stack and stacks.possible_wait(answer.stack) == stacks.BACKWARD:
        by_others = 0  # On a GPU, the backward pass runs in threads of its own.
    elif issued and answer.cpu == before.cpu > 0:
        return False  # The main thread has not run at all.
    statuses = answer.status, before.status  # A busy probe leaves its status out.
    has_completed = None not in statuses and statuses[0] != statuses[1]
    return issued > by_others or (has_completed and not answer.side_waits)


def after_leaving(life: Life, told: Leaving, at: float) -> Life:
    """A rank may say so several times. The first gives the place, the time and the error."""
    first = life.leaving or told
    errors = (error for error in (first.error, told.error) if error and error.type != "SystemExit")
    code = first.code if told.code is None else told.code
    phase = Phase.LEFT_GROUP if told.how == "destroy" else Phase.EXITING
    leaving = first._replace(code=code, error=next(errors, None))
    return Life(phase, life.join, leaving, life.left_at if life.leaving else at)


def assess(seen: Observation, activity: Activity, in_detail: bool = False) -> Rank:
    """Unless `in_detail`, a working rank's evidence is constant, so that the link stays quiet."""
    if _has_caught_its_exit(seen):
        seen = seen._replace(life=after_join(seen.life.join))
    life, works = seen.life, activity.state == WORKING
    join, left_from = _join(seen, activity), life.leaving.stack if life.leaving else ()
    condition = Condition(activity.state, join=join, shape=seen.shape, own_group=seen.own_group)
    condition = condition._replace(phase=life.phase, left_from=left_from, error=_dying_of(seen))
    condition = condition._replace(own_endpoint=seen.own_endpoint, gpu_fault=seen.gpu_fault)
    condition = condition._replace(is_alone=seen.is_alone)
    rank = Rank(seen.number, condition, seen.host, seen.pid, left_at=life.left_at)
    if seen.ended_at is not None:
        condition, left_at = _gone(seen, condition, activity), min(life.left_at, seen.ended_at)
        return rank._replace(condition=condition, progressed=0, active=0, left_at=left_at)
    helped = activity.helped or seen.others_work
    if in_detail or not works:
        condition = _in_detail(seen, condition, activity)._replace(helped=helped)
        condition = openness.with_its_wait(seen, condition, activity)
    rank = rank._replace(condition=condition, record=None if works else seen.record)
    rank = rank._replace(advanced=activity.advanced, stepped=activity.stepped)
    return rank._replace(progressed=activity.progressed, active=NOW if helped else activity.active)


def _has_caught_its_exit(seen: Observation) -> bool:
    """It is still in the handler, from which it will go on."""
    leaving, answer = seen.life.leaving, seen.answer
    if not leaving or leaving.how != "exit" or not answer or seen.ended_at is not None:
        return False
    handles_it = bool(answer.handling and answer.handling.type == "SystemExit")
    return (
        handles_it and not stacks.unwinding(answer.stack) and not stacks.shutting_down(answer.stack)
    )


def _join(seen: Observation, activity: Activity) -> Join | None:
    if not (told := seen.life.join):
        awaits = activity.inside == stacks.AGENT and seen.ended_at is None
        return Join(0, seen.agent_endpoint, done=False, obstacle=seen.obstacle) if awaits else None
    done = told.state == "done"
    stack = () if done and activity.state == WORKING else told.stack
    join = Join(told.world, told.endpoint, done=done, offset=told.rank - seen.number, stack=stack)
    join = join._replace(timeout=told.timeout)
    return join._replace(debug=told.debug, late_debug=told.late_debug, obstacle=seen.obstacle)


def _in_detail(seen: Observation, condition: Condition, activity: Activity) -> Condition:
    answer = seen.answer if seen.connected else None
    is_joining = activity.inside == stacks.RENDEZVOUS
    joins_at = condition.join.stack if condition.join and is_joining else ()
    return condition._replace(
        # An old answer may be from a line that the rank has long left.
        stack=seen.final_stack or (answer.stack if answer and seen.fresh else joins_at),
        inside=activity.inside,
        fresh=seen.fresh or is_joining,
        uncertain=not answer or seen.threaded or seen.unsent,
        threads_in_calls=seen.threads_in_calls if answer and not seen.unsent else 0,
        uninterruptible=activity.uninterruptible,
        worker=seen.worker,
        callback=seen.callback,
        issued_at=seen.issued_at,
        gpu=activity.gpu,
        inspection=seen.inspection,
    )


def _dying_of(seen: Observation) -> Error | None:
    """The error that will end the rank, as opposed to one that it handles and survives."""
    leaving, answer = seen.life.leaving, seen.answer
    if leaving and leaving.error:
        return leaving.error
    if leaving and leaving.code:
        return Error("SystemExit", str(leaving.code), leaving.stack)
    if answer and answer.uncaught and stacks.shutting_down(answer.stack):
        return answer.uncaught
    if answer and answer.handling and answer.handling.type not in _NOT_FAILURES:
        return answer.handling if stacks.unwinding(answer.stack) else None
    return None


def _gone(seen: Observation, condition: Condition, activity: Activity) -> Condition:
    code, error, leaving = seen.code, condition.error, seen.life.leaving
    if code is None and error and leaving:  # A process with no probe has reaped it.
        code = leaving.code or 1
    if code and seen.dumped:
        error = Error("", "", seen.dumped, is_elsewhere=seen.crashed_elsewhere)
    if not code or (error and error.type == "SystemExit"):
        error = None
    condition = condition._replace(state=GONE, code=code, error=error, inside=activity.inside)
    return condition._replace(out_of_memory=seen.out_of_memory, uses_nccl=seen.uses_nccl)

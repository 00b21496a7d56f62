"""This supervisor's ranks, as evidence."""

from __future__ import annotations

import threading

from ..base import procfs
from ..base.addresses import clean
from ..judge import stacks
from ..model.evidence import (
    GONE,
    NOW,
    STOPPED,
    WAITING,
    WORKING,
    Condition,
    Error,
    Join,
    Obstacle,
    Rank,
    Stack,
)
from ..rendezvous import network
from .probes import Process
from .roster import Member
from .sampler import Reading, Sampler
from .script_text import annotate, annotate_error

_NOT_FAILURES = ("SystemExit", "GeneratorExit", "StopIteration")
_DIAL_EVERY = 10  # seconds


class Observer:
    def __init__(self, sampler: Sampler, host: str) -> None:
        self.sampler, self.host = sampler, host
        self.agent_endpoint = ""  # where our torchrun meets the others
        self._obstacles: dict[str, tuple[float, Obstacle | None]] = {}

    def rank(self, member: Member, in_detail: bool = False) -> Rank:
        process, activity = member.process, member.activity
        condition = self._lasting(member, process) if process else Condition(WORKING)
        left_at = process.left_at if process and process.leaving else NOW
        if not member.is_alive:
            assert member.ended_at is not None
            condition = _gone(member, condition)
            return Rank(
                member.number, condition, self.host, member.pid, 0, 0, min(left_at, member.ended_at)
            )
        helped = activity.helped or self.sampler.others_work
        condition = condition._replace(state=activity.state)
        if activity.state != WORKING or in_detail:
            condition = self._in_detail(member, condition)._replace(helped=helped)
        current = process and process.record_is_current and activity.state != WORKING
        return Rank(
            member.number,
            condition,
            self.host,
            member.pid,
            activity.progressed,
            NOW if helped else activity.active,
            left_at,
            process.record if process and current else None,
        )

    def _lasting(self, member: Member, process: Process) -> Condition:
        """What does not change from one sample to the next."""
        join, shape, leaving = process.join, process.shape, process.leaving
        return Condition(
            WORKING,
            join=join
            and Join(
                join.world,
                join.endpoint,
                join.state == "done",
                join.rank - member.number,
                join.debug,
                join.late_debug,
                ()
                if member.activity.state == WORKING and join.state == "done"
                else annotate(join.stack),
            ),
            shape=shape and shape._replace(stack=annotate(_users_part(shape.stack))),
            own_group=annotate(member.own_group),
            left=leaving.how if leaving else "",
            left_from=annotate(leaving.stack) if leaving else (),
            error=annotate_error(_dying_of(process)),
        )

    def _in_detail(self, member: Member, condition: Condition) -> Condition:
        process, activity = member.process, member.activity
        reading = self.sampler.readings.get(member.pid) or Reading()
        answer = process.answer if process and process.channel.open else None
        join = condition.join
        if activity.inside == stacks.AGENT and not join:
            join = Join(0, self.agent_endpoint, done=False)
        if join and not join.done and activity.state == WAITING:
            join = join._replace(obstacle=self._obstacle(join.endpoint, activity.progressed))
        joined_at = join.stack if join and activity.inside == stacks.RENDEZVOUS else ()
        worker = reading.worker and reading.worker.answer
        return condition._replace(
            # An old stack may be from a line that it has long left.
            stack=annotate(answer.stack) if answer and reading.fresh else joined_at,
            inside=activity.inside,
            fresh=reading.fresh or activity.inside == stacks.RENDEZVOUS,
            uncertain=not answer or answer.threaded or member.tally.unsent,
            uninterruptible=activity.state == STOPPED and procfs.stat(member.pid).status == "D",
            join=join,
            worker=workers_part(worker.stack) if worker else (),
        )

    def _obstacle(self, endpoint: str, waiting_since: float) -> Obstacle | None:
        host, port = clean(endpoint)
        now = self.sampler.probes.loop.now()
        dialled_at, found = self._obstacles.get(endpoint, (-_DIAL_EVERY, None))
        if host and port and now - waiting_since >= 2 and now - dialled_at >= _DIAL_EVERY:
            self._obstacles[endpoint] = now, found

            def dial() -> None:
                self._obstacles[endpoint] = now, network.obstacle(host, port)

            threading.Thread(target=dial, daemon=True).start()
        return found


def _users_part(stack: Stack) -> Stack:
    return tuple(filter(None, [stacks.users_frame(stack)]))


def workers_part(stack: Stack) -> Stack:
    """A forked worker still has its parent's frames below its own."""
    loop = next(
        (at for at, frame in enumerate(stack) if frame.function == "_worker_loop"), len(stack)
    )
    return annotate(stack[: loop + 1])


def _dying_of(process: Process) -> Error | None:
    leaving, answer = process.leaving, process.answer
    if leaving and leaving.error:
        return leaving.error
    if leaving and leaving.code:
        return Error("SystemExit", str(leaving.code), leaving.stack)
    if answer and answer.uncaught and stacks.shutting_down(answer.stack):
        return answer.uncaught
    if answer and answer.handling and answer.handling.type not in _NOT_FAILURES:
        return answer.handling if stacks.unwinding(annotate(answer.stack)) else None
    return None


def _gone(member: Member, condition: Condition) -> Condition:
    code, error, process = member.code, condition.error, member.process
    if code is None and error and process and process.leaving:  # reaped by a process with no probe
        code = process.leaving.code or 1
    if code and process and process.dumped:
        error = Error("", "", annotate(process.dumped))
    if not code or (error and error.type == "SystemExit"):
        error = None
    return condition._replace(
        state=GONE,
        code=code,
        error=error,
        inside=member.activity.inside,
        out_of_memory=member.out_of_memory,
    )

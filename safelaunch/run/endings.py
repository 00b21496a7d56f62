"""Every way in which an attempt ends, and the states that it goes through after a stop signal.

An attempt is one start of the ranks. run/leader.py and run/supervisor.py end it with an
`AttemptResult`, and run/recovery.py decides whether a restart or a requeue follows. The leader is
the supervisor that decides for the job, and a follower is a supervisor that obeys it.

A run can also end before any attempt, by a `Refusal` or a signal in run/job.py, and at any time
if one of safelaunch's two processes is killed (process/guard.py).
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from ..model import Evidence, Verdict
from .recovery import NextAttempt


class EndedBy(Enum):
    """The ways in which an attempt ends.

    The values are for the debug log. The comments name the code that decides each.
    """

    EXIT = "all that was started has exited"  # Leader._result_if_all_have_exited
    FAILURE = "a rank has failed"  # Decider._decide_on_failure
    STALL = "the job has stalled"  # judge/rule.py
    WRONG_SHAPE = "the script does not fit the launch"  # judge/shapes.py
    NODE_DOWN = "Slurm has taken a node down"  # Leader._has_lost_a_node
    SIGNAL = "a signal or the time limit has stopped it"  # judge.outcomes.Interruption
    LEADERS_ORDER = "the leader has ended the job"  # Supervisor._follow
    OWN_RANKS_DONE = "this follower's ranks have exited"  # Supervisor._follow
    EXIT_AFTER_OUR_FAULT = "the ranks have exited, after an internal error"  # Supervisor._only_wait

    @staticmethod
    def for_verdict(verdict: Verdict) -> EndedBy:
        """Return the way of ending that fits the verdict on a `Decider`'s decision to end a job.

        The attempt's result carries it, so that the debug log can say why the attempt ended.
        """
        if verdict.outcome == "failed":
            return EndedBy.FAILURE
        if verdict.outcome == "refused":
            return EndedBy.WRONG_SHAPE
        return EndedBy.STALL


class AttemptResult(NamedTuple):
    """How one attempt has ended, and what follows it."""

    ended_by: EndedBy
    code: int  # this supervisor's exit code, if no other attempt follows
    verdict: Verdict | None = None  # None leaves the report to another supervisor.
    evidence: Evidence = Evidence()  # the state of the ranks, for the report
    next_attempt: NextAttempt = NextAttempt()


class WindDown(Enum):
    """The leader's states after SIGTERM, SIGINT, SIGHUP or SIGQUIT, in the order that they come.

    From MAY_BE_FOR_A_DEBUGGER and PASSING_ON, a Ctrl-C that a debugger takes leads back to RUNNING.
    GRACE ends when the ranks have exited, have done no work for --grace, or get a second Ctrl-C.
    """

    RUNNING = "no signal has asked the job to stop"
    MAY_BE_FOR_A_DEBUGGER = "a rank is in a debugger, which may take the signal"
    PASSING_ON = "the signal is being passed on, and the stacks are saved"
    GRACE = "the ranks have the signal, and may take as long as they work"

    @staticmethod
    def state(is_stopping: bool, is_passed_on: bool, has_a_debugger: bool) -> WindDown:
        """Return the state that follows from these facts about the signal and the ranks."""
        if not is_stopping:
            return WindDown.RUNNING
        if is_passed_on:
            return WindDown.GRACE
        return WindDown.MAY_BE_FOR_A_DEBUGGER if has_a_debugger else WindDown.PASSING_ON

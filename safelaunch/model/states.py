"""The named states of a rank, and of a supervisor (one safelaunch process that watches ranks).

In a job with several supervisors, one is the leader, which decides for the job. The others, its
peers, connect to it over the "link".
"""

from enum import Enum, auto

# What a rank is doing. observe/activity.py works out the state of a live rank, and report.json
# shows these names.
WORKING = "working"  # It reaches new lines, finishes collectives or moves bytes, or its helpers do.
WAITING = "waiting"  # It is in a distributed call, waiting for other ranks.
SPINNING = "spinning"  # It uses the CPU, but shows no other sign of work.
IDLE = "idle"  # It is blocked or asleep outside any distributed call.
STOPPED = "stopped"  # It is suspended by a signal, or is in an uninterruptible sleep.
DEBUGGER = "debugger"  # It is paused in a debugger, or at a prompt that somebody can answer.
GONE = "gone"  # It has exited.
UNKNOWN = "unknown"  # We cannot see what it does, so it may be working.
LOST = "lost"  # Its supervisor has stopped reporting.


class Phase(str, Enum):
    """How far a rank has got from start to exit. observe/phases.py has the transitions."""

    STARTED = "started"  # It has not called init_process_group, or that call has failed.
    JOINING = "joining"  # It is in init_process_group.
    JOINED = "joined"  # init_process_group has returned.
    LEFT_GROUP = "left group"  # It has called destroy_process_group, and may join another group.
    EXITING = "exiting"  # It is exiting, by sys.exit, an exception, or the end of its script.

    @property
    def is_leaving(self) -> bool:
        """Whether the rank has left its group or is exiting.

        Such a rank is not expected to recover from an error, and its peers may fail because it has
        left. Both matter in finding the rank that a failure began with.
        """
        return self in (Phase.LEFT_GROUP, Phase.EXITING)


class LinkState(Enum):
    """The state of a supervisor's connection to its leader."""

    NO_LEADER = auto()  # There is no leader to connect to.
    DIALLING = auto()  # It is trying to connect for the first time.
    LINKED = auto()
    DROPPED = auto()  # The connection has broken, and it is trying to connect again.
    # These two states remain after the connection has closed.
    TOLD_TO_END = auto()  # The leader has ordered it to end its ranks.
    LEADER_DEGRADED = auto()  # safelaunch's own code has failed in the leader.


class Role(Enum):
    """What a supervisor does for the job. judge/roles.py derives this from its `LinkState`."""

    LEADER = auto()  # It has no leader, and judges its own ranks and those of any peers.
    DIALLING = auto()  # It has just started, and gives its leader a moment to answer.
    FOLLOWER = auto()  # It reports to its leader, and follows the leader's orders.
    # It judges its own ranks, because it has never reached its leader, or because nothing shows yet
    # that their ranks form one job.
    INDEPENDENT = auto()
    CUT_OFF = auto()  # It was a follower. Until the link is back, it judges what it can see.
    DEGRADED = auto()  # safelaunch's own code has failed, here or in the leader, so it only waits.

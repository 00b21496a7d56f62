"""The named states of a rank and of a supervisor."""

from enum import Enum, auto

# What a rank is doing. observe/activity.py tells them apart, and report.json has these names.
WORKING = "working"
WAITING = "waiting"  # for peers
SPINNING = "spinning"
IDLE = "idle"
STOPPED = "stopped"
DEBUGGER = "debugger"  # or a prompt that somebody can answer
GONE = "gone"
UNKNOWN = "unknown"
LOST = "lost"  # its supervisor has fallen silent


class Phase(str, Enum):
    """Where a rank is in its life. observe/phases.py has the moves."""

    STARTED = "started"
    JOINING = "joining"  # in init_process_group
    JOINED = "joined"
    LEFT_GROUP = "left group"  # by destroy_process_group; it may join another
    EXITING = "exiting"  # by sys.exit, an exception, or the end of its script

    @property
    def is_leaving(self) -> bool:
        return self in (Phase.LEFT_GROUP, Phase.EXITING)


class LinkState(Enum):
    """How a supervisor stands with its leader."""

    NO_LEADER = auto()
    DIALLING = auto()  # for the first time
    LINKED = auto()
    DROPPED = auto()  # and being dialled again
    TOLD_TO_END = auto()  # This and the next outlast the connection.
    LEADER_DEGRADED = auto()


class Role(Enum):
    LEADER = auto()  # It has no leader: it judges its own ranks, and those of any peers.
    DIALLING = auto()  # It has just started, and gives its leader a moment to answer.
    FOLLOWER = auto()  # It reports to its leader, and obeys.
    INDEPENDENT = auto()  # It shares no fate with its leader, or never reached it: it judges.
    CUT_OFF = auto()  # It was a follower. Until the link is back, it judges what it can see.
    DEGRADED = auto()  # safelaunch's own code has failed, here or at the leader: it only waits.

"""The verdict: how a job has ended or stalled, why, and which ranks are at fault.

A verdict is only data. explain/ and judge/outcomes.py make it, and report/summary.py puts it into
words.

A parting is the point at which two groups of ranks stopped making the same collectives.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from ..base.errors import STALLED
from .evidence import Rank
from .frames import Frame
from .lines import Branch
from .parting import Parting


class Detail(Enum):
    """Which form a cause takes, for the causes that have several."""

    # collective-mismatch. In the first three, the ranks' calls are of one kind and differ in:
    CALL_SIZE = auto()  # their number of bytes
    CALL_GROUP = auto()  # their process group
    CALL_SEQUENCE = auto()  # their sequence number
    CALL_ABORTED = auto()  # gloo has aborted a rank that was sent more than it expected.

    # transport-stuck
    MESSAGES = auto()  # The calls that do not finish are sends and receives.
    GPU_STOPPED = auto()  # A rank has a call pending that the other ranks have finished.

    # settings-differ
    DEBUG_LEVEL = auto()  # The ranks disagree on TORCH_DISTRIBUTED_DEBUG.
    WORLD_SIZE = auto()  # They disagree on the world size.
    ENDPOINT = auto()  # They disagree on the address of the rendezvous.
    RANK_NUMBER = auto()  # A rank claims the number of another.

    # stuck-exiting
    RAISED = auto()  # The rank is stuck after an exception, and not after the script's end.

    # rank-blocked
    IN_CALLBACK = auto()  # A Future's callback does not return.

    # rank-crashed
    PEERS_STILL_WAIT = auto()  # The script's own launcher has not ended the other ranks.
    KEPT_PEERS_WAITING = auto()  # The culprits were busy until the other ranks timed out.

    # missing-ranks
    WHOLE_NODES = auto()  # torchrun waits for other nodes.

    # wrong-shape
    OWN_GROUPS = auto()  # Each rank starts ranks of its own.

    # no-progress
    NONE_ADVANCES = auto()  # No rank reaches a new line, and not just one that others wait for.
    MAIN_THREAD_IDLE = auto()  # Main threads are idle, and only other threads or processes work.
    IN_DEBUGGER = auto()  # A rank is in a debugger whose input is not a terminal.
    NO_COLLECTIVE = auto()  # No rank has finished a collective within --step-timeout.

    # An interrupted job: why ranks that outlived the signal were killed.
    GRACE_SPENT = auto()  # --grace ran out.
    SECOND_CTRL_C = auto()  # The user pressed Ctrl-C again.


class Side(NamedTuple):
    """In a collective mismatch, the ranks that are in the same call."""

    ranks: tuple[int, ...]
    call: str  # the call's name, such as "all_reduce"
    # The size, shape, group or sequence number in which the sides differ, as `Verdict.detail` says.
    value: int | str | None = None


class Verdict(NamedTuple):
    """What has been concluded about a job. The defaults describe a stall of unknown cause."""

    cause: str | None = None  # one of the causes in report/causes.md; None if there is none to name
    detail: Detail | None = None
    culprits: tuple[int, ...] = ()  # the ranks that are blamed; empty if none is
    # The ranks in which the fault shows, whether or not they are blamed. The clearest comes first.
    subjects: tuple[Rank, ...] = ()
    waiting: tuple[int, ...] = ()  # the ranks that those hold up
    absent: tuple[int, ...] = ()  # the ranks that a rendezvous expects, and that have not come
    sides: tuple[Side, ...] = ()  # only for a collective mismatch
    where: Frame | None = None  # the line that the report points at
    outcome: str = "stalled"  # or "succeeded", "failed", "interrupted" or "refused"
    exit_code: int = STALLED  # what safelaunch exits with, if the job ends on this verdict
    proven: bool = False  # judge/rule.py has found a contradiction, which proves a deadlock.
    is_a_cycle: bool = False  # Every rank waits for another, so only something else could end that.
    # The ranks that torch's own timeout has ended, as they were while they still waited.
    timed_out: tuple[Rank, ...] = ()
    hosts: tuple[str, ...] = ()  # the hosts at fault, by evidence about the host itself
    is_at_time_limit: bool = False  # The job was interrupted because of its Slurm time limit.
    parting: Parting | None = None  # where the ranks stopped making the same calls, if known
    branches: tuple[Branch, ...] = ()  # code that only some ranks ran, the most relevant first


# The actions that a reported event can have: what has happened, or what is done about the verdict.
END = "end"  # The job is over.
RESTART = "restart"  # This attempt is over, and the ranks are started again.
RECOVERED = "recovered"  # The job is working again, after a stall was reported.
# A signal has asked the job to stop. The verdict has a cause only if some rank was not moving.
SIGNALLED = "signalled"
NOTE = "note"  # The job is busy, but makes no progress.
EXPLAIN = "explain"  # The job shows no sign of life, but no timeout has run out yet.
WARN = "warn"  # The job would be ended, but the user has said not to end it.

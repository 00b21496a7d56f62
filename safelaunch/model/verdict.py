"""What the judge concludes, as data. `report/summary.py` puts it into words."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from ..base.errors import STALLED
from .evidence import Rank
from .frames import Frame
from .lines import Branch
from .parting import Parting


class Detail(Enum):
    """Which form a cause takes, where it has several."""

    CALL_SIZE = auto()  # collective-mismatch: the ranks' calls are of one kind, and differ in this
    CALL_GROUP = auto()
    CALL_SEQUENCE = auto()
    CALL_ABORTED = auto()  # gloo has aborted a rank that was sent more than it expected
    MESSAGES = auto()  # transport-stuck: in sends and receives
    GPU_STOPPED = auto()  # a rank has a call pending that its peers have finished
    DEBUG_LEVEL = auto()  # settings-differ: the setting
    WORLD_SIZE = auto()
    ENDPOINT = auto()
    RANK_NUMBER = auto()
    RAISED = auto()  # stuck-exiting: after an exception, and not after the script's end
    IN_CALLBACK = auto()  # rank-blocked: a Future's callback does not return
    PEERS_STILL_WAIT = auto()  # rank-crashed: the script's own launcher has not ended them
    KEPT_PEERS_WAITING = auto()  # rank-crashed: the culprits were busy until those timed out
    WHOLE_NODES = auto()  # missing-ranks: torchrun waits for other nodes
    OWN_GROUPS = auto()  # wrong-shape: each rank starts ranks of its own
    NONE_ADVANCES = auto()  # no-progress: and not only the rank for which its peers wait
    MAIN_THREAD_IDLE = auto()  # and only other threads or processes work
    IN_DEBUGGER = auto()  # whose input is no terminal
    NO_COLLECTIVE = auto()  # by --step-timeout
    GRACE_SPENT = auto()  # interrupted: why ranks that outlived the signal were killed
    SECOND_CTRL_C = auto()


class Side(NamedTuple):
    """The ranks of a mismatch that are in the same call."""

    ranks: tuple[int, ...]
    call: str
    value: int | str | None = None  # what the verdict's detail names


class Verdict(NamedTuple):
    cause: str | None = None  # one of report/causes.md
    detail: Detail | None = None
    culprits: tuple[int, ...] = ()
    subjects: tuple[Rank, ...] = ()  # in which the fault shows, blamed or not; the clearest first
    waiting: tuple[int, ...] = ()  # the ranks that those hold up
    absent: tuple[int, ...] = ()  # those that a rendezvous expects in vain
    sides: tuple[Side, ...] = ()
    where: Frame | None = None
    outcome: str = "stalled"  # or "succeeded", "failed", "interrupted" or "refused"
    exit_code: int = STALLED
    proven: bool = False  # by one of the rule's contradictions
    is_a_cycle: bool = False  # Every rank waits for another, which only something else could end.
    timed_out: tuple[Rank, ...] = ()  # those that torch's own timeout ended, as they had waited
    hosts: tuple[str, ...] = ()  # at fault, by evidence that is the host's own
    is_at_time_limit: bool = False  # It was interrupted because of the limit on its Slurm job.
    parting: Parting | None = None
    branches: tuple[Branch, ...] = ()  # that only some ranks ran; the most telling first


END, RESTART, RECOVERED = "end", "restart", "recovered"
SIGNALLED = "signalled"  # it has been asked to stop; the verdict has a cause if ranks stood still
NOTE = "note"  # the job is busy, but gets nowhere
EXPLAIN = "explain"  # it shows no sign of life, and no limit has run out yet
WARN = "warn"  # the rule would end it, but the user has said not to

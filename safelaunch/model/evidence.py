"""What is known of a job at one moment. Times are seconds on the watching supervisor's clock."""

from collections.abc import Callable, Iterable
from math import inf
from typing import Any, NamedTuple, Optional

from ..base.iterables import T
from ..base.launch import Launch as Launch
from ..base.launch import Obstacle as Obstacle
from .calls import Call, Record
from .frames import Error, Stack
from .gpus import Gpu, GpuFault
from .inspection import Inspection
from .lines import Branch, LinesRun
from .pace import ProfileSummary
from .states import GONE, SPINNING, UNKNOWN, WAITING, WORKING, Phase
from .waits import Wait

NOW = inf  # a time that keeps up with the clock, so that a working rank's evidence is constant


class Join(NamedTuple):
    """A call of init_process_group."""

    world: int
    endpoint: str = ""
    done: bool = True
    offset: int = 0  # the rank that it claims, less the one that it was launched as
    debug: str = "OFF"
    late_debug: str = ""  # a level that was set after torch had read it
    stack: Stack = ()
    obstacle: Optional[Obstacle] = None  # why this node cannot connect to the endpoint
    timeout: float = 0.0  # if the script gave one
    backend: str = "gloo"  # or nccl, whose usual timeout is shorter
    has_spare_process: bool = False  # The job has a process that is no rank, and may yet join.
    has_old_file: bool = False  # Its file:// rendezvous was last written before the job began.
    # Only the probe's message has these, so that like ranks' evidence is equal:
    rank: int = 0
    began: int = 0  # in nanoseconds, as the recorder counts
    has_failed: bool = False
    file_written_at: float = 0  # of a file:// rendezvous, when the rank came; 0 if there was none

    @property
    def is_cut_off(self) -> bool:
        """A refusal does not count: it only means that rank 0 does not listen yet."""
        return bool(self.obstacle and not self.obstacle.is_refusal)

    @property
    def is_in_vain(self) -> bool:
        """It cannot connect; or it is torchrun's, which waits for nodes that have not come."""
        return not self.done and (self.is_cut_off or not self.world)


class Shape(NamedTuple):
    """The first Trainer or Fabric that is used; until then, the last that was made."""

    maker: str
    devices: int
    nodes: int
    distributed: bool = True
    environment: str = ""
    stack: Stack = ()
    trains_alone: bool = False
    follows_ddp: bool = False  # An earlier Trainer or Fabric has used all the ranks.
    is_used: bool = False
    prepared_for: float = 0.0  # seconds, from the import of Lightning to that use


class Setup(NamedTuple):
    """How a rank's script has set itself up. judge/shapes.py compares this with the launch."""

    is_alone: bool = False  # It has joined no group, or has left with its group unused.
    shape: Optional[Shape] = None
    own_group: Stack = ()  # where processes below it joined a group of their own
    own_endpoint: str = ""  # the address at which those met
    own_ranks: tuple[int, ...] = ()  # the rank numbers that they took there
    has_no_probe: bool = False  # It runs torch, but a wrapper has taken the probe away.


class Failure(NamedTuple):
    """What is known of why a rank has failed, beyond its error and exit code."""

    out_of_memory: bool = False
    failed_on_our_flag: bool = False  # A frame of its traceback holds the word `--devices`.
    seen: tuple[str, ...] = ()  # sentences on what was short, such as memory, when it failed
    gpu_fault: Optional[GpuFault] = None


class Details(NamedTuple):
    """What only a report or a note needs. It never bears on whether a job is ended."""

    handling: Optional[Error] = None  # an exception that it is handling, and may survive
    main_is_idle: bool = False  # Its main thread only waits, although the rank counts as working.
    worker: Stack = ()  # of the DataLoader worker that it waits for
    issued_at: Stack = ()  # of its pending collective
    inspection: Optional[Inspection] = None
    lines_digest: int = 0  # equal for ranks that have run the same lines; 0 if not known
    lines: Optional[LinesRun] = None


class Condition(NamedTuple):
    """What a rank is doing. Ranks that do the same share one, which keeps large jobs cheap."""

    state: str
    phase: Phase = Phase.STARTED
    stack: Stack = ()
    fresh: bool = True  # Its probe has just answered.
    inside: str = ""  # the distributed call that it waits in
    wait: Wait = Wait()  # what it waits for, if that is no distributed call
    helped: bool = False  # Its other threads or processes work, or its GPU does.
    uninterruptible: bool = False
    is_attended: bool = False  # A person at a terminal or a debugger can make it go on.
    counts_calls: bool = True  # Some backends do not, and then no collective shows.
    join: Optional[Join] = None
    left_from: Stack = ()  # where it began to exit
    error: Optional[Error] = None  # that it is dying of
    code: Optional[int] = None  # negative for a signal
    is_scripts_child: bool = False  # Another rank started it, and decides what its exit means.
    uses_nccl: bool = False
    gpu: Gpu = Gpu.UNSEEN
    setup: Setup = Setup()
    failure: Failure = Failure()
    details: Details = Details()

    @property
    def is_busy(self) -> bool:
        return self.state in (WORKING, SPINNING, UNKNOWN) or self.helped


class Rank(NamedTuple):
    number: int
    condition: Condition
    host: str = ""
    pid: int = 0
    record: Record = Record()
    # When each of these last happened:
    last_alive_at: float = NOW  # it showed any sign of life
    last_working_at: float = NOW  # its main thread went on, so that it was `working`
    last_progress_at: float = NOW  # it got somewhere, as a loop that only polls or retries does not
    last_collective_at: float = NOW  # it finished a collective
    left_at: float = NOW
    # A working rank has these two only in a report or in `status`.
    step: Optional[int] = None  # optimizer steps so far
    steps_per_second: float = 0.0

    @property
    def state(self) -> str:
        return self.condition.state

    @property
    def stack(self) -> Stack:
        return self.condition.stack

    @property
    def inside(self) -> str:
        return self.condition.inside

    @property
    def join(self) -> Optional[Join]:
        return self.condition.join

    @property
    def error(self) -> Optional[Error]:
        return self.condition.error

    @property
    def code(self) -> Optional[int]:
        return self.condition.code

    @property
    def setup(self) -> Setup:
        return self.condition.setup

    @property
    def failure(self) -> Failure:
        return self.condition.failure

    @property
    def details(self) -> Details:
        return self.condition.details

    @property
    def first_calls(self) -> list[Call]:
        """The oldest pending call that the rank has waited for, and any batched with it."""
        pending = self.record.pending
        first = next((call for call in pending if call.is_awaited), None)
        if first and first.batch:
            return [call for call in pending if call.batch == first.batch]
        return [first] if first else list(pending[:1])

    @property
    def oldest_call(self) -> Optional[Call]:
        """The pending call that holds the rank up, unless it waits in one that gloo leaves out."""
        calls = self.first_calls
        is_unrecorded = self.inside in ("send", "recv", "new_group")
        return calls[0] if calls and (calls[0].backend == "nccl" or not is_unrecorded) else None

    def with_condition(self, **changes: Any) -> "Rank":
        """The same rank, with those changes to its condition."""
        return self._replace(condition=self.condition._replace(**changes))

    def with_details(self, **changes: Any) -> "Rank":
        """Return the same rank, with those changes to its details."""
        return self.with_condition(details=self.details._replace(**changes))


def numbers(ranks: Iterable[Rank]) -> tuple[int, ...]:
    return tuple(sorted({rank.number for rank in ranks}))


def cached_by_condition(of: Callable[[Rank], T]) -> Callable[[Rank], T]:
    """Works it out once for each condition, which thousands of ranks may share."""
    known: dict[int, T] = {}

    def once(rank: Rank) -> T:
        if (key := id(rank.condition)) not in known:
            known[key] = of(rank)
        return known[key]

    return once


class Evidence(NamedTuple):
    now: float = 0
    ranks: tuple[Rank, ...] = ()
    launch: Launch = Launch()
    failure_ends_job: bool = True  # one rank's failure ends them all
    profiles: tuple[ProfileSummary, ...] = ()  # This is added only for a report.
    others_work: bool = False  # as in NodeState, and so is the next
    has_driver: bool = False
    lag: float = 0.0  # In so many seconds before `now`, some rank may have gone on unseen.
    branches: tuple[Branch, ...] = ()  # that only some ranks ran. Added only for a report.

    def having(self, *states: str) -> list[Rank]:
        return [rank for rank in self.ranks if rank.condition.state in states]

    @property
    def waiting(self) -> list[Rank]:
        return self.having(WAITING)

    @property
    def live(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.condition.state != GONE]

    @property
    def errors(self) -> str:
        """Those of all its ranks, a line or more for each."""
        return "\n".join({rank.error.label for rank in self.ranks if rank.error})

    @property
    def may_be_mended(self) -> bool:
        """Return whether a rank has failed below a script that may be about to replace it.

        A script that is itself a rank cannot do so while it waits in a collective.
        """
        failed = (rank for rank in self.ranks if rank.code)
        return not self.failure_ends_job and not all(r.condition.is_scripts_child for r in failed)

    @property
    def is_partial(self) -> bool:
        """Some ranks have no supervisor that we hear from, and they may be working."""
        known = len(self.ranks)
        joins = (rank.join for rank in self.ranks)
        if self.launch.ours and self.launch.world > 1:  # Any others are not of our job.
            return known < self.launch.world
        return known < self.launch.world or any(j and j.done and j.world > known for j in joins)

    def age(self, time: float) -> float:
        return max(0.0, self.now - time)


class Secret(NamedTuple):
    """What all the nodes of a job have read from the store on that host."""

    text: str
    host: str
    is_agents: bool = False  # torchrun has read it, and not a rank


class NodeState(NamedTuple):
    """What one supervisor knows of the processes that it started."""

    ranks: tuple[Rank, ...] = ()
    code: Optional[int] = None  # once they have all ended
    busy: bool = False
    collectives: int = 0
    needs_peers: bool = False  # its ranks need those of other supervisors, so all share one fate
    script_decides: bool = False  # the script's own launcher may outlive or replace a failed rank
    others_work: bool = False  # those of the job's processes that are below no rank
    has_driver: bool = False  # one of those may replace its ranks, as a sweep does
    ignored: tuple[int, ...] = ()  # the signals that all its ranks ignore
    world: int = 0  # as a launcher has told its ranks
    has_saved: bool = False  # a process has written a file that may be a checkpoint
    has_resumed: bool = False  # a process has loaded a checkpoint that this job wrote
    has_heard_user_signal: bool = False  # SIGUSR1 or SIGUSR2 has come lately
    stopping: int = 0  # the signal that has asked it to stop
    lag: float = 0.0  # how long its last sample took, if that was unusually long

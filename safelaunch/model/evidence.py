"""What is known of a job at one moment.

A supervisor (one safelaunch process that watches ranks) describes its own ranks in a `NodeState`.
The leader (the supervisor that decides for the job) combines all of those into `Evidence`, from
which judge/ decides whether to end the job and explain/ works out why. The records nest like this:

    Evidence -> Rank -> Condition -> Join, Setup, Failure, Details
                     -> Record (in calls.py)

Most of the facts come from the probe, which is safelaunch's code inside each rank, and the rest
from /proc and NVML. A rank's "main thread" is the one that trains.

Unless a field says otherwise, a time is in seconds on the watching supervisor's clock (`Loop.now`).

A rank's profile is the record of how it spends its time, from which the job's pace is worked out.
An inspection is the detailed reading of a rank (its variables, threads and past calls) that is made
only for a report.
"""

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

# A time that means "this is still happening", so that its age is always 0. With real times, the
# evidence of a working rank would change at every sample, and would have to be sent again.
NOW = inf


class Join(NamedTuple):
    """A rank's call of init_process_group, or torchrun's wait for the other nodes."""

    world: int  # the world size that the rank gave; 0 for torchrun's wait
    endpoint: str = ""  # where the ranks meet: "host:port", a file:// URL, or "a store"
    done: bool = True  # The call has returned.
    offset: int = 0  # the rank that it claims, minus the rank that it was launched as
    debug: str = "OFF"  # the level of TORCH_DISTRIBUTED_DEBUG that is in effect
    late_debug: str = ""  # a level that was set after torch had read the variable, if any
    stack: Stack = ()  # where the call was made; left out once the rank has joined and is working
    obstacle: Optional[Obstacle] = None  # why this node cannot connect to the endpoint, if known
    timeout: float = 0.0  # in seconds; 0 if the script gave none
    backend: str = "gloo"  # or "nccl", whose default timeout is shorter
    has_spare_process: bool = False  # The job has a process that is not a rank, and may yet join.
    has_old_file: bool = False  # The file:// rendezvous was last written before the job began.
    # The fields below come in the probe's message. The observer clears those that differ from
    # rank to rank, so that ranks that do the same have equal evidence.
    rank: int = 0  # the rank that it claims
    began: int = 0  # in nanoseconds on the wall clock, as the Flight Recorder's times are
    has_failed: bool = False  # The call has raised an exception.
    # When the file of a file:// rendezvous had last been written as the rank began to join, in
    # seconds on the wall clock. 0 if there was no such file.
    file_written_at: float = 0

    @property
    def is_cut_off(self) -> bool:
        """Whether this node cannot reach the endpoint.

        A refused connection does not count: it only means that rank 0 is not listening yet.
        """
        return bool(self.obstacle and not self.obstacle.is_refusal)

    @property
    def cannot_meet_others(self) -> bool:
        """Whether the rank cannot connect, or torchrun still waits for nodes that have not come.

        Ranks that we cannot see normally count as working, which keeps a job from being ended as
        hung. They do not if this is true of all our live ranks.
        """
        is_torchruns_wait = not self.world
        return not self.done and (self.is_cut_off or is_torchruns_wait)


class Shape(NamedTuple):
    """The devices and nodes that a Lightning Trainer or Fabric has been set up for.

    It describes the first one that the script uses. Until one is used, it describes the last one
    that was made.
    """

    maker: str  # "Trainer" or "Fabric"
    devices: int  # on each node
    nodes: int
    distributed: bool = True  # Its strategy is a parallel one, such as DDP.
    # The class of its cluster environment, such as "SLURMEnvironment", or "unknown" if its
    # constructor has failed.
    environment: str = ""
    stack: Stack = ()  # where it was made
    trains_alone: bool = False  # It has begun to train with a strategy that is not parallel.
    follows_ddp: bool = False  # It trains alone after an earlier one has used all the ranks.
    is_used: bool = False  # The script has used it, as by fit(), and has not merely made it.
    prepared_for: float = 0.0  # seconds from the import of Lightning to that use


class Setup(NamedTuple):
    """How a rank's script has set itself up. judge/shapes.py compares this with the launch."""

    is_alone: bool = False  # The rank has joined no group, or has left without using its group.
    shape: Optional[Shape] = None  # None if no Trainer or Fabric has been seen
    # These three describe processes below the rank that have joined a group, as after mp.spawn.
    own_group: Stack = ()  # where they joined; empty unless there are several of them
    own_endpoint: str = ""  # the address at which they met
    own_ranks: tuple[int, ...] = ()  # the rank numbers that they took
    has_no_probe: bool = False  # The rank runs torch, but a wrapper has removed the probe.


class Failure(NamedTuple):
    """What is known of why a rank has failed, beyond its error and exit code."""

    out_of_memory: bool = False  # The kernel's OOM killer has killed it.
    failed_on_our_flag: bool = False  # A frame of its traceback holds the word `--devices`.
    # Sentences for the report's "seen:" lines, such as how much memory was in use when it failed.
    seen: tuple[str, ...] = ()
    gpu_fault: Optional[GpuFault] = None  # a recent fault of a GPU that the rank may be using


class Details(NamedTuple):
    """Facts about a rank that only a report or a note needs. They never decide an ending."""

    handling: Optional[Error] = None  # an exception that the rank is handling, and may survive
    main_is_idle: bool = False  # The main thread only waits, although the rank counts as working.
    worker: Stack = ()  # the stack of the DataLoader worker that it waits for
    # The rest are filled in only on a DetailRequest.
    issued_at: Stack = ()  # where it issued its pending collective, if `stack` does not show that
    inspection: Optional[Inspection] = None  # None if it was not asked, or did not answer
    lines_digest: int = 0  # equal for ranks that have run the same lines; 0 if not known
    lines: Optional[LinesRun] = None  # the lines themselves, which only a few ranks are asked for


class Condition(NamedTuple):
    """What a rank is doing.

    It holds no rank number, pid or time. So ranks that do the same can share one object, which
    keeps large jobs cheap. The stack and the other fields that change all the time are left at
    their defaults for a working rank, except in a report or in `safelaunch status`.
    """

    state: str  # WORKING, WAITING or another of the names in states.py
    phase: Phase = Phase.STARTED
    stack: Stack = ()  # of the main thread; empty if not known
    fresh: bool = True  # False if its probe, or its supervisor, has not answered lately
    inside: str = ""  # the distributed call that it waits in (see torch_calls.py), if any
    wait: Wait = Wait()  # what it waits for, if that is not a distributed call
    helped: bool = False  # Its other threads or processes are working, or its GPU is.
    uninterruptible: bool = False  # It is STOPPED inside the kernel, and not by a signal.
    is_attended: bool = False  # A person at a terminal or a debugger can make it continue.
    counts_calls: bool = True  # False if its backend has no counter, so that no collective shows
    join: Optional[Join] = None  # its latest init_process_group; None if it has made none
    left_from: Stack = ()  # where it began to exit, or was last seen before it was killed
    error: Optional[Error] = None  # the error with which it is exiting, or has exited
    code: Optional[int] = None  # its exit code, negative for a signal; None if alive or not known
    is_scripts_child: bool = False  # Another rank started it, and decides what its exit means.
    uses_nccl: bool = False  # It has made a process group that uses NCCL.
    gpu: Gpu = Gpu.UNSEEN  # what its GPU is doing
    setup: Setup = Setup()
    failure: Failure = Failure()
    details: Details = Details()

    @property
    def is_busy(self) -> bool:
        """Whether the rank is, or may be, doing work of any kind."""
        return self.state in (WORKING, SPINNING, UNKNOWN) or self.helped


class Rank(NamedTuple):
    """All that is known of one rank. The first properties are shortcuts into its `condition`."""

    number: int  # its global rank
    condition: Condition
    host: str = ""
    pid: int = 0  # of the process that trains, on that host; 0 if not known
    record: Record = Record()  # its process groups and pending calls
    # When the rank last did each of these things. NOW means that it did so in the latest sample.
    last_alive_at: float = NOW  # showed any sign of life (see judge/life.py)
    last_working_at: float = NOW  # was in the state WORKING
    last_progress_at: float = NOW  # made progress, which a loop that only polls or retries does not
    last_collective_at: float = NOW  # finished a collective
    left_at: float = NOW  # when it left its group or began to exit; NOW if it has done neither
    # A working rank has these two only in a report or in `safelaunch status`.
    step: Optional[int] = None  # optimizer steps so far; None if none has been seen
    steps_per_second: float = 0.0  # their recent rate; 0 if not known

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
        """The oldest pending call that the rank waits for, and any calls in the same batch.

        If it waits for none, this is just its oldest pending call, if it has one.
        """
        pending = self.record.pending
        first_awaited = next((call for call in pending if call.is_awaited), None)
        if not first_awaited:
            return [pending[0]] if pending else []
        if first_awaited.batch:
            return [call for call in pending if call.batch == first_awaited.batch]
        return [first_awaited]

    @property
    def oldest_call(self) -> Optional[Call]:
        """The pending call that holds the rank up, or None if the record does not show it.

        gloo's record leaves out sends, receives and new_group. A rank that waits in one of those
        is not held up by any gloo call that the record does have.
        """
        calls = self.first_calls
        if not calls:
            return None
        waits_in_an_unrecorded_call = self.inside in ("send", "recv", "new_group")
        if waits_in_an_unrecorded_call and calls[0].backend != "nccl":
            return None
        return calls[0]

    def with_condition(self, **changes: Any) -> "Rank":
        """Return a copy of the rank, with those changes to its condition."""
        return self._replace(condition=self.condition._replace(**changes))

    def with_details(self, **changes: Any) -> "Rank":
        """Return a copy of the rank, with those changes to its details."""
        return self.with_condition(details=self.details._replace(**changes))


def numbers(ranks: Iterable[Rank]) -> tuple[int, ...]:
    """Return the numbers of those ranks, sorted and without repeats."""
    return tuple(sorted({rank.number for rank in ranks}))


def cached_by_condition(compute: Callable[[Rank], T]) -> Callable[[Rank], T]:
    """Wrap a function of a rank so that it runs only once for each `Condition` object.

    Thousands of ranks may share one condition. The function must depend on nothing else of the
    rank. The cache goes by object identity, so use it only while those ranks are kept alive.
    """
    results: dict[int, T] = {}

    def cached(rank: Rank) -> T:
        key = id(rank.condition)
        if key not in results:
            results[key] = compute(rank)
        return results[key]

    return cached


class Evidence(NamedTuple):
    """The whole job at one moment, as far as one supervisor knows it."""

    now: float = 0  # the time against which the ranks' times are measured
    ranks: tuple[Rank, ...] = ()  # in order of their numbers
    launch: Launch = Launch()  # how the job was launched
    # False if the script's own launcher may outlive or replace a failed rank.
    failure_ends_job: bool = True
    profiles: tuple[ProfileSummary, ...] = ()  # how the ranks spend their time; only for a report
    others_work: bool = False  # `NodeState.others_work` is true on some node.
    has_driver: bool = False  # `NodeState.has_driver` is true on some node.
    lag: float = 0.0  # In this many seconds before `now`, some rank may have moved on unseen.
    branches: tuple[Branch, ...] = ()  # the branches that only some ranks ran; only for a report

    def having(self, *states: str) -> list[Rank]:
        """Return the ranks that are in any of those states."""
        return [rank for rank in self.ranks if rank.condition.state in states]

    @property
    def waiting(self) -> list[Rank]:
        """The ranks that wait for other ranks."""
        return self.having(WAITING)

    @property
    def live(self) -> list[Rank]:
        """The ranks that are not known to have exited. LOST ranks are among them."""
        return [rank for rank in self.ranks if rank.condition.state != GONE]

    @property
    def errors(self) -> str:
        """The type and text of each different error of the ranks, joined by newlines.

        Notes and advice in a report are chosen by searching this text for known messages.
        """
        return "\n".join({rank.error.label for rank in self.ranks if rank.error})

    @property
    def may_replace_failed_rank(self) -> bool:
        """Whether a rank has failed below a script that may be about to replace it.

        A script that is itself a rank cannot do so while it waits in a collective.
        """
        if self.failure_ends_job:
            return False
        return any(rank.code and not rank.condition.is_scripts_child for rank in self.ranks)

    @property
    def is_partial(self) -> bool:
        """Whether the job has ranks that no supervisor reports to us. Those may be working.

        The ranks that we see may then only be waiting for those, so their waits prove no deadlock.
        """
        known = len(self.ranks)
        if known < self.launch.world:
            return True
        if self.launch.ours and self.launch.world > 1:
            return False  # We launched every rank, so any other member of a group is not our job's.
        joins = (rank.join for rank in self.ranks)
        return any(join and join.done and join.world > known for join in joins)

    def age(self, time: float) -> float:
        """Return the seconds from `time` until `now`, which is 0 for NOW."""
        return max(0.0, self.now - time)


class Secret(NamedTuple):
    """A random text that all the nodes of a job have read from torch's rendezvous store.

    Supervisors that share no other secret use it to recognise each other when they link.
    """

    text: str
    host: str  # the host of that store
    is_agents: bool = False  # It was read by torchrun's agent, and not by a rank.


class NodeState(NamedTuple):
    """What one supervisor knows of the processes that it started. A peer sends it to the leader."""

    ranks: tuple[Rank, ...] = ()
    code: Optional[int] = None  # the exit code once those processes have all ended; else None
    busy: bool = False  # Some rank is busy (see `Condition.is_busy`), or `others_work` is true.
    # The most collectives that any of its ranks has issued. It is 0 while they are all working,
    # so that the state of a healthy node does not change.
    collectives: int = 0
    needs_peers: bool = False  # Its ranks need those of other supervisors, so all form one job.
    script_decides: bool = False  # The script's own launcher may outlive or replace a failed rank.
    others_work: bool = False  # Processes of the job that are not below any rank are working.
    has_driver: bool = False  # A process above the ranks may replace them, as a sweep does.
    ignored: tuple[int, ...] = ()  # the stopping signals that all its ranks ignore
    world: int = 0  # the WORLD_SIZE that a launcher below us gave its ranks; 0 if there is none
    has_saved: bool = False  # A process has written a file that may be a checkpoint.
    has_resumed: bool = False  # A process has loaded a checkpoint that this job wrote.
    has_heard_user_signal: bool = False  # SIGUSR1 or SIGUSR2 has arrived lately.
    stopping: int = 0  # the signal that has asked the supervisor to stop; 0 if none has
    lag: float = 0.0  # the seconds that its last sample took, if that was unusually long; else 0

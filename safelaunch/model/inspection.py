"""Records for an inspection: the detailed reading of a few ranks that is made only for a report.

The leader (the supervisor that decides for the job) sends a `DetailRequest`. On each node,
observe/inspection_source.py then asks the probes (safelaunch's code inside each rank) and builds an
`Inspection` for each chosen rank. None of this has any part in whether a job is ended.
"""

from typing import NamedTuple, Optional

from .frames import Error, Stack
from .waits import Awaited


class DetailRequest(NamedTuple):
    """What the leader wants to know about the ranks, beyond their stacks."""

    inspected: tuple[int, ...] = ()  # the ranks whose variables and threads are to be read
    # Those of them whose past collectives are to be read too, which holds the GIL for seconds.
    with_history: tuple[int, ...] = ()
    with_lines: tuple[int, ...] = ()  # the ranks whose record of lines (`LinesRun`) is wanted
    with_digests: bool = False  # Every rank is to give a checksum of its record of lines.
    ending: bool = False  # The job is about to be ended, so its ranks may be paused or signalled.
    with_threads: bool = False  # Every rank's threads are wanted, as by `status --stacks`.


class Value(NamedTuple):
    """A variable of the user's code, or a counter of a training framework."""

    name: str  # such as `step`, `len(batch)` or `x.shape`
    text: str  # its value, as probe/values.py shows it


class Helper(NamedTuple):
    """A thread of a rank other than the main one, or a process below the rank."""

    name: str  # empty for a native library's thread that has called into Python
    stack: Stack
    is_awaited: bool = False  # The main thread waits for this thread.
    communicates: bool = False  # This thread waits in a collective.
    # The rest are filled in only for a process.
    pid: int = 0  # 0 for a thread
    wait: Awaited = Awaited.NOTHING  # what the process waits for
    is_forked: bool = False  # multiprocessing has started it by fork.


class CallSite(NamedTuple):
    """A distributed call, and the place in the code from which it was made."""

    operation: str  # such as "all_reduce"
    stack: Stack


class History(NamedTuple):
    """A rank's past calls. Many calls come from the same site, so each site is stored once."""

    sites: tuple[CallSite, ...] = ()
    # For each call, oldest first: its group, its sequence number and its index into `sites`.
    calls: tuple[tuple[str, int, int], ...] = ()
    is_whole: bool = True  # The calls go back to the start of the job.
    times: tuple[int, ...] = ()  # when each of `calls` was issued, in µs on the rank's wall clock


class Inspection(NamedTuple):
    """The detailed reading of one rank. A field is empty if it does not apply or was not read."""

    values: tuple[Value, ...] = ()  # a framework's counters, then the variables, innermost first
    # The hook of Lightning or of a Hugging Face Trainer that is running, with its callback's class.
    hook: str = ""
    key: str = ""  # the name of the metric that Lightning is logging
    signal: int = 0  # the signal whose handler the main thread is running; 0 if none
    caught: Optional[Error] = None  # an exception that the rank has caught, and still holds
    no_gradient: tuple[str, ...] = ()  # the parameters for whose gradients DDP still waits
    modules: tuple[str, ...] = ()  # the modules that FSDP has run in this step
    helpers: tuple[Helper, ...] = ()  # its other threads, and then the processes below it
    groups_made: History = History()  # its calls of new_group
    history: History = History()  # its past collectives, from torch's Flight Recorder
    # An exception that the rank, or the DataLoader worker that it waits for, keeps catching.
    retried: Optional[Error] = None
    awaited_worker: int = 0  # the pid of the DataLoader worker whose batch it waits for, or 0

    @property
    def values_by_name(self) -> dict[str, str]:
        """The text of each value, by its name.

        Where a name repeats, a framework's counter wins, and then the innermost frame's variable.
        """
        return {value.name: value.text for value in reversed(self.values)}

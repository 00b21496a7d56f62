"""What a few ranks are asked once a job has stalled, and their answers. It only shapes reports."""

from typing import NamedTuple, Optional

from .frames import Error, Stack
from .waits import Awaited


class DetailRequest(NamedTuple):
    """What the leader wants to know of the ranks, beyond their stacks."""

    inspected: tuple[int, ...] = ()  # the ranks whose values and threads are to be read
    with_history: tuple[
        int, ...
    ] = ()  # those whose past calls are too, which holds the GIL for seconds
    with_lines: tuple[int, ...] = ()  # those whose record of lines is wanted
    with_digests: bool = False  # of every rank's record of lines
    ending: bool = False  # The job is about to be ended, so it may be disturbed.
    with_threads: bool = False  # of every rank, as `status --stacks` shows them


class Value(NamedTuple):
    name: str
    text: str


class Helper(NamedTuple):
    """Another thread of a rank, or a process below it."""

    name: str  # empty for a native library's thread that has called into Python
    stack: Stack
    is_awaited: bool = False  # by the main thread
    communicates: bool = False  # It waits in a collective.
    pid: int = 0  # This and the rest are told only of a process.
    wait: Awaited = Awaited.NOTHING
    is_forked: bool = False


class CallSite(NamedTuple):
    operation: str
    stack: Stack


class History(NamedTuple):
    sites: tuple[CallSite, ...] = ()
    calls: tuple[tuple[str, int, int], ...] = ()  # group, sequence number and site; oldest first
    is_whole: bool = True  # It goes back to the start of the job.
    times: tuple[int, ...] = ()  # at which each of the calls was issued, in µs


class Inspection(NamedTuple):
    values: tuple[Value, ...] = ()
    hook: str = ""  # of Lightning or a Hugging Face Trainer, with the class of its callback
    key: str = ""  # that is being logged
    signal: int = 0  # whose handler the main thread is in
    caught: Optional[Error] = None  # an exception that it has caught, and still holds
    no_gradient: tuple[str, ...] = ()  # the parameters for which DDP still waits
    modules: tuple[str, ...] = ()  # that FSDP has run in this step
    helpers: tuple[Helper, ...] = ()
    groups_made: History = History()
    history: History = History()
    retried: Optional[Error] = None  # an exception that it, or its awaited worker, keeps catching
    awaited_worker: int = 0  # the pid of the DataLoader worker whose batch it waits for

    @property
    def values_by_name(self) -> dict[str, str]:
        """Where names repeat, a framework's counter wins, and then the innermost frame's."""
        return {value.name: value.text for value in reversed(self.values)}

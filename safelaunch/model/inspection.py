"""What a few ranks are asked once a job has stalled, and their answers. It only shapes reports."""

from typing import NamedTuple

from .frames import Stack
from .waits import Awaited


class Inquiry(NamedTuple):
    inspected: tuple[int, ...] = ()  # the ranks to look into, which stand for those that do alike
    with_history: bool = False  # This holds the GIL for seconds.
    ending: bool = False  # The job is about to be ended, so it may be disturbed.


class Value(NamedTuple):
    scope: str  # the file and function that has it; empty for a framework's own counters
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


class Inspection(NamedTuple):
    values: tuple[Value, ...] = ()
    hook: str = ""  # of Lightning or a Hugging Face Trainer, that the main thread is in
    callback: str = ""  # the class whose hook that is
    key: str = ""  # that is being logged
    signal: int = 0  # whose handler the main thread is in
    helpers: tuple[Helper, ...] = ()
    groups_made: History = History()
    history: History = History()

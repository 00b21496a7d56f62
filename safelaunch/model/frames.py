"""Records for a place in the code, a stack of such places, and an error with its stack."""

from typing import NamedTuple


class Block(NamedTuple):
    """A statement that encloses a line: a loop, an `if` or an exception handler."""

    # "loop", "if", "else" or "cleanup". The last is a `finally`, or a handler that raises again or
    # exits. A decorator that tests the rank counts as an "if".
    kind: str
    line: int  # the line of its heading
    text: str = ""  # its heading, such as `if rank == 0:`
    can_be_cut_short: bool = False  # It is a loop that has a break, continue, return or except.


class Frame(NamedTuple):
    """A place in the code.

    Sampling fills in the first three fields. explain/source.py adds the rest for a report.
    """

    file: str
    line: int  # 0 if not known
    function: str
    text: str = ""  # the source text of the line
    blocks: tuple[Block, ...] = ()  # the statements that enclose the line, outermost first
    short_path: str = ""  # the file's path from the script's folder

    @property
    def file_and_line(self) -> tuple[str, int]:
        """The file and line, by which frames can be compared with or without their source text."""
        return self.file, self.line

    @property
    def label(self) -> str:
        """The text "file:function", against which patterns for known places are matched."""
        return f"{self.file}:{self.function}"

    @property
    def kind(self) -> str:
        """The kind of block, for a frame that stands for one block's heading."""
        return self.blocks[0].kind


Stack = tuple[Frame, ...]  # innermost frame first


class Error(NamedTuple):
    """An exception in a rank, or a failure that has no exception, such as a native crash."""

    type: str  # the name of the exception's class; empty if there was no exception
    text: str  # its message
    stack: Stack = ()  # its traceback, or the stack that faulthandler dumped
    # Where it was first raised, if another process, such as a DataLoader worker, has passed it on.
    worker: Stack = ()
    shape: str = ""  # the shape of the tensor, if a collective has raised it
    is_elsewhere: bool = False  # A native thread has crashed, and `stack` is the main thread's.
    code: int = 0  # the exit code of a SystemExit

    @property
    def label(self) -> str:
        """The type and message, as in the last line of a traceback."""
        return f"{self.type}: {self.text}"

    @property
    def is_a_failure(self) -> bool:
        """Whether this is a real error, and not an exception that Python uses for control flow.

        An exception that a rank is handling, or has caught, can explain a hang only if this is
        true.
        """
        return self.type not in ("SystemExit", "GeneratorExit", "StopIteration")

"""A line of code, a stack of them, and an error with its stack."""

from typing import NamedTuple


class Block(NamedTuple):
    """A statement that encloses a line: a loop, a test or an exception handler."""

    kind: str  # loop, if, else, or cleanup (a `finally`, or a handler that raises again or exits)
    line: int
    text: str = ""  # its heading, such as `if rank == 0:`
    can_be_cut_short: bool = False  # It is a loop that has a break, continue, return or except.


class Frame(NamedTuple):
    """A place in the code. Sampling fills three fields, and explain/source.py adds the rest."""

    file: str
    line: int
    function: str
    text: str = ""
    blocks: tuple[Block, ...] = ()  # outermost first
    short_path: str = ""  # from the script's folder

    @property
    def label(self) -> str:
        """The file and function, which the tables of known places are matched against."""
        return f"{self.file}:{self.function}"

    @property
    def kind(self) -> str:
        """The kind of block, for a frame that stands for one block's heading."""
        return self.blocks[0].kind


Stack = tuple[Frame, ...]  # innermost first


class Error(NamedTuple):
    type: str
    text: str
    stack: Stack = ()
    worker: Stack = ()  # where it was first raised, if another process has passed it on
    shape: str = ""  # of the tensor, if a collective has raised it
    is_elsewhere: bool = False  # A native thread has crashed, and the stack is the main thread's.
    code: int = 0  # of a SystemExit

    @property
    def label(self) -> str:
        return f"{self.type}: {self.text}"

    @property
    def is_a_failure(self) -> bool:
        return self.type not in ("SystemExit", "GeneratorExit", "StopIteration")

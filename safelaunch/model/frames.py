"""A line of code, a stack of them, and an error with its stack."""

from typing import NamedTuple


class Block(NamedTuple):
    """A statement that decides whether, or how often, a line is reached."""

    kind: str  # loop, if, else or cleanup; or the way out of a test: return, continue or break
    line: int
    text: str = ""  # its heading, such as `if rank == 0:`


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    text: str = ""
    blocks: tuple[Block, ...] = ()  # outermost first

    @property
    def label(self) -> str:
        """What the tables of known places are matched against."""
        return f"{self.file}:{self.function}"

    @property
    def kind(self) -> str:
        """Of a frame that stands for one block."""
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

"""A line of code, and a stack of them."""

from typing import NamedTuple


class Block(NamedTuple):
    """A statement that decides whether, or how often, a line is reached."""

    kind: str  # loop, if, or the way out that a test takes: return, continue or break
    line: int
    names: tuple[str, ...] = ()  # a loop's variables
    is_over_data: bool = False  # A loop's first line speaks of batches, a loader or the like.


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    text: str = ""
    marks: tuple[str, ...] = ()  # what the code around it does; see explain/marks.py
    blocks: tuple[Block, ...] = ()  # outermost first


Stack = tuple[Frame, ...]  # innermost first

"""What a probe says. It runs in the user's process, so its words are checked like any input."""

from __future__ import annotations

from typing import Any, NamedTuple, Optional

from .evidence import Error, Stack


class Hello(NamedTuple):
    parent: int
    variables: dict[str, Any]


class Answer(NamedTuple):
    thread: int
    stack: Stack
    sequences: tuple[int, ...]
    status: Optional[dict[str, Any]] = None
    handling: Optional[Error] = None
    uncaught: Optional[Error] = None
    threaded: bool = True  # until a deep poll says otherwise
    debugger: bool = False


class Joining(NamedTuple):
    rank: int
    world: int
    endpoint: str
    state: str  # joining, done or failed
    began: int
    stack: Stack
    debug: str
    late_debug: str


class Leaving(NamedTuple):
    how: str
    at: int
    code: Optional[int]
    stack: Stack
    error: Optional[Error]
    sequences: tuple[int, ...]


class Reaped(NamedTuple):
    pid: int
    status: int


class Spawned(NamedTuple):
    index: int  # type: ignore[assignment]

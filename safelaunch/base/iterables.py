"""Three small things that the standard library lacks."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from .types import Environ

T = TypeVar("T")
K = TypeVar("K")


def first(items: Iterable[T | None]) -> T | None:
    """The first that is true."""
    return next(filter(None, items), None)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def without(environ: Environ, names: str) -> dict[str, str]:
    """`names` is a regular expression."""
    return {name: value for name, value in environ.items() if not re.fullmatch(names, name)}

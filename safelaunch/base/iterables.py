"""Small helpers for iterables and mappings that the standard library lacks."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from .types import Environ

T = TypeVar("T")
K = TypeVar("K")


def first(items: Iterable[T | None]) -> T | None:
    """Return the first truthy item, or None if there is none."""
    return next(filter(None, items), None)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Group the items by their key, keeping their order. A missing key gives an empty list."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def without(environ: Environ, names: str) -> dict[str, str]:
    """Return a copy of the environment without the variables that match the regex `names`."""
    return {name: value for name, value in environ.items() if not re.fullmatch(names, name)}

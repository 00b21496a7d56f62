"""Aliases for types that are used all over the package."""

from collections.abc import Callable, Mapping
from typing import Any

Environ = Mapping[str, str]
Json = dict[str, Any]
Callback = Callable[[], object]

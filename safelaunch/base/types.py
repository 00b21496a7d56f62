"""Names for the types that recur all over the package."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Environ = Mapping[str, str]
Variables = dict[str, str]  # an environment that is being put together
Json = dict[str, Any]
Texts = tuple[str, ...]
Lines = list[str]
Argv = Sequence[str]
Pids = list[int]
Numbers = tuple[int, ...]
Callback = Callable[[], object]

"""Names for the probe's type annotations.

The probe runs inside the user's process and must not import `typing`, so only a type checker sees
the real definitions. At run time each name is None. That works because the modules that use them
have `from __future__ import annotations`, and so never evaluate an annotation.
"""

TYPE_CHECKING = False  # A type checker treats any variable of this name as True.
if TYPE_CHECKING:
    from collections.abc import Callable as Callable
    from collections.abc import Iterable as Iterable
    from types import CodeType
    from typing import Any as Any
    from typing import NoReturn as NoReturn

    Function = Callable[..., Any]
    Json = dict[str, Any]
    Location = tuple[CodeType, int]  # a code object and a line number
    Stack = list[tuple[str, int, str]]  # file, line and function, with the innermost frame first
else:
    Any = Callable = Function = Iterable = Json = NoReturn = Location = Stack = None

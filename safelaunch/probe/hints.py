"""Names for annotations. The probe must not import `typing`, so only a type checker sees them."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable as Callable
    from collections.abc import Iterable as Iterable
    from types import CodeType
    from typing import Any as Any
    from typing import NoReturn as NoReturn

    Function = Callable[..., Any]
    Json = dict[str, Any]
    Place = tuple[CodeType, int]
    Stack = list[tuple[str, int, str]]
else:
    Any = Callable = Function = Iterable = Json = NoReturn = Place = Stack = None

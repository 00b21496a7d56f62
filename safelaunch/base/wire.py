"""JSON from another process, checked against a NamedTuple's annotations as it is read."""

from __future__ import annotations

import functools
import json
import typing
from collections.abc import Callable
from enum import EnumMeta
from typing import Any, TypeVar

T = TypeVar("T")
_MOST_NUMBER = 2**63


class Malformed(ValueError):
    pass


def parse(line: bytes | str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise Malformed(str(error)) from None


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def decode(kind: type[T], value: object) -> T:
    """A NamedTuple may come as a list, or as an object whose other keys are ignored."""
    return typing.cast(T, _reader(typing.cast(Any, kind))(value))


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Union:
        present = _reader(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is tuple and arguments[-1] is ...:
        item = _reader(arguments[0])
        return lambda value: tuple(map(item, _expect(value, list)))
    if origin is tuple:
        items = list(map(_reader, arguments))
        return lambda value: tuple(read(v) for read, v in zip(items, _sized(value, len(items))))
    if isinstance(kind, EnumMeta):
        return functools.partial(_member, kind=kind)
    if hasattr(kind, "_fields"):
        return _record_reader(kind)
    return {float: _float, int: _int}.get(kind) or functools.partial(_expect, kind=origin or kind)


def _record_reader(kind: Any) -> Callable[[Any], Any]:
    fields = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}

    def read(value: Any) -> Any:
        try:
            if type(value) is dict:
                return kind(**{name: fields[name](value[name]) for name in fields if name in value})
            return kind(*[field(v) for field, v in zip(fields.values(), _expect(value, list))])
        except TypeError:
            raise Malformed(f"{kind.__name__} lacks a field") from None

    return read


def _expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise Malformed(f"expected {kind.__name__}")
    return value


def _member(value: Any, kind: Any) -> Any:
    try:
        return kind(value)
    except ValueError:
        raise Malformed(f"expected a {kind.__name__}") from None


def _sized(value: Any, size: int) -> Any:
    if len(_expect(value, list)) != size:
        raise Malformed(f"expected {size} items")
    return value


def _int(value: Any) -> int:
    if type(value) is not int or abs(value) > _MOST_NUMBER:
        raise Malformed("expected a whole number")
    return value


def _float(value: Any) -> float:
    return value if type(value) is float and value == value else float(_int(value))

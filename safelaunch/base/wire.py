"""JSON from another process, checked against a NamedTuple's annotations as it is read."""

from __future__ import annotations

import json
import typing
from collections.abc import Callable
from enum import EnumMeta
from functools import cache, partial
from typing import Any

from .iterables import T


class Malformed(ValueError):
    """The JSON is not what the annotations say."""


def parse(line: bytes | str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, TypeError, RecursionError) as error:
        raise Malformed(str(error)) from None


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def decode(kind: type[T], value: object) -> T:
    """A NamedTuple may come as a list, or as an object whose other keys are ignored."""
    return typing.cast(T, _reader(typing.cast(Any, kind))(value))


@cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin is typing.Union:
        present = _reader(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is tuple and arguments[-1] is ...:
        item = _reader(arguments[0])
        return lambda value: tuple(map(item, _expect(value, list)))
    if origin is tuple:
        items = list(map(_reader, arguments))
        return lambda value: tuple(read(v) for read, v in zip(items, _sized(value, len(items))))
    if hasattr(kind, "_fields"):
        return _record_reader(kind)
    if isinstance(kind, EnumMeta):
        members: list[Any] = list(kind)
        return lambda value: kind(_check(value, value in members))
    return {float: _float, int: _int}.get(kind) or partial(_expect, kind=origin or kind)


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


def _check(value: Any, is_right: bool) -> Any:
    if not is_right:
        raise Malformed("a value is not of the expected kind")
    return value


def _expect(value: Any, kind: type) -> Any:
    return _check(value, type(value) is kind)


def _sized(value: Any, size: int) -> Any:
    return _check(value, len(_expect(value, list)) == size)


def _int(value: Any) -> Any:
    return _check(value, type(value) is int and abs(value) <= 2**63)


def _float(value: Any) -> float:
    return value if type(value) is float and value == value else float(_int(value))

"""Encode and decode the JSON that safelaunch's processes exchange, one message to a line.

Data from another process is not trusted. `decode` checks it against a NamedTuple's type
annotations as it builds the record, and raises `Malformed` if it does not fit.
"""

from __future__ import annotations

import json
import math
import typing
from collections.abc import Callable
from enum import EnumMeta
from functools import cache, partial
from typing import Any

from .iterables import T

_LARGEST_INT = 2**63


class Malformed(ValueError):
    """The data is not JSON, or does not fit the expected type."""


def parse(line: bytes | str) -> Any:
    """Parse JSON. Any failure raises `Malformed`."""
    try:
        return json.loads(line)
    except (ValueError, TypeError, RecursionError) as error:
        raise Malformed(str(error)) from None


def encode(value: object) -> bytes:
    """Return the value as one line of compact JSON. A NamedTuple becomes a list."""
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def decode(kind: type[T], value: object) -> T:
    """Convert parsed JSON to the type `kind`, or raise `Malformed`.

    A NamedTuple may come as a list of its fields, or as an object. Unknown keys are ignored.
    """
    return typing.cast(T, _reader(typing.cast(Any, kind))(value))


@cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    """Return a function that checks parsed JSON and converts it to the type `kind`."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin is typing.Union:  # Optional[X] is the only union that is supported.
        read_present = _reader(arguments[0])
        return lambda value: None if value is None else read_present(value)
    if origin is tuple and arguments[-1] is ...:
        read_item = _reader(arguments[0])
        return lambda value: tuple(map(read_item, _expect(value, list)))
    if origin is tuple:
        return partial(_read_fixed_tuple, readers=list(map(_reader, arguments)))
    if hasattr(kind, "_fields"):
        return _record_reader(kind)
    if isinstance(kind, EnumMeta):
        members: list[Any] = list(kind)
        return lambda value: kind(_check(value, value in members))
    if kind is float:
        return _read_float
    if kind is int:
        return _read_int
    return partial(_expect, kind=origin or kind)


def _record_reader(kind: Any) -> Callable[[Any], Any]:
    """Return a function that builds the NamedTuple `kind` from a JSON object or list."""
    readers = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}

    def read_record(value: Any) -> Any:
        try:
            if type(value) is dict:
                given = {name: read(value[name]) for name, read in readers.items() if name in value}
                return kind(**given)
            items = _expect(value, list)
            return kind(*[read(item) for read, item in zip(readers.values(), items)])
        except TypeError:
            raise Malformed(f"{kind.__name__} lacks a field") from None

    return read_record


def _read_fixed_tuple(value: Any, readers: list[Callable[[Any], Any]]) -> tuple[Any, ...]:
    """Convert a list that must have exactly one item for each reader."""
    items = _expect(value, list)
    _check(items, len(items) == len(readers))
    return tuple(read(item) for read, item in zip(readers, items))


def _check(value: Any, is_right: bool) -> Any:
    """Return the value if `is_right`, or else raise `Malformed`."""
    if not is_right:
        raise Malformed("a value is not of the expected kind")
    return value


def _expect(value: Any, kind: type) -> Any:
    """Return the value if it has exactly that type, or else raise `Malformed`."""
    return _check(value, type(value) is kind)


def _read_int(value: Any) -> Any:
    """Accept an integer of bounded size. A bool is not accepted."""
    return _check(value, type(value) is int and abs(value) <= _LARGEST_INT)


def _read_float(value: Any) -> float:
    """Accept an integer, or any float but NaN."""
    if type(value) is float and not math.isnan(value):
        return value
    return float(_read_int(value))

"""`safelaunch.toml` and `[tool.safelaunch]`, as people really save them."""

from __future__ import annotations

import codecs
import os
import re
import shlex
import sys
from collections.abc import Iterator
from typing import Any

from ..base.errors import Refusal
from ..base.words import shorten
from .options import OPTIONS, nearest
from .settings import Given

MOST_BYTES = 1_000_000
_OUR_TABLE = r"""(?im)^[ \t\["']*(tool[ "']*\.[ "']*safelaunch|safelaunch[ "']*[.=])"""


def read() -> list[Given]:
    """The values of both files in the current folder, the stronger file's last."""
    given: list[Given] = []
    if os.path.isfile("pyproject.toml") and _mentions_us("pyproject.toml"):
        table = _table(_table(_parse("pyproject.toml"), "tool"), "safelaunch")
        given += _values(table, "pyproject.toml")
    if os.path.exists("safelaunch.toml"):
        document = _parse("safelaunch.toml")
        # A table moved over from pyproject.toml often keeps its header.
        nested = _table(_table(document, "tool"), "safelaunch") or _table(document, "safelaunch")
        given += _values(nested if nested and len(document) == 1 else document, "safelaunch.toml")
    return given


def _text(path: str) -> tuple[str, int]:
    with open(path, "rb") as file:
        data = file.read(MOST_BYTES + 1)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    # Bytes of another encoding are harmless in a comment; in a value they are refused below.
    return re.sub(r"\r+\n?", "\n", data.decode(encoding, "replace")), len(data)


def _mentions_us(path: str) -> bool:
    try:
        return bool(re.search(_OUR_TABLE, _text(path)[0]))
    except OSError:
        return False


def _parse(path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    if not os.path.isfile(path):
        raise Refusal(f"{path} is not a regular file; remove or rename it")
    try:
        text, size = _text(path)
        if size > MOST_BYTES:
            raise Refusal(f"{path} is over 1 MB, too large for a settings file")
        return tomllib.loads(text)
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        hint = 'text needs plain quotes, as in stall-timeout = "5m"'
        raise Refusal(f"{path} is not valid TOML: {error}; {hint}") from None


def _table(parent: dict[str, Any], name: str) -> dict[str, Any]:
    tables = [value for key, value in parent.items() if key.lower() == name]
    return tables[0] if tables and isinstance(tables[0], dict) else {}


def _values(table: dict[str, Any], path: str) -> Iterator[Given]:
    seen: dict[str, str] = {}
    for key, value in table.items():
        option = re.sub(r"[_ ]", "-", key.strip().lower())
        origin = f"{path}: {shorten(key, 60)}"
        if option not in OPTIONS:
            raise Refusal(f"{origin} is no setting; did you mean {nearest(option, [*OPTIONS])}?")
        if seen.setdefault(option, key) != key:
            raise Refusal(f"{origin} repeats {seen[option]}; keep one of them")
        if option == "env" and isinstance(value, dict):
            for name, text in value.items():
                where = f"{path}: env.{shorten(name, 60)}"
                yield Given(option, f"{name}={_scalar(text, where)}", where)
        elif isinstance(value, list) and option in ("env", "devices", "srun-args"):
            items = [_scalar(item, origin) for item in value]
            joined = {"devices": [",".join(items) + ","], "srun-args": [shlex.join(items)]}
            yield from (Given(option, text, origin) for text in joined.get(option, items))
        elif isinstance(value, bool) and OPTIONS[option].value:
            yield Given(option, "true" if value else "off", origin)
        else:
            yield Given(option, _scalar(value, origin), origin)


def _scalar(value: object, origin: str) -> str:
    if isinstance(value, (dict, list)):
        raise Refusal(f"{origin} takes a single value, not a list or a table")
    if "\ufffd" in str(value):
        raise Refusal(f"{origin} has bytes that are not UTF-8; save the file as UTF-8")
    return str(int(value) if isinstance(value, bool) else value)

"""Flags, variables and settings files as people really save them, merged into one `Settings`."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from json import detect_encoding
from typing import Any, NamedTuple

from ..base.errors import Refusal
from ..base.words import shorten, user
from .options import OPTIONS, Devices, Nodes, Option, nearest, word_list

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MOST_BYTES = 1_000_000
_TAKE_LISTS = ("env", "devices", "show-ranks", "srun-args", "notify")
_NOT_OPTIONS = "TOKEN RUN_ID RESTART_COUNT PROBE LEADER SHAPE EVENT SUMMARY REPORT".split()
# The parser's memory grows with the square of a key's parts.
_DEEP_KEY = r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){32}"""
_OUR_TABLE = r"""(?im)^[ \t\["']*(tool[ "']*\.[ "']*safelaunch|safelaunch[ "']*[.=])"""


class Given(NamedTuple):
    """One value as the user wrote it, and where."""

    option: str
    text: str
    origin: str


def _default(option: str) -> Any:
    return OPTIONS[option].parse(OPTIONS[option].default)


class Settings(NamedTuple):
    devices: Devices | None = None
    nodes: Nodes | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    via: str = _default("via")
    srun_args: tuple[str, ...] = ()
    python: str | None = None
    stall_timeout: float | None = _default("stall-timeout")
    progress_timeout: float = _default("progress-timeout")
    step_timeout: float = _default("step-timeout")
    on_stall: str = _default("on-stall")
    grace: float = _default("grace")
    restarts: int = _default("restarts")
    requeue: int = _default("requeue")
    notify: tuple[str, ...] = ()
    debug: bool = False
    env: Mapping[str, str] = {}
    run_dir: str | None = None
    log_ranks: bool = False
    show_ranks: frozenset[int] | None = None
    preflight: str = _default("preflight")
    no_probe: bool = False
    dry_run: bool = False
    given: Mapping[str, Given] = {}  # what won, by option; a variable is under "env NAME"


def merge(given: Iterable[Given]) -> Settings:
    """Later values win. Those that lose are checked too, or they would fail on another day."""
    values: dict[str, Any] = {}
    env: dict[str, str] = {}
    winners: dict[str, Given] = {}
    for item in given:
        value: Any = OPTIONS[item.option].read(item.text, item.origin)
        if item.option == "env":
            env[value[0]] = value[1]
            winners[f"env {value[0]}"] = item
        elif item.option == "notify":  # Those of one source add up, and replace a weaker one's.
            is_alike = winners.get("notify", item).origin == item.origin
            before = values.get("notify", ()) if is_alike else ()
            values["notify"] = () if value == "off" else (*before, value)
            winners["notify"] = item
        else:
            values[item.option.replace("-", "_")] = value
            winners[item.option] = item
    return Settings(**values, env=env, given=winners)


def from_variables(environ: Mapping[str, str]) -> Iterator[Given]:
    for option in OPTIONS:
        variable = "SAFELAUNCH_" + option.upper().replace("-", "_")
        text = environ.get(variable, "")
        if text.strip() and option == "env":
            pairs: Any = Option(option, "", word_list, "").read(text, variable)
            yield from (Given(option, pair, variable) for pair in pairs)
        elif text.strip():
            each = text.strip().splitlines() if option == "notify" else [text]
            yield from (Given(option, line, variable) for line in each)


def misspelt_variables(environ: Mapping[str, str]) -> Iterator[str]:
    known = [option.upper().replace("-", "_") for option in OPTIONS]
    for variable in environ:
        name = variable.removeprefix("SAFELAUNCH_")
        if name != variable and name not in known and name not in _NOT_OPTIONS:
            meant = nearest(name.upper(), [*known, "TOKEN"])
            why = f"; did you mean SAFELAUNCH_{meant}?" if meant else ": there is no such option"
            yield f"{shorten(variable, 60)} is ignored{why}"


def load(flags: Iterable[Given], environ: Mapping[str, str], script: str = "") -> Settings:
    return merge([*from_files(environ, script), *from_variables(environ), *flags])


def from_files(environ: Mapping[str, str], script: str = "") -> list[Given]:
    """The user's own defaults, and then both files of the current folder, the stronger last."""
    # Whoever owns the script can already run anything as the user.
    trusted = {0, os.geteuid(), os.stat(script).st_uid if script else 0}
    root = environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    given = _from_our_file(os.path.join(root, "safelaunch", "safelaunch.toml"), trusted)
    if _is_a_pyproject_of_ours("pyproject.toml"):
        table = _table(_table(_parse("pyproject.toml", trusted), "tool"), "safelaunch")
        given += _values(table, "pyproject.toml")
    return given + _from_our_file("safelaunch.toml", trusted)


def _from_our_file(path: str, trusted: set[int]) -> list[Given]:
    if not os.path.exists(path):
        return []
    document = _parse(path, trusted)
    # A table moved over from pyproject.toml often keeps its header.
    nested = _table(_table(document, "tool"), "safelaunch") or _table(document, "safelaunch")
    return list(_values(nested if nested and len(document) == 1 else document, path))


def files_in_parents() -> Iterator[str]:
    """A note on the nearest, unless the current folder has settings of its own."""
    folder = os.path.realpath(".") if os.path.exists(".") else "/"
    while True:
        ours, projects = (os.path.join(folder, n) for n in ("safelaunch.toml", "pyproject.toml"))
        if found := (os.path.exists(ours) and ours) or (
            _is_a_pyproject_of_ours(projects) and projects
        ):
            if not os.path.samefile(folder, "."):
                yield f"{found} is not read: settings come from the current folder. Run from there"
            return
        if folder == (folder := os.path.dirname(folder)):
            return


def _text(path: str) -> str:
    with open(path, "rb") as file:
        data = file.read(MOST_BYTES)
    # Bytes of another encoding are harmless in a comment; in a value they are refused below.
    return re.sub(r"\r+\n?", "\n", data.decode(detect_encoding(data), "replace"))


def _is_a_pyproject_of_ours(path: str) -> bool:
    try:
        return os.path.isfile(path) and bool(re.search(_OUR_TABLE, _text(path)))
    except OSError:
        return False


def _parse(path: str, trusted: set[int]) -> dict[str, Any]:
    for stranger in {os.lstat(path).st_uid, os.stat(path).st_uid} - trusted:
        problem = (
            f"{os.path.abspath(path)} belongs to {user(stranger)}, and could run anything as you"
        )
        raise Refusal(problem, fix="run from another folder, or put your own copy in its place")
    if not os.path.isfile(path):
        raise Refusal(f"{path} is not a regular file; remove or rename it")
    try:
        if os.path.getsize(path) > MOST_BYTES:
            raise Refusal(f"{path} is over 1 MB, too large for a settings file")
        if re.search(_DEEP_KEY, text := _text(path)):
            raise Refusal(f"{path} has a key with over 32 dots; a setting has at most three")
        return tomllib.loads(text)
    except MemoryError:
        raise Refusal(f"{path} has too many keys to be read; keep only the settings") from None
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        hint = 'text needs plain quotes, as in stall-timeout = "5m"'
        raise Refusal(f"{path} is not valid TOML: {shorten(str(error), 160)}; {hint}") from None


def _table(parent: dict[str, Any], name: str) -> dict[str, Any]:
    tables = [value for key, value in parent.items() if key.lower() == name]
    return tables[0] if tables and isinstance(tables[0], dict) else {}


def _values(table: dict[str, Any], path: str) -> Iterator[Given]:
    seen: dict[str, str] = {}
    for key, value in table.items():
        option = re.sub(r"[_ ]", "-", key.strip().lower())
        origin = f"{path}: {shorten(key, 60)}"
        if option not in OPTIONS:
            close = nearest(option, [*OPTIONS])
            fix = f"did you mean {close}?" if close else "safelaunch --help lists the settings"
            raise Refusal(f"{origin} is not a setting; {fix}")
        if seen.setdefault(option, key) != key:
            raise Refusal(f"{origin} repeats {seen[option]}; keep one of them")
        if option == "env" and isinstance(value, dict):
            for name, text in value.items():
                where = f"{path}: env.{shorten(name, 60)}"
                yield Given(option, f"{name}={_scalar(text, where)}", where)
        elif isinstance(value, list) and option in _TAKE_LISTS:
            items = [_scalar(item, origin) for item in value]
            joined = {name: [",".join(items) + ","] for name in ("devices", "show-ranks")}
            joined["srun-args"] = [shlex.join(items)]
            yield from (Given(option, text, origin) for text in joined.get(option, items))
        elif isinstance(value, bool) and OPTIONS[option].value:
            yield Given(option, "true" if value else "off", origin)
        else:
            yield Given(option, _scalar(value, origin), origin)


def _scalar(value: object, origin: str) -> str:
    if isinstance(value, (dict, list)):
        raise Refusal(f"{origin} takes a single value, not a list or a table")
    if isinstance(value, int) and value.bit_length() > 64:
        raise Refusal(f"{origin} is too large a number; give a smaller one")
    if "\ufffd" in str(value):
        raise Refusal(f"{origin} has bytes that are not UTF-8; save the file as UTF-8")
    return str(int(value) if isinstance(value, bool) else value)

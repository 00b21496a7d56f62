"""Flags, variables and settings files as people really save them, merged into one `Settings`."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from json import detect_encoding
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import Refusal
from ..base.toml import tomllib
from ..base.types import Environ, Json
from ..base.words import shorten, user
from .options import OPTIONS, Devices, Nodes, Option, nearest, word_list

MOST_BYTES = 1_000_000
_TAKE_LISTS = ("env", "devices", "show-ranks", "srun-args", "resume-args", "notify")
_NOT_OPTIONS = """TOKEN RUN_ID RESTART_COUNT PROBE PROBE_PID LEADER SHAPE EVENT SUMMARY
    REPORT""".split()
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
    resume_args: tuple[str, ...] = ()
    notify: tuple[str, ...] = ()
    debug: bool = False
    env: Mapping[str, str] = {}
    run_dir: str | None = None
    log_ranks: bool = False
    show_ranks: frozenset[int] | None = None
    preflight: str = _default("preflight")
    no_weight_checks: bool = False
    no_probe: bool = False
    dry_run: bool = False
    given: Mapping[str, Given] = {}  # what won, by option; a variable is under "env NAME"


def merge(given: Iterable[Given]) -> Settings:
    """Later values win. Those that lose are checked too, or they would fail on another day."""
    values: Json = {}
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


def from_variables(environ: Environ) -> Iterator[Given]:
    for option in OPTIONS:
        variable = "SAFELAUNCH_" + option.upper().replace("-", "_")
        text = environ.get(variable, "")
        texts: Any = text.strip().splitlines() if option == "notify" else [text]
        if option == "env":
            texts = Option(option, "", word_list, "").read(text, variable)
        yield from (Given(option, each, variable) for each in texts if text.strip())


def misspelt_variables(environ: Environ) -> Iterator[str]:
    known = [option.upper().replace("-", "_") for option in OPTIONS]
    for variable in environ:
        name = variable.removeprefix("SAFELAUNCH_")
        if name != variable and name not in known and name not in _NOT_OPTIONS:
            meant = nearest(name.upper(), [*known, "TOKEN"])
            why = f"; did you mean SAFELAUNCH_{meant}?" if meant else ": there is no such option"
            yield f"{shorten(variable, 60)} is ignored{why}"


def load(flags: Iterable[Given], environ: Environ, script: str = "") -> Settings:
    return merge([*from_files(environ, script), *from_variables(environ), *flags])


def from_files(environ: Environ, script: str = "") -> Iterator[Given]:
    """The user's own defaults, and then both files of the current folder, the stronger last."""
    # Whoever owns the script can already run anything as the user.
    trusted = {0, os.geteuid(), os.stat(script).st_uid if script else 0}
    root = environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    paths = f"{root}/safelaunch/safelaunch.toml", "pyproject.toml", "safelaunch.toml"
    for path in filter(_is_ours, paths):
        document = _parse(path, trusted)
        nested = _table(_table(document, "tool"), "safelaunch")
        if path != "pyproject.toml":  # A table that is moved from there often keeps its header.
            nested = (len(document) == 1 and (nested or _table(document, "safelaunch"))) or document
        yield from _values(nested, path)


def files_in_parents() -> Iterator[str]:
    """A note on the nearest, unless the current folder has settings of its own."""
    with suppress(OSError):
        here = Path.cwd()
        for folder in (here, *here.parents):
            for path in (f"{folder}/safelaunch.toml", f"{folder}/pyproject.toml"):
                if _is_ours(path):
                    if folder != here:
                        yield (
                            f"{path} is not read: settings come from the current folder. "
                            "Run from there"
                        )
                    return


def _text(path: str) -> str:
    with open(path, "rb") as file:
        data = file.read(MOST_BYTES)
    # Bytes of another encoding are harmless in a comment; in a value they are refused below.
    return re.sub(r"\r+\n?", "\n", data.decode(detect_encoding(data), "replace"))


def _is_ours(path: str) -> bool:
    if path.endswith("safelaunch.toml"):
        return os.path.exists(path)
    try:
        return os.path.isfile(path) and bool(re.search(_OUR_TABLE, _text(path)))
    except OSError:
        return False


def _parse(path: str, trusted: set[int]) -> Json:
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


def _table(parent: Json, name: str) -> Json:
    tables = [value for key, value in parent.items() if key.lower() == name]
    return tables[0] if tables and isinstance(tables[0], dict) else {}


def _values(table: Json, path: str) -> Iterator[Given]:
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
            joined = shlex.join(items) if option.endswith("-args") else ",".join(items) + ","
            for text in items if option in ("env", "notify") else [joined]:
                yield Given(option, text, origin)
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

"""Merges flags, SAFELAUNCH_* variables and settings files into one `Settings`.

From the weakest to the strongest, the sources are the user's own file under ~/.config,
pyproject.toml, safelaunch.toml, the variables, and the flags. Each source yields `Given` values as
text, and `merge` parses them all by the table in `options.py`. Files are read leniently, as people
really save them: in UTF-8 or UTF-16, with any line endings, and with keys in any case.
"""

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

_MAX_FILE_BYTES = 1_000_000
# In a settings file, these options may have a TOML list as their value.
_LIST_OPTIONS = ("env", "devices", "show-ranks", "srun-args", "resume-args", "notify")
# These SAFELAUNCH_* variables are not options, but have other uses, so they are not misspellings.
_OTHER_VARIABLES = """TOKEN RUN_ID RESTART_COUNT PROBE PROBE_PID LEADER SHAPE EVENT SUMMARY
    REPORT""".split()
# Matches a key with 32 dots. The TOML parser's memory grows with the square of a key's parts.
_DEEP_KEY = r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){32}"""
# Matches a line of pyproject.toml that starts [tool.safelaunch], as a header or as a dotted key.
_OUR_TABLE = r"""(?im)^[ \t\["']*(tool[ "']*\.[ "']*safelaunch|safelaunch[ "']*[.=])"""


class Given(NamedTuple):
    """One value of an option, as the user wrote it."""

    option: str  # a key of OPTIONS
    text: str
    origin: str  # the flag, variable, or file and key that it came from, for messages


def _default(option: str) -> Any:
    """Return the parsed default of an option."""
    return OPTIONS[option].parse(OPTIONS[option].default)


class Settings(NamedTuple):
    """The value of every option; `options.py` says what each means.

    Durations are in seconds, and infinite for `off`. None means that the option was not given,
    unless a comment says otherwise.
    """

    devices: Devices | None = None
    nodes: Nodes | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    via: str = _default("via")
    srun_args: tuple[str, ...] = ()
    python: str | None = None
    stall_timeout: float | None = _default("stall-timeout")  # None is `auto`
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
    show_ranks: frozenset[int] | None = None  # None is `all`
    preflight: str = _default("preflight")
    no_weight_checks: bool = False
    no_probe: bool = False
    dry_run: bool = False
    # Where each value in force came from, by option. An --env variable is under "env NAME".
    given: Mapping[str, Given] = {}


def load(flags: Iterable[Given], environ: Environ, script: str = "") -> Settings:
    """Return the settings from all sources. `script` is the path of the script, if there is one."""
    return merge([*from_files(environ, script), *from_variables(environ), *flags])


def merge(given: Iterable[Given]) -> Settings:
    """Parse values into `Settings`. A later value overrides an earlier one.

    Overridden values are validated too. Otherwise a mistake in a file would show only on the day
    when no flag overrides it.
    """
    values: Json = {}
    env: dict[str, str] = {}
    in_force: dict[str, Given] = {}
    for item in given:
        value: Any = OPTIONS[item.option].read(item.text, item.origin)
        if item.option == "env":
            name, text = value
            env[name] = text
            in_force[f"env {name}"] = item
        elif item.option == "notify":
            # Recipients from one source add up, and replace those from a weaker source.
            is_same_source = in_force.get("notify", item).origin == item.origin
            earlier = values.get("notify", ()) if is_same_source else ()
            values["notify"] = () if value == "off" else (*earlier, value)
            in_force["notify"] = item
        else:
            values[item.option.replace("-", "_")] = value
            in_force[item.option] = item
    return Settings(**values, env=env, given=in_force)


def from_variables(environ: Environ) -> Iterator[Given]:
    """Yield the values of the SAFELAUNCH_<OPTION> variables. A blank variable counts as unset."""
    for option in OPTIONS:
        variable = "SAFELAUNCH_" + option.upper().replace("-", "_")
        text = environ.get(variable, "")
        texts: Any
        if option == "notify":  # One recipient is on each line.
            texts = text.strip().splitlines()
        elif option == "env":  # The NAME=VALUE pairs are quoted as in a shell.
            texts = Option(option, "", word_list, "").read(text, variable)
        else:
            texts = [text]
        if text.strip():
            yield from (Given(option, each, variable) for each in texts)


def misspelt_variables(environ: Environ) -> Iterator[str]:
    """Yield a note for each SAFELAUNCH_* variable that safelaunch does not know.

    Without the note at launch, a misspelt setting would be ignored silently.
    """
    known = [option.upper().replace("-", "_") for option in OPTIONS]
    for variable in environ:
        name = variable.removeprefix("SAFELAUNCH_")
        if name != variable and name not in known and name not in _OTHER_VARIABLES:
            meant = nearest(name.upper(), [*known, "TOKEN"])
            why = f"; did you mean SAFELAUNCH_{meant}?" if meant else ": there is no such option"
            yield f"{shorten(variable, 60)} is ignored{why}"


def from_files(environ: Environ, script: str = "") -> Iterator[Given]:
    """Yield the values in the user's own file and the current folder's two, the strongest last."""
    trusted_owners = {0, os.geteuid()}
    if script:  # Whoever owns the script can already run anything as the user.
        trusted_owners.add(os.stat(script).st_uid)
    config_home = environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    paths = f"{config_home}/safelaunch/safelaunch.toml", "pyproject.toml", "safelaunch.toml"
    for path in filter(_has_our_settings, paths):
        document = _parse_file(path, trusted_owners)
        yield from _values_in(_settings_table(document, path), path)


def _settings_table(document: Json, path: str) -> Json:
    """Return the table of a TOML document that holds our settings."""
    under_tool = _subtable(_subtable(document, "tool"), "safelaunch")
    if path == "pyproject.toml":
        return under_tool
    if len(document) == 1:  # Settings that were moved from pyproject.toml often keep their header.
        return under_tool or _subtable(document, "safelaunch") or document
    return document


def files_in_parents() -> Iterator[str]:
    """Yield a note that the nearest settings file in a parent folder is not read.

    There is no note if the current folder has settings of its own.
    """
    with suppress(OSError):
        here = Path.cwd()
        for folder in (here, *here.parents):
            for path in (f"{folder}/safelaunch.toml", f"{folder}/pyproject.toml"):
                if _has_our_settings(path):
                    if folder != here:
                        yield (
                            f"{path} is not read: settings come only from the current folder. "
                            "To use that file, run safelaunch from its folder"
                        )
                    return


def _read_text(path: str) -> str:
    """Return a file's text, whatever its Unicode encoding and its line endings."""
    with open(path, "rb") as file:
        data = file.read(_MAX_FILE_BYTES)
    # Undecodable bytes are harmless in a comment. In a value, `_scalar_text` refuses them.
    return re.sub(r"\r+\n?", "\n", data.decode(detect_encoding(data), "replace"))


def _has_our_settings(path: str) -> bool:
    """Return whether a path is a safelaunch.toml, or a pyproject.toml that has our table."""
    if path.endswith("safelaunch.toml"):
        return os.path.exists(path)
    try:
        return os.path.isfile(path) and bool(re.search(_OUR_TABLE, _read_text(path)))
    except OSError:
        return False


def _check_owner(path: str, trusted_owners: set[int]) -> None:
    """Refuse a file, or a link to it, that belongs to somebody else.

    Settings such as `python` and `notify` name programs, which would run as the user.
    """
    untrusted = {os.lstat(path).st_uid, os.stat(path).st_uid} - trusted_owners
    if untrusted:
        owner = user(untrusted.pop())
        raise Refusal(
            f"{os.path.abspath(path)} belongs to {owner}, and could run anything as you",
            fix="run from another folder, or put your own copy in its place",
        )


def _parse_file(path: str, trusted_owners: set[int]) -> Json:
    """Return the TOML document in a file. Raise `Refusal` if it is unsafe or unreadable."""
    _check_owner(path, trusted_owners)
    if not os.path.isfile(path):
        raise Refusal(f"{path} is not a regular file; remove or rename it")
    try:
        if os.path.getsize(path) > _MAX_FILE_BYTES:
            raise Refusal(f"{path} is over 1 MB, too large for a settings file")
        text = _read_text(path)
        if re.search(_DEEP_KEY, text):
            raise Refusal(f"{path} has a key with over 32 dots; a setting has at most three")
        return tomllib.loads(text)
    except MemoryError:
        raise Refusal(f"{path} has too many keys to be read; keep only the settings") from None
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        hint = 'text needs plain quotes, as in stall-timeout = "5m"'
        raise Refusal(f"{path} is not valid TOML: {shorten(str(error), 160)}; {hint}") from None


def _subtable(parent: Json, name: str) -> Json:
    """Return the table under a key that is spelt in any case, or an empty table."""
    tables = [value for key, value in parent.items() if key.lower() == name]
    return tables[0] if tables and isinstance(tables[0], dict) else {}


def _values_in(table: Json, path: str) -> Iterator[Given]:
    """Yield the values in a table of settings. Refuse a key that is unknown or repeated."""
    key_of_option: dict[str, str] = {}
    for key, value in table.items():
        option = re.sub(r"[_ ]", "-", key.strip().lower())
        origin = f"{path}: {shorten(key, 60)}"
        if option not in OPTIONS:
            meant = nearest(option, [*OPTIONS])
            fix = f"did you mean {meant}?" if meant else "safelaunch --help lists the settings"
            raise Refusal(f"{origin} is not a setting; {fix}")
        if option in key_of_option:
            raise Refusal(f"{origin} repeats {key_of_option[option]}; keep one of them")
        key_of_option[option] = key
        if option == "env" and isinstance(value, dict):
            for name, text in value.items():
                where = f"{path}: env.{shorten(name, 60)}"
                yield Given(option, f"{name}={_scalar_text(text, where)}", where)
        else:
            yield from (Given(option, text, origin) for text in _flag_texts(option, value, origin))


def _flag_texts(option: str, value: object, origin: str) -> list[str]:
    """Return a TOML value as it would be written on the command line, once for each flag."""
    if isinstance(value, list) and option in _LIST_OPTIONS:
        items = [_scalar_text(item, origin) for item in value]
        if option in ("env", "notify"):
            return items
        if option.endswith("-args"):
            return [shlex.join(items)]
        return [",".join(items) + ","]  # With the comma, `devices = [2]` is GPU 2, not two ranks.
    if isinstance(value, bool) and OPTIONS[option].value:
        return ["true" if value else "off"]
    return [_scalar_text(value, origin)]


def _scalar_text(value: object, origin: str) -> str:
    """Return a single TOML value as text. A boolean becomes 1 or 0."""
    if isinstance(value, (dict, list)):
        raise Refusal(f"{origin} takes a single value, not a list or a table")
    if isinstance(value, int) and value.bit_length() > 64:
        raise Refusal(f"{origin} is too large a number; give a smaller one")
    if "\ufffd" in str(value):
        raise Refusal(f"{origin} has bytes that are not UTF-8; save the file as UTF-8")
    return str(int(value) if isinstance(value, bool) else value)

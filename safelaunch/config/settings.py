"""Flags, variables and settings files, merged into one `Settings`."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .options import OPTIONS, Devices, Nodes, Option, word_list


class Given(NamedTuple):
    """One value as the user wrote it, and where."""

    option: str
    text: str
    origin: str


class Settings(NamedTuple):
    devices: Devices | None = None
    nodes: Nodes | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    via: str = "auto"
    srun_args: tuple[str, ...] = ()
    python: str | None = None
    stall_timeout: float = 300
    progress_timeout: float = math.inf
    on_stall: str = "kill"
    grace: float = 30
    restarts: int = 0
    debug: bool = False
    env: Mapping[str, str] = {}
    run_dir: str | None = None
    log_ranks: bool = False
    preflight: str = "auto"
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
        else:
            values[item.option.replace("-", "_")] = value
            winners[item.option] = item
    return Settings(**values, env=env, given=winners)


def from_variables(environ: Mapping[str, str]) -> Iterator[Given]:
    for option in OPTIONS:
        variable = "SAFELAUNCH_" + option.upper().replace("-", "_")
        text = environ.get(variable, "")
        if option == "env":
            pairs: Any = Option(option, "", word_list, "").read(text, variable)
            yield from (Given(option, pair, variable) for pair in pairs)
        elif text.strip():
            yield Given(option, text, variable)


def load(flags: Iterable[Given], environ: Mapping[str, str]) -> Settings:
    stored: list[Given] = []
    if os.path.exists("pyproject.toml") or os.path.exists("safelaunch.toml"):
        from . import settings_files

        stored = settings_files.read()
    return merge([*stored, *from_variables(environ), *flags])

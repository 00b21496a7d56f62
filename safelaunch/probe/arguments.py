"""Keep the `--devices N` that safelaunch read from failing a parser that has no such option."""

from __future__ import annotations

import sys

from . import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install(flag: list[str]) -> None:
    withheld = False

    def parse(original: Any, parser: Any, words: list[str], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal withheld
        at = _find(flag, words)
        if at is not None and not _takes_devices(parser) and _find(flag, sys.argv) is not None:
            words, withheld = [*words[:at], *words[at + len(flag) :]], True
        elif withheld and at is None and "--devices" in parser._option_string_actions:
            # A second parser, reading what the first left over, does want it.
            words, withheld = [*words, *flag], False
        return original(parser, words, *args, **kwargs)

    # The private method is the one that jsonargparse, and so LightningCLI, goes through too.
    imports.patch("argparse", "ArgumentParser._parse_known_args", parse)


def _find(flag: list[str], words: list[str]) -> int | None:
    return next((at for at in range(len(words)) if list(words[at : at + len(flag)]) == flag), None)


def _takes_devices(parser: Any) -> bool:
    commands = [getattr(action, "_name_parser_map", {}) for action in parser._actions]
    below = (command for table in commands for command in table.values())
    return "--devices" in parser._option_string_actions or any(map(_takes_devices, below))

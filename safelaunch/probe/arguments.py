"""Keep the `--devices N` that safelaunch read from failing a parser that has no such option."""

from __future__ import annotations

import os
import sys

from . import imports
from .frames import stack_here
from .hints import Any

_flag: list[str] = []
_unmasked: list[str] = []
_withheld = False


def install(flag: list[str], unmasked: str) -> None:
    """Patch the known parsers. `unmasked` is described in plan/commands.py, which writes it."""
    _flag.extend(flag)
    _unmasked.extend(filter(None, unmasked.split("|")))
    # The private method is the one that jsonargparse, and so LightningCLI, goes through too.
    imports.patch("argparse", "ArgumentParser._parse_known_args", _argparse)
    for module in ("click.core", "typer._click.core"):
        imports.patch(module, "Command.parse_args", _click)
    imports.patch("absl.flags._flagvalues", "FlagValues._parse_args", _absl)
    imports.patch("fire.core", "_CallAndUpdateTrace", _fire)


def _leave_the_gpus_to_the_script() -> None:
    """Show all GPUs again, because the script reads `--devices 2,3` and picks those itself."""
    while _unmasked:
        name, is_set, value = _unmasked.pop().partition("=")
        if is_set:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)


def is_held_by(traceback: Any) -> bool:
    """Return whether a failing frame of the script has our flag in a variable.

    A script that reads `sys.argv` by hand, as nanoGPT does, may fail on it with a bare assert.
    """
    while _flag and traceback:
        values = list(traceback.tb_frame.f_locals.values())
        if any(type(value) is str and value == _flag[0] for value in values):
            return True
        traceback = traceback.tb_next
    return False


def _find(words: Any) -> int | None:
    return next(
        (at for at in range(len(words)) if list(words[at : at + len(_flag)]) == _flag), None
    )


def _without_flag(words: Any) -> Any:
    at = _find(words)
    if at is None or _find(sys.argv) is None:
        return words
    return [*words[:at], *words[at + len(_flag) :]]


def _argparse(original: Any, parser: Any, words: list[str], /, *args: Any, **kwargs: Any) -> Any:
    global _withheld
    if _withheld and _find(words) is None and "--devices" in parser._option_string_actions:
        # A second parser, reading what the first left over, does want it.
        words = [*words, *_flag]
        _withheld = False
    at = _find(words)
    if at is not None and _argparse_takes_it(parser):
        _leave_the_gpus_to_the_script()
    is_wanted = at is None or _argparse_takes_it(parser) or _script_wants_the_rest()
    if not is_wanted and not _falls_in_a_remainder(parser, words[:at]):
        _withheld = True
        words = _without_flag(words)
    return original(parser, words, *args, **kwargs)


def _argparse_takes_it(parser: Any) -> bool:
    commands = [getattr(action, "_name_parser_map", {}) for action in parser._actions]
    below = (command for table in commands for command in table.values())
    return "--devices" in parser._option_string_actions or any(map(_argparse_takes_it, below))


def _falls_in_a_remainder(parser: Any, before: list[str]) -> bool:
    """An argparse.REMAINDER takes all from the first word that belongs to no option."""
    options = parser._option_string_actions
    is_a_value = [word in options and options[word].nargs != 0 for word in ["", *before]]
    has_begun = any(
        not word.startswith("-") and not taken for word, taken in zip(before, is_a_value)
    )
    return has_begun and any(action.nargs == "..." for action in parser._actions)


def _script_wants_the_rest() -> bool:
    """It has called parse_known_args itself. A library that does so goes on to refuse the rest."""
    stack = stack_here()
    at = next(at for at, (file, *_) in enumerate(stack) if not file.endswith("/argparse.py"))
    return stack[at - 1][2].startswith("parse_known") and "-packages/" not in stack[at][0]


def _click(original: Any, command: Any, context: Any, words: list[str], /) -> Any:
    takes_it = any("--devices" in each.opts for each in command.params)
    if takes_it:
        _leave_the_gpus_to_the_script()
    keeps = takes_it or context.ignore_unknown_options
    # A group hands what follows a command's name to that command, which decides for itself.
    names = (at for at, word in enumerate(words) if word in getattr(command, "commands", ()))
    own = next(names, len(words))
    return original(
        command, context, words if keeps else [*_without_flag(words[:own]), *words[own:]]
    )


def _absl(original: Any, flags: Any, words: list[str], known_only: bool) -> Any:
    if "devices" in flags:
        _leave_the_gpus_to_the_script()
    keeps = known_only or "devices" in flags
    return original(flags, words if keeps else _without_flag(words), known_only)


def _fire(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """fire calls the function first, and then fails on what that has left over."""
    code = getattr(args[0], "__code__", None) if args else None
    if code and "devices" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        _leave_the_gpus_to_the_script()
    result, rest = original(*args, **kwargs)
    return result, _without_flag(rest) if list(rest) == _flag else rest

"""Keep the `--devices N` that safelaunch read from failing a parser that has no such option.

In `safelaunch train.py --devices 2`, safelaunch reads the flag and also leaves it on the script's
command line, because the script may have an option of that name. The probe (the part of safelaunch
inside the script's process) patches argparse, click, typer, absl and fire. Each patch removes the
flag unless the parser accepts it. "The flag" below means those words.
"""

from __future__ import annotations

import os
import sys

from . import imports
from .frames import stack_here
from .hints import Any

_ARGPARSE_REMAINDER = "..."  # the value of argparse.REMAINDER

_flag: list[str] = []  # the words as they were typed, such as ["--devices", "2"]
# The GPU variables as the user had them: `NAME=VALUE`, or only `NAME` for one that was not set.
_original_gpu_variables: list[str] = []
_was_flag_removed = False  # True once the flag has been removed from an argparse parser's input


def install(flag: list[str], original_gpu_variables: str) -> None:
    """Patch each known parser when it is imported.

    `original_gpu_variables` has `|` between its items. plan/commands.py writes it as `unmasked`.
    """
    _flag.extend(flag)
    _original_gpu_variables.extend(item for item in original_gpu_variables.split("|") if item)
    # Patch the private method, because jsonargparse, and so LightningCLI, goes through it too.
    imports.patch("argparse", "ArgumentParser._parse_known_args", _parse_with_argparse)
    for module in ("click.core", "typer._click.core"):
        imports.patch(module, "Command.parse_args", _parse_with_click)
    imports.patch("absl.flags._flagvalues", "FlagValues._parse_args", _parse_with_absl)
    imports.patch("fire.core", "_CallAndUpdateTrace", _call_with_fire)


def _restore_gpu_variables() -> None:
    """Show all GPUs again, because the script reads `--devices 2,3` and picks those itself."""
    while _original_gpu_variables:
        name, equals_sign, value = _original_gpu_variables.pop().partition("=")
        if equals_sign:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)


def is_flag_in_traceback(traceback: Any) -> bool:
    """Return whether a frame of this traceback has the flag's first word in a variable.

    A script that reads `sys.argv` by hand, as nanoGPT does, may fail on it with a bare assert.
    """
    while _flag and traceback:
        values = list(traceback.tb_frame.f_locals.values())
        if any(type(value) is str and value == _flag[0] for value in values):
            return True
        traceback = traceback.tb_next
    return False


def _index_of_flag(words: Any) -> int | None:
    """Return where the flag begins in a list of arguments, or None if it is not there."""
    for index in range(len(words)):
        if list(words[index : index + len(_flag)]) == _flag:
            return index
    return None


def _without_flag(words: Any) -> Any:
    """Return the arguments without the flag, or unchanged if `sys.argv` does not have the flag."""
    index = _index_of_flag(words)
    if index is None or _index_of_flag(sys.argv) is None:
        return words
    return [*words[:index], *words[index + len(_flag) :]]


def _parse_with_argparse(
    original: Any, parser: Any, words: list[str], /, *args: Any, **kwargs: Any
) -> Any:
    """Wrap argparse's parsing, to remove the flag unless the parser or the script can take it."""
    global _was_flag_removed
    if (
        _was_flag_removed
        and _index_of_flag(words) is None
        and "--devices" in parser._option_string_actions
    ):
        # This is a second parser that reads what the first left over, and it does want the flag.
        words = [*words, *_flag]
        _was_flag_removed = False
    index = _index_of_flag(words)
    if index is not None:
        if _has_devices_option(parser):
            _restore_gpu_variables()
        elif not _script_called_parse_known_args() and not _is_in_remainder(parser, words[:index]):
            _was_flag_removed = True
            words = _without_flag(words)
    return original(parser, words, *args, **kwargs)


def _has_devices_option(parser: Any) -> bool:
    """Return whether an argparse parser, or any of its subcommands, has a `--devices` option."""
    if "--devices" in parser._option_string_actions:
        return True
    for action in parser._actions:
        subparsers = getattr(action, "_name_parser_map", {})
        if any(_has_devices_option(subparser) for subparser in subparsers.values()):
            return True
    return False


def _is_in_remainder(parser: Any, words_before: list[str]) -> bool:
    """Return whether an `argparse.REMAINDER` argument takes the flag, which follows these words.

    Such an argument takes everything from the first word that belongs to no option.
    """
    if not any(action.nargs == _ARGPARSE_REMAINDER for action in parser._actions):
        return False
    options = parser._option_string_actions
    previous = ""
    for word in words_before:
        is_value_of_option = previous in options and options[previous].nargs != 0
        if not word.startswith("-") and not is_value_of_option:
            return True
        previous = word
    return False


def _script_called_parse_known_args() -> bool:
    """Return whether the script itself called `parse_known_args`, and so expects unknown words.

    An installed library does not count, because it goes on to refuse the words that are left over.
    """
    stack = stack_here()  # innermost first, so argparse's own frames come before their caller's
    depth = next(at for at, (file, _, _) in enumerate(stack) if not file.endswith("/argparse.py"))
    _, _, called_function = stack[depth - 1]
    calling_file, _, _ = stack[depth]
    return called_function.startswith("parse_known") and "-packages/" not in calling_file


def _parse_with_click(original: Any, command: Any, context: Any, words: list[str], /) -> Any:
    """Wrap click's and typer's parsing, to remove the flag unless the command can take it."""
    has_option = any("--devices" in parameter.opts for parameter in command.params)
    if has_option:
        _restore_gpu_variables()
    # A group passes the words after a subcommand's name to that subcommand, which comes through
    # this function again. So only the words before that name are looked at here.
    own_count = len(words)
    for index, word in enumerate(words):
        if word in getattr(command, "commands", ()):
            own_count = index
            break
    if not has_option and not context.ignore_unknown_options:
        words = [*_without_flag(words[:own_count]), *words[own_count:]]
    return original(command, context, words)


def _parse_with_absl(original: Any, flags: Any, words: list[str], known_only: bool) -> Any:
    """Wrap absl's parsing, to remove the flag unless it is defined or unknown flags are allowed."""
    if "devices" in flags:
        _restore_gpu_variables()
    elif not known_only:
        words = _without_flag(words)
    return original(flags, words, known_only)


def _call_with_fire(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap fire's call of the script's function, to remove the flag if nothing else is left over.

    fire calls the function first, and only then fails on the words that the function did not take.
    """
    code = getattr(args[0], "__code__", None) if args else None  # of the script's function
    if code:
        parameter_names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if "devices" in parameter_names:
            _restore_gpu_variables()
    result, left_over = original(*args, **kwargs)
    if list(left_over) == _flag:
        left_over = _without_flag(left_over)
    return result, left_over

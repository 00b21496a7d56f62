"""Splits the command line into safelaunch's options, python's, torchrun's, and the script's part.

safelaunch stands in for both `python` and `torchrun`, so it accepts the options of both before the
script's name. Everything after that name belongs to the script. The one exception is `--devices`,
which safelaunch reads there too, as in `safelaunch train.py --devices 3`.

Values stay text here. `settings.py` parses them, and `command.py` works out what to execute.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

from ..base import redact
from ..base.errors import Refusal
from ..base.types import Environ
from ..base.words import shorten
from .options import OPTIONS, devices, nearest
from .settings import Given

# The origin that messages give for a `--devices` that was read from the script's arguments.
AFTER_SCRIPT = "--devices after the script"

# These options are probably misplaced if they come after the script. The others are not listed,
# because a script may well have a --debug, --env or --nodes of its own.
_DISTINCTIVE_OPTIONS = """stall-timeout progress-timeout step-timeout on-stall restarts requeue
    notify log-ranks show-ranks preflight no-probe srun-args via resume-args
    no-weight-checks""".split()

# torchrun's options that have an equivalent among ours.
_TORCHRUN_ALIASES = {"nproc-per-node": "devices", "nnodes": "nodes", "max-restarts": "restarts"}
# torchrun's options that are handed to the real torchrun.
_TORCHRUN_PASSED_ON = """rdzv-backend rdzv-endpoint rdzv-id rdzv-conf local-addr role log-dir
    redirects tee local-ranks-filter logs-specs numa-binding duplicate-stdout-filters
    duplicate-stderr-filters event-log-handler virtual-local-rank
    log-line-prefix-template""".split()
# torchrun's options that have no effect here, each with the reason that the user is given.
_TORCHRUN_IGNORED = {
    "monitor-interval": "safelaunch notices at once when a rank exits",
    "start-method": "ranks are always new processes",
    "run-path": "ranks are always new processes",
    "use-env": "ranks always get LOCAL_RANK",
    "signals-to-handle": "safelaunch forwards signals itself",
    "shutdown-timeout": "use --grace instead",
    "print-completion": "for safelaunch's own options, use --completion",
}
_TORCHRUN_OPTIONS = (
    *_TORCHRUN_ALIASES,
    *_TORCHRUN_PASSED_ON,
    *_TORCHRUN_IGNORED,
    "standalone",
    "no-python",
    "module",
)
# torchrun's options that take no value.
_TORCHRUN_SWITCHES = "standalone no-python module run-path use-env virtual-local-rank".split()

_SHORT_OPTIONS = {
    "-m": "--module",
    "-r": "--redirects",
    "-t": "--tee",
    "-h": "--help",
    "-V": "--version",
}
_SHORTEST_ABBREVIATION = 5  # letters, as in --nproc


class Arguments:
    """A command line, sorted by whom each part is for. `parse` fills it in."""

    def __init__(self) -> None:
        self.flags: list[Given] = []  # safelaunch's options, under their own names
        # How to run `target`: "script", "module", "code" or "program". `command.resolve` may still
        # find that a "script" is a program.
        self.form = "script"
        self.python_flags: list[str] = []
        self.target: list[str] = []  # the script and its arguments
        # The positions of --notify, --env and their values, which may hold secrets. They are
        # negative indexes into the command line.
        self.secret: list[int] = []
        self.torchrun: list[str] = []  # the options to hand to torchrun
        # The line has one of torchrun's options, so it was probably pasted from a torchrun command.
        # Its ranks then always get RANK and the other variables, as under torchrun.
        self.pasted = False
        self.notes: list[str] = []  # messages about options that are ignored
        self.asks = ""  # "help", "version" or "completion", if the user wants that and no job
        self.shell = ""  # the value of --completion

    def parse(self, argv: Sequence[str]) -> None:
        """Read the options up to the script's name, and keep the rest as `target`."""
        words = list(argv)
        for_script = []
        while words and not self.asks:
            word = words[0]
            if word == "--":
                del words[0]
                break
            if self.form == "script" and _is_safelaunch(word):  # as in `safelaunch safelaunch ...`
                del words[0]
            elif not word.startswith("-") or word == "-":
                break
            elif re.fullmatch(r"--local[-_]rank=[0-9]+", word):
                # deepspeed adds this option for the script, which it takes us to be.
                for_script.append(words.pop(0))
            elif self._take_python_option(words):
                if self.form == "code":
                    break
            else:
                self._take_launcher_option(words)
            if self.form == "module" and words[:1] == ["safelaunch"]:
                self.form = "script"  # The next round drops the name, and so `-m safelaunch`.
        self.target = words[:1] + for_script + words[1:]

    def _take_python_option(self, words: list[str]) -> bool:
        """Consume one of python's options from the front of `words`. Return whether there was one.

        As in python, letters may be grouped and a value attached: `-uXdev` is `-u -X dev`.
        """
        found = re.fullmatch(r"-([bBdEiIOPqsSuvx]*)(?:([WXmc])(.*))?", words[0], re.DOTALL)
        if not found:
            return False
        del words[0]
        switches, letter, attached_value = found.groups()
        if switches:
            self.python_flags.append(f"-{switches}")
        if attached_value:
            words.insert(0, attached_value)
        if letter in ("W", "X"):
            self.python_flags += [f"-{letter}", _take_value(f"-{letter}", words)]
        elif letter:
            self.form = "module" if letter == "m" else "code"
        return True

    def _take_launcher_option(self, words: list[str]) -> None:
        """Consume one of our options or torchrun's, and its value, from the front of `words`."""
        words_before = len(words)
        typed, equals, text = words.pop(0).partition("=")
        name = _full_name(_SHORT_OPTIONS.get(typed, typed))
        if name in ("help", "version", "completion"):
            self.asks = name
            if name == "completion":
                self.shell = text or _word_at(words, 0)
            return
        is_switch = name in _TORCHRUN_SWITCHES or (name in OPTIONS and not OPTIONS[name].value)
        if not equals:
            text = "true" if is_switch else _take_value(typed, words)
        if name in _TORCHRUN_OPTIONS:
            self.pasted = True
        if name in ("notify", "env"):
            self.secret += range(-words_before, -len(words))
        if name == "nproc-per-node":
            text = {"gpu": "auto", "xpu": "auto", "cpu": str(os.cpu_count())}.get(text, text)

        if name in OPTIONS or name in _TORCHRUN_ALIASES:
            self.flags.append(Given(_TORCHRUN_ALIASES.get(name, name), text, typed))
        elif name in _TORCHRUN_PASSED_ON:
            flag = "--" + name.replace("-", "_")  # Every version of torchrun knows this spelling.
            self.torchrun.append(flag if is_switch else f"{flag}={text}")
        elif name in _TORCHRUN_IGNORED:
            self.notes.append(f"{typed} is ignored: {_TORCHRUN_IGNORED[name]}")
        elif name == "standalone":  # It goes first, so that an explicit --via overrides it.
            self.flags.insert(0, Given("via", "local", typed))
        else:
            self.form = "module" if name == "module" else "program"

    @property
    def script(self) -> str:
        """The path of the file or package that is run, by us or by a launcher. Empty if none is."""
        if self.form == "code":
            return ""
        name = _word_at(self.target, 0)
        candidates = [name]
        if self.form == "module":
            path = name.replace(".", "/")
            candidates += [f"{path}.py", path]
        candidates += [word for word in self.target if word.endswith(".py")]
        return next(filter(os.path.exists, candidates), "")

    def run_dir(self, environ: Environ) -> str | None:
        """Return the run folder that a flag or variable names, without loading the settings.

        The report of a refusal has to go there even if the settings could not be read.
        """
        named = [flag.text for flag in self.flags if flag.option == "run-dir"]
        return named[-1] if named else environ.get("SAFELAUNCH_RUN_DIR")

    def misplaced_positions(self) -> list[int]:
        """Return the indexes in `target` of words that look like our options and their values."""
        positions = []
        for index, word in enumerate(self.target[1:], 1):
            if word == "--":
                break
            name, equals, _ = word.removeprefix("--").replace("_", "-").partition("=")
            if word.startswith("--") and name in _DISTINCTIVE_OPTIONS:
                positions.append(index)
                if OPTIONS[name].value and not equals and index + 1 < len(self.target):
                    positions.append(index + 1)
        return positions

    def devices_after_script(self) -> list[str]:
        """Return the words of the script's last `--devices`, if safelaunch is to read it too."""
        words = self._last_devices_flag()
        try:
            devices(value_of_flag(words).lower())
        except ValueError:
            return []
        return words

    def notes_on_devices(self) -> list[str]:
        """Return a note if a `--devices` after the script has a value that we cannot read."""
        words = self._last_devices_flag()
        if not words or self.devices_after_script():
            return []
        return [
            f"note: only the script gets `{shorten(' '.join(words), 60)}`. safelaunch itself "
            "reads a number above 0, auto, or a list such as 0,1"
        ]

    def _last_devices_flag(self) -> list[str]:
        """Return the last `--devices` after the script, with its values.

        The result is empty if safelaunch has its own `--devices` before the script, or if the line
        is torchrun's, which reads nothing after the script.
        """
        if self.pasted or any(flag.option == "devices" for flag in self.flags):
            return []
        found: list[str] = []
        for index, word in enumerate(self.target[1:], 1):
            if word == "--":
                break
            if word == "--devices":
                # `--devices 2 3` is the script's own list. Keeping the second number makes the
                # value invalid for us, so that it is not misread as two ranks.
                has_second_value = _word_at(self.target, index + 2).isdecimal()
                found = self.target[index : index + (3 if has_second_value else 2)]
            elif word.startswith("--devices="):
                found = [word]
        return found


def value_of_flag(words: Sequence[str]) -> str:
    """Return the value of a flag that was given as `["--name", "value"]` or `["--name=value"]`."""
    return "=".join(words).partition("=")[2]


def _word_at(words: Sequence[str], index: int) -> str:
    """Return the word at an index, or an empty string if the words end before it."""
    return words[index] if index < len(words) else ""


def _is_safelaunch(word: str) -> bool:
    return os.path.basename(word) == "safelaunch"


def _take_value(option: str, words: list[str]) -> str:
    """Remove and return the next word, which is the value of `option`."""
    if not words:
        raise Refusal(f"{option} needs a value; see safelaunch --help")
    return words.pop(0)


def _full_name(typed: str) -> str:
    """Return an option's full name, with hyphens and no leading `--`. Refuse an unknown option."""
    name = typed.removeprefix("--").replace("_", "-")
    known = [*OPTIONS, *_TORCHRUN_OPTIONS, "help", "version", "completion"]
    if typed.startswith("--"):
        if name in known:
            return name
        # torchrun accepts abbreviations such as --nproc. Our own options cannot be abbreviated, so
        # that adding an option never breaks a command line.
        matches = [option for option in _TORCHRUN_OPTIONS if option.startswith(name)]
        if len(matches) == 1 and len(name) >= _SHORTEST_ABBREVIATION:
            return matches[0]
    suggestion = nearest(name, known)
    hint = f"did you mean --{suggestion}?" if suggestion else "see safelaunch --help."
    raise Refusal(
        f"there is no option {shorten(typed, 60)}",
        fix=f"{hint} The script's own options go after its name.",
    )


def misplaced_options(argv: Sequence[str], arguments: Arguments) -> list[str]:
    """Return a note with the corrected command, if one of our options comes after the script."""
    positions = arguments.misplaced_positions()
    target = arguments.target
    if not positions or arguments.form == "code" or any(map(_is_safelaunch, target)):
        return []
    misplaced = [target[index] for index in positions]
    before_script = argv[: len(argv) - len(target)]
    for_script = [word for index, word in enumerate(target) if index not in positions]
    corrected = redact.words(["safelaunch", *misplaced, *before_script, *for_script])
    name = misplaced[0].partition("=")[0]
    return [
        f"note: {name} comes after the script, so the script gets it. If it is meant for "
        f"safelaunch, write: {shlex.join(corrected)}"
    ]

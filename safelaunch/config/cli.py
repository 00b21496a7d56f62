"""The command line: safelaunch's own words, python's, torchrun's, and then the script's."""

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

AFTER_SCRIPT = "--devices after the script"

# A script may well have a --debug, --env or --nodes of its own.
_ONLY_OURS = """stall-timeout progress-timeout step-timeout on-stall restarts requeue notify
    log-ranks show-ranks preflight no-probe srun-args via resume-args no-weight-checks""".split()
_RENAMED = {"nproc-per-node": "devices", "nnodes": "nodes", "max-restarts": "restarts"}
_FOR_TORCHRUN = """rdzv-backend rdzv-endpoint rdzv-id rdzv-conf local-addr role log-dir redirects
    tee local-ranks-filter logs-specs numa-binding duplicate-stdout-filters duplicate-stderr-filters
    event-log-handler virtual-local-rank log-line-prefix-template""".split()
_IGNORED = {
    "monitor-interval": "safelaunch sees a rank end at once",
    **dict.fromkeys(("start-method", "run-path"), "ranks are always new processes"),
    "use-env": "ranks always get LOCAL_RANK",
    "signals-to-handle": "safelaunch forwards signals itself",
    "shutdown-timeout": "--grace does that here",
    "print-completion": "it is for torchrun's own words",
}
_TORCHRUN = (*_RENAMED, *_FOR_TORCHRUN, *_IGNORED, "standalone", "no-python", "module")
_SWITCHES = ("standalone", "no-python", "module", "run-path", "use-env", "virtual-local-rank")
_SHORT = {"-m": "--module", "-r": "--redirects", "-t": "--tee", "-h": "--help", "-V": "--version"}


class Arguments:
    def __init__(self) -> None:
        self.flags: list[Given] = []
        self.form = "script"  # or "module", "code", "program"; a script may yet prove a program
        self.python_flags: list[str] = []
        self.target: list[str] = []  # the script and its arguments
        self.secret: list[int] = []  # where --notify and --env stand, counted from the end
        self.torchrun: list[str] = []  # words to hand to torchrun
        self.pasted = False  # from a torchrun line, whose ranks always get rank variables
        self.notes: list[str] = []
        self.asks = ""  # "help", "version" or "completion"
        self.shell = ""  # for which to complete

    def parse(self, argv: Sequence[str]) -> None:
        words = list(argv)
        for_script = []
        while words and not self.asks:
            word = words[0]
            if word == "--":
                del words[0]
                break
            if self.form == "script" and _is_safelaunch(word):
                del words[0]
            elif not word.startswith("-") or word == "-":
                break
            elif re.fullmatch(r"--local[-_]rank=[0-9]+", word):  # deepspeed adds this.
                for_script.append(words.pop(0))
            elif self._python_option(words):
                if self.form == "code":
                    break
            else:
                self._long_option(words)
            if self.form == "module" and words[:1] == ["safelaunch"]:
                self.form = "script"
        self.target = words[:1] + for_script + words[1:]

    def _python_option(self, words: list[str]) -> bool:
        found = re.fullmatch(r"-([bBdEiIOPqsSuvx]*)(?:([WXmc])(.*))?", words[0], re.DOTALL)
        if not found:
            return False
        del words[0]
        switches, letter, attached = found.groups()
        self.python_flags += [f"-{switches}"] if switches else []
        if attached:
            words.insert(0, attached)
        if letter in ("W", "X"):
            self.python_flags += [f"-{letter}", _value(f"-{letter}", words)]
        elif letter:
            self.form = "module" if letter == "m" else "code"
        return True

    def _long_option(self, words: list[str]) -> None:
        left = len(words)
        typed, equals, text = words.pop(0).partition("=")
        name = _full_name(_SHORT.get(typed, typed))
        if name in ("help", "version", "completion"):
            self.asks = name
            self.shell = (text or "".join(words[:1])) if name == "completion" else ""
            return
        is_switch = name in _SWITCHES or (name in OPTIONS and not OPTIONS[name].value)
        if not equals:
            text = "true" if is_switch else _value(typed, words)
        self.pasted |= name in _TORCHRUN
        self.secret += range(-left, -len(words)) if name in ("notify", "env") else ()
        if name == "nproc-per-node":
            text = {"gpu": "auto", "xpu": "auto", "cpu": str(os.cpu_count())}.get(text, text)
        if name in OPTIONS or name in _RENAMED:
            self.flags.append(Given(_RENAMED.get(name, name), text, typed))
        elif name in _FOR_TORCHRUN:
            flag = "--" + name.replace("-", "_")  # Every torchrun knows this spelling.
            self.torchrun.append(flag if is_switch else f"{flag}={text}")
        elif name in _IGNORED:
            self.notes.append(f"{typed} is ignored: {_IGNORED[name]}")
        elif name == "standalone":
            self.flags.insert(0, Given("via", "local", typed))
        else:
            self.form = "module" if name == "module" else "program"

    @property
    def script(self) -> str:
        """The file or package that is run, by us or by a launcher; empty if none is named."""
        first = "".join(self.target[:1])
        module = [first.replace(".", "/") + end for end in (".py", "") if self.form == "module"]
        named = [first, *module, *(word for word in self.target if word.endswith(".py"))]
        return next(filter(os.path.exists, named), "") if self.form != "code" else ""

    def run_dir(self, environ: Environ) -> str | None:
        """For a refusal that comes before the settings have been read."""
        named = [flag.text for flag in self.flags if flag.option == "run-dir"]
        return named[-1] if named else environ.get("SAFELAUNCH_RUN_DIR")

    def options_after_script(self) -> list[int]:
        """The places of those of our options, and their values, that the script will get."""
        places = []
        for at, word in enumerate(self.target[1:], 1):
            name, equals, _ = word.removeprefix("--").replace("_", "-").partition("=")
            if word == "--":
                break
            if word.startswith("--") and name in _ONLY_OURS:
                places += [at, at + 1] if OPTIONS[name].value and not equals else [at]
        return [at for at in places if at < len(self.target)]

    def devices_after_script(self) -> list[str]:
        """Return the words of the script's last `--devices`, if safelaunch is to read it too."""
        words = self._last_devices_flag()
        try:
            devices("=".join(words).partition("=")[2].lower())
        except ValueError:
            return []
        return words

    def notes_on_devices(self) -> list[str]:
        """Say so if a `--devices` after the script has a value that only the script can read."""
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
        for at, word in enumerate(self.target[1:], 1):
            if word == "--":
                break
            if word == "--devices":
                takes_several = "".join(self.target[at + 2 : at + 3]).isdecimal()
                found = self.target[at : at + (3 if takes_several else 2)]
            elif word.startswith("--devices="):
                found = [word]
        return found


def _is_safelaunch(word: str) -> bool:
    return os.path.basename(word) == "safelaunch"


def _value(option: str, words: list[str]) -> str:
    if not words:
        raise Refusal(f"{option} needs a value; see safelaunch --help")
    return words.pop(0)


def _full_name(typed: str) -> str:
    name = typed.removeprefix("--").replace("_", "-")
    known = [*OPTIONS, *_TORCHRUN, "help", "version", "completion"]
    if typed.startswith("--"):
        if name in known:
            return name
        # torchrun takes abbreviations such as --nproc. Ours take none, so that more can be added.
        longer = [option for option in _TORCHRUN if option.startswith(name)]
        if len(longer) == 1 and len(name) >= 5:
            return longer[0]
    fix = (
        f"did you mean --{close}?" if (close := nearest(name, known)) else "see safelaunch --help."
    )
    fix += " The script's own options go after its name."
    raise Refusal(f"there is no option {shorten(typed, 60)}", fix=fix)


def misplaced_options(argv: Sequence[str], arguments: Arguments) -> list[str]:
    places = arguments.options_after_script()
    target = arguments.target
    if not places or arguments.form == "code" or any(map(_is_safelaunch, target)):
        return []
    moved = [target[at] for at in places]
    rest = [word for at, word in enumerate(target) if at not in places]
    line = redact.words(["safelaunch", *moved, *argv[: len(argv) - len(target)], *rest])
    name = moved[0].partition("=")[0]
    return [
        f"note: {name} comes after the script, so the script gets it. If it is meant for "
        f"safelaunch, write: {shlex.join(line)}"
    ]

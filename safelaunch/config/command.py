"""From the user's words to a command that exists: which interpreter, which file."""

from __future__ import annotations

import os
import shutil
import sys
from importlib.machinery import PathFinder
from typing import NamedTuple

from ..base.errors import CANNOT_RUN, NOT_FOUND, Refusal
from .cli import Arguments
from .options import nearest

_LAUNCHERS = """torchrun torch.distributed.run torch.distributed.launch ft_launcher accelerate
    accelerate-launch accelerate.commands.launch fabric deepspeed deepspeed.launcher.launch
    deepspeed.launcher.runner srun mpirun mpiexec jsrun flux horovodrun composer
    colossalai""".split()


class Command(NamedTuple):
    argv: tuple[str, ...]
    python: str = "python"
    name: str = ""  # the script, module or program
    typed: tuple[str, ...] = ()  # what follows safelaunch's options, for advice
    devices_words: tuple[str, ...] = ()  # a `--devices N` among its arguments that we read

    @property
    def is_launcher(self) -> bool:
        return self.name in _LAUNCHERS


def interpreter(chosen: str | None, path: str | None = None) -> str:
    if chosen:
        return _program(os.path.expanduser(chosen), path, "--python ")
    if PathFinder.find_spec("torch"):
        return sys.executable
    return shutil.which("python", path=path) or shutil.which("python3", path=path) or sys.executable


def resolve(arguments: Arguments, chosen_python: str | None, path: str | None = None) -> Command:
    if not arguments.target:
        raise Refusal(
            "nothing to run: name a script, -m MODULE or a program",
            fix="for example, safelaunch train.py --devices 3; see safelaunch --help",
        )
    python = interpreter(chosen_python, path)
    first, *rest = arguments.target
    flag = {"module": ["-m"], "code": ["-c"]}.get(arguments.form, [])
    name = os.path.basename(first)
    if flag or (arguments.form == "script" and _is_script(first, path)):
        unbuffered = ["-u"] if arguments.pasted else []  # as torchrun runs a script
        argv = [python, *unbuffered, *arguments.python_flags, *flag, *arguments.target]
        name = first if flag else name if name.endswith(".py") else f"./{name}"
    else:
        argv = [_program(first, path, ""), *rest]
        if name.startswith("python") and "-m" in rest[:-1][:3]:
            name = rest[rest.index("-m") + 1]
    command = Command(tuple(argv), python, name, (*flag, *arguments.target))
    if os.path.basename(name) in _LAUNCHERS:
        return command._replace(name=os.path.basename(name))
    return command._replace(devices_words=tuple(arguments.devices_after_script()))


def _is_script(word: str, path: str | None) -> bool:
    if word == "-":
        return True
    if os.path.isdir(word):
        return os.path.exists(os.path.join(word, "__main__.py")) and not shutil.which(
            word, path=path
        )
    if not os.path.isfile(word):
        return os.path.exists(word)  # It may be a pipe, as in <(...), which must not be read here.
    try:
        with open(word, "rb") as file:
            start = file.readline(200)
    except OSError as error:
        raise Refusal(f"{word} cannot be read: {error.strerror}", CANNOT_RUN) from None
    if word.endswith(".py"):
        return True
    if start.startswith(b"#!"):
        # An installed program's first line names the environment that it belongs to.
        return b"python" in start and (b"/env " in start or not os.access(word, os.X_OK))
    return not start.startswith(b"\x7fELF") and not word.endswith(".sh")


def _program(word: str, path: str | None, prefix: str) -> str:
    found = shutil.which(word, path=path) or shutil.which(os.path.join(os.curdir, word))
    if found:
        return found
    if os.path.isdir(word):
        raise Refusal(f"{prefix}{word} is a folder; name the file to run", CANNOT_RUN)
    if os.path.exists(word):
        raise Refusal(f"{prefix}{word} is not executable; run chmod +x {word}", CANNOT_RUN)
    if not prefix and (meant := nearest(word, ["doctor", "status", "explain"])):
        raise Refusal(f"{word} was not found; did you mean `safelaunch {meant}`?", NOT_FOUND)
    places = "" if os.sep in word else " here or on PATH"
    raise Refusal(f"{prefix}{word} was not found{places}; check its name and folder", NOT_FOUND)

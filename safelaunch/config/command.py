"""Works out what to execute: which interpreter, and which script, module or program.

`plan/resolve.py` calls `resolve` with the parsed command line. A target that is missing or cannot
be run is refused here, before any rank starts, with the exit code that a shell would give.
"""

from __future__ import annotations

import os
import shutil
import sys
from importlib.machinery import PathFinder
from typing import NamedTuple

from ..base.errors import CANNOT_RUN, NOT_FOUND, Refusal
from .cli import Arguments
from .options import nearest

# Programs and modules that start ranks themselves, as in `safelaunch accelerate launch train.py`.
_LAUNCHERS = """torchrun torch.distributed.run torch.distributed.launch ft_launcher accelerate
    accelerate-launch accelerate.commands.launch fabric deepspeed deepspeed.launcher.launch
    deepspeed.launcher.runner srun mpirun mpiexec jsrun flux horovodrun composer
    colossalai""".split()


class Command(NamedTuple):
    """The user's command, ready to be executed."""

    argv: tuple[str, ...]
    python: str = "python"  # the job's interpreter, even if `argv` runs another program
    name: str = ""  # of the script, module or program
    typed: tuple[str, ...] = ()  # what the user typed after safelaunch's options, to quote it
    devices_words: tuple[str, ...] = ()  # a `--devices N` after the script that we read too

    @property
    def is_launcher(self) -> bool:
        """Whether the command is another launcher, which starts the ranks itself."""
        return self.name in _LAUNCHERS


def interpreter(chosen: str | None, path: str | None = None) -> str:
    """Return the Python for the job: the chosen one, else ours if it has torch, else PATH's.

    `path` is the PATH to search, here and below. None means our own.
    """
    if chosen:
        return _find_program(os.path.expanduser(chosen), path, "--python ")
    if PathFinder.find_spec("torch"):
        return sys.executable
    return shutil.which("python", path=path) or shutil.which("python3", path=path) or sys.executable


def resolve(arguments: Arguments, chosen_python: str | None, path: str | None = None) -> Command:
    """Return the command for a parsed line. Raise `Refusal` if there is nothing that can run."""
    if not arguments.target:
        raise Refusal(
            "nothing to run: name a script, -m MODULE or a program",
            fix="for example, safelaunch train.py --devices 3; see safelaunch --help",
        )
    python = interpreter(chosen_python, path)
    target, *rest = arguments.target
    form_flag = {"module": ["-m"], "code": ["-c"]}.get(arguments.form, [])
    name = os.path.basename(target)
    if form_flag or (arguments.form == "script" and _is_python_script(target, path)):
        unbuffered = ["-u"] if arguments.pasted else []  # torchrun runs scripts with -u.
        argv = [python, *unbuffered, *arguments.python_flags, *form_flag, *arguments.target]
        if form_flag:
            name = target
        elif not name.endswith(".py"):
            name = f"./{name}"
    else:
        argv = [_find_program(target, path), *rest]
        # `python -m MODULE` is named after the module, which may be a launcher. Only a -m among
        # the first three words counts, and it must have a word after it.
        if name.startswith("python") and "-m" in rest[:-1][:3]:
            name = rest[rest.index("-m") + 1]
    command = Command(tuple(argv), python, name, typed=(*form_flag, *arguments.target))
    if os.path.basename(name) in _LAUNCHERS:
        return command._replace(name=os.path.basename(name))
    return command._replace(devices_words=tuple(arguments.devices_after_script()))


def _is_python_script(word: str, path: str | None) -> bool:
    """Return whether a target is to be given to Python, rather than executed as a program."""
    if word == "-":
        return True
    if os.path.isdir(word):
        has_main = os.path.exists(os.path.join(word, "__main__.py"))
        return has_main and not shutil.which(word, path=path)
    if not os.path.isfile(word):
        # It may be a pipe, as in `<(...)`. Reading from that here would consume the script.
        return os.path.exists(word)
    try:
        with open(word, "rb") as file:
            first_line = file.readline(200)
    except OSError as error:
        raise Refusal(f"{word} cannot be read: {error.strerror}", CANNOT_RUN) from None
    if word.endswith(".py"):
        return True
    if first_line.startswith(b"#!"):
        # An installed program's first line names the interpreter of its own environment, so it is
        # executed directly. A `#!/usr/bin/env python` script gets the job's interpreter.
        return b"python" in first_line and (b"/env " in first_line or not os.access(word, os.X_OK))
    return not first_line.startswith(b"\x7fELF") and not word.endswith(".sh")


def _find_program(word: str, path: str | None, prefix: str = "") -> str:
    """Return the path of an executable on PATH or in the current folder, or raise `Refusal`.

    `prefix` is the option that named the program, if one did. It goes before the name in messages.
    """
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

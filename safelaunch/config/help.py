"""What --help and --completion print."""

from __future__ import annotations

import re
import textwrap

from ..base.errors import Refusal
from .options import OPTIONS, Option

_HEAD = """\
usage: safelaunch [OPTIONS] SCRIPT [ARGS...]
       safelaunch [OPTIONS] -m MODULE [ARGS...]
       safelaunch [OPTIONS] [--] PROGRAM [ARGS...]
       safelaunch doctor | status | explain

Runs a training script as python would, and explains and ends its hangs.

examples:
  safelaunch train.py --devices 3             three ranks on this machine
  safelaunch train.py                         in an sbatch file: the ranks that its header asks for
  safelaunch --on-stall warn train.py         report a hang, and leave the job running
  safelaunch --restarts 3 --notify URL train.py

commands, each with its own --help:"""
_COMMANDS = {
    "doctor": "check this machine for what makes jobs hang",
    "status": "show what each rank of a job does, and who holds it back",
    "explain": "say what a cause in a report means, and how to mend it",
}
_FOOT = """\
  --help, --version
  --completion bash|zsh|fish      print a script that completes these words

python's options (-u, -X, -c) and torchrun's are accepted too. Each option above can also
be set as SAFELAUNCH_<OPTION>, in safelaunch.toml, or in [tool.safelaunch]."""
_SHELLS = ("bash", "zsh", "fish")
_ASKING = (
    Option("help", "", str, "show the options"),
    Option("version", "", str, "show the version"),
    Option("completion", "|".join(_SHELLS), str, "print a completion script"),
)


def help_text() -> str:
    lines = [_HEAD, *(f"  {name:10}{does}" for name, does in _COMMANDS.items()), "", "options:"]
    for option in OPTIONS.values():
        flag = f"  --{option.name} {option.value}".ljust(34)
        lines += textwrap.wrap(option.help, 100, initial_indent=flag, subsequent_indent=" " * 34)
    return "\n".join([*lines, _FOOT])


def completion(shell: str) -> str:
    if shell not in _SHELLS:
        raise Refusal("--completion needs a shell: bash, zsh or fish")
    start = "autoload -U +X bashcompinit && bashcompinit\n" if shell == "zsh" else ""
    return start + (_fish if shell == "fish" else _bash)([*OPTIONS.values(), *_ASKING])


def _choices(option: Option) -> str:
    return " ".join(re.findall(r"\b[a-z]+\b", option.value))


def _bash(options: list[Option]) -> str:
    """Where it offers nothing, as after the script's name, the shell completes files."""
    valued = "|".join(f"--{option.name}" for option in options if option.value)
    cases = (f"        --{o.name}) words='{_choices(o)}' ;;\n" for o in options if o.value)
    return f"""\
_safelaunch() {{
    local at=1 words= word=${{COMP_WORDS[COMP_CWORD]}}
    while [ $at -lt $COMP_CWORD ]; do
        case ${{COMP_WORDS[at]}} in
            {valued}|=) at=$((at + 2)) ;;
            -*) at=$((at + 1)) ;;
            *) return ;;
        esac
    done
    case ${{COMP_WORDS[COMP_CWORD - 1]}} in
{"".join(cases)}        *) case $COMP_CWORD$word in
            1[des]*) words="{" ".join(_COMMANDS)}"; COMPREPLY=($(compgen -f -- "$word")) ;;
            *[0-9]-*) words='{" ".join(f"--{option.name}" for option in options)}' ;;
        esac ;;
    esac
    COMPREPLY+=($(compgen -W "$words" -- "$word"))
}}
complete -o default -o filenames -F _safelaunch safelaunch"""


def _fish(options: list[Option]) -> str:
    start = "complete -c safelaunch"
    lines = [f'{start} -n __fish_is_first_arg -a {n} -d "{does}"' for n, does in _COMMANDS.items()]
    for option in options:
        value = f" -x -a '{words}'" if (words := _choices(option)) else " -r"
        lines.append(f'{start} -l {option.name}{value if option.value else ""} -d "{option.help}"')
    return "\n".join(lines)

"""Builds the text of `--help` and the scripts of `--completion`, from the table of options."""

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

Runs a training script as python would. If the job hangs, safelaunch says which rank is stuck,
why and where, and ends the job.

examples:
  safelaunch train.py --devices 3             start three ranks on this machine
  safelaunch train.py                         in an sbatch file: start one rank for each Slurm task
  safelaunch --on-stall warn train.py         report a hang, but leave the job running
  safelaunch --restarts 3 train.py            restart after a hang or crash, up to three times

commands, each with its own --help:"""
_COMMANDS = {
    "doctor": "check this machine for problems that make jobs hang",
    "status": "show what each rank of a running job is doing, and which rank the others wait for",
    "explain": "say what a cause named in a report means, and how to fix it",
}
_FOOT = """\
  --help, --version
  --completion bash|zsh|fish      print a tab-completion script for that shell

Options go before the script's name; only --devices may also come after it. python's options
(-u, -X, -c) and torchrun's are accepted too. safelaunch's own options can also be set as
variables (SAFELAUNCH_STALL_TIMEOUT=10m), in safelaunch.toml, or under [tool.safelaunch] in
pyproject.toml."""
_WIDTH = 100
_HELP_COLUMN = 34  # where each option's description starts
_SHELLS = ("bash", "zsh", "fish")
# These options print something and start no job. They are not settings, but are completed too.
_INFO_OPTIONS = (
    Option("help", "", str, "show the options"),
    Option("version", "", str, "show the version"),
    Option("completion", "|".join(_SHELLS), str, "print a completion script"),
)


def help_text() -> str:
    """Return what `safelaunch --help` prints."""
    commands = [f"  {name:10}{summary}" for name, summary in _COMMANDS.items()]
    lines = [_HEAD, *commands, "", "options:"]
    for option in OPTIONS.values():
        lines += textwrap.wrap(
            option.help,
            _WIDTH,
            initial_indent=f"  --{option.name} {option.value}".ljust(_HELP_COLUMN),
            subsequent_indent=" " * _HELP_COLUMN,
            break_on_hyphens=False,
        )
    return "\n".join([*lines, _FOOT])


def completion(shell: str) -> str:
    """Return the tab-completion script for a shell."""
    if shell not in _SHELLS:
        raise Refusal("--completion needs a shell: bash, zsh or fish")
    options = [*OPTIONS.values(), *_INFO_OPTIONS]
    if shell == "fish":
        return _fish_script(options)
    if shell == "zsh":
        return "autoload -U +X bashcompinit && bashcompinit\n" + _bash_script(options)
    return _bash_script(options)


def _choices(option: Option) -> str:
    """Return the keywords that an option takes, such as "kill warn", from its value in the help."""
    return " ".join(re.findall(r"\b[a-z]+\b", option.value))


def _bash_script(options: list[Option]) -> str:
    """Return a script that completes our commands, our options and their keywords.

    Its loop skips the options typed so far, and returns if it meets the script's name. Whenever
    the script offers nothing, as in that case, the shell completes file names.
    """
    with_values = [option for option in options if option.value]
    valued = "|".join(f"--{option.name}" for option in with_values)
    cases = [f"        --{option.name}) words='{_choices(option)}' ;;\n" for option in with_values]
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


def _fish_script(options: list[Option]) -> str:
    """Return fish's `complete` commands, one for each of our commands and options."""
    start = "complete -c safelaunch"
    lines = [
        f'{start} -n __fish_is_first_arg -a {name} -d "{summary}"'
        for name, summary in _COMMANDS.items()
    ]
    for option in options:
        if not option.value:
            value = ""
        elif keywords := _choices(option):
            value = f" -x -a '{keywords}'"
        else:
            value = " -r"
        lines.append(f'{start} -l {option.name}{value} -d "{option.help}"')
    return "\n".join(lines)

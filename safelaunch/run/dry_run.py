"""The output of --dry-run: what was detected, and what would be started. run/job.py prints it.

The starter spawns the processes of an attempt.
"""

import shlex

from ..base import redact
from ..base.console import safe
from ..base.launch import Starts
from ..base.types import Environ
from ..base.words import count, some
from ..config.options import OPTIONS
from ..plan import Request, Run, announce
from ..starters import starter_for

_MAX_HOSTS_NAMED = 8
_SETTING_WIDTH = 38  # columns, after which a setting's origin is shown


def describe(request: Request) -> str:
    """Return the whole text. This blocks, since it tests addresses as a real launch would."""
    if request.fault:
        raise request.fault
    site, machine = request.site, request.machine
    hosts = f", nodes {some(site.hosts, _MAX_HOSTS_NAMED)}" if site.hosts else ""
    lines = [
        f"site:    {site.name}{hosts}",
        f"host:    {machine.host}, {count(machine.cpus, 'CPU')}, {count(len(machine.gpus), 'GPU')}",
        f"plan:    {announce(request)}",
    ]
    for note in (*request.arguments.notes, *request.plan.notes):
        lines += f"note:    {note}".split("\n")
    lines += [*_command_lines(request), "settings:", *_setting_lines(request)]
    return "\n".join(map(safe, lines))


def _command_lines(request: Request) -> list[str]:
    """Return the lines for the command that would be run, with its notes and its variables."""
    starter = starter_for(request.plan)
    endpoint = starter.find_endpoint(request)
    invocation = starter.invocation(request, Run(endpoint=endpoint))
    lines = [f"note:    {note.text}" for note in (*endpoint.notes, *invocation.notes)]
    lines.append(f"command: {shlex.join(redact.words(invocation.argv))}")
    if request.plan.starts is Starts.SRUN:
        return [*lines, f"         which runs {shlex.join(redact.words(request.command.argv))}"]
    return [*lines, "variables:", *_variable_lines(request, invocation.envs)]


def _variable_lines(request: Request, envs: list[dict[str, str]]) -> list[str]:
    """Return the changes to the environment that all processes share, and then each rank's own."""
    common = {
        name: value
        for name, value in envs[0].items()
        if all(env.get(name) == value for env in envs)
    }
    lines = [f"  {assignment}" for assignment in _assignments(common, before=request.environ)]
    lines += [f"  unset {name}" for name in sorted(request.environ) if name not in envs[0]]
    if len(envs) > 1:
        for rank, env in enumerate(envs, request.plan.first_rank):
            lines.append(f"  rank {rank}: {' '.join(_assignments(env, before=common))}")
    return lines


def _assignments(env: Environ, before: Environ) -> list[str]:
    """Return NAME=value, quoted for a shell, for each variable that is new or has changed."""
    changed = sorted(name for name in env if before.get(name) != env[name])
    return [f"{name}={shlex.quote(env[name])}" for name in changed]


def _setting_lines(request: Request) -> list[str]:
    """Return a line for each option that was given or has a default, with the value's origin."""
    given = request.settings.given
    env_settings = [key for key in given if key.startswith("env ")]  # one for each --env variable
    rows = []
    for name in (*OPTIONS, *env_settings):
        if name in given:
            text = redact.HIDDEN if name == "notify" else given[name].text
            rows.append((given[name].option, text, f"from {given[name].origin}"))
        elif OPTIONS[name].default:
            rows.append((name, OPTIONS[name].default, "default"))
    return [
        f"  {name} = {text}".ljust(_SETTING_WIDTH) + f"  ({origin})" for name, text, origin in rows
    ]

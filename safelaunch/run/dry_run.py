"""--dry-run: what was detected, and what would be started."""

import shlex

from ..base import redact
from ..base.console import safe
from ..base.launch import Starts
from ..base.types import Environ
from ..base.words import count, some
from ..config.options import OPTIONS
from ..plan import Request, Run, announce
from ..starters import starter_for


def describe(request: Request) -> str:
    if request.fault:
        raise request.fault
    site, machine, plan = request.site, request.machine, request.plan
    hosts = f", nodes {some(site.hosts, 8)}" if site.hosts else ""
    notes = (*request.arguments.notes, *plan.notes)
    lines = [
        f"site:    {site.name}{hosts}",
        f"host:    {machine.host}, {count(machine.cpus, 'CPU')}, {count(len(machine.gpus), 'GPU')}",
        f"plan:    {announce(request)}",
        *(line for note in notes for line in f"note:    {note}".split("\n")),
        *_commands(request),
        "settings:",
        *_settings(request),
    ]
    return "\n".join(map(safe, lines))


def _commands(request: Request) -> list[str]:
    starter = starter_for(request.plan)
    found = starter.find_endpoint(request)
    argv, each, notes = starter.invocation(request, Run(endpoint=found))
    lines = [f"note:    {note.text}" for note in (*found.notes, *notes)]
    lines.append(f"command: {shlex.join(redact.words(argv))}")
    if request.plan.starts is Starts.SRUN:
        return [*lines, f"         which runs {shlex.join(redact.words(request.command.argv))}"]
    common = {n: text for n, text in each[0].items() if all(env.get(n) == text for env in each)}
    lines += ["variables:", *(f"  {pair}" for pair in _changes(common, request.environ))]
    lines += [f"  unset {name}" for name in sorted(request.environ) if name not in each[0]]
    for rank, env in enumerate(each if len(each) > 1 else (), request.plan.first_rank):
        lines.append(f"  rank {rank}: {' '.join(_changes(env, common))}")
    return lines


def _changes(env: Environ, before: Environ) -> list[str]:
    changed = sorted(name for name in env if before.get(name) != env[name])
    return [f"{name}={shlex.quote(env[name])}" for name in changed]


def _settings(request: Request) -> list[str]:
    given = request.settings.given
    rows = []
    for name in (*OPTIONS, *(key for key in given if key.startswith("env "))):
        if name in given:
            text = redact.HIDDEN if name == "notify" else given[name].text
            rows.append((given[name].option, text, f"from {given[name].origin}"))
        elif OPTIONS[name].default:
            rows.append((name, OPTIONS[name].default, "default"))
    return [f"  {name} = {text}".ljust(38) + f"  ({origin})" for name, text, origin in rows]

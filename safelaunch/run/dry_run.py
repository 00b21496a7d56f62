"""--dry-run: what was detected, and what would be started."""

from __future__ import annotations

import shlex
from collections.abc import Mapping

from ..base.console import printable
from ..base.redact import redact
from ..base.words import count, some
from ..config.options import OPTIONS
from ..plan import commands
from ..plan.plan import RANKS, SRUN, TORCHRUN, announce
from ..plan.request import Request, own_command
from ..plan.variables import Run
from ..rendezvous import meeting
from ..rendezvous.endpoints import Meeting


def describe(request: Request) -> str:
    if request.fault:
        raise request.fault
    site, machine, plan = request.site, request.machine, request.plan
    hosts = f", nodes {some(site.hosts, 8)}" if site.hosts else ""
    lines = [
        f"site:    {site.name}{hosts}",
        f"host:    {machine.host}, {count(machine.cpus, 'CPU')}, {count(len(machine.gpus), 'GPU')}",
        f"plan:    {announce(plan, site)}",
        *(f"note:    {note}" for note in (*request.line.notes, *plan.notes)),
        *_commands(request),
        "settings:",
        *_settings(request),
    ]
    return "\n".join(printable(part) for line in lines for part in line.split("\n  #")).replace(
        "\nSBATCH", "\n  #SBATCH"
    )


def _commands(request: Request) -> list[str]:
    settings, plan = request.settings, request.plan
    if plan.via == SRUN:
        argv, _ = commands.srun(request.environ, settings, request.site, plan, own_command(request))
        return [
            f"command: {shlex.join(argv)}",
            f"         which runs {shlex.join(request.command.argv)}",
        ]
    confers = plan.via == RANKS and plan.copies > 1 and not request.site.owns_rendezvous
    found: Meeting = meeting.unagreed(request) if confers else meeting.arrange(request)
    argv = list(request.command.argv)
    if plan.via == TORCHRUN:
        argv = commands.torchrun(
            request.environ, settings, request.line, request.command, plan, found, ""
        )
    each, notes = request.environment(Run(meeting=found))
    common = {
        name: value
        for name, value in each[0].items()
        if all(env.get(name) == value for env in each)
    }
    lines = [
        *(f"note:    {note}" for note in (*found.notes, *notes)),
        f"command: {shlex.join(argv)}",
    ]
    lines += ["variables:", *(f"  {pair}" for pair in _changes(common, request.environ))]
    lines += [f"  unset {name}" for name in sorted(request.environ) if name not in each[0]]
    for rank, env in enumerate(each if len(each) > 1 else (), plan.first_rank):
        lines.append(f"  rank {rank}: {' '.join(_changes(env, common))}")
    return lines


def _changes(env: Mapping[str, str], before: Mapping[str, str]) -> list[str]:
    changed = sorted(name for name in env if before.get(name) != env[name])
    return [f"{name}={shlex.quote(redact(name, env[name]))}" for name in changed]


def _settings(request: Request) -> list[str]:
    given, rows = request.settings.given, []
    for name in (*OPTIONS, *(key for key in given if key.startswith("env "))):
        if name in given:
            variable, _, value = given[name].text.partition("=")
            text = (
                f"{variable}={redact(variable, value)}"
                if name.startswith("env ")
                else given[name].text
            )
            rows.append((given[name].option, text, f"from {given[name].origin}"))
        elif OPTIONS[name].default:
            rows.append((name, OPTIONS[name].default, "default"))
    return [f"  {name} = {text}".ljust(38) + f"  ({origin})" for name, text, origin in rows]

"""`safelaunch status`: ask this host's supervisors how their jobs are doing."""

from __future__ import annotations

import json
import os
import shlex
import socket
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..base import blocking, console, errors, procfs, timings, wire
from ..observe.probes import credentials
from ..plan import SOCKET_PREFIX


def status(words: Sequence[str]) -> int:
    as_json, named = "--json" in words, [word for word in words if word != "--json"]
    if len(named) > 1 or any(word.startswith("-") for word in named):
        raise errors.Refusal("usage: safelaunch status [--json] [RUN]")
    sockets = procfs.abstract_sockets(f"{SOCKET_PREFIX}{os.getuid()}-")
    questions = [partial(_ask, name, "identify") for name in sockets]
    replies = blocking.each_within(timings.JOB_IDENTIFIES, questions)
    found = [(name, reply) for name, reply in zip(sockets, replies) if reply and reply.get("run")]
    silent = sum(reply is None for reply in replies)
    if named:
        found = _named(named[0], found)
    # The supervisors of one job on one host all speak for the whole of it.
    jobs = {reply["run"]: (name, reply) for name, reply in found}
    listed = [reply for _, reply in jobs.values()]
    detail = None
    if len(jobs) == 1:
        name, _ = next(iter(jobs.values()))
        detail = blocking.within(timings.JOB_DESCRIBES, partial(_ask, name, "status"))
    if as_json:
        shown = {key: value for key, value in (detail or {}).items() if key != "text"}
        return console.show(json.dumps({"jobs": listed, **shown}, indent=1))
    lines = [f"{job['run']}  pid {job['pid']}  {shlex.join(job['command'])}" for job in listed]
    if detail:
        lines += ["", *detail["text"].split("\n")]
    elif len(jobs) == 1:
        lines.append("The job does not answer: it is ending, or its leader is suspended.")
    elif jobs:
        lines.append("Name one to see its ranks: safelaunch status RUN")
    if silent:
        lines.append(f"{silent} more did not answer, and may be suspended.")
    none = f"You have no safelaunch job on {os.uname().nodename}."
    return console.show("\n".join(map(console.printable, lines or [none])))


def _named(run: str, found: list[tuple[str, dict[str, Any]]]) -> list[tuple[str, dict[str, Any]]]:
    exact = [pair for pair in found if run in (pair[1]["run"], str(pair[1]["pid"]))]
    if chosen := exact or [pair for pair in found if pair[1]["run"].startswith(run)]:
        return chosen
    raise errors.Refusal(f"you have no job {run!r} on this host; `safelaunch status` lists them")


def _ask(name: str, kind: str) -> dict[str, Any] | None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("\0" + name)
        if credentials(connection)[1] != os.geteuid():  # Anybody may bind such a name.
            return {}
        connection.sendall(wire.encode({"kind": kind}))
        try:
            return wire.decode(dict, wire.parse(connection.makefile("rb").readline()))
        except wire.Malformed:
            return {}

"""`safelaunch status`: ask this host's supervisors how their jobs are doing."""

from __future__ import annotations

import json
import os
import shlex
import socket
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..base import console, procfs, wire
from ..base.errors import Refusal
from ..base.timeouts import each_within
from ..observe.probes import SOCKET_PREFIX, peer


def status(words: Sequence[str]) -> int:
    as_json, named = "--json" in words, [word for word in words if word != "--json"]
    if len(named) > 1 or any(word.startswith("-") for word in named):
        raise Refusal("usage: safelaunch status [--json] [RUN]")
    sockets = procfs.abstract_sockets(f"{SOCKET_PREFIX}{os.getuid()}-")
    replies = each_within(0.6, [partial(_ask, name, "identify") for name in sockets])
    found = [(name, reply) for name, reply in zip(sockets, replies) if reply and reply.get("run")]
    silent = sum(reply is None for reply in replies)
    if named:
        found = _named(named[0], found)
    # The supervisors of one job on one host all speak for the whole of it.
    jobs = {reply["run"]: (name, reply) for name, reply in found}
    listed = [reply for _, reply in jobs.values()]
    detail = None
    if len(jobs) == 1:
        detail = each_within(3, [partial(_ask, next(iter(jobs.values()))[0], "status")])[0]
    if as_json:
        shown = {key: value for key, value in (detail or {}).items() if key != "text"}
        return console.show(json.dumps({"jobs": listed, **shown}, indent=1))
    lines = [f"{job['run']}  pid {job['pid']}  {shlex.join(job['command'])}" for job in listed]
    lines += ["", *detail["text"].split("\n")] if detail else []
    lines += ["The job does not answer: it is ending, or its leader is suspended."] * (
        len(jobs) == 1 and not detail
    )
    lines += ["Name one to see its ranks: safelaunch status RUN"] * (len(jobs) > 1)
    lines += [f"{silent} more did not answer, and may be suspended."] * bool(silent)
    none = f"You have no safelaunch job on {os.uname().nodename}."
    return console.show("\n".join(map(console.printable, lines or [none])))


def _named(run: str, found: list[tuple[str, dict[str, Any]]]) -> list[tuple[str, dict[str, Any]]]:
    exact = [pair for pair in found if run in (pair[1]["run"], str(pair[1]["pid"]))]
    if chosen := exact or [pair for pair in found if pair[1]["run"].startswith(run)]:
        return chosen
    raise Refusal(f"you have no job {run!r} on this host; `safelaunch status` lists them")


def _ask(name: str, kind: str) -> dict[str, Any] | None:
    with socket.socket(socket.AF_UNIX) as line:
        line.connect("\0" + name)
        if peer(line)[1] != os.geteuid():  # anybody may bind such a name
            return {}
        line.sendall(wire.encode({"kind": kind}))
        try:
            return wire.decode(dict, wire.parse(line.makefile("rb").readline()))
        except wire.Malformed:
            return {}

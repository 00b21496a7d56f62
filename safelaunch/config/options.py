"""The options: their names, their help, and how a value is read from text."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import NamedTuple

from ..base.errors import Refusal
from ..base.words import shorten

MOST_DEVICES = 1024
MOST_NODES = 100_000
_UNITS = {
    0.001: "ms",
    1: "|s|secs?|seconds?",
    60: "m|mins?|minutes?",
    3600: "h|hrs?|hours?",
    86400: "d|days?",
}
_KNOWN_ELSEWHERE = {
    "devices": "gpus?|num-gpus|num-processes|np",
    "nodes": "num-nodes|num-machines",
    "stall-timeout": "timeout",
}
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


class Devices(NamedTuple):
    number: int | None  # None is `auto`
    picks: tuple[int, ...] = ()


class Nodes(NamedTuple):
    least: int
    most: int


def whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if re.fullmatch(r"[0-9]{1,12}", text.strip()) and least <= int(text) <= most:
            return int(text)
        raise ValueError(f"a whole number from {least} to {most}")

    return parse


def choice(*allowed: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text in allowed:
            return text
        raise ValueError("one of " + ", ".join(allowed))

    return parse


def switch(text: str) -> bool:
    if text in _TRUE or text in _FALSE:
        return text in _TRUE
    raise ValueError("true or false")


def name(text: str) -> str:
    if text.strip() and "\0" not in text:
        return text
    raise ValueError("a name or a path")


def seconds(text: str) -> float:
    text = " ".join(text.split())
    if len(text) <= 40:
        # Two fields are refused: 10:00 is minutes to Slurm and hours to others.
        if clock := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+):([0-5][0-9]):([0-5][0-9])", text):
            days, hours, minutes, rest = (int(field or 0) for field in clock.groups())
            return ((days * 24 + hours) * 60 + minutes) * 60 + rest
        parts = re.findall(r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+) *([a-z]*) *", text)
        complete = "".join(map("".join, parts)) == text.replace(" ", "")
        labelled = len(parts) == 1 or all(unit for _, unit in parts)
        sizes = [
            float(n) * size
            for n, unit in parts
            for size in _UNITS
            if re.fullmatch(_UNITS[size], unit)
        ]
        if parts and complete and labelled and len(sizes) == len(parts):
            return sum(sizes)
    raise ValueError("a duration such as 90, 90s, 5m, 2h or 00:10:00")


def timeout(text: str) -> float:
    if text in ("off", "false"):
        return inf
    with suppress(ValueError):
        if value := seconds(text):
            return value
    raise ValueError("a duration above zero, such as 90, 90s, 5m, 2h or 00:10:00, or off")


def timeout_or_auto(text: str) -> float | None:
    try:
        return None if text == "auto" else timeout(text)
    except ValueError as wanted:
        raise ValueError(f"auto, {wanted}") from None


def devices(text: str) -> Devices:
    with suppress(ValueError):
        if text == "auto":
            return Devices(None)
        if "," not in text:
            return Devices(whole(1, MOST_DEVICES)(text))
        picks = tuple(map(whole(0, MOST_DEVICES - 1), text.removesuffix(",").split(",")))
        if len(set(picks)) == len(picks):
            return Devices(len(picks), picks)
    raise ValueError(
        f"a number of ranks from 1 to {MOST_DEVICES}, auto, or a list of different GPUs "
        "such as 0,2,3 (GPU 0 alone is `0,`)"
    )


def nodes(text: str) -> Nodes:
    least, colon, most = text.partition(":")
    with suppress(ValueError):
        span = Nodes(*map(whole(1, MOST_NODES), (least, most if colon else least)))
        if span.least <= span.most:
            return span
    raise ValueError(f"a number from 1 to {MOST_NODES}, or an elastic range such as 2:4")


def rank_list(text: str) -> frozenset[int] | None:
    if text == "all":
        return None
    parts = [part.partition("-") for part in text.removesuffix(",").split(",")]
    with suppress(ValueError):
        spans = [tuple(map(whole(0, MOST_NODES), (a, b if dash else a))) for a, dash, b in parts]
        if all(first <= last for first, last in spans):
            return frozenset(rank for first, last in spans for rank in range(first, last + 1))
    raise ValueError("all, or ranks such as 0 or 0,4-5")


def word_list(text: str) -> tuple[str, ...]:
    with suppress(ValueError):
        if "\0" not in text:
            return tuple(shlex.split(text))
    raise ValueError("words with their quotes closed")


def variable(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if equals and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.]*", key) and "\0" not in value:
        return key, value
    raise ValueError("NAME=VALUE")


def recipient(text: str) -> str:
    text = text.strip()
    if re.match(r"[A-Za-z]+://", text):
        is_valid = bool(re.fullmatch(r"(?i)https?://[^\s/?#]+[!-~]*", text))
    else:
        is_valid = bool(word_list(text))
    if is_valid:
        return text
    raise ValueError("an http or https URL, a command, or off")


class Option(NamedTuple):
    name: str
    value: str  # as shown in the help; empty for a switch
    parse: Callable[[str], object]
    help: str
    default: str = ""

    def read(self, text: str, origin: str) -> object:
        try:
            keeps_its_case = self.parse in (name, word_list, variable, recipient)
            return self.parse(text if keeps_its_case else text.strip().lower())
        except ValueError as wanted:
            # A value of these two may be a secret.
            shown = "its value" if self.name in ("notify", "env") else repr(shorten(text, 60))
            raise Refusal(f"{origin}: {shown} is not valid; give {wanted}") from None


# fmt: off
OPTIONS = {option.name: option for option in (
    Option("devices", "N|auto|0,2,3", devices,
           "ranks per node; auto is one per visible GPU; a list also picks those GPUs"),
    Option("nodes", "N|MIN:MAX", nodes, "the job's nodes (default: from the scheduler)"),
    Option("node-rank", "R", whole(0, MOST_NODES - 1), "this node's place among them"),
    Option("master-addr", "HOST", name, "where rank 0 runs (default: worked out and tested)"),
    Option("master-port", "PORT", whole(1, 65535), "its port (default: a free one)"),
    Option("via", "auto|local|srun|torchrun", choice("auto", "local", "srun", "torchrun"),
           "what starts the ranks; local ignores any scheduler", "auto"),
    Option("srun-args", '"..."', word_list, "passed on to srun"),
    Option("python", "PATH", name,
           "the interpreter (default: safelaunch's own if it has torch, else python on PATH)"),
    Option("stall-timeout", "auto|5m|off", timeout_or_auto,
           "end a job that shows no sign of life for this long. auto is 30 minutes, or the job's "
           "longest group timeout if that is longer", "auto"),
    Option("progress-timeout", "off|30m", timeout,
           "end it once a rank has waited this long for a peer, even a busy one. Choose a time "
           "above your longest evaluation or save on one rank", "off"),
    Option("step-timeout", "off|30m", timeout,
           "end it once no collective has finished for this long, whatever it does. This also "
           "catches a loop in which every rank retries for ever", "off"),
    Option("on-stall", "kill|warn", choice("kill", "warn"),
           "warn reports a stall and leaves the job running", "kill"),
    Option("grace", "30s", seconds,
           "after a forwarded signal, how long ranks may do no work before SIGKILL", "30s"),
    Option("restarts", "0", whole(0, 10_000),
           "how often to start the group again after a stall or crash", "0"),
    Option("requeue", "0", whole(0, 10_000),
           "how many times a Slurm job may be requeued: just before its time limit, or to leave "
           "out a faulty node when it has no spare", "0"),
    Option("resume-args", '"..."', word_list,
           "arguments to add to the script's on every restart and in a requeued job"),
    Option("notify", "COMMAND|URL", recipient,
           "whom to tell of a stall, a restart or a failure; may be repeated"),
    Option("debug", "", switch,
           "turn on NCCL's and torch.distributed's logs, and write what safelaunch itself does to "
           "safelaunch.log in the run folder"),
    Option("env", "NAME=VALUE", variable, "export a variable to every rank; may be repeated"),
    Option("run-dir", "DIR", name, "where report.json, report.txt and logs go"),
    Option("log-ranks", "", switch, "prefix output with its rank, and keep a file per rank"),
    Option("show-ranks", "all|0,4-5", rank_list,
           "only these ranks write to the screen; the others write to their files", "all"),
    Option("preflight", "auto|full|off", choice("auto", "full", "off"),
           "how much of doctor runs before the job", "auto"),
    Option("no-weight-checks", "", switch,
           "do not warn of weights that become NaN, or that differ between DDP's replicas"),
    Option("no-probe", "", switch, "put nothing inside the ranks; stalls are only noted"),
    Option("dry-run", "", switch,
           "print what was detected, the commands and the variables; start nothing"),
)}
# fmt: on


def nearest(unknown: str, known: list[str]) -> str:
    """Empty if none is close: a wild guess misleads."""
    for meant, theirs in _KNOWN_ELSEWHERE.items():
        if meant in known and re.fullmatch(theirs, unknown):
            return meant
    return "".join(difflib.get_close_matches(unknown[:60], known, 1, cutoff=0.7))

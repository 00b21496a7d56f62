"""The table of safelaunch's options, and the functions that parse their values.

`OPTIONS` drives the command line, the SAFELAUNCH_* variables, the settings files, `--help` and tab
completion. To add an option, add a row here and a field to `Settings`.

Each parser takes the text that the user wrote. For bad text it raises a ValueError that describes
what is wanted, worded to complete the sentence "... is not valid; give ...".
"""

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

MOST_DEVICES = 1024  # on one node
MOST_NODES = 100_000
_LONGEST_DURATION_TEXT = 40  # characters
# The spellings of each unit of time, as a regular expression, and its length in seconds.
_SECONDS_PER_UNIT = {
    "ms": 0.001,
    "|s|secs?|seconds?": 1,  # A number with no unit is in seconds.
    "m|mins?|minutes?": 60,
    "h|hrs?|hours?": 3600,
    "d|days?": 86400,
}
# What other tools call some of our options, as regular expressions, for "did you mean".
_NAMES_IN_OTHER_TOOLS = {
    "devices": "gpus?|num-gpus|num-processes|np",
    "nodes": "num-nodes|num-machines",
    "stall-timeout": "timeout",
}
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


class Devices(NamedTuple):
    """The value of --devices."""

    number: int | None  # ranks on each node; None for `auto`
    picks: tuple[int, ...] = ()  # indexes among the visible GPUs, if the user gave a list


class Nodes(NamedTuple):
    """The value of --nodes. The two numbers differ only for an elastic range such as 2:4."""

    least: int
    most: int


def whole(least: int, most: int) -> Callable[[str], int]:
    """Return a parser for whole numbers from `least` to `most`, inclusive."""

    def parse(text: str) -> int:
        if re.fullmatch(r"[0-9]{1,12}", text.strip()) and least <= int(text) <= most:
            return int(text)
        raise ValueError(f"a whole number from {least} to {most}")

    return parse


def choice(*allowed: str) -> Callable[[str], str]:
    """Return a parser that accepts only the given keywords."""

    def parse(text: str) -> str:
        if text in allowed:
            return text
        raise ValueError("one of " + ", ".join(allowed))

    return parse


def switch(text: str) -> bool:
    """Parse true or false, in any of the usual spellings."""
    if text in _TRUE or text in _FALSE:
        return text in _TRUE
    raise ValueError("true or false")


def name(text: str) -> str:
    """Accept a host name or a path: any text that is not blank and has no NUL."""
    if text.strip() and "\0" not in text:
        return text
    raise ValueError("a name or a path")


def seconds(text: str) -> float:
    """Parse a duration such as `90`, `5m`, `1h 30m` or `00:10:00` into seconds."""
    text = " ".join(text.split())
    if len(text) <= _LONGEST_DURATION_TEXT:
        total = _clock_duration(text) if ":" in text else _duration_with_units(text)
        if total is not None:
            return total
    raise ValueError("a duration such as 90, 90s, 5m, 2h or 00:10:00")


def _clock_duration(text: str) -> float | None:
    """Return the seconds in `[DAYS-]HH:MM:SS`, or None if the text has another form.

    Two fields are not accepted, because 10:00 means ten minutes to Slurm and ten hours to others.
    """
    clock = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+):([0-5][0-9]):([0-5][0-9])", text)
    if not clock:
        return None
    days, hours, minutes, rest = (int(field or 0) for field in clock.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest


def _duration_with_units(text: str) -> float | None:
    """Return the seconds in `90`, `1.5 h` or `1h30m`, or None if the text has another form."""
    parts = re.findall(r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+) *([a-z]*) *", text)
    matched_text = "".join(number + unit for number, unit in parts)
    if not parts or matched_text != text.replace(" ", ""):
        return None
    if len(parts) > 1 and not all(unit for _, unit in parts):  # `1h30` is ambiguous.
        return None
    amounts = []
    for number, unit in parts:
        for spellings, unit_seconds in _SECONDS_PER_UNIT.items():
            if re.fullmatch(spellings, unit):
                amounts.append(float(number) * unit_seconds)
    are_units_known = len(amounts) == len(parts)
    return sum(amounts) if are_units_known else None


def timeout(text: str) -> float:
    """Parse a duration above zero, or `off`, which becomes infinity."""
    if text in ("off", "false"):
        return inf
    with suppress(ValueError):
        if value := seconds(text):
            return value
    raise ValueError("a duration above zero, such as 90, 90s, 5m, 2h or 00:10:00, or off")


def timeout_or_auto(text: str) -> float | None:
    """Parse a timeout, or `auto`, which becomes None."""
    try:
        return None if text == "auto" else timeout(text)
    except ValueError as wanted:
        raise ValueError(f"auto, {wanted}") from None


def devices(text: str) -> Devices:
    """Parse `auto`, a number of ranks, or a list of GPUs. A comma makes the text a list."""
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
        "such as 0,2,3 (for GPU 0 alone, write `0,`)"
    )


def nodes(text: str) -> Nodes:
    """Parse a number of nodes, or an elastic range `MIN:MAX`."""
    parse_count = whole(1, MOST_NODES)
    least, colon, most = text.partition(":")
    with suppress(ValueError):
        span = Nodes(parse_count(least), parse_count(most if colon else least))
        if span.least <= span.most:
            return span
    raise ValueError(f"a number from 1 to {MOST_NODES}, or an elastic range such as 2:4")


def rank_list(text: str) -> frozenset[int] | None:
    """Parse a list of ranks such as `0,4-5`, or `all`, which becomes None."""
    if text == "all":
        return None
    parse_rank = whole(0, MOST_NODES)
    with suppress(ValueError):
        spans = []
        for part in text.removesuffix(",").split(","):
            first, dash, last = part.partition("-")
            spans.append(range(parse_rank(first), parse_rank(last if dash else first) + 1))
        if all(spans):  # A reversed range, such as 5-4, is empty.
            return frozenset(rank for span in spans for rank in span)
    raise ValueError("all, or ranks such as 0 or 0,4-5")


def word_list(text: str) -> tuple[str, ...]:
    """Split text into words as a shell would."""
    with suppress(ValueError):
        if "\0" not in text:
            return tuple(shlex.split(text))
    raise ValueError("text in which every quotation mark is closed")


def variable(text: str) -> tuple[str, str]:
    """Parse `NAME=VALUE` into the name and the value."""
    key, equals, value = text.partition("=")
    if equals and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.]*", key) and "\0" not in value:
        return key, value
    raise ValueError("NAME=VALUE")


def recipient(text: str) -> str:
    """Accept a value of --notify: an http or https URL, a command, or `off`."""
    text = text.strip()
    if re.match(r"[A-Za-z]+://", text):
        is_valid = bool(re.fullmatch(r"(?i)https?://[^\s/?#]+[!-~]*", text))
    else:
        is_valid = bool(word_list(text))
    if is_valid:
        return text
    raise ValueError("an http or https URL, a command, or off")


class Option(NamedTuple):
    """One of safelaunch's options."""

    name: str  # without the leading `--`
    value: str  # the placeholder that the help shows; empty for a switch
    parse: Callable[[str], object]
    help: str  # It goes inside double quotes in the fish script, so it must have no `"` or `$`.
    default: str = ""  # as the user would write it; empty if there is none

    def read(self, text: str, origin: str) -> object:
        """Parse a value, or raise a `Refusal` that names `origin`, the flag, variable or file."""
        try:
            is_free_text = self.parse in (name, word_list, variable, recipient)
            return self.parse(text if is_free_text else text.strip().lower())
        except ValueError as wanted:
            may_be_secret = self.name in ("notify", "env")
            shown = "its value" if may_be_secret else repr(shorten(text, 60))
            raise Refusal(f"{origin}: {shown} is not valid; give {wanted}") from None


# fmt: off
OPTIONS = {option.name: option for option in (
    Option("devices", "N|auto|0,2,3", devices,
           "how many ranks to start on each node. auto starts one for each visible GPU, and a list "
           "starts one on each of those GPUs"),
    Option("nodes", "N|MIN:MAX", nodes,
           "how many nodes the job runs on, or a range for an elastic job (default: from the "
           "scheduler)"),
    Option("node-rank", "R", whole(0, MOST_NODES - 1),
           "this node's number, counted from 0, if you start each node yourself"),
    Option("master-addr", "HOST", name,
           "the name or address of the node that runs rank 0 (default: detected and tested)"),
    Option("master-port", "PORT", whole(1, 65535),
           "the port on which rank 0 listens (default: a free one)"),
    Option("via", "auto|local|srun|torchrun", choice("auto", "local", "srun", "torchrun"),
           "how to start the ranks. local starts them on this machine and ignores any scheduler",
           "auto"),
    Option("srun-args", '"..."', word_list, "extra arguments for srun"),
    Option("python", "PATH", name,
           "the Python that runs the script (default: safelaunch's own if it has torch, else "
           "python on PATH)"),
    Option("stall-timeout", "auto|5m|off", timeout_or_auto,
           "end the job if it shows no sign of life for this long. auto is 30 minutes, or the "
           "job's longest process group timeout if that is longer", "auto"),
    Option("progress-timeout", "off|30m", timeout,
           "end the job once a rank has waited this long for another, even if that one is busy. "
           "Allow for your longest evaluation or save on a single rank", "off"),
    Option("step-timeout", "off|30m", timeout,
           "end the job once no collective has finished for this long, however busy the ranks "
           "are. This also catches a loop in which every rank retries for ever", "off"),
    Option("on-stall", "kill|warn", choice("kill", "warn"),
           "what to do when the job hangs. kill reports the hang and ends the job; warn reports "
           "it and leaves the job running", "kill"),
    Option("grace", "30s", seconds,
           "after Ctrl-C or SIGTERM, kill the ranks once they have been idle for this long. Ranks "
           "that are still working, such as on a checkpoint, get more time", "30s"),
    Option("restarts", "0", whole(0, 10_000),
           "how many times to restart all ranks after a hang or a crash", "0"),
    Option("requeue", "0", whole(0, 10_000),
           "how many times to put a Slurm job back in the queue: just before its time limit, or "
           "to replace a faulty node when the job has no spare one", "0"),
    Option("resume-args", '"..."', word_list,
           "extra arguments for the script, added only after a restart or a requeue"),
    Option("notify", "COMMAND|URL", recipient,
           "run this command, or post to this URL, on a hang, a restart or a failure; may be "
           "repeated"),
    Option("debug", "", switch,
           "turn on NCCL's and torch.distributed's logs, and write what safelaunch itself does to "
           "safelaunch.log in the run folder"),
    Option("env", "NAME=VALUE", variable,
           "set an environment variable for every rank; may be repeated"),
    Option("run-dir", "DIR", name, "the run folder, where report.json, report.txt and logs go"),
    Option("log-ranks", "", switch,
           "start each line of output with its rank, and keep a log file for each rank"),
    Option("show-ranks", "all|0,4-5", rank_list,
           "show only these ranks' output on the screen; the others' output goes to log files",
           "all"),
    Option("preflight", "auto|full|off", choice("auto", "full", "off"),
           "which checks to run before the job. auto runs the quick ones, and full runs all of "
           "safelaunch doctor", "auto"),
    Option("no-weight-checks", "", switch,
           "do not warn when weights become NaN, or differ between DDP's replicas"),
    Option("no-probe", "", switch,
           "do not load the probe, safelaunch's monitoring code, into the ranks. Hangs are then "
           "reported, but not ended"),
    Option("dry-run", "", switch,
           "print what was detected, and the commands and variables that would be used, but start "
           "nothing"),
)}
# fmt: on


def nearest(unknown: str, known: list[str]) -> str:
    """Return the known name that the user probably meant.

    The result is empty if no name is close, because a wild guess would mislead.
    """
    for ours, theirs in _NAMES_IN_OTHER_TOOLS.items():
        if ours in known and re.fullmatch(theirs, unknown):
            return ours
    matches = difflib.get_close_matches(unknown[:60], known, n=1, cutoff=0.7)
    return matches[0] if matches else ""

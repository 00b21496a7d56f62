"""Format numbers, ranks, durations and sizes for messages to the user."""

import pwd
import re
import signal
from collections.abc import Collection, Iterable, Mapping

from .iterables import grouped

_MOST_RANGES = 5  # in a list of ranks
_MINUTE = 60
_HOUR = 3600
_MIB = 2**20
_GIB = 2**30


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as `1 rank` or `2 processes`."""
    if number == 1:
        return f"{number} {noun}"
    suffix = "es" if noun.endswith("s") else "s"
    return f"{number} {noun}{suffix}"


def duration(seconds: float) -> str:
    """Return a duration such as `45 s`, `30 min` or `2.5 h`."""
    if seconds < 2 * _MINUTE:
        return f"{seconds:.0f} s"
    if seconds < 2 * _HOUR:
        return f"{seconds / _MINUTE:.0f} min"
    return f"{seconds / _HOUR:.1f} h"


def ranks(numbers: Iterable[int]) -> str:
    """Return `rank 3` or `ranks 0-2, 5`, or "" for no ranks. A long list is cut short."""
    ordered = sorted(numbers)
    if not ordered:
        return ""
    # Consecutive numbers all have the same difference between their value and their position.
    positions = {number: position for position, number in enumerate(ordered)}
    ranges = list(grouped(ordered, lambda number: number - positions[number]).values())
    noun = "ranks" if len(ordered) > 1 else "rank"
    shown = ", ".join(map(_range_text, ranges[:_MOST_RANGES]))
    left_out = sum(map(len, ranges[_MOST_RANGES:]))
    return f"{noun} {shown} and {left_out} more" if left_out else f"{noun} {shown}"


def _range_text(consecutive: list[int]) -> str:
    """Return `0-2` for several numbers, or `5` for one."""
    if len(consecutive) == 1:
        return f"{consecutive[0]}"
    return f"{consecutive[0]}-{consecutive[-1]}"


def ranks_that(numbers: Collection[int], singular: str, plural: str) -> str:
    """Return the ranks with a verb that agrees, such as `rank 3 waits` or `ranks 0-2 wait`."""
    return f"{ranks(numbers)} {singular if len(numbers) == 1 else plural}"


def fill(template: str, terms: Mapping[str, object]) -> str:
    """Fill in a template as `str.format_map` does, with one addition.

    If the term `who` is a text from `ranks`, then `{who:is|are}` gives that text and the verb that
    agrees with it: `rank 3 is`, or `ranks 0-2 are`.
    """

    def with_verb(found: re.Match[str]) -> str:
        name, singular, plural = found.groups()
        verb = plural if str(terms[name]).startswith("ranks") else singular
        return f"{{{name}}} {verb}"

    return re.sub(r"{(\w+):([\w ]+)\|([\w ]+)}", with_verb, template).format_map(terms)


def some(names: Iterable[str], most: int = 3) -> str:
    """Return the first `most` distinct names and a count of the rest: `a, b, c and 5 more`."""
    unique = list(dict.fromkeys(names))
    shown = ", ".join(unique[:most])
    left_out = len(unique) - most
    return f"{shown} and {left_out} more" if left_out > 0 else shown


def shorten(text: str, most: int) -> str:
    """Return the text, cut to `most` characters and ending in `...` if it was longer."""
    return text if len(text) <= most else text[: most - len("...")] + "..."


def signal_name(number: int) -> str:
    """Return a name such as `SIGTERM`, or `signal 40` if the signal has none."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def user(uid: int) -> str:
    """Return a user's login name, or `user 1234` if it is unknown."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def size(number: int) -> str:
    """Return a number of bytes in GiB, or in whole MiB if it is less than 1 GiB."""
    return f"{number / _GIB:.1f} GiB" if number >= _GIB else f"{number // _MIB} MiB"

"""Numbers, ranks and durations as a reader would write them."""

import pwd
import re
import signal
from collections.abc import Collection, Iterable, Mapping

from .iterables import grouped

_MOST_RUNS = 5


def count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{number} {noun}{'' if number == 1 else plural}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def ranks(numbers: Iterable[int]) -> str:
    """`rank 3`, `ranks 0-2, 5`, or nothing for none. A long list is cut short."""
    ordered = sorted(numbers)
    places = {number: at for at, number in enumerate(ordered)}
    runs = list(grouped(ordered, lambda number: number - places[number]).values())
    shown = ", ".join(f"{r[0]}-{r[-1]}" if r[1:] else f"{r[0]}" for r in runs[:_MOST_RUNS])
    more = sum(map(len, runs[_MOST_RUNS:]))
    noun = "ranks" if ordered[1:] else "rank"
    return shown and f"{noun} {shown}" + (f" and {more} more" if more else "")


def ranks_that(numbers: Collection[int], singular: str, plural: str) -> str:
    return f"{ranks(numbers)} {singular if len(numbers) == 1 else plural}"


def fill(template: str, terms: Mapping[str, object]) -> str:
    """As str.format_map does. After ranks, `{who:is|are}` adds the verb that agrees with them."""

    def with_verb(found: re.Match[str]) -> str:
        name, singular, plural = found.groups()
        return f"{{{name}}} {plural if str(terms[name]).startswith('ranks') else singular}"

    return re.sub(r"{(\w+):([\w ]+)\|([\w ]+)}", with_verb, template).format_map(terms)


def some(names: Iterable[str], most: int = 3) -> str:
    unique = list(dict.fromkeys(names))
    more = len(unique) - most
    return ", ".join(unique[:most]) + (f" and {more} more" if more > 0 else "")


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def size(number: int) -> str:
    """Of bytes."""
    return f"{number / 2**30:.1f} GiB" if number >= 2**30 else f"{number >> 20} MiB"

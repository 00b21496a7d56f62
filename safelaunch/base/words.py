"""Numbers, ranks and durations as a reader would write them."""

import pwd
from collections.abc import Iterable
from signal import Signals

_MOST_RUNS = 5


def count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{number} {noun}{'' if number == 1 else plural}"


def ordinal(number: int) -> str:
    ending = (
        "th" if 10 <= number % 100 <= 20 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    )
    return f"{number}{ending}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def ranks(numbers: Iterable[int]) -> str:
    """`rank 3`, `ranks 0-2, 5`; a long list is cut short."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    shown = ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else f"{r[0]}" for r in runs[:_MOST_RUNS])
    more = sum(map(len, runs[_MOST_RUNS:]))
    noun = "rank" if sum(map(len, runs)) == 1 else "ranks"
    return f"{noun} {shown}" + (f" and {more} more" if more else "")


def ranks_that(numbers: Iterable[int], singular: str, plural: str) -> str:
    numbers = list(numbers)
    return f"{ranks(numbers)} {singular if len(numbers) == 1 else plural}"


def some(names: Iterable[str], most: int = 3) -> str:
    unique = list(dict.fromkeys(names))
    more = len(unique) - most
    return ", ".join(unique[:most]) + (f" and {more} more" if more > 0 else "")


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def signal(number: int) -> str:
    try:
        return Signals(number).name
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

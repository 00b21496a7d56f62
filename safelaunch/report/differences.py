"""What tells the sides of a stall apart, in words: where they parted, and their values."""

from __future__ import annotations

import re

from ..base import words
from ..base.types import Lines
from ..base.words import count
from ..explain import contrast, parting, ways
from ..explain.stacks import place_of, users_frame
from ..explain.ways import Branch, Parting, Way
from ..model import CallSite, Evidence, Rank, Verdict


def parted(verdict: Verdict, evidence: Evidence) -> Lines:
    """The last call that both sides made, each side's next, and the test that led to it."""
    if not (found := parting.find(verdict, evidence)):
        return []
    lines = []
    # No punctuation follows a file and line, so that a terminal can link to it.
    if found.shared is not None:
        lines = [
            f"after {_call(found.shared[-1])}" if found.shared else "at their first call",
            _went_on(found),
            _went_on(found.turned),
        ]
    if test := ways.turn(found):
        how = "by" if test.kind == "if" else "past"
        who = words.ranks(found.first.ranks)
        lines.append(f"{who} came {how} `{test.text.rstrip(':')}` at {place_of(test)}")
    return lines


def _went_on(found: Parting) -> str:
    text = f"{words.ranks(found.first.ranks)} went on to {_call(found.first.site)}"
    (own, theirs) = found.first.counts
    others = words.ranks(found.second.ranks)
    if found.way is Way.SAME_LINE or own <= theirs:
        return text
    if not theirs:
        return f"{text} (never called by {others})" if found.is_whole else text
    return f"{text} ({count(own - theirs, 'call')} more than {others})"


def _call(site: CallSite) -> str:
    line = users_frame(site.stack)
    place = f" at {place_of(line)}" if line else ""
    # Under a Trainer, that line is `fit()` for every call.
    hooks = (f.function for f in site.stack if re.fullmatch(r"on_\w+|\w+_step", f.function))
    hook = next(hooks, "") if line and line.function == site.stack[-1].function else ""
    return f"{site.operation}{place}" + (f" (in {hook})" if hook else "")


def told_by(rank: Rank, found: Parting | None) -> str:
    """Where a framework or a signal has taken its main thread, and its values."""
    if not (told := rank.condition.inspection):
        return ""
    parts = [f"in the handler of {words.signal(told.signal)}"] if told.signal else []
    parts += [f"in {told.hook}"] if told.hook else []
    parts += [f"logging {told.key!r}"] if told.key else []
    branch = Branch((), CallSite("", ()), told, rank.stack)
    return "; ".join(filter(None, (", ".join(parts), contrast.shown_values(branch, found))))

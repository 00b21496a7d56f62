"""The command `safelaunch explain`, which prints one section of causes.md or lists them all."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..base.errors import Refusal
from ..base.words import shorten
from ..config.options import nearest

_HELP = """\
usage: safelaunch explain [CAUSE]

Says what a cause in a report means, and how to fix it.

example:
  safelaunch explain collective-mismatch

causes:"""
# Words for what happened to a job, which a user may mistake for the name of a cause.
_OUTCOME_WORDS = ("deadlock", "stall", "hang", "failed")


def sections() -> dict[str, str]:
    """Return the text of each section of causes.md, by the name of its cause."""
    page = Path(__file__).with_suffix(".md").read_text("utf-8")
    return dict(re.findall(r"(?ms)^## (\S+)\s+(.*?)\s*(?=^## |\Z)", page))


def explain(words: Sequence[str]) -> str:
    """Return the output of `safelaunch explain WORDS`. An unknown cause raises `Refusal`."""
    known = sections()
    if not words or words[0] in ("-h", "--help"):
        rows = [f"  {cause:20} {text.splitlines()[0]}" for cause, text in known.items()]
        return "\n".join([_HELP, *rows])
    cause = " ".join(words).strip("[]").lower().replace("_", "-")
    if cause in _OUTCOME_WORDS:
        return f"A report that says {cause!r} names its cause in brackets.\n\n{explain(())}"
    if cause not in known:
        similar = nearest(cause, list(known))
        fix = f"did you mean {similar}? " if similar else ""
        fix += "`safelaunch explain` lists them all. A report names its cause in brackets."
        raise Refusal(f"there is no cause named {shorten(cause, 60)!r}", fix=fix)
    return f"{cause}\n\n{known[cause]}"

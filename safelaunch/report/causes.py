"""`safelaunch explain`: the page on causes, a section at a time."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..base.errors import Refusal
from ..base.words import shorten
from ..config.options import nearest

_HELP = """\
usage: safelaunch explain [CAUSE]

Says what a cause in a report means, and how to mend it.

example:
  safelaunch explain collective-mismatch

causes:"""


def sections() -> dict[str, str]:
    page = Path(__file__).with_suffix(".md").read_text("utf-8")
    return dict(re.findall(r"(?ms)^## (\S+)\s+(.*?)\s*(?=^## |\Z)", page))


def explain(words: Sequence[str]) -> str:
    known = sections()
    if not words or words[0] in ("-h", "--help"):
        rows = [f"  {cause:20} {text.splitlines()[0]}" for cause, text in known.items()]
        return "\n".join([_HELP, *rows])
    cause = " ".join(words).strip("[]").lower().replace("_", "-")
    if cause in ("deadlock", "stall", "hang", "failed"):
        return f"A report that says {cause!r} names its cause in brackets.\n\n{explain(())}"
    if cause not in known:
        close = nearest(cause, [*known])
        fix = f"did you mean {close}? " if close else ""
        fix += "`safelaunch explain` lists them; a report has its own in brackets."
        raise Refusal(f"there is no cause named {shorten(cause, 60)!r}", fix=fix)
    return f"{cause}\n\n{known[cause]}"

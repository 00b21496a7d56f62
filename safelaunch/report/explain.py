"""`safelaunch explain`: the page on causes, a section at a time."""

import os
from collections.abc import Sequence

from ..base.errors import Refusal
from ..base.words import shorten
from ..config.options import nearest


def sections() -> dict[str, str]:
    with open(os.path.join(os.path.dirname(__file__), "causes.md"), encoding="utf-8") as page:
        parts = [part.partition("\n") for part in page.read().split("\n## ")[1:]]
    return {cause: text.strip() for cause, _, text in parts}


def explain(words: Sequence[str]) -> str:
    known = sections()
    if not words or words[0] in ("-h", "--help"):
        rows = [f"  {cause:20} {text.splitlines()[0]}" for cause, text in known.items()]
        return "\n".join(["safelaunch explain CAUSE, where CAUSE is one of:", *rows])
    cause = " ".join(words).strip("[]").lower().replace("_", "-")
    if cause not in known:
        fix = f"did you mean {nearest(cause, [*known])}?"
        raise Refusal(f"{shorten(cause, 60)!r} is no cause", fix=fix)
    return f"{cause}\n\n{known[cause]}"

"""What tells the sides of a stall apart, in words: where they parted, and their values."""

from __future__ import annotations

import os
import re
from collections import defaultdict

from ..base import words
from ..explain import parting, sides, stacks
from ..explain.parting import Way
from ..model import CallSite, Evidence, Inspection, Rank, Verdict

_MOST_VALUES = 4
_ALWAYS_DIFFER = r"(?i)^_$|rank|pid|seed|device|process_index|is_(main|master|global_zero)"
Key = tuple[str, str]  # a value's scope and name


def parted(verdict: Verdict, evidence: Evidence) -> list[str]:
    """The last call that both sides made, and a sentence on each side's next."""
    found = parting.find(verdict, evidence)
    if not found or not found.is_recorded:
        return []
    # No punctuation follows a file and line, so that a terminal can link to it.
    lines = [f"after {_call(found.shared)}" if found.shared else "at their first call"]
    for side, other in ((found.first, found.second), (found.second, found.first)):
        text = f"{words.ranks(side.ranks)} went on to {_call(side.site)}"
        own, theirs, others = *side.counts, words.ranks(other.ranks)
        if found.way is not Way.SAME_LINE and found.is_whole:
            times = words.count(theirs, "time") if theirs else "never"
            text += f" for the {words.ordinal(own)} time ({others}: {times})"
        elif found.way is not Way.SAME_LINE and own > theirs:  # torch keeps only the latest calls.
            text += f" ({words.count(own - theirs, 'time')} more than {others}, lately)"
        lines.append(text)
    return lines


def _call(site: CallSite) -> str:
    line = stacks.users_frame(site.stack)
    place = f" at {os.path.basename(line.file)}:{line.line}" if line else ""
    # Under a Trainer, that line is `fit()` for every call.
    hooks = (f.function for f in site.stack if re.fullmatch(r"on_\w+|\w+_step", f.function))
    hook = next(hooks, "") if line and line.function == site.stack[-1].function else ""
    return f"{site.operation}{place}" + (f" (in {hook})" if hook else "")


def values(verdict: Verdict, evidence: Evidence) -> dict[int, str]:
    """By inspected rank: its loops' counters, and what it has unlike the other sides."""
    asked = [[r for r in side if r.condition.inspection] for side in sides.of(verdict, evidence)]
    asked = [side for side in asked if side]
    told = [_agreed(side) for side in asked]
    texts: dict[Key, set[str]] = defaultdict(set)
    for each in told:
        for key, text in each.items():
            texts[key].add(text)
    # What differs within one side says nothing of the parting.
    differing = [key for key in texts if len(texts[key]) > 1 and "" not in texts[key]]
    differing = [key for key in differing if not re.search(_ALWAYS_DIFFER, key[1])]
    differing.sort(key=lambda key: any(re.fullmatch(r"-?[0-9]*\.[-+e0-9]*", t) for t in texts[key]))
    found: dict[int, str] = {}
    for side, own in zip(asked, told):
        counters = [key for key in own if key[1] in _counters(side[0], key[0])]
        counters = [key for key in counters if not re.search(_ALWAYS_DIFFER, key[1])]
        pairs = {key[1]: own[key] for key in (*counters, *differing) if own.get(key)}
        shown = [f"{name}={text}" for name, text in pairs.items()]
        line = " ".join(shown[: len(counters[:3]) + _MOST_VALUES])
        found |= dict.fromkeys((rank.number for rank in side), line)
    return found


def _agreed(side: list[Rank]) -> dict[Key, str]:
    """Empty text stands for a value on which its ranks differ."""
    found: dict[Key, str] = {}
    for rank in side:
        inspection = rank.condition.inspection or Inspection()
        for key, text in {value[:2]: value.text for value in reversed(inspection.values)}.items():
            found[key] = text if found.get(key, text) == text else ""
    return dict(reversed(found.items()))


def _counters(rank: Rank, scope: str) -> set[str]:
    if not scope:
        return {"epoch", "step"}
    frames = (f for f in rank.condition.stack if f"{f.file}:{f.function}" == scope)
    return {name for f in frames for block in f.blocks for name in block.names}


def context(inspection: Inspection) -> str:
    """Where a framework, or a signal, has taken its main thread."""
    parts = [f"in the handler of {words.signal(inspection.signal)}"] if inspection.signal else []
    if inspection.hook:
        parts.append(f"in {'.'.join(filter(None, (inspection.callback, inspection.hook)))}")
    return ", ".join(parts + ([f"logging {inspection.key!r}"] if inspection.key else []))

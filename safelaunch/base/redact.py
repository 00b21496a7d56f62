"""What must not appear in text that people paste into a bug report."""

import re


def redact(name: str, value: str) -> str:
    if re.search(r"(?i)token(?!izer)|secret|passw|credential|(^|_)(key|auth)(_|$)", name):
        return "(hidden)"
    return (
        re.sub(r"[^/\s]*@", "(hidden)@", value)
        if "proxy" in name.lower() or "://" in value
        else value
    )

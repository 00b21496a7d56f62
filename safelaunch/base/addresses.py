"""Host names and addresses, as text."""

from __future__ import annotations

import re


def clean(text: str) -> tuple[str, int | None]:
    """The host and port in ` tcp://[::1]:29500/ ` and its like. A wildcard is no host."""
    text = re.sub(r"^[a-z]+://", "", text.strip().strip("\"'").strip(), flags=re.I).rstrip("/")
    found = re.fullmatch(r"\[([^\]]*)\](?::([0-9]{1,5}))?|([^:]*):([0-9]{1,5})", text)
    host, port = (found[1] or found[3] or "", found[2] or found[4]) if found else (text, None)
    if not found and re.fullmatch(r"::1:[0-9]{4,5}", text):  # torch joins them with no brackets.
        host = "::1"
        port = text[4:]
    host = "" if host.strip() in ("0.0.0.0", "::", "*") else host.strip()
    return host, int(port) if port and 0 < int(port) < 65536 else None


def is_loopback(host: str) -> bool:
    return bool(re.fullmatch(r"localhost(\.localdomain)?|(::ffff:)?127(\.[0-9]+){3}|::1", host))


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host

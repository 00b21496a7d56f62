"""Parse and format host names and addresses. Nothing here uses the network."""

from __future__ import annotations

import re

_WILDCARDS = ("0.0.0.0", "::", "*")
_HIGHEST_PORT = 65535


def clean(text: str) -> tuple[str, int | None]:
    """Return the host and port of a loosely written address, such as ` tcp://[::1]:29500/ `.

    The host is empty for a wildcard address. The port is None if it is missing or out of range.
    """
    text = text.strip().strip("\"'").strip()
    text = re.sub(r"^[a-z]+://", "", text, flags=re.I).rstrip("/")
    host, port = _split_host_and_port(text)
    host = host.strip()
    if host in _WILDCARDS:
        host = ""
    if port and 0 < int(port) <= _HIGHEST_PORT:
        return host, int(port)
    return host, None


def _split_host_and_port(text: str) -> tuple[str, str | None]:
    if in_brackets := re.fullmatch(r"\[([^\]]*)\](?::([0-9]{1,5}))?", text):
        return in_brackets[1], in_brackets[2]
    if plain := re.fullmatch(r"([^:]*):([0-9]{1,5})", text):
        return plain[1], plain[2]
    # torch joins the IPv6 loopback address and its port with no brackets.
    if loopback := re.fullmatch(r"::1:([0-9]{4,5})", text):
        return "::1", loopback[1]
    return text, None


def is_loopback(host: str) -> bool:
    """Return whether the text is a loopback address or `localhost`. Names are not resolved.

    Other hosts cannot reach us at such an address, so a job on several nodes cannot meet there.
    """
    return bool(re.fullmatch(r"localhost(\.localdomain)?|(::ffff:)?127(\.[0-9]+){3}|::1", host))


def bracketed(host: str) -> str:
    """Return the host as it is written before `:port`, which is in brackets for IPv6."""
    return f"[{host}]" if ":" in host else host

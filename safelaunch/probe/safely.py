"""The probe's own work inside a script. If it fails, the script must not notice."""

from __future__ import annotations

from .hints import Any, Function


def quietly(action: Function, *args: Any, **kwargs: Any) -> Any:
    """None if it fails, as on a version of torch that we do not know."""
    try:
        return action(*args, **kwargs)
    except Exception:
        return None

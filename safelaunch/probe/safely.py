"""Keep the probe's own errors from reaching the script in whose process the probe runs."""

from __future__ import annotations

from .hints import Any, Function


def quietly(action: Function, *args: Any, **kwargs: Any) -> Any:
    """Return `action(*args, **kwargs)`, or None if that raises an exception.

    The probe uses private parts of torch and other libraries, so it may fail on a version that it
    does not know. The script must then run on as it would without the probe.
    """
    try:
        return action(*args, **kwargs)
    except Exception:
        return None

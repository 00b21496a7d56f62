"""Files that another process may be reading."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable


def replace(path: str, content: Iterable[str], mode: int = 0o666) -> None:
    """A reader sees the old file or the whole new one."""
    draft = f"{path}.{os.urandom(8).hex()}.tmp"
    opener = functools.partial(os.open, mode=mode)
    try:
        with open(draft, "x", encoding="utf-8", opener=opener) as file:
            file.writelines(content)
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.unlink(draft)

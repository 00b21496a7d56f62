"""Keep the LOCAL_RANK that safelaunch gave to a node's only process from the ranks that it spawns.

Some scripts run once on each node, and start a rank for each GPU with `mp.spawn`. Under plain
`python` those ranks have no LOCAL_RANK. If they inherited our 0, the NCCL backend of torch 2.15 and
later would put them all on GPU 0. The wrappers in `hooks.py` call this module.
"""

from __future__ import annotations

import os
import sys

from .hints import Any

_is_set_by_safelaunch = False  # True if LOCAL_RANK=0 is ours, and not the user's or a launcher's


def install(config: dict[str, str]) -> None:
    """Read from the probe's settings whether safelaunch has set LOCAL_RANK in this way."""
    global _is_set_by_safelaunch
    _is_set_by_safelaunch = "made_up_local_rank" in config


def remove() -> None:
    """Remove our LOCAL_RANK and LOCAL_WORLD_SIZE for good, in a child of torch's own `spawn`."""
    global _is_set_by_safelaunch
    if _is_set_by_safelaunch and os.environ.get("LOCAL_RANK") == "0":
        del os.environ["LOCAL_RANK"]
        os.environ.pop("LOCAL_WORLD_SIZE", None)
    _is_set_by_safelaunch = False


def call_without_local_rank(create_group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `create_group`, and hide our LOCAL_RANK meanwhile if this is a `multiprocessing` child.

    The variable is put back, because the script may have set that same value itself.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    has_inherited_it = (
        _is_set_by_safelaunch and multiprocessing and multiprocessing.parent_process()
    )
    if not has_inherited_it or os.environ.get("LOCAL_RANK") != "0":
        return create_group(*args, **kwargs)
    del os.environ["LOCAL_RANK"]
    try:
        return create_group(*args, **kwargs)
    finally:
        os.environ["LOCAL_RANK"] = "0"

"""Keep the LOCAL_RANK that safelaunch gave to a node's only process from the ranks that it spawns.

Some scripts run once on each node, and start a rank for each GPU with `mp.spawn`. Under plain
`python` those ranks have no LOCAL_RANK. If they inherited our 0, the NCCL backend of torch 2.15 and
later would put them all on GPU 0.
"""

from __future__ import annotations

import os
import sys

from .hints import Any

_is_made_up = False


def install(config: dict[str, str]) -> None:
    global _is_made_up
    _is_made_up = "made_up_local_rank" in config


def drop() -> None:
    """Remove the variables for good. This is for a child of torch's own `spawn`."""
    global _is_made_up
    if _is_made_up and os.environ.get("LOCAL_RANK") == "0":
        del os.environ["LOCAL_RANK"]
        os.environ.pop("LOCAL_WORLD_SIZE", None)
    _is_made_up = False


def hidden_during(make_group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a process group, and hide LOCAL_RANK meanwhile if this is a child of `multiprocessing`.

    The variable is put back, because the script may have set that same value itself.
    """
    library = sys.modules.get("multiprocessing")
    is_a_child = _is_made_up and library and library.parent_process()
    if not is_a_child or os.environ.get("LOCAL_RANK") != "0":
        return make_group(*args, **kwargs)
    del os.environ["LOCAL_RANK"]
    try:
        return make_group(*args, **kwargs)
    finally:
        os.environ["LOCAL_RANK"] = "0"

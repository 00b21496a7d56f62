"""torch's stores: a secret that a job's nodes share there, and torchrun's own store."""

from __future__ import annotations

import _socket
import os
import sys

from . import connection, imports
from .hints import Any
from .safely import quietly

_RENDEZVOUS = "torch.distributed.elastic.rendezvous"
_KEY = "safelaunch/link"

is_secret_wanted = False
_has_lost_its_store = False


def install() -> None:
    imports.patch(f"{_RENDEZVOUS}.c10d_rendezvous_backend", "_matches_machine_hostname", _is_here)
    imports.patch(
        f"{_RENDEZVOUS}.dynamic_rendezvous",
        "DynamicRendezvousHandler.num_nodes_waiting",
        _nodes_waiting,
    )
    imports.patch(
        "torch.distributed.elastic.agent.server.api", "SimpleElasticAgent._rendezvous", _meet
    )


def share_a_secret(store: Any, host: str, readers: int, is_agents: bool = False) -> None:
    """The first to come sets it, so nobody waits for a node that runs without safelaunch.

    The last deletes it, since anybody who can reach the store could read it.
    """
    if is_secret_wanted:
        text = store.compare_set(_KEY, "", os.urandom(16).hex()).decode()
        message = {"kind": "secret", "text": text, "host": host, "is_agents": is_agents}
        connection.tell(message, standing=True)
        if store.add(f"{_KEY} readers", 1) % readers == 0:
            store.delete_key(_KEY)


def _meet(original: Any, agent: Any, group: Any, /) -> Any:
    result = original(agent, group)
    if (group.group_world_size or 0) > 1 and (host := getattr(group, "master_addr", "")):
        quietly(share_a_secret, group.store, host, group.group_world_size, is_agents=True)
    return result


def _is_here(original: Any, host: str, /) -> bool:
    """torchrun knows only this host's own name, so with an alias no node would host the store."""
    try:
        return bool(original(host)) or any(map(_can_bind, _socket.getaddrinfo(host, 0)))
    except OSError:
        return False


def _can_bind(found: Any) -> bool:
    trial = _socket.socket(found[0])
    try:
        trial.bind(found[4])
    except OSError:
        return False
    finally:
        trial.close()
    return True


def _nodes_waiting(original: Any, handler: Any, /) -> Any:
    """The store may be another job's, and end with that. Ranks that have met do not need it."""
    global _has_lost_its_store
    try:
        return 0 if _has_lost_its_store else original(handler)
    except sys.modules[f"{_RENDEZVOUS}.api"].RendezvousConnectionError:
        _has_lost_its_store = True
        handler._stop_heartbeats()
        os.write(2, b"safelaunch: torchrun's rendezvous has closed; the ranks go on without it\n")
        return 0

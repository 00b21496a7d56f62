"""Use torch's rendezvous store to share a secret between nodes, and patch torchrun's own store.

A supervisor is a safelaunch process that watches ranks. A job's supervisors need a common secret
before they can link to each other. If they have not been given one, the ranks or torchrun's agents
agree on one through the store at which they meet, and each passes it to its own supervisor.

Two more patches make torchrun itself more tolerant: of an alias for this host's name, and of a
store that closes while the ranks are running.
"""

from __future__ import annotations

import _socket
import os
import sys

from . import connection, imports
from .hints import Any
from .safely import quietly

_RENDEZVOUS = "torch.distributed.elastic.rendezvous"
_SECRET_KEY = "safelaunch/link"
_SECRET_BYTES = 16

is_secret_wanted = False  # start.py sets this from the probe's settings.
_has_lost_its_store = False  # True once torchrun's connection to its rendezvous store has failed


def install() -> None:
    """Patch torchrun's internals, if this process imports them."""
    imports.patch(
        f"{_RENDEZVOUS}.c10d_rendezvous_backend", "_matches_machine_hostname", _is_this_machine
    )
    imports.patch(
        f"{_RENDEZVOUS}.dynamic_rendezvous",
        "DynamicRendezvousHandler.num_nodes_waiting",
        _num_nodes_waiting,
    )
    imports.patch(
        "torch.distributed.elastic.agent.server.api",
        "SimpleElasticAgent._rendezvous",
        _share_secret_after_rendezvous,
    )


def share_a_secret(store: Any, host: str, readers: int, is_agents: bool = False) -> None:
    """Agree on a secret with the other users of a store, and send it to the supervisor.

    `host` is where the store runs, and `readers` is how many processes use it. `is_agents` means
    that those are torchrun's agents, and not ranks.

    The first process to arrive sets the secret, so nobody waits for a node that runs without
    safelaunch. The last one deletes it, since anybody who can reach the store could read it.
    """
    if not is_secret_wanted:
        return
    secret = store.compare_set(_SECRET_KEY, "", os.urandom(_SECRET_BYTES).hex()).decode()
    message = {"kind": "secret", "text": secret, "host": host, "is_agents": is_agents}
    connection.send_message(message, resend=True)
    readers_so_far = store.add(f"{_SECRET_KEY} readers", 1)
    if readers_so_far % readers == 0:
        store.delete_key(_SECRET_KEY)


def _share_secret_after_rendezvous(original: Any, agent: Any, worker_group: Any, /) -> Any:
    """Wrap the rendezvous of torchrun's agent, to share a secret if the job has several nodes."""
    result = original(agent, worker_group)
    nodes = worker_group.group_world_size or 0
    host = getattr(worker_group, "master_addr", "")
    if nodes > 1 and host:
        quietly(share_a_secret, worker_group.store, host, nodes, is_agents=True)
    return result


def _is_this_machine(original: Any, host: str, /) -> bool:
    """Wrap torchrun's test of whether `host` is this machine, to accept any of its addresses.

    torchrun knows only this machine's own name. If the endpoint used an alias, no node would
    recognise itself, and so none would host the store.
    """
    try:
        if original(host):
            return True
        candidates = _socket.getaddrinfo(host, 0)
        return any(_can_bind(family, address) for family, _, _, _, address in candidates)
    except OSError:
        return False


def _can_bind(family: int, address: Any) -> bool:
    """Return whether a socket can be bound to an address, which shows that the address is local."""
    trial = _socket.socket(family)
    try:
        trial.bind(address)
    except OSError:
        return False
    finally:
        trial.close()
    return True


def _num_nodes_waiting(original: Any, handler: Any, /) -> Any:
    """Wrap torchrun's poll for nodes that want to join, to report none once its store has closed.

    The store may be hosted by another job, and close when that job ends. Ranks that have already
    met do not need it, so this must not fail the job.
    """
    global _has_lost_its_store
    if _has_lost_its_store:
        return 0
    try:
        return original(handler)
    except sys.modules[f"{_RENDEZVOUS}.api"].RendezvousConnectionError:
        _has_lost_its_store = True
        handler._stop_heartbeats()
        os.write(2, b"safelaunch: torchrun's rendezvous has closed; the ranks go on without it\n")
        return 0

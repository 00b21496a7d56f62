"""Whether this host's GPUs are at risk, tested once for each boot and driver."""

from __future__ import annotations

import binascii
import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import IO

from ..base import blocking, procfs, timings, wire
from ..base.types import Callback
from ..base.wire import Malformed
from ..plan import Request
from ..sites.machine import cache_folder
from . import hardware
from .finding import FAILED, OK, WARNING, Finding
from .trials import own_gpus, peer_to_peer

_SAFE = Finding("peer-to-peer", OK, "the host is not at risk")


def assess(request: Request, stop: Callback, root: str = "") -> Finding:
    if hardware.iommu_mode(root) != "translating" and not hardware.acs_bridges(root):
        return _SAFE
    visible, environ = own_gpus(request)

    def test() -> Finding:
        if not hardware.some_lack_nvlink(visible):
            return _SAFE
        return peer_to_peer(request.command.python, environ, stop)

    epoch = procfs.read(f"{root}/proc/sys/kernel/random/boot_id")
    epoch += procfs.read(f"{root}/proc/driver/nvidia/version")
    # Under a scheduler's cgroups, "0,1" may be other GPUs each time.
    which = f"{visible} {environ.get('SLURM_STEP_GPUS') or environ.get('SLURM_JOB_GPUS')}"
    name = f"p2p-{os.uname().nodename}-{binascii.crc32(os.fsencode(which)):08x}.json"
    try:
        os.makedirs(cache_folder(environ), 0o700, exist_ok=True)
        file = open(os.path.join(cache_folder(environ), name), "a+b", buffering=0)
    except OSError:
        return test()
    with file:
        return _cached(file, epoch.decode(errors="replace"), test, stop)


def _cached(file: IO[bytes], epoch: str, test: Callable[[], Finding], stop: Callback) -> Finding:
    """Return the result that is kept in the file, or else test and keep that.

    A pass or a cure holds until `epoch` changes. Any other result is kept only for a while, since
    its cause may be mended without a reboot.
    """
    # Another of this node's supervisors may be testing.
    blocking.wait_for(lambda: _lock(file) or stop(), timings.OTHERS_TRIAL)
    with suppress(OSError, Malformed):
        file.seek(0)
        then, finding = wire.decode(tuple[str, Finding], wire.parse(file.read(1 << 16)))
        age = time.time() - os.fstat(file.fileno()).st_mtime
        if then == epoch and age < _lifetime_of(finding):
            return finding
    finding = test()
    with suppress(OSError):
        if not stop():
            file.truncate(0)
            file.write(wire.encode([epoch, finding]))
    return finding


def _lifetime_of(finding: Finding) -> float:
    if finding.status in (OK, WARNING):
        return inf
    is_an_error = finding.status == FAILED and not finding.hosts
    return timings.TRIALS_ERROR_HOLDS if is_an_error else timings.OTHERS_TRIAL


def _lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # Some network mounts have no locks.
    return True

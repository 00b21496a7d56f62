"""Tests copies between GPUs before a job, on hosts where they may hang, and caches the result.

A host is at risk if some of its GPUs have no NVLink between them, and it has a translating IOMMU or
has ACS on. The test is slow, so it runs only once for each boot, driver version and set of GPUs.
`preflight.py` calls `assess`.
"""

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
from .trials import gpus_to_test, peer_to_peer

_SAFE = Finding("peer-to-peer", OK, "the host is not at risk")
_MAX_CACHE_BYTES = 1 << 16


def assess(request: Request, stop: Callback, root: str = "") -> Finding:
    """Return whether peer-to-peer copies work here. Tests pass `root` to stand in for `/`."""
    if hardware.iommu_mode(root) != "translating" and not hardware.acs_bridges(root):
        return _SAFE
    visible, environ = gpus_to_test(request)

    def test() -> Finding:
        if not hardware.some_lack_nvlink(visible):
            return _SAFE
        return peer_to_peer(request.command.python, environ, stop)

    boot_and_driver = procfs.read(f"{root}/proc/sys/kernel/random/boot_id")
    boot_and_driver += procfs.read(f"{root}/proc/driver/nvidia/version")
    # Under Slurm's cgroups, "0,1" may mean other GPUs in each job, so Slurm's own ids are added.
    gpu_set = f"{visible} {environ.get('SLURM_STEP_GPUS') or environ.get('SLURM_JOB_GPUS')}"
    name = f"p2p-{os.uname().nodename}-{binascii.crc32(os.fsencode(gpu_set)):08x}.json"
    try:
        os.makedirs(cache_folder(environ), 0o700, exist_ok=True)
        file = open(os.path.join(cache_folder(environ), name), "a+b", buffering=0)
    except OSError:
        return test()
    with file:
        return _cached(file, boot_and_driver.decode(errors="replace"), test, stop)


def _cached(
    file: IO[bytes], boot_and_driver: str, test: Callable[[], Finding], stop: Callback
) -> Finding:
    """Return the result that is cached in the file, or else run the test and cache its result."""
    # Another safelaunch on this node may be running the test, and holds the lock until it is done.
    blocking.wait_for(lambda: _try_lock(file) or stop(), timings.OTHERS_TRIAL)
    with suppress(OSError, Malformed):
        file.seek(0)
        cached = wire.parse(file.read(_MAX_CACHE_BYTES))
        tested_under, finding = wire.decode(tuple[str, Finding], cached)
        age = time.time() - os.fstat(file.fileno()).st_mtime
        if tested_under == boot_and_driver and age < _lifetime_of(finding):
            return finding
    finding = test()
    with suppress(OSError):
        if not stop():
            file.truncate(0)
            file.write(wire.encode([boot_and_driver, finding]))
    return finding


def _lifetime_of(finding: Finding) -> float:
    """Return for how many seconds a cached result is valid.

    A pass or a workaround is valid until a reboot or a new driver. Any other result is kept only
    for a while, because its cause may be fixed without either.
    """
    if finding.status in (OK, WARNING):
        return inf
    is_an_error = finding.status == FAILED and not finding.hosts
    return timings.TRIALS_ERROR_HOLDS if is_an_error else timings.OTHERS_TRIAL


def _try_lock(file: IO[bytes]) -> bool:
    """Try to lock a file without waiting. Return False only if another process holds the lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # Some network mounts have no locks.
    return True

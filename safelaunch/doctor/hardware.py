"""`safelaunch doctor`'s checks of the GPUs, the IOMMU, ACS, the CPU and resource limits.

Copies between GPUs over PCIe may hang or corrupt data if an IOMMU translates their addresses, or if
a bridge has ACS (Access Control Services) on, which redirects them through the CPU.

The facts come from nvidia-smi, /sys and /proc. nvidia-smi may give no answer, because it hangs too
if the driver does. Tests pass `root`, a folder that stands in for `/`.
"""

from __future__ import annotations

import glob
import os
import re
import resource
import shutil
import struct
from collections.abc import Iterator, Sequence
from itertools import combinations

from ..base import blocking, timings
from ..base.console import without_colours
from ..base.procfs import read
from ..base.words import count, some
from .finding import FAILED, NOT_APPLICABLE, OK, WARNING, Finding, warning_if

LASTING_FIX = (
    "turn the IOMMU off in the BIOS or boot with iommu=pt, and turn ACS off on the PCIe switches"
)
_LEAST_SHM_BYTES = 1 << 30
_LEAST_OPEN_FILES = 4096
_LEAST_MEMLOCK_BYTES = 1 << 30

_NVIDIA_VENDOR_ID = b"0x10de"
_DISPLAY_CLASS = b"0x03"
# A PCIe device's extended capabilities follow the 256 bytes of its standard configuration space.
_EXTENDED_CAPABILITIES = 0x100
_ACS_CAPABILITY_ID = 0x000D
_ACS_REDIRECT_BITS = 0b1101  # source validation, request redirect and completion redirect
# The start of the ACS capability: the header that all have, then its capability and control words.
_CAPABILITY = struct.Struct("<IHH")


def _nvidia_smi(*arguments: str) -> str:
    """Return nvidia-smi's output, or an empty string if it is missing, fails or hangs."""
    return blocking.ask("nvidia-smi", *arguments, seconds=timings.NVIDIA_SMI_ANSWERS)


def _query(query: str) -> list[list[str]]:
    """Return the rows that one of nvidia-smi's --query options gives, split into their fields."""
    text = _nvidia_smi(query, "--format=csv,noheader")
    return [line.split(", ") for line in text.splitlines() if ", " in line]


def links(topology: str) -> dict[tuple[int, int], str]:
    """Return the kind of link (NV2, PIX, SYS...) for each pair of GPUs in `nvidia-smi topo -m`."""
    lines = [line.split() for line in without_colours(topology).splitlines()]
    # A GPU's row has an X in its own column. The header also starts with GPU0, but has no X.
    rows = [row[1:] for row in lines if row and re.fullmatch("GPU[0-9]+", row[0]) and "X" in row]
    pairs = combinations(range(len(rows)), 2)
    return {(a, b): rows[a][b] for a, b in pairs if b < len(rows[a])}


def some_lack_nvlink(visible: Sequence[str]) -> bool:
    """Return whether some pair of these GPUs has no NVLink, or nvidia-smi does not say.

    Such a pair copies over PCIe, so only then do the IOMMU and ACS put its copies at risk.
    """
    if len(visible) < 2:
        return False
    all_links = links(_nvidia_smi("topo", "-m"))
    if not all_links:
        return True
    kinds = [kind for (a, b), kind in all_links.items() if str(a) in visible and str(b) in visible]
    # GPUs that are named by UUID match no pair. All of the host's links count then.
    return not all(kind.startswith("NV") for kind in kinds or all_links.values())


def gpus_in_use() -> list[list[str]]:
    """Return the index and the UUID of each GPU on which a process is running.

    The checks that move data leave these GPUs out if the script is to choose its own.
    """
    busy_uuids = {row[-1] for row in _query("--query-compute-apps=pid,gpu_uuid")}
    if not busy_uuids:
        return []
    return [row for row in _query("--query-gpu=index,uuid") if row[-1] in busy_uuids]


def check_driver() -> Iterator[Finding]:
    """Yield whether the driver answers, and if so, the GPUs' links and the processes on them."""
    if not shutil.which("nvidia-smi"):
        yield Finding("gpus", NOT_APPLICABLE, "nvidia-smi is not installed")
        return
    rows = _query("--query-gpu=name,driver_version")
    if not rows:
        yield Finding(
            "gpus",
            FAILED,
            f"nvidia-smi failed, or gave no answer in {timings.NVIDIA_SMI_ANSWERS:g} s",
            "CUDA will fail or hang as well",
            "see dmesg for Xid errors; reload the driver, or reboot",
            hosts=(os.uname().nodename,),
        )
        return
    models = some(row[0] for row in rows)
    yield Finding("gpus", OK, f"{count(len(rows), 'GPU')}: {models}, driver {rows[0][1]}")
    kinds = sorted(set(links(_nvidia_smi("topo", "-m")).values()))
    yield Finding("gpu links", OK if kinds else NOT_APPLICABLE, ", ".join(kinds) or "none")
    if processes := _query("--query-compute-apps=pid,used_memory"):
        listed = some((f"pid {row[0]} ({row[1]})" for row in processes), 8)
        yield Finding(
            "gpu processes",
            WARNING,
            f"the GPUs are in use by {listed}",
            "a rank left over from an earlier run may be holding GPU memory, and perhaps its port",
            "kill any that are left over from your own runs; in a container, these pids may be the "
            "host's",
        )
    else:
        yield Finding("gpu processes", OK, "none")


def _gpu_folders(root: str) -> list[str]:
    """Return each NVIDIA GPU's folder in /sys. The folders above it are its PCI bridges."""
    return [
        os.path.realpath(device)
        for device in glob.glob(f"{root}/sys/bus/pci/devices/*")
        if read(f"{device}/vendor").startswith(_NVIDIA_VENDOR_ID)
        and read(f"{device}/class").startswith(_DISPLAY_CLASS)
    ]


def iommu_mode(root: str = "") -> str:
    """Return "off", "passthrough" or "translating": for the GPUs, or else for all devices."""
    candidates = [f"{gpu}/iommu_group" for gpu in _gpu_folders(root)]
    if not candidates:
        candidates = glob.glob(f"{root}/sys/kernel/iommu_groups/*")
    groups = [group for group in candidates if os.path.isdir(group)]
    if not groups:
        return "off"
    kinds = {read(f"{group}/type").strip() for group in groups}
    if kinds == {b""}:  # Before Linux 5.11 a group has no `type`, so we go by the boot options.
        asked = re.search(rb"\biommu(=pt|\.passthrough=(1|on))\b", read(f"{root}/proc/cmdline"))
        return "passthrough" if asked else "translating"
    return "translating" if any(kind.startswith(b"DMA") for kind in kinds) else "passthrough"


def acs_bridges(root: str = "") -> list[str] | None:
    """Return the bridges above the GPUs that redirect peer-to-peer traffic through the CPU.

    The result is None if we cannot tell, because only root may read the whole configuration space.
    """
    bridges = set()
    for gpu in _gpu_folders(root):
        folder = os.path.dirname(gpu)
        while os.path.exists(f"{folder}/config"):
            bridges.add(folder)
            folder = os.path.dirname(folder)
    configs = {os.path.basename(bridge): read(f"{bridge}/config") for bridge in bridges}
    if any(len(config) < _EXTENDED_CAPABILITIES for config in configs.values()):
        return None
    return sorted(
        name for name, config in configs.items() if _acs_control(config) & _ACS_REDIRECT_BITS
    )


def _acs_control(config: bytes) -> int:
    """Return the ACS control register in a device's configuration space, or 0 if it has none.

    The extended capabilities form a linked list. Each header has the capability's id in its low 16
    bits, and the offset of the next one in its top 12.
    """
    offset = _EXTENDED_CAPABILITIES
    last_offset = len(config) - _CAPABILITY.size
    seen = set()  # A corrupt list might loop.
    while _EXTENDED_CAPABILITIES <= offset <= last_offset and offset not in seen:
        seen.add(offset)
        header, _, control = _CAPABILITY.unpack_from(config, offset)
        if (header & 0xFFFF) == _ACS_CAPABILITY_ID:
            return int(control)
        offset = (header >> 20) & 0xFFC
    return 0


def check(pcie_gpus: bool, root: str = "") -> Iterator[Finding]:
    """Yield a finding each for the CPU, the IOMMU and ACS.

    `pcie_gpus` says that there are several GPUs, and that some pair of them has no NVLink.
    """
    cpu = read(f"{root}/proc/cpuinfo").decode(errors="replace")
    vendor = re.search(r"(?m)^vendor_id\s*: (\S+)", cpu)
    virtual = bool(re.search(r"(?m)^flags.* hypervisor\b", cpu))
    maker = vendor[1] if vendor else os.uname().machine
    yield Finding("cpu", OK, f"{maker}, virtual" if virtual else maker)
    mode = iommu_mode(root)
    bridges = acs_bridges(root)
    hangs = "peer-to-peer copies between the GPUs may hang or corrupt data"
    if not pcie_gpus or virtual:
        why = "a virtual machine needs it" if pcie_gpus else "no GPUs communicate over PCIe"
        yield Finding("iommu", NOT_APPLICABLE, f"{mode}; {why}")
        yield Finding("acs", NOT_APPLICABLE, why)
        return
    if mode == "translating":
        yield Finding(
            "iommu", WARNING, "the IOMMU translates the GPUs' addresses", hangs, LASTING_FIX
        )
    else:
        yield Finding("iommu", OK, mode)
    if bridges:
        yield Finding("acs", WARNING, f"ACS is on at {', '.join(bridges)}", hangs, LASTING_FIX)
    elif bridges is None:
        yield Finding("acs", NOT_APPLICABLE, "only root can read this setting")
    else:
        yield Finding("acs", OK, "off")


def shared_memory(path: str = "/dev/shm") -> Finding:
    """Check that enough shared memory is free."""
    if not os.path.isdir(path):
        return Finding("shm", NOT_APPLICABLE, f"there is no {path}")
    size, _, free = shutil.disk_usage(path)
    return warning_if(
        size and free < _LEAST_SHM_BYTES,  # A size of 0 means that there is no limit.
        "shm",
        f"{path} has {free >> 20} MiB free",
        "NCCL and DataLoader workers may run out of shared memory, and fail or hang",
        "start the container with --shm-size=1g or more",
    )


def limits(root: str = "") -> Iterator[Finding]:
    """Check the limits on open files and on locked memory. A negative limit means unlimited."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    yield warning_if(
        0 <= files < _LEAST_OPEN_FILES,
        "open files",
        f"the limit is {files}",
        "DataLoader workers and large process groups may run out of file descriptors",
        "ulimit -n 65536",
    )
    saw = "unlimited" if locked < 0 else f"the limit is {locked >> 10} KiB"
    if not glob.glob(f"{root}/sys/class/infiniband/*"):
        yield Finding("memlock", NOT_APPLICABLE, f"{saw}; there is no InfiniBand")
    else:
        yield warning_if(
            0 <= locked < _LEAST_MEMLOCK_BYTES,
            "memlock",
            saw,
            "NCCL cannot register memory for InfiniBand",
            "ulimit -l unlimited; in Docker, --ulimit memlock=-1",
        )

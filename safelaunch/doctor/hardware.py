"""The GPUs, the IOMMU, ACS, the CPU and the limits, from nvidia-smi, /sys and /proc.

nvidia-smi may say nothing, since it hangs on a wedged driver too. `root` is for fixtures.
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


def _ask(*arguments: str) -> str:
    return blocking.ask("nvidia-smi", *arguments, seconds=timings.NVIDIA_SMI_ANSWERS)


def links(topology: str) -> dict[tuple[int, int], str]:
    """From `nvidia-smi topo -m`: NV2, PIX, SYS and so on, for each pair."""
    rows = [line.split() for line in without_colours(topology).splitlines()]
    rows = [row for row in rows if row and re.fullmatch("GPU[0-9]+", row[0]) and "X" in row]
    pairs = combinations(range(len(rows)), 2)
    return {(a, b): rows[a][1 + b] for a, b in pairs if 1 + b < len(rows[a])}


def some_lack_nvlink(visible: Sequence[str]) -> bool:
    if len(visible) < 2:
        return False
    pairs = links(_ask("topo", "-m"))
    ours = [kind for pair, kind in pairs.items() if set(map(str, pair)) <= set(visible)]
    return not pairs or not all(kind.startswith("NV") for kind in ours or pairs.values())


def _table(query: str) -> list[list[str]]:
    text = _ask(query, "--format=csv,noheader")
    return [line.split(", ") for line in text.splitlines() if ", " in line]


def gpus_in_use() -> list[list[str]]:
    """The number and the UUID of each."""
    used = {row[-1] for row in _table("--query-compute-apps=pid,gpu_uuid")}
    return [row for row in _table("--query-gpu=index,uuid") if row[-1] in used] if used else []


def check_driver() -> Iterator[Finding]:
    if not shutil.which("nvidia-smi"):
        yield Finding("gpus", NOT_APPLICABLE, "nvidia-smi is not installed")
        return
    if not (rows := _table("--query-gpu=name,driver_version")):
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
    kinds = sorted(set(links(_ask("topo", "-m")).values()))
    yield Finding("gpu links", OK if kinds else NOT_APPLICABLE, ", ".join(kinds) or "none")
    if users := _table("--query-compute-apps=pid,used_memory"):
        yield Finding(
            "gpu processes",
            WARNING,
            f"the GPUs are in use by {some((f'pid {row[0]} ({row[1]})' for row in users), 8)}",
            "a rank left from an earlier run holds memory, and perhaps its port",
            "end those that are yours and stale; in a container, these may be the host's pids",
        )
    else:
        yield Finding("gpu processes", OK, "none")


LASTING_FIX = (
    "turn the IOMMU off in the BIOS or boot with iommu=pt, and turn ACS off on the PCIe switches"
)
_NVIDIA = b"0x10de"
_DISPLAY = b"0x03"
_ACS = 0x000D
_REDIRECTS = 0b1101  # source validation, request and completion redirect
_LEAST_SHM, _LEAST_FILES, _LEAST_MEMLOCK = 1 << 30, 4096, 1 << 30


def _gpu_folders(root: str) -> list[str]:
    devices = glob.glob(f"{root}/sys/bus/pci/devices/*")
    ours = [d for d in devices if read(f"{d}/vendor").startswith(_NVIDIA)]
    return [os.path.realpath(d) for d in ours if read(f"{d}/class").startswith(_DISPLAY)]


def iommu_mode(root: str = "") -> str:
    """off, passthrough or translating, for the GPUs if there are any."""
    groups = [f"{gpu}/iommu_group" for gpu in _gpu_folders(root)]
    groups = [
        g for g in groups or glob.glob(f"{root}/sys/kernel/iommu_groups/*") if os.path.isdir(g)
    ]
    kinds = {read(f"{group}/type").strip() for group in groups}
    if not groups:
        return "off"
    if kinds == {b""}:  # Linux tells the type from 5.11 on
        asked = re.search(rb"\biommu(=pt|\.passthrough=(1|on))\b", read(f"{root}/proc/cmdline"))
        return "passthrough" if asked else "translating"
    return "translating" if any(kind.startswith(b"DMA") for kind in kinds) else "passthrough"


def acs_bridges(root: str = "") -> list[str] | None:
    """Bridges that send the GPUs' peer-to-peer traffic by the CPU. None if only root can tell."""
    bridges = set()
    for folder in _gpu_folders(root):
        while os.path.exists((folder := os.path.dirname(folder)) + "/config"):
            bridges.add(folder)
    spaces = {os.path.basename(bridge): read(f"{bridge}/config") for bridge in bridges}
    if any(len(space) < 256 for space in spaces.values()):
        return None
    return sorted(name for name, space in spaces.items() if _acs_control(space) & _REDIRECTS)


def _acs_control(space: bytes) -> int:
    at = 0x100
    seen = set()
    while 0x100 <= at <= len(space) - 8 and at not in seen:
        seen.add(at)
        header, _, control = struct.unpack_from("<IHH", space, at)
        if header & 0xFFFF == _ACS:
            return int(control)
        at = header >> 20 & 0xFFC
    return 0


def check(pcie_gpus: bool, root: str = "") -> Iterator[Finding]:
    """`pcie_gpus`: several GPUs, some with no NVLink between them."""
    cpu = read(f"{root}/proc/cpuinfo").decode(errors="replace")
    vendor = re.search(r"(?m)^vendor_id\s*: (\S+)", cpu)
    virtual = bool(re.search(r"(?m)^flags.* hypervisor\b", cpu))
    maker = vendor[1] if vendor else os.uname().machine
    yield Finding("cpu", OK, f"{maker}, virtual" if virtual else maker)
    mode = iommu_mode(root)
    bridges = acs_bridges(root)
    hangs = "peer-to-peer copies between the GPUs may hang or corrupt data"
    if not pcie_gpus or virtual:
        why = "a virtual machine needs it" if pcie_gpus else "no GPUs talk over PCIe"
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
        yield Finding("acs", NOT_APPLICABLE, "only root can read it")
    else:
        yield Finding("acs", OK, "off")


def shared_memory(path: str = "/dev/shm") -> Finding:
    if not os.path.isdir(path):
        return Finding("shm", NOT_APPLICABLE, f"there is no {path}")
    size, _, free = shutil.disk_usage(path)
    return warning_if(
        size and free < _LEAST_SHM,  # No size means no limit.
        "shm",
        f"{path} has {free >> 20} MiB free",
        "NCCL and DataLoader workers may run out, and fail or hang",
        "start the container with --shm-size=1g or more",
    )


def limits(root: str = "") -> Iterator[Finding]:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    yield warning_if(
        0 <= files < _LEAST_FILES,
        "open files",
        f"the limit is {files}",
        "loader workers and large groups may run out",
        "ulimit -n 65536",
    )
    saw = "unlimited" if locked < 0 else f"the limit is {locked >> 10} KiB"
    if not glob.glob(f"{root}/sys/class/infiniband/*"):
        yield Finding("memlock", NOT_APPLICABLE, f"{saw}; there is no InfiniBand")
    else:
        yield warning_if(
            0 <= locked < _LEAST_MEMLOCK,
            "memlock",
            saw,
            "NCCL cannot register memory for InfiniBand",
            "ulimit -l unlimited; in Docker, --ulimit memlock=-1",
        )

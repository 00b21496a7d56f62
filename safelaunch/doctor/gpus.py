"""What nvidia-smi says, if it says anything: on a wedged driver it hangs too."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ..base import timings
from ..base.programs import ask, which
from ..base.words import count, some
from .finding import FAILED, NOT_APPLICABLE, OK, WARNING, Finding


def _ask(*arguments: str) -> str:
    return ask(["nvidia-smi", *arguments], timings.NVIDIA_SMI_ANSWERS)


def links(topology: str) -> dict[tuple[int, int], str]:
    """From `nvidia-smi topo -m`: NV2, PIX, SYS and so on, for each pair."""
    rows = [line.split() for line in re.sub(r"\x1b\[[0-9;]*m", "", topology).splitlines()]
    rows = [row for row in rows if row and re.fullmatch("GPU[0-9]+", row[0]) and "X" in row]
    return {
        (a, b): row[1 + b]
        for a, row in enumerate(rows)
        for b in range(a + 1, min(len(rows), len(row) - 1))
    }


def some_lack_nvlink(visible: Sequence[str]) -> bool:
    if len(visible) < 2:
        return False
    pairs = links(_ask("topo", "-m"))
    ours = [kind for pair, kind in pairs.items() if set(map(str, pair)) <= set(visible)]
    return not pairs or not all(kind.startswith("NV") for kind in ours or pairs.values())


def _table(query: str) -> list[list[str]]:
    text = _ask(query, "--format=csv,noheader")
    return [[cell.strip() for cell in line.split(",")] for line in text.splitlines() if "," in line]


def check() -> Iterator[Finding]:
    if not which("nvidia-smi"):
        yield Finding("gpus", NOT_APPLICABLE, "nvidia-smi is not installed")
        return
    if not (rows := _table("--query-gpu=name,driver_version")):
        saw = f"nvidia-smi failed, or gave no answer in {timings.NVIDIA_SMI_ANSWERS:g} s"
        fix = "see dmesg for Xid errors; reload the driver, or reboot"
        yield Finding("gpus", FAILED, saw, "CUDA will fail or hang as well", fix)
        return
    yield Finding(
        "gpus",
        OK,
        f"{count(len(rows), 'GPU')}: {some(row[0] for row in rows)}, driver {rows[0][1]}",
    )
    kinds = sorted(set(links(_ask("topo", "-m")).values()))
    yield Finding("gpu links", OK if kinds else NOT_APPLICABLE, ", ".join(kinds) or "none")
    if users := _table("--query-compute-apps=pid,used_memory"):
        saw = f"the GPUs are in use by {some((f'pid {row[0]} ({row[1]})' for row in users), 8)}"
        consequence = "a rank left from an earlier run holds memory, and perhaps its port"
        yield Finding(
            "gpu processes", WARNING, saw, consequence, "end those that are yours and stale"
        )
    else:
        yield Finding("gpu processes", OK, "none")

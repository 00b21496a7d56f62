"""Packages that must match each other, judged from their metadata: nothing is imported."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping

from ..base import timings
from ..base.programs import ask
from .finding import FAILED, NOT_APPLICABLE, OK, WARNING, Finding

_NAMES = ("torch", "torchvision", "torchaudio", "lightning", "pytorch_lightning")
_LAST_PAIRED_AUDIO = (2, 10)  # later torchaudio releases are not tied to one torch


def in_folders(folders: list[str]) -> dict[str, str]:
    """Read from the names of the metadata folders, which takes a millisecond."""
    versions: dict[str, str] = {}
    for folder in folders:
        try:
            names = [
                name for name in os.listdir(folder) if name.endswith(("dist-info", "egg-info"))
            ]
        except OSError:
            continue
        for name in names:
            package, version, *_ = [*name.rpartition(".")[0].split("-"), ""]
            if package.lower() in _NAMES and version:
                versions.setdefault(package.lower(), version)
    return versions


def installed(python: str, may_ask: bool) -> dict[str, str]:
    if python == sys.executable:
        return in_folders(sys.path)
    if may_ask:
        argv = [python, "-c", "import sys; print(*sys.path, sep='\\n')"]
        return in_folders(ask(argv, timings.PYTHON_ANSWERS).splitlines())
    library = os.path.join(os.path.dirname(os.path.dirname(python)), "lib")
    names = os.listdir(library) if os.access(library, os.R_OK) else []
    return in_folders(
        [f"{library}/{name}/site-packages" for name in names if name.startswith("python")]
    )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version.partition("+")[0])[:2]))


def check(versions: Mapping[str, str], gpus: int) -> Iterator[Finding]:
    if torch := versions.get("torch"):
        if gpus and torch.endswith("+cpu"):
            saw = f"torch {torch} is a CPU build, on a host with GPUs"
            yield Finding("torch", WARNING, saw, "it cannot use them", "install a CUDA build")
        else:
            yield Finding("torch", OK, torch)
        yield from (
            _companion(name, versions.get(name), torch) for name in ("torchvision", "torchaudio")
        )
    else:
        fix = "install it, or name the right interpreter with --python"
        yield Finding("torch", FAILED, "torch is not installed", "no rank can train", fix)
    new, old = versions.get("lightning"), versions.get("pytorch_lightning")
    if new and old and _release(new) != _release(old):
        yield Finding(
            "lightning",
            WARNING,
            f"lightning {new} is installed beside pytorch-lightning {old}",
            "a script and its libraries may import different ones, whose classes do not mix",
            f"pip install pytorch-lightning=={new}, and import only one of the two",
        )
    else:
        yield Finding(
            "lightning", OK if new or old else NOT_APPLICABLE, new or old or "not installed"
        )


def _companion(name: str, version: str | None, torch: str) -> Finding:
    if not version:
        return Finding(name, NOT_APPLICABLE, "not installed")
    release = _release(torch)
    if len(release) < 2 or release[0] not in (1, 2):
        return Finding(name, NOT_APPLICABLE, f"{version}; no pairing is known for torch {torch}")
    major, minor = release
    wanted = (0, minor + (15 if major == 2 else 1)) if name == "torchvision" else (major, minor)
    wanted = (0, minor) if name == "torchaudio" and major == 1 else wanted
    untied = name == "torchaudio" and _LAST_PAIRED_AUDIO < _release(version) <= release
    builds = {each.partition("+")[2] for each in (version, torch) if "+cu" in each}
    if (_release(version) == wanted or untied) and len(builds) < 2:
        return Finding(name, OK, version)
    return Finding(
        name,
        WARNING,
        f"{name} {version} was not built for torch {torch}",
        "its native code may fail to load, crash or hang",
        f'pip install "{name}=={wanted[0]}.{wanted[1]}.*", from the same index as torch',
    )

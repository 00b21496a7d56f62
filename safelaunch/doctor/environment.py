"""The training environment: packages that must match, and variables that are risky.

Packages are judged from their metadata, and nothing is imported.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping
from functools import partial

from ..base import blocking, timings
from .finding import FAILED, NOT_APPLICABLE, OK, WARNING, Finding

_NAMES = ("torch", "torchvision", "torchaudio", "lightning", "pytorch_lightning")
_LAST_PAIRED_AUDIO = (2, 10)  # Later torchaudio releases are not tied to one torch.


def in_folders(folders: list[str]) -> dict[str, str]:
    """Read from the names of the metadata folders, which takes a millisecond."""
    versions: dict[str, str] = {}
    for folder in folders:
        names = os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []
        for name in (name for name in names if name.endswith(("dist-info", "egg-info"))):
            package, version, *_ = [*name.rpartition(".")[0].split("-"), ""]
            if package.lower() in _NAMES and version:
                versions.setdefault(package.lower(), version)
    return versions


def installed(python: str, may_ask: bool) -> dict[str, str]:
    if python == sys.executable:
        return in_folders(sys.path)
    if may_ask:
        argv = [python, "-c", "import sys; print(*sys.path, sep='\\n')"]
        return in_folders(blocking.ask(argv, timings.PYTHON_ANSWERS).splitlines())
    library = os.path.join(os.path.dirname(os.path.dirname(python)), "lib")
    names = os.listdir(library) if os.access(library, os.R_OK) else []
    return in_folders([f"{library}/{n}/site-packages" for n in names if n.startswith("python")])


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version.partition("+")[0])[:2]))


def check(versions: Mapping[str, str], gpus: int) -> Iterator[Finding]:
    if torch := versions.get("torch"):
        if gpus and torch.endswith("+cpu"):
            saw = f"torch {torch} is a CPU build, on a host with GPUs"
            yield Finding("torch", WARNING, saw, "it cannot use them", "install a CUDA build")
        else:
            yield Finding("torch", OK, torch)
        for name in ("torchvision", "torchaudio"):
            yield _companion(name, versions.get(name), torch)
    else:
        fix = "install it, or name the right interpreter with --python"
        yield Finding("torch", FAILED, "torch is not installed", "no rank can train", fix)
    new, old = versions.get("lightning"), versions.get("pytorch_lightning")
    if new and old and _release(new) != _release(old):
        saw = f"lightning {new} is installed beside pytorch-lightning {old}"
        harm = "a script and its libraries may import different ones, whose classes do not mix"
        fix = f"pip install pytorch-lightning=={new}, and import only one of the two"
        yield Finding("lightning", WARNING, saw, harm, fix)
    else:
        version = new or old
        yield Finding("lightning", OK if version else NOT_APPLICABLE, version or "not installed")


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
    saw = f"{name} {version} was not built for torch {torch}"
    fix = f'pip install "{name}=={wanted[0]}.{wanted[1]}.*", from the same index as torch'
    return Finding(name, WARNING, saw, "its native code may fail to load, crash or hang", fix)


_RISKY = {
    "CUDA_LAUNCH_BLOCKING": "every kernel waits for the last, which is slow and can deadlock NCCL",
    "NCCL_COMM_ID": "NCCL meets at that address rather than where torch tells it to",
    "LT_CLI_USED": "Fabric takes itself to be under `fabric run`, and launch() raises",
    "LT_DEVICES": "it silently overrides the devices that a Fabric asks for",
    "LT_NUM_NODES": "it silently overrides the nodes that a Fabric asks for",
}
_RENAMED = ("BLOCKING_WAIT", "ASYNC_ERROR_HANDLING", "DESYNC_DEBUG", "ENABLE_TIMING")


_warning = partial(Finding, "variables", WARNING)


def risky(environ: Mapping[str, str]) -> Iterator[Finding]:
    for name, consequence in _RISKY.items():
        if environ.get(name, "0") not in ("", "0"):
            fix = f"unset {name}, unless you are debugging"
            yield _warning(f"{name}={environ[name]} is set", consequence, fix)


def check_variables(environ: Mapping[str, str]) -> list[Finding]:
    found = list(risky(environ))
    for old in (f"NCCL_{name}" for name in _RENAMED if f"NCCL_{name}" in environ):
        consequence = "newer torch warns, and may stop reading it"
        found.append(_warning(f"{old} has been renamed", consequence, f"set TORCH_{old}"))
    if environ.get("TORCH_NCCL_BLOCKING_WAIT", "0") != "0":
        consequence = "NCCL's recorder cannot be read, so no deadlock can be proven"
        found.append(_warning("TORCH_NCCL_BLOCKING_WAIT is on", consequence, "unset it"))
    if environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL":
        consequence = "it slows every collective, and crashes DDP on gloo in torch 2.13 and 2.14"
        found.append(_warning("TORCH_DISTRIBUTED_DEBUG=DETAIL", consequence, "use INFO"))
    return found or [Finding("variables", OK, "none is risky or renamed")]

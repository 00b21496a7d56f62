"""The training environment: packages that must match, and variables that are risky.

At a launch, packages are judged from their metadata. Only `doctor` tries to import them.
"""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import Iterator
from functools import partial

from ..base import blocking, timings
from ..base.types import Callback, Environ
from .finding import FAILED, NOT_APPLICABLE, OK, WARNING, Finding

_METADATA = r"(?m)/(torch|torchvision|torchaudio|(?:pytorch_)?lightning)-([^-/]+)[^/]*\.\w+-info$"
_COMPANIONS = ("torchvision", "torchaudio")
_LAST_PAIRED_AUDIO = (2, 10)  # Later torchaudio releases are not tied to one torch.


def in_folders(folders: list[str]) -> dict[str, str]:
    """Read from the names of the metadata folders. The first folder that has a package wins."""
    names = (
        name for folder in folders[::-1] for name in glob.glob(f"{glob.escape(folder)}/*-info")
    )
    return dict(re.findall(_METADATA, "\n".join(names).lower()))


def installed(python: str, may_ask: bool) -> dict[str, str]:
    if python == sys.executable:
        return in_folders(sys.path)
    if may_ask:
        argv = [python, "-c", "import sys; print(*sys.path, sep='\\n')"]
        return in_folders(blocking.ask(*argv, seconds=timings.PYTHON_ANSWERS).splitlines())
    return in_folders(
        glob.glob(glob.escape(os.path.dirname(python)) + "/../lib/python*/site-packages")
    )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version.partition("+")[0])[:2]))


def check(versions: Environ, gpus: int) -> Iterator[Finding]:
    if torch := versions.get("torch"):
        if gpus and torch.endswith("+cpu"):
            yield Finding(
                "torch",
                WARNING,
                f"torch {torch} is a CPU build, on a host with GPUs",
                "it cannot use them",
                "install a CUDA build",
            )
        else:
            yield Finding("torch", OK, torch)
        for name in _COMPANIONS:
            yield _companion(name, versions.get(name), torch)
    else:
        yield Finding(
            "torch",
            FAILED,
            "torch is not installed",
            "no rank can train",
            "install it, or name the right interpreter with --python",
        )
    new = versions.get("lightning")
    old = versions.get("pytorch_lightning")
    if new and old and _release(new) != _release(old):
        yield Finding(
            "lightning",
            WARNING,
            f"lightning {new} is installed beside pytorch-lightning {old}",
            "a script and its libraries may import different ones, whose classes do not mix",
            f"pip install pytorch-lightning=={new}, and import only one of the two",
        )
    else:
        version = new or old
        yield Finding("lightning", OK if version else NOT_APPLICABLE, version or "not installed")


def check_import(finding: Finding, python: str, env: Environ, stop: Callback) -> Finding:
    """Import torchvision or torchaudio in a child process. Matching versions may still not load."""
    name = finding.check
    if name not in _COMPANIONS or finding.saw == "not installed":
        return finding
    argv = [python, "-c", f"import sys; del sys.path[0]; import {name}"]
    result = blocking.run(argv, timings.TRIAL_STARTS, env=env, stop=stop, with_errors=True)
    if result.code == 0 or stop():
        return finding
    reason = "it hung" if result.code is None else result.last_line or f"exit status {result.code}"
    return Finding(
        name,
        WARNING,
        f"{name} cannot be imported: {reason}",
        "a script that imports it fails, as may a library such as transformers or timm",
        finding.fix or f"install torch and {name} together, from the same index",
    )


def _companion(name: str, version: str | None, torch: str) -> Finding:
    if not version:
        return Finding(name, NOT_APPLICABLE, "not installed")
    release = _release(torch)
    if len(release) < 2 or release[0] != 2:
        return Finding(name, NOT_APPLICABLE, f"{version}; no pairing is known for torch {torch}")
    wanted = (0, release[1] + 15) if name == "torchvision" else release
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


_RISKY = {
    "CUDA_LAUNCH_BLOCKING": "every kernel waits for the last, which is slow and can deadlock NCCL",
    "NCCL_COMM_ID": "NCCL meets at that address rather than where torch tells it to",
    "LT_CLI_USED": "Fabric takes itself to be under `fabric run`, and launch() raises",
    "LT_DEVICES": "it silently overrides the devices that a Fabric asks for",
    "LT_NUM_NODES": "it silently overrides the nodes that a Fabric asks for",
}
_RENAMED = {
    "NCCL_BLOCKING_WAIT",
    "NCCL_ASYNC_ERROR_HANDLING",
    "NCCL_DESYNC_DEBUG",
    "NCCL_ENABLE_TIMING",
}

_warning = partial(Finding, "variables", WARNING)


def risky(environ: Environ) -> Iterator[Finding]:
    for name, consequence in _RISKY.items():
        if environ.get(name, "0") not in ("", "0"):
            yield _warning(
                f"{name}={environ[name]} is set",
                consequence,
                f"unset {name}, unless you are debugging",
            )


def _unwise(environ: Environ) -> Iterator[Finding]:
    for old in sorted(_RENAMED & environ.keys()):
        yield _warning(
            f"{old} has been renamed",
            "newer torch warns, and may stop reading it",
            f"set TORCH_{old}",
        )
    if environ.get("TORCH_NCCL_BLOCKING_WAIT", "0") != "0":
        yield _warning(
            "TORCH_NCCL_BLOCKING_WAIT is on",
            "NCCL's recorder cannot be read, so no deadlock can be proven",
            "unset it",
        )
    if environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL":
        yield _warning(
            "TORCH_DISTRIBUTED_DEBUG=DETAIL",
            "it slows every collective, and crashes DDP on gloo in torch 2.13 and 2.14",
            "use INFO",
        )


def check_variables(environ: Environ) -> list[Finding]:
    found = [*risky(environ), *_unwise(environ)]
    return found or [Finding("variables", OK, "none is risky or renamed")]

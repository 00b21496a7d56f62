"""Checks the training environment: packages whose versions must match, and risky variables.

The preflight before a job reads only the packages' metadata. Only `doctor` tries to import them.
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

# Captures the package and its version in a path such as .../torch-2.4.1+cu121.dist-info.
_METADATA = r"(?m)/(torch|torchvision|torchaudio|(?:pytorch_)?lightning)-([^-/]+)[^/]*\.\w+-info$"
_COMPANIONS = ("torchvision", "torchaudio")  # Each release is built for one release of torch.
_TORCHVISION_OFFSET = 15  # torch 2.N goes with torchvision 0.(N + 15).
_LAST_PAIRED_AUDIO = (2, 10)  # Later torchaudio releases are not tied to one torch.
_NOT_INSTALLED = "not installed"


def in_folders(folders: list[str]) -> dict[str, str]:
    """Return the versions of the packages that we check, from their metadata folders' names.

    As on sys.path, the first folder that has a package wins.
    """
    paths = []
    for folder in reversed(folders):
        paths += glob.glob(f"{glob.escape(folder)}/*-info")
    return dict(re.findall(_METADATA, "\n".join(paths).lower()))


def installed(python: str, may_run_python: bool) -> dict[str, str]:
    """Return the versions of the packages that we check, as an interpreter would find them.

    Without `may_run_python`, another interpreter's folders are guessed from its path.
    """
    if python == sys.executable:
        return in_folders(sys.path)
    if may_run_python:
        argv = [python, "-c", "import sys; print(*sys.path, sep='\\n')"]
        return in_folders(blocking.ask(*argv, seconds=timings.PYTHON_ANSWERS).splitlines())
    return in_folders(
        glob.glob(glob.escape(os.path.dirname(python)) + "/../lib/python*/site-packages")
    )


def _release(version: str) -> tuple[int, ...]:
    """Return a version's major and minor numbers: (2, 4) for `2.4.1+cu121`."""
    return tuple(map(int, re.findall("[0-9]+", version.partition("+")[0])[:2]))


def check(versions: Environ, gpus: int) -> Iterator[Finding]:
    """Yield a finding each for torch, its companions and Lightning, from their versions alone."""
    torch = versions.get("torch")
    yield _check_torch(torch, gpus)
    if torch:
        for name in _COMPANIONS:
            yield _check_companion(name, versions.get(name), torch)
    yield _check_lightning(versions.get("lightning"), versions.get("pytorch_lightning"))


def _check_torch(version: str | None, gpus: int) -> Finding:
    """Check that torch is installed, and that it can use the GPUs if there are any."""
    if not version:
        return Finding(
            "torch",
            FAILED,
            "torch is not installed",
            "no rank can train",
            "install it, or name the right interpreter with --python",
        )
    if gpus and version.endswith("+cpu"):
        return Finding(
            "torch",
            WARNING,
            f"torch {version} is a CPU build, on a host with GPUs",
            "it cannot use the GPUs",
            "install a CUDA build",
        )
    return Finding("torch", OK, version)


def _check_lightning(lightning: str | None, pytorch_lightning: str | None) -> Finding:
    """Check that Lightning's two packages have the same release, if both are installed."""
    if lightning and pytorch_lightning and _release(lightning) != _release(pytorch_lightning):
        return Finding(
            "lightning",
            WARNING,
            f"lightning {lightning} is installed beside pytorch-lightning {pytorch_lightning}",
            "a script and its libraries may import different ones, whose classes are incompatible",
            f"pip install pytorch-lightning=={lightning}, and import only one of the two",
        )
    version = lightning or pytorch_lightning
    return Finding("lightning", OK if version else NOT_APPLICABLE, version or _NOT_INSTALLED)


def check_import(finding: Finding, python: str, env: Environ, stop: Callback) -> Finding:
    """Return a package's finding, or a warning if the package cannot be imported.

    Only torchvision and torchaudio are tried, in a child process. They may fail to load even if
    their versions match torch's.
    """
    name = finding.check
    if name not in _COMPANIONS or finding.saw == _NOT_INSTALLED:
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


def _check_companion(name: str, version: str | None, torch: str) -> Finding:
    """Check that torchvision or torchaudio was built for this torch, and for the same CUDA."""
    if not version:
        return Finding(name, NOT_APPLICABLE, _NOT_INSTALLED)
    torch_release = _release(torch)
    if len(torch_release) < 2 or torch_release[0] != 2:
        return Finding(
            name, NOT_APPLICABLE, f"{version}; the right version for torch {torch} is not known"
        )
    wanted = (0, torch_release[1] + _TORCHVISION_OFFSET) if name == "torchvision" else torch_release
    release = _release(version)
    suits_later_torch = name == "torchaudio" and _LAST_PAIRED_AUDIO < release <= torch_release
    cuda_builds = {each.partition("+")[2] for each in (version, torch) if "+cu" in each}
    if (release == wanted or suits_later_torch) and len(cuda_builds) < 2:
        return Finding(name, OK, version)
    return Finding(
        name,
        WARNING,
        f"{name} {version} was not built for torch {torch}",
        "its native code may fail to load, crash or hang",
        f'pip install "{name}=={wanted[0]}.{wanted[1]}.*", from the same index as torch',
    )


# Variables that can break or hang a job, each with its consequence.
_RISKY = {
    "CUDA_LAUNCH_BLOCKING": "each kernel launch blocks, which is slow and can deadlock NCCL",
    "NCCL_COMM_ID": "NCCL connects to that address, and not to the one that torch gives it",
    "LT_CLI_USED": "Fabric assumes that `fabric run` started it, and launch() raises an error",
    "LT_DEVICES": "it silently overrides the devices that a Fabric asks for",
    "LT_NUM_NODES": "it silently overrides the nodes that a Fabric asks for",
}
# Variables that torch now reads with TORCH_ in front.
_RENAMED = {
    "NCCL_BLOCKING_WAIT",
    "NCCL_ASYNC_ERROR_HANDLING",
    "NCCL_DESYNC_DEBUG",
    "NCCL_ENABLE_TIMING",
}

_warning = partial(Finding, "variables", WARNING)


def risky(environ: Environ) -> Iterator[Finding]:
    """Yield a warning for each risky variable that is set. The preflight shows these too."""
    for name, consequence in _RISKY.items():
        if environ.get(name, "0") not in ("", "0"):
            yield _warning(
                f"{name}={environ[name]} is set",
                consequence,
                f"unset {name}, unless you are debugging",
            )


def _discouraged(environ: Environ) -> Iterator[Finding]:
    """Yield warnings about renamed and debugging variables. Only the full checks show these."""
    for old in sorted(_RENAMED & environ.keys()):
        yield _warning(
            f"{old} has been renamed",
            "newer torch warns, and may stop reading it",
            f"set TORCH_{old} instead",
        )
    if environ.get("TORCH_NCCL_BLOCKING_WAIT", "0") != "0":
        yield _warning(
            "TORCH_NCCL_BLOCKING_WAIT is on",
            "safelaunch cannot read torch's Flight Recorder, so it cannot prove a deadlock",
            "unset it",
        )
    if environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL":
        yield _warning(
            "TORCH_DISTRIBUTED_DEBUG=DETAIL",
            "it slows every collective, and crashes DDP on gloo in torch 2.13 and 2.14",
            "use TORCH_DISTRIBUTED_DEBUG=INFO",
        )


def check_variables(environ: Environ) -> list[Finding]:
    """Return all the warnings about variables, or one OK finding if there are none."""
    found = [*risky(environ), *_discouraged(environ)]
    return found or [Finding("variables", OK, "none is risky or renamed")]

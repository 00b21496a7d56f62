"""Variables that are risky, or that torch has renamed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from .finding import OK, WARNING, Finding

_RISKY = {
    "CUDA_LAUNCH_BLOCKING": "every kernel waits for the last, which is slow and can deadlock NCCL",
    "NCCL_COMM_ID": "NCCL meets at that address rather than where torch tells it to",
    "LT_CLI_USED": "Fabric takes itself to be under `fabric run`, and launch() raises",
    "LT_DEVICES": "it silently overrides the devices that a Fabric asks for",
    "LT_NUM_NODES": "it silently overrides the nodes that a Fabric asks for",
}
_RENAMED = ("BLOCKING_WAIT", "ASYNC_ERROR_HANDLING", "DESYNC_DEBUG", "ENABLE_TIMING")


def risky(environ: Mapping[str, str]) -> Iterator[Finding]:
    for name, consequence in _RISKY.items():
        if environ.get(name, "0") not in ("", "0"):
            saw = f"{name}={environ[name]} is set"
            yield Finding(
                "variables", WARNING, saw, consequence, f"unset {name}, unless you are debugging"
            )


def check(environ: Mapping[str, str]) -> list[Finding]:
    found = list(risky(environ))
    for old in (f"NCCL_{name}" for name in _RENAMED):
        if old in environ:
            consequence = "newer torch warns, and may stop reading it"
            found.append(
                Finding(
                    "variables", WARNING, f"{old} has been renamed", consequence, f"set TORCH_{old}"
                )
            )
    if environ.get("TORCH_NCCL_BLOCKING_WAIT", "0") != "0":
        consequence = "NCCL's recorder cannot be read, so no deadlock can be proven"
        found.append(
            Finding("variables", WARNING, "TORCH_NCCL_BLOCKING_WAIT is on", consequence, "unset it")
        )
    if environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL":
        consequence = "it slows every collective, and crashes DDP on gloo in torch 2.13 and 2.14"
        found.append(
            Finding("variables", WARNING, "TORCH_DISTRIBUTED_DEBUG=DETAIL", consequence, "use INFO")
        )
    return found or [Finding("variables", OK, "none is risky or renamed")]

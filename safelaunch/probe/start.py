"""What the probe does when a Python process starts, forks and exits."""

from __future__ import annotations

import _warnings
import atexit
import os
import sys

from . import (
    answers,
    arguments,
    calls,
    connection,
    crashes,
    debugger,
    failed_reads,
    hooks,
    imports,
    lightning,
    lines,
    local_rank,
    models,
    nccl,
    saves,
    sockets,
    steps,
    stores,
    streams,
    submitit,
    threads,
)
from .safely import quietly


def start() -> None:
    config = dict(item.split("=", 1) for item in os.environ["SAFELAUNCH_PROBE"].split())
    connection.address = config.get("socket", "")
    connection.only_below = int(config.get("only_below", 0))
    if connection.address:
        # With nobody listening, our variables have leaked out of their job, into sbatch say.
        if not connection.connect(answers.answer):
            return
        os.register_at_fork(after_in_child=_after_fork)
        atexit.register(hooks.leaving, "atexit")
        sys.exit = hooks.Exit(sys.exit)
        crashes.install()
        debugger.install(config)
        if sys.version_info >= (3, 12):
            _hide_fork_warning()
    imports.patch("subprocess", "Popen._handle_exitstatus", hooks.tell_exit_code)
    for method in ("fork", "forkserver"):
        imports.patch(f"multiprocessing.popen_{method}", "Popen.poll", hooks.tell_exit_code)
    stores.is_secret_wanted = "secret" in config and bool(connection.address)
    stores.install()
    if "agent" in config:  # With --no-probe, we are only in our own torchrun, and not in the ranks.
        del os.environ["SAFELAUNCH_PROBE"]
        return
    streams.install(config)
    local_rank.install(config)
    imports.after("torch.distributed.distributed_c10d", hooks.patch_c10d)
    imports.patch(
        "torch.nn.parallel.distributed",
        "DistributedDataParallel._ddp_init_helper",
        models.note_wrapper,
    )
    imports.patch("torch.distributed.rpc", "init_rpc", hooks.joins_by_rpc)
    imports.patch("torch.multiprocessing.spawn", "_wrap", hooks.spawned)
    if connection.address:
        imports.after("torch", lambda _: lines.start())
        failed_reads.install()
        steps.install(config)
    submitit.install(config.get("submit", ""))
    lightning.install(config)
    if "saves" in config:
        saves.install(float(config["saves"]))
    if "flag" in config:
        arguments.install(config["flag"].split("|"), config.get("unmasked", ""))


def _after_fork() -> None:
    connection.forget()
    calls.forget()
    steps.forget()
    quietly(lines.forget_shared_file)
    nccl.in_use = False  # A forked child can use none of its parent's groups.
    sockets.watch(False)
    answers.is_answering = connection.is_starting = False
    # A DataLoader worker or a forked rank gets its own connection. Any other child, such as one
    # that is about to exec, stays single-threaded unless it joins a process group.
    caller = sys._getframe().f_back
    if caller and caller.f_code.co_filename.endswith(("popen_fork.py", "forkserver.py")):
        imports.after("torch", lambda _: connection.connect(answers.answer))


class _ForkWarning:
    """Stands where a filter has its regular expression, since `re` is not ours to import."""

    pattern = "is multi-threaded, use of fork()"

    def match(self, text: str) -> bool:
        # Beside a thread of the script's own, the warning is true, and foretells a stuck worker.
        return self.pattern in text and not threads.fields_by_ident()


def _hide_fork_warning() -> None:
    """Python 3.12 warns of a fork beside any thread, and ours is not the script's concern."""
    filters = getattr(sys.modules.get("warnings"), "filters", _warnings.filters)
    filters.insert(0, ("ignore", _ForkWarning(), DeprecationWarning, None, 0))

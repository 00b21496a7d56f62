"""Set the probe up in a process, and again in each child that the process forks.

The probe is the part of safelaunch that runs inside the job's Python processes. It answers the
supervisor, which is the safelaunch process that watches the ranks. `boot/sitecustomize.py` calls
`start`.

The settings come in the variable SAFELAUNCH_PROBE, as `name=value` items with spaces between them.
plan/commands.py and starters/starter.py write it. A setting that is off is left out.
"""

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
    """Connect to the supervisor, and install the patches that the settings ask for."""
    config = dict(item.split("=", 1) for item in os.environ["SAFELAUNCH_PROBE"].split())
    connection.address = config.get("socket", "")
    connection.only_children_of = int(config.get("only_below", 0))
    if connection.address:
        if not connection.connect(answers.answer):
            # Nobody is listening, so this process is not part of the job. It has only inherited
            # the job's variables, for example through sbatch.
            return
        _patch_interpreter(config)
    imports.patch("subprocess", "Popen._handle_exitstatus", hooks.report_exit_code)
    for method in ("fork", "forkserver"):
        imports.patch(f"multiprocessing.popen_{method}", "Popen.poll", hooks.report_exit_code)
    stores.is_secret_wanted = "secret" in config and bool(connection.address)
    stores.install()
    if "agent" in config:
        # With --no-probe, the probe runs only in the torchrun that safelaunch has started. Remove
        # the variable, so that torchrun's ranks do not inherit it.
        del os.environ["SAFELAUNCH_PROBE"]
        return
    _patch_for_training(config)


def _patch_interpreter(config: dict[str, str]) -> None:
    """Hook into forks, exits, uncaught exceptions and the debugger."""
    os.register_at_fork(after_in_child=_after_fork)
    atexit.register(hooks.report_leaving, "atexit")
    sys.exit = hooks.Exit(sys.exit)
    crashes.install()
    debugger.install(config)
    if sys.version_info >= (3, 12):
        _hide_fork_warning()


def _patch_for_training(config: dict[str, str]) -> None:
    """Set up the output streams, and patch torch, Lightning, submitit and the argument parsers."""
    streams.install(config)
    local_rank.install(config)
    imports.after("torch.distributed.distributed_c10d", hooks.patch_c10d)
    imports.patch(
        "torch.nn.parallel.distributed",
        "DistributedDataParallel._ddp_init_helper",
        models.register_ddp_wrapper,
    )
    imports.patch("torch.distributed.rpc", "init_rpc", hooks.report_rpc)
    imports.patch("torch.multiprocessing.spawn", "_wrap", hooks.run_spawned_child)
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
    """Drop the parent's state in a forked child, and reconnect if `multiprocessing` forked it."""
    connection.reset_after_fork()
    calls.reset_after_fork()
    steps.reset_after_fork()
    quietly(lines.reset_after_fork)
    nccl.in_use = False  # A forked child can use none of its parent's process groups.
    sockets.set_counting(False)
    answers.is_answering = False
    connection.is_thread_starting = False
    # A DataLoader worker or a forked rank gets its own connection. Any other child, such as one
    # that is about to exec, stays single-threaded unless it joins a process group.
    forking_frame = sys._getframe().f_back
    forking_file = forking_frame.f_code.co_filename if forking_frame else ""
    if forking_file.endswith(("popen_fork.py", "forkserver.py")):
        imports.after("torch", lambda _: connection.connect(answers.answer))


class _ForkWarningMatcher:
    """Takes the place of the compiled regular expression in a warnings filter.

    The probe must not import `re`, and the filter also has a condition that no pattern can express.
    """

    pattern = "is multi-threaded, use of fork()"

    def match(self, text: str) -> bool:
        """Return whether this is the fork warning, and only the probe's thread has caused it."""
        # Python's warnings filter calls this, as it would a compiled pattern's `match`.
        # If the script has threads of its own, the warning is right: a worker may get stuck.
        return self.pattern in text and not threads.attributes_by_ident()


def _hide_fork_warning() -> None:
    """Keep the probe's thread from causing Python 3.12's warning about `fork` with threads."""
    # Until the `warnings` module is imported, the filters are kept in the built-in `_warnings`.
    filters = getattr(sys.modules.get("warnings"), "filters", _warnings.filters)
    filters.insert(0, ("ignore", _ForkWarningMatcher(), DeprecationWarning, None, 0))

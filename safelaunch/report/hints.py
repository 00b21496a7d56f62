"""Known mistakes, by the libraries and the text on a stack. They shape advice, and nothing else."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..judge import stacks
from ..model import Stack

Hint = tuple[str, str, str]  # a pattern to search for in a sketch, what is likely, and the fix


def sketch(*several: Stack) -> str:
    """A line of `file:function` for each library frame, and the text of the user's own line."""
    frames = [frame for stack in several for frame in stack if not stacks.is_users(frame)]
    texts = [frame.text for frame in map(stacks.users_frame, several) if frame]
    return "\n".join([*(f"{frame.file}:{frame.function}" for frame in frames), *texts])


def find(hints: Sequence[Hint], *several: Stack) -> tuple[str, str] | None:
    text = sketch(*several)
    return next((hint[1:] for hint in hints if re.search(hint[0], text, re.M)), None)


# fmt: off
HIDDEN_COLLECTIVES = (
    (r"lightning.*/signal_connector\.py:",
     "Lightning's signal handler makes a collective call, and the signal found the ranks at "
     "different points of a step.",
     "save checkpoints at intervals, and resume from the last (--restarts)."),
    (r"/fabric\.py:(save|load)$",
     "fabric.save() and load() end in a barrier, and only some ranks call them.",
     "call them on every rank: Fabric itself lets only rank 0 write."),
    (r"lightning.*:_?save_checkpoint$",
     "save_checkpoint() ends in a barrier, and only some ranks call it.",
     "call it on every rank: Lightning itself lets only rank 0 write."),
    (r"lightning.*:log_dir$",
     "trainer.log_dir is a broadcast, and only some ranks read it.",
     "read it on every rank, outside the rank test, and keep the value."),
    (r"logger_connector/result\.py:",
     "self.log(..., sync_dist=True) is a collective, and only some ranks log that key.",
     "log it on every rank; or pass rank_zero_only=True and leave out sync_dist."),
    (r"/torchmetrics/",
     "a metric's compute() gathers from all ranks, and only some call it.",
     "call compute() on every rank, or build the metric with sync_on_compute=False."),
    (r":(new_group|split_group)$",
     "making a group or a DeviceMesh needs every rank, and only some do it.",
     "make every group on every rank, members or not, in the same order."),
    (r"/checkpoint/state_dict_(saver|loader)\.py:",
     "a distributed checkpoint needs every rank, and only some save or load it.",
     "call it on every rank: each writes its own part."),
    (r":full_tensor$",
     "full_tensor() gathers from all ranks, and only some call it.",
     "call it on every rank, and use the result on one."),
    (r":(state_dict|get_state_dict|save_state|save_model)$",
     "saving gathers from all ranks, and only some call it.",
     "gather on every rank, and write on one."),
)

SILENT_PEER = (
    r"/(socket|ssl)\.py:|\.(recv|accept|connect)\w*\(",
    "a network peer does not answer; compute nodes often have no internet.",
    "set a timeout on the call, or fetch beforehand and run offline (HF_HUB_OFFLINE=1, "
    "WANDB_MODE=offline).")

BLOCKERS = (
    (r"\b(input|getpass)\b|stdin|:prompt$|:_?login$",
     "it waits at a prompt that nobody can answer.",
     "give the answer beforehand, in a variable (WANDB_API_KEY, HF_TOKEN) or a file."),
    (r"file_baton|filelock|\b(flock|lockf)\(|lock\w*\.(exists|is_file)|exists\(.*lock",
     "it waits for a lock file, perhaps a stale one that a killed run left behind.",
     "check that nothing holds the lock, then delete the file (for extensions, under "
     "~/.cache/torch_extensions)."),
    (r"/queues?\.py:(get|put|join)$",
     "the thread or process at the other end of a queue has ended or is stuck.",
     "let that side always send an end marker, and give get() a timeout."),
    (r"/subprocess\.py:|os\.system\(",
     "a subprocess waits, for input or on a full pipe.",
     "give it stdin=DEVNULL and a timeout, and read its output with communicate()."),
    SILENT_PEER,
    (r"\bsleep\(",
     "it sleeps, or polls for what does not come, such as the removal of a stale lock file.",
     "see what it waits for, and give it a deadline. If the wait is meant, raise "
     "--stall-timeout."),
    (r"/multiprocessing/(pool|connection|popen_fork)|/concurrent/",
     "a worker process or thread is stuck; a fork while a lock is held does that.",
     "start pools with the spawn method, and wait for results with a timeout."),
    (r"(?i)lock|mutex|acquire|/threading\.py:",
     "it waits for a lock, event or thread that nothing will release.",
     "find who holds it, and wait with a timeout."),
)
# fmt: on

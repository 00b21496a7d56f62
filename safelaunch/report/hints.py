"""Well-known ways to get stuck, recognised from a stack."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..judge import stacks
from ..model.evidence import Stack


class Advice(NamedTuple):
    likely: str = ""
    fix: str = ""
    to_copy: tuple[str, ...] = ()  # the lines that belong to the fix, which are never wrapped
    other_fix: str = ""
    note: str = ""

    def items(self) -> list[tuple[str, str, tuple[str, ...]]]:
        """The label, the text and the lines to copy, of each part that is present."""
        fixes = [("fix", self.fix, self.to_copy), ("fix", self.other_fix, ())]
        parts = [("likely", self.likely, ()), *fixes, ("note", self.note, ())]
        return [part for part in parts if part[1]]


class Hint(NamedTuple):
    pattern: str  # searched for in a sketch
    likely: str
    fix: str


def sketch(*several: Stack) -> str:
    """A line of `file:function` for each library frame, and the text of the user's own line."""
    frames = [frame for stack in several for frame in stack if not stacks.is_users(frame)]
    texts = [frame.text for frame in map(stacks.users_frame, several) if frame]
    return "\n".join([*(f"{frame.file}:{frame.function}" for frame in frames), *texts])


def find(hints: Sequence[Hint], *several: Stack) -> Advice | None:
    text = sketch(*several)
    hint = next((hint for hint in hints if re.search(hint.pattern, text, re.MULTILINE)), None)
    return hint and Advice(hint.likely, hint.fix)


HIDDEN_COLLECTIVES = (
    Hint(
        r"lightning.*/signal_connector\.py:",
        "Lightning's signal handler makes a collective call, and the signal found the ranks at "
        "different points of a step.",
        "save checkpoints at intervals, and resume from the last (--restarts).",
    ),
    Hint(
        r"/fabric\.py:(save|load)$",
        "fabric.save() and load() end in a barrier, and only some ranks call them.",
        "call them on every rank: Fabric itself lets only rank 0 write.",
    ),
    Hint(
        r"lightning.*:_?save_checkpoint$",
        "save_checkpoint() ends in a barrier, and only some ranks call it.",
        "call it on every rank: Lightning itself lets only rank 0 write.",
    ),
    Hint(
        r"lightning.*:log_dir$",
        "trainer.log_dir is a broadcast, and only some ranks read it.",
        "read it on every rank, outside the rank test, and keep the value.",
    ),
    Hint(
        r"logger_connector/result\.py:",
        "self.log(..., sync_dist=True) is a collective, and only some ranks log that key.",
        "log it on every rank; or pass rank_zero_only=True and leave out sync_dist.",
    ),
    Hint(
        r"/torchmetrics/",
        "a metric's compute() gathers from all ranks, and only some call it.",
        "call compute() on every rank, or build the metric with sync_on_compute=False.",
    ),
    Hint(
        r":(full_tensor|state_dict|get_state_dict|save_state|save_model)$",
        "saving gathers from all ranks, and only some call it.",
        "gather on every rank, and write on one.",
    ),
)

BLOCKERS = (
    Hint(
        r"\b(input|getpass)\b|stdin|:prompt$|:_?login$",
        "it waits at a prompt that nobody can answer.",
        "give the answer beforehand, in a variable (WANDB_API_KEY, HF_TOKEN) or a file.",
    ),
    Hint(
        r"file_baton|filelock|\b(flock|lockf)\(|lock\w*\.(exists|is_file)|exists\(.*lock",
        "it waits for a lock file, perhaps a stale one that a killed run left behind.",
        "check that nothing holds the lock, then delete the file (for extensions, under "
        "~/.cache/torch_extensions).",
    ),
    Hint(
        r"/queues?\.py:(get|put|join)$",
        "the thread or process at the other end of a queue has ended or is stuck.",
        "let that side always send an end marker, and give get() a timeout.",
    ),
    Hint(
        r"/subprocess\.py:|os\.system\(",
        "a subprocess waits, for input or on a full pipe.",
        "give it stdin=DEVNULL and a timeout, and read its output with communicate().",
    ),
    Hint(
        r"/(socket|ssl)\.py:|\.(recv|accept|connect)\w*\(",
        "a network peer does not answer; compute nodes often have no internet.",
        "set a timeout on the call, or fetch beforehand and run offline (HF_HUB_OFFLINE=1, "
        "WANDB_MODE=offline).",
    ),
    Hint(
        r"\bsleep\(",
        "it sleeps, or polls for what does not come, such as the removal of a stale lock file.",
        "see what it waits for, and give it a deadline. If the wait is meant, raise "
        "--stall-timeout.",
    ),
    Hint(
        r"/multiprocessing/(pool|connection|popen_fork)|/concurrent/",
        "a worker process or thread is stuck; a fork while a lock is held does that.",
        "start pools with the spawn method, and wait for results with a timeout.",
    ),
    Hint(
        r"(?i)lock|mutex|acquire|/threading\.py:",
        "it waits for a lock, event or thread that nothing will release.",
        "find who holds it, and wait with a timeout.",
    ),
)

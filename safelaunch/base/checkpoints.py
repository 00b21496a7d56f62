"""Guess from a file's path whether it may be a checkpoint, and not a log or the like."""

import re

# Every job writes files like these until its last moment, however little it gets done. So a write
# to one of them does not show that the job is saving its work.
_ROUTINE_FILES = (
    r"\.(log|out|err|csv|jsonl|wandb|lock|pid|py|pyc|ya?ml|gitignore)$"
    r"|(log|out|err)[^/]*\.txt$|tfevents"
    r"|/report\.(json|txt)$|/(wandb|logs)/|^/(dev|proc|sys|memfd:)"
)


def may_be_a_checkpoint(path: str) -> bool:
    """Return whether the path has a checkpoint's suffix, or at least is not a routine file.

    This is for noticing that a rank is saving, so that it is not killed meanwhile, and that a job
    has saved since a given time.
    """
    return path.endswith((".pt", ".pth", ".ckpt")) or not re.search(_ROUTINE_FILES, path)

"""Which files may be checkpoints."""

import re

# Every job writes these, until its last moment and however little it gets done.
_ROUTINE = (
    r"\.(log|out|err|csv|jsonl|wandb|lock|pid|py|pyc|ya?ml|gitignore)$|(log|out|err)[^/]*\.txt$|tfevents"
    r"|/report\.(json|txt)$|/(wandb|logs)/|^/(dev|proc|sys|memfd:)"
)


def may_be_a_checkpoint(path: str) -> bool:
    return path.endswith((".pt", ".pth", ".ckpt")) or not re.search(_ROUTINE, path)

"""The folder of a run."""

import errno
import os
import stat
from contextlib import suppress

RUNS = "safelaunch-runs"


def make_folder(folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    if folder.startswith(f"{RUNS}/"):
        with suppress(OSError), open(f"{RUNS}/.gitignore", "x") as file:
            file.write("*\n")


def remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)
        if folder.startswith(f"{RUNS}/") and os.listdir(RUNS) == [".gitignore"]:
            os.unlink(f"{RUNS}/.gitignore")
            os.rmdir(RUNS)


def open_to_append(path: str) -> int:
    """Open a log for appending, and create it and its folder if need be. This blocks.

    In a shared folder, anybody may have left a link or a file under that name. That is refused.
    """
    make_folder(os.path.dirname(path))
    with suppress(FileExistsError):
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)
    found = os.fstat(fd)
    if stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid() and found.st_nlink == 1:
        return fd
    os.close(fd)
    raise PermissionError(errno.EPERM, "it is no plain file of yours")

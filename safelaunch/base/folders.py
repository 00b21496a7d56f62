"""Create and remove the run folder, where a job's reports and logs go, and open logs in it."""

import errno
import os
import stat
from contextlib import suppress

RUNS = "safelaunch-runs"  # the default parent of run folders, in the working directory


def make_folder(folder: str) -> None:
    """Create a run folder. Under `RUNS`, also add a .gitignore, so that git ignores all runs."""
    os.makedirs(folder, exist_ok=True)
    if folder.startswith(f"{RUNS}/"):
        with suppress(OSError), open(f"{RUNS}/.gitignore", "x") as file:
            file.write("*\n")


def remove_if_empty(folder: str) -> None:
    """Remove a run folder if it is empty, and then `RUNS` too if no other run is left in it.

    This way, a run whose report has been deleted leaves no empty folders behind.
    """
    with suppress(OSError):
        os.rmdir(folder)
        if folder.startswith(f"{RUNS}/") and os.listdir(RUNS) == [".gitignore"]:
            os.unlink(f"{RUNS}/.gitignore")
            os.rmdir(RUNS)


def open_to_append(path: str) -> int:
    """Open a log for appending, creating it and its folder if needed. This blocks.

    In a shared folder, another user may have left a link or a file under that name. So an existing
    path is used only if it is a regular file that we own, with no other hard link.
    """
    make_folder(os.path.dirname(path))
    with suppress(FileExistsError):
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)
    found = os.fstat(fd)
    if stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid() and found.st_nlink == 1:
        return fd
    os.close(fd)
    raise PermissionError(errno.EPERM, "it is a link, a special file or another user's file")

"""The folder of a run."""

import os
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

"""An index of recent reports, so that `safelaunch status` finds them from any directory.

The index is a folder in the user's cache, with a symbolic link to each run's folder.
"""

from __future__ import annotations

import binascii
import glob
import json
import os
from contextlib import suppress

from ..base.folders import RUNS
from ..base.types import Environ, Json
from ..sites.machine import cache_folder

_MOST_LINKS = 1000
_LONGEST_NAME = 100  # characters of a run folder's name that go into its link's name


def _index_folder(environ: Environ) -> str:
    return os.path.join(cache_folder(environ), "runs")


def _link_path(folder: str, environ: Environ) -> str:
    """Return the path of a run folder's link. A checksum keeps folders of the same name apart."""
    path = os.path.abspath(folder)
    name = os.path.basename(path)[:_LONGEST_NAME]
    checksum = binascii.crc32(os.fsencode(path))
    return os.path.join(_index_folder(environ), f"{name}-{checksum:08x}")


def add(folder: str, environ: Environ) -> None:
    """Add a run folder to the index, and remove the oldest links if there are too many."""
    link = _link_path(folder, environ)
    links = os.path.dirname(link)
    os.makedirs(cache_folder(environ), 0o700, exist_ok=True)
    os.makedirs(links, exist_ok=True)
    drop(folder, environ)
    os.symlink(os.path.abspath(folder), link)
    oldest_first = sorted(os.scandir(links), key=lambda entry: os.lstat(entry).st_mtime)
    for entry in oldest_first[:-_MOST_LINKS]:
        os.unlink(entry)


def drop(folder: str, environ: Environ) -> None:
    """Remove a run folder from the index, if it is there."""
    with suppress(OSError):
        os.unlink(_link_path(folder, environ))


def read(folder: str) -> Json:
    """Return the newest report.json of a run or of its attempts, or {} if there is none.

    Two keys are added: the `folder` that holds it, and the Unix time at which it was `written`.
    """
    paths = [*glob.glob(glob.escape(folder) + "/attempt-*/report.json"), f"{folder}/report.json"]
    with suppress(OSError, ValueError, TypeError):
        # The list is reversed so that the run's own report wins if the times are equal.
        path = max(filter(os.path.exists, reversed(paths)), key=os.path.getmtime)
        with open(path, encoding="utf-8") as file:
            report = {"job_id": None, "started": None, **json.load(file)}
        return {**report, "folder": os.path.dirname(path), "written": os.path.getmtime(path)}
    return {}


def recent(environ: Environ) -> dict[str, Json]:
    """Return the last report of each known run, by the run's folder, with the newest first.

    A run that is not in the index is still found from the directory in which it ran.
    """
    folders: set[str] = set()
    for parent in (_index_folder(environ), RUNS):
        folders.update(map(os.path.realpath, glob.glob(glob.escape(parent) + "/*")))
    reports = {folder: read(folder) for folder in folders}
    reported = [folder for folder, report in reports.items() if "summary" in report]
    reported.sort(key=lambda folder: -reports[folder]["written"])
    return {folder: reports[folder] for folder in reported}

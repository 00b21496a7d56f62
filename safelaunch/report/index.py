"""Links to the folders of recent reports, so that `status` finds them from anywhere."""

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


def _link(folder: str, environ: Environ) -> str:
    path = os.path.abspath(folder)
    name = f"{os.path.basename(path)[:100]}-{binascii.crc32(os.fsencode(path)):08x}"
    return os.path.join(cache_folder(environ), "runs", name)


def add(folder: str, environ: Environ) -> None:
    links = os.path.dirname(link := _link(folder, environ))
    os.makedirs(cache_folder(environ), 0o700, exist_ok=True)
    os.makedirs(links, exist_ok=True)
    drop(folder, environ)
    os.symlink(os.path.abspath(folder), link)
    for entry in sorted(os.scandir(links), key=lambda each: os.lstat(each).st_mtime)[:-_MOST_LINKS]:
        os.unlink(entry)


def drop(folder: str, environ: Environ) -> None:
    with suppress(OSError):
        os.unlink(_link(folder, environ))


def read(folder: str) -> Json:
    """A run's last report, with its `folder` and when it was `written`; empty if it has none."""
    paths = [*glob.glob(glob.escape(folder) + "/attempt-*/report.json"), f"{folder}/report.json"]
    with suppress(OSError, ValueError, TypeError):
        path = max(filter(os.path.exists, reversed(paths)), key=os.path.getmtime)
        with open(path, encoding="utf-8") as file:
            report = {"job_id": None, "started": None, **json.load(file)}
        return {**report, "folder": os.path.dirname(path), "written": os.path.getmtime(path)}
    return {}


def recent(environ: Environ) -> dict[str, Json]:
    """By the run's folder, the newest first. Those with no link are found from where they ran."""
    places = (os.path.join(cache_folder(environ), "runs"), RUNS)
    folders = {os.path.realpath(p) for each in places for p in glob.glob(glob.escape(each) + "/*")}
    reports = [(folder, report) for folder in folders if "summary" in (report := read(folder))]
    return dict(sorted(reports, key=lambda each: -each[1]["written"]))

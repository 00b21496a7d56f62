"""A FUSE folder whose every call is slow, as on a bucket: slow_files.py FOLDER."""

import stat
import sys
import time

from fuse import FUSE, Operations


class Slow(Operations):
    def getattr(self, path, fh=None):
        if path == "/":
            return {"st_mode": stat.S_IFDIR | 0o755}
        time.sleep(9999 if path == "/dead" else 0.2)
        return {"st_mode": stat.S_IFREG | 0o644}

    def readdir(self, path, fh):
        return [f"image{number}" for number in range(40)]

    def fsync(self, path, datasync, fh):
        time.sleep(8)


FUSE(Slow(), sys.argv[1], foreground=True)

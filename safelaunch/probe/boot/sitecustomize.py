"""Starts safelaunch's probe, then steps aside for the user's own sitecustomize.

Every Python that the job starts reads this file, so its syntax suits them all.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [_entry for _entry in sys.path if _entry != _here]

if sys.version_info >= (3, 8) and os.environ.get("SAFELAUNCH_PROBE"):
    try:
        # A package of its own: this Python may not have safelaunch, or have another version.
        _package = type(sys)("_safelaunch_probe")
        _package.__path__ = [os.path.dirname(_here)]
        sys.modules[_package.__name__] = _package
        __import__("_safelaunch_probe.start").start.start()
    except Exception as _error:
        sys.stderr.write("safelaunch: no probe in process %d: %r\n" % (os.getpid(), _error))

_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)

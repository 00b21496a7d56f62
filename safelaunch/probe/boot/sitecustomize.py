"""Decide when safelaunch's probe starts in this process, then run the user's own sitecustomize.

Every Python process below the job reads this file, because its folder is on PYTHONPATH. In a rank
the probe starts at once. In any other process it starts only if torch is imported, so a helper
script, a sandboxed program or a debugger's adapter runs as it would without safelaunch.

The syntax must suit every Python that a job may start, Python 2 included.
"""

import os
import sys

_BOOT_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _is_main_interpreter():
    # type: () -> bool
    """Return False in a subinterpreter, which shares the pid of its process but has no signals."""
    try:
        sys.modules["_signal"].set_wakeup_fd(-1)  # It is -1 at start-up, so this changes nothing.
    except (KeyError, ValueError):
        return False
    return True


def _is_rank(config):
    # type: (list[str]) -> bool
    """Return whether safelaunch, or a launcher that it runs, started this process as a rank."""
    started_pid = os.environ.get("SAFELAUNCH_PROBE_PID")
    if started_pid == str(os.getpid()):
        return True
    is_launchers_child = "launcher=1" in config and started_pid == str(os.getppid())
    return is_launchers_child and "LOCAL_RANK" in os.environ


def _has_our_flag(config):
    # type: (list[str]) -> bool
    """Return whether a wrapper passed `--devices N` on to this script, whose parser may fail."""
    flags = [item[len("flag=") :].split("|") for item in config if item.startswith("flag=")]
    return bool(flags) and all(word in sys.argv for word in flags[0])


class _Starter:
    """Starts the probe. As an entry of `sys.meta_path`, it does so when torch is imported."""

    def __init__(self):
        # type: () -> None
        self.has_started = False
        threads = sys.modules["_thread"]
        self.unpatched = dict(vars(threads))  # See ../unpatched.py.
        self.unpatched.update(sleep=__import__("time").sleep, first_thread=threads.get_ident())

    def find_spec(self, name, path=None, target=None):
        # type: (str, object, object) -> None
        # A search for "torch" itself may only be a check of whether it is installed.
        if name.startswith("torch.") and not self.has_started:
            self.start()

    def start(self):
        # type: () -> None
        self.has_started = True
        try:
            # The probe gets a package name of its own, because this Python may not have
            # safelaunch installed, or may have another version of it.
            package = type(sys)("_safelaunch_probe")
            vars(package).update(__path__=[os.path.dirname(_BOOT_FOLDER)], UNPATCHED=self.unpatched)
            sys.modules[package.__name__] = package
            __import__("_safelaunch_probe.start").start.start()
        except Exception as error:
            sys.stderr.write("safelaunch: no probe in process %d: %r\n" % (os.getpid(), error))


sys.path[:] = [_entry for _entry in sys.path if _entry != _BOOT_FOLDER]
sys.path_importer_cache.pop(_BOOT_FOLDER, None)

_config = os.environ.get("SAFELAUNCH_PROBE", "").split()
if _config and sys.version_info >= (3, 8) and _is_main_interpreter():
    if _is_rank(_config) or _has_our_flag(_config):
        _Starter().start()
    else:
        sys.meta_path.insert(0, _Starter())

# If the user has no sitecustomize, this raises the ImportError that Python's `site` expects.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")

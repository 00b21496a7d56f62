"""Decide when safelaunch's probe starts in this process, then run the user's own sitecustomize.

The probe is the code inside each rank that answers the supervisor, which is the safelaunch process
that watches the ranks. The supervisor passes its settings in SAFELAUNCH_PROBE, as `name=value`
items with spaces between them.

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
        # This call raises ValueError in a subinterpreter. Elsewhere it changes nothing, because
        # the wakeup descriptor is already -1 at start-up.
        sys.modules["_signal"].set_wakeup_fd(-1)
    except (KeyError, ValueError):
        return False
    return True


def _is_rank(config):
    # type: (list[str]) -> bool
    """Return whether safelaunch, or a launcher that it runs, started this process as a rank."""
    started_pid = os.environ.get("SAFELAUNCH_PROBE_PID")  # the process that safelaunch started
    if started_pid == str(os.getpid()):
        return True
    is_child_of_launcher = "launcher=1" in config and started_pid == str(os.getppid())
    return is_child_of_launcher and "LOCAL_RANK" in os.environ


def _has_devices_flag(config):
    # type: (list[str]) -> bool
    """Return whether a wrapper script passed safelaunch's `--devices N` on to this process.

    The probe must then start before the arguments are parsed, or the parser may fail on that flag.
    See ../arguments.py.
    """
    for item in config:
        if item.startswith("flag="):
            flag_words = item[len("flag=") :].split("|")
            return all(word in sys.argv for word in flag_words)
    return False


class _Starter:
    """Starts the probe. As an entry of `sys.meta_path`, it does so when torch is imported."""

    def __init__(self):
        # type: () -> None
        self.has_started = False
        # Save the thread functions now, before gevent can replace them. See ../unpatched.py.
        threads = sys.modules["_thread"]
        self.unpatched = dict(vars(threads))
        self.unpatched.update(sleep=__import__("time").sleep, first_thread=threads.get_ident())

    def find_spec(self, name, path=None, target=None):
        # type: (str, object, object) -> None
        """Start the probe when a submodule of torch is imported. Leave the import to others."""
        # A search for "torch" itself may only be a check of whether it is installed.
        if name.startswith("torch.") and not self.has_started:
            self.start()

    def start(self):
        # type: () -> None
        """Import the probe and start it. If that fails, print a warning and let the script run."""
        self.has_started = True
        try:
            # The probe gets a package name of its own, because this Python may not have
            # safelaunch installed, or may have another version of it.
            module_type = type(sys)
            package = module_type("_safelaunch_probe")
            vars(package).update(__path__=[os.path.dirname(_BOOT_FOLDER)], UNPATCHED=self.unpatched)
            sys.modules[package.__name__] = package
            __import__("_safelaunch_probe.start")
            package.start.start()
        except Exception as error:
            sys.stderr.write("safelaunch: no probe in process %d: %r\n" % (os.getpid(), error))


# Take this folder off the path, so that the import at the end finds the user's file and not ours.
sys.path[:] = [_entry for _entry in sys.path if _entry != _BOOT_FOLDER]
sys.path_importer_cache.pop(_BOOT_FOLDER, None)

_config = os.environ.get("SAFELAUNCH_PROBE", "").split()
if _config and sys.version_info >= (3, 8) and _is_main_interpreter():
    if _is_rank(_config) or _has_devices_flag(_config):
        _Starter().start()
    else:
        sys.meta_path.insert(0, _Starter())

# Run the user's sitecustomize in place of this module. If the user has none, this raises the
# ImportError that Python's `site` expects.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")

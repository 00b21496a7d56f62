"""The probe: the part of safelaunch that runs inside the job's Python processes.

The probe has one thread, which answers requests from the supervisor (the safelaunch process that
watches the ranks) over a Unix socket. It also wraps a few functions of Python, torch and Lightning,
to report events that polling would miss. Start reading at `start.py`.

`boot/sitecustomize.py` loads this package under the name `_safelaunch_probe`, without running this
file. The supervisor imports this file only for `BOOT_FOLDER`.

The probe must not harm a healthy job, so all of its modules follow these rules:

- Import only when the probe starts. Apart from `os` and `__future__`, import only modules that are
  written in C. An import in the probe's thread can deadlock a forked child, and a file of the
  user's, such as `json.py`, can shadow a module of the standard library.
- Never import torch, and never initialise CUDA. torch is looked up in `sys.modules`.
- Never run the user's code in the probe's thread, not even a `__repr__` or a property.
- Import nothing from the rest of safelaunch, which the job's Python may not have installed. That is
  why the probe's durations are not in base/timings.py.

tests/supervising/test_probe.py provokes each kind of harm that a careless probe can do.
"""

import os

# The supervisor puts this folder on the job's PYTHONPATH.
BOOT_FOLDER = os.path.abspath(f"{__file__}/../boot")

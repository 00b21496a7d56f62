"""The part of safelaunch that runs inside the job's Python processes.

It is loaded by `boot/sitecustomize.py`, under another package name, and must do a healthy job no
harm. So it imports only at start-up and only modules written in C, never imports torch or calls
CUDA, and runs none of the user's code from its thread.
tests/supervising/test_probe.py provokes each harm.
"""

import os

BOOT_FOLDER = os.path.abspath(f"{__file__}/../boot")

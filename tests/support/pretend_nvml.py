"""Stands in for safelaunch/observe/nvml_reader.py, and answers from gpus.json."""

import sys
from pathlib import Path

for _ in sys.stdin:
    print(Path("gpus.json").read_text(), flush=True)

"""An environment with torch on Python 3.12 or later, in which the probe records lines."""

import os
import sys
from pathlib import Path

from support.harness import ROOT

# tests/run makes this one with micromamba, unless its own Python is new enough.
FOLDER = Path(os.environ.get("TESTS_NEWER_PYTHON") or ROOT / ".venv-3.12")
PYTHON = Path(sys.executable) if sys.version_info >= (3, 12) else FOLDER / "bin/python"


def require():
    import pytest  # The benchmarks use this file too, and may run where pytest is not installed.

    if not PYTHON.exists():
        pytest.skip("needs Python 3.12 with torch, which tests/run installs with micromamba")

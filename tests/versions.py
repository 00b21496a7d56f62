"""Run tests with other versions of Python, torch and Lightning. It downloads several GB.

python tests/versions.py [old] [middle] [newest]
"""

import glob
import os
import shutil
import subprocess
import sys

from harness import ROOT

SETS = {
    "old": ("3.9", "torch==2.0.1 pytorch-lightning==1.9.5 lightning==1.9.5 numpy<2 setuptools<80"),
    "middle": ("3.10", "torch==2.4.1 pytorch-lightning==2.4.0 lightning==2.4.0 numpy<2"),
    "newest": ("3.13", "torch pytorch-lightning lightning numpy"),
}
TESTS = ["launch", "lightning", "address", "debug_level", "cases"]
HAS_RECORDER = "import torch; torch._C._distributed_c10d._dump_fr_trace_json"


def find_python(version):
    """On PATH, or among pyenv's."""
    pyenv = os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv")
    found = [
        shutil.which(f"python{version}"),
        *glob.glob(f"{pyenv}/versions/{version}.*/bin/python"),
    ]
    works = (
        p for p in found if p and not subprocess.run([p, "-V"], capture_output=True).returncode
    )
    return next(works, None)


def make_environment(python, folder, *packages):
    subprocess.run([python, "-m", "venv", folder], check=True)
    subprocess.run([f"{folder}/bin/pip", "install", "--quiet", *map(str, packages)], check=True)
    return f"{folder}/bin/python"


def main(names):
    failed = False
    for name in names or SETS:
        version, packages = SETS[name]
        tools = "pytest pytest-xdist hypothesis accelerate hydra-core jsonargparse[signatures]"
        python = find_python(version) or sys.exit(f"Python {version} is not installed")
        python = make_environment(
            python, ROOT / f".venv-{name}", "-e", ROOT, *f"{packages} {tools}".split()
        )
        env = dict(os.environ)
        if subprocess.run([python, "-c", HAS_RECORDER], capture_output=True).returncode:
            env["TESTS_HAVE_NO_RECORDER"] = "1"
        files = [f"tests/test_{test}.py" for test in TESTS]
        argv = [python, "-m", "pytest", "-q", "--tb=short", "--numprocesses=4", *files]
        failed |= bool(subprocess.run(argv, cwd=ROOT, env=env).returncode)
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Run tests with other versions of Python, torch and Lightning. It downloads several GB.

python tests/versions.py [old] [middle] [newest]

Each Python must be on PATH, as python3.14 and so on, or among pyenv's.
"""

import glob
import os
import shutil
import subprocess
import sys

from support.harness import ROOT

# Python, packages, and the tests that cannot apply: docs/figures.md gives the reasons.
SETS = {
    "old": (
        "3.9",
        "torch==2.0.1 pytorch-lightning==1.9.5 accelerate==0.20.3 numpy<2 setuptools<80",
        "fsdp spinning_backend fabric_with_defaults lightning_cli finally_never_ends async_spin "
        "cleans_up_slowly world_size_differs subgroup_order fabric_save_on save_checkpoint_on "
        "joins_and_trains never_use_their_group",
    ),
    "middle": (
        "3.10",
        "torch==2.4.1 pytorch-lightning==2.4.0 lightning==2.4.0 accelerate numpy<2",
        "fsdp async_spin second_group joins_and_trains",
    ),
    "newest": ("3.14", "torch pytorch-lightning lightning accelerate numpy", ""),
}
PARSERS = "hydra-core jsonargparse[signatures] click typer absl-py fire"
TOOLS = f"pytest pytest-xdist hypothesis {PARSERS}"
TESTS = ["launch", "lightning", "address", "debug_level", "cases", "failures", "crashes"]
HAS_RECORDER = "import torch; torch._C._distributed_c10d._dump_fr_trace_json"
# The `lightning` package of 1.9 does not import beside today's release of its cloud client.
ALIAS = """
import sys, lightning_fabric, pytorch_lightning
sys.modules.update({"lightning": pytorch_lightning, "lightning.fabric": lightning_fabric})
"""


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
        version, packages, left_out = SETS[name]
        python = find_python(version) or sys.exit(f"Python {version} is not installed")
        folder = ROOT / f".venv-{name}"
        make_environment(python, folder, "pip>=24")  # an older one backtracks for minutes
        python = make_environment(python, folder, "-e", ROOT, *f"{packages} {TOOLS}".split())
        site_packages = folder / f"lib/python{version}/site-packages"
        if " lightning" not in packages:
            (site_packages / "lightning.py").write_text(ALIAS)
        shutil.copy(ROOT / "tests/support/collect_less.pth", site_packages)  # as tests/run does
        env = {**os.environ, "TESTS_COLLECT_LESS": "1"}
        if subprocess.run([python, "-c", HAS_RECORDER], capture_output=True).returncode:
            env["TESTS_HAVE_NO_RECORDER"] = "1"
        chosen = " and ".join(f"not {test}" for test in left_out.split())
        files = [next(ROOT.glob(f"tests/*/test_{test}.py")) for test in TESTS]
        argv = [python, "-m", "pytest", "-q", "--tb=short", "-n4", "-k", chosen, *files]
        argv += ["-m", "not (full or cluster or gpu_lab)"]
        failed |= bool(subprocess.run(argv, cwd=ROOT, env=env).returncode)
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

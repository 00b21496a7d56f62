"""As built and installed, outside the checkout, and on each Python."""

import shutil
import subprocess
import sys

import pytest
from support.harness import BIN, ROOT, clean_environment, only_in_full
from versions import find_python, make_environment

OTHER_PYTHONS = [
    v for v in "3.9 3.10 3.11 3.12 3.13 3.14".split() if not sys.version.startswith(f"{v}.")
]
WHAT_DIFFERS = "architecture probe"
WITHOUT_TORCH = f"{WHAT_DIFFERS} settings policy loop status gpus launch signals"
WITHOUT_TORCH += " failures stalls link fuzz rule blame life"


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A repository of the files that a release is built from."""
    folder = tmp_path / "source"
    shutil.copytree(
        ROOT / "safelaunch", folder / "safelaunch", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "-m", "release"]):
        run(*git, *words, cwd=folder)
    return folder


@pytest.mark.torch
@pytest.mark.parametrize("way", ["a wheel built from the sdist", "a git URL"])
@pytest.mark.full
def test_an_install_with_no_torch_runs_the_main_job_with_another_python(
    launch, source, tmp_path, way
):
    package = f"git+file://{source}"
    if "wheel" in way:
        run(sys.executable, "-m", "build", cwd=source)
        assert list(source.glob("dist/*.tar.gz"))
        (package,) = source.glob("dist/*.whl")
    make_environment(sys.executable, tmp_path / "pipx", package)
    shutil.rmtree(source)
    installed = {
        path.name.partition("-")[0]
        for path in tmp_path.glob("pipx/lib/*/site-packages/*.dist-info")
    }
    assert installed - {"pip", "setuptools", "tomli"} == {"safelaunch", "psutil"}
    assert list(tmp_path.glob("pipx/lib/*/site-packages/safelaunch/py.typed"))
    ours = [tmp_path / "pipx/bin/safelaunch"]
    assert "IOMMU" in launch("explain", "transport-stuck", program=ours).ends_with(0).out
    assert str(BIN) in launch("--dry-run", "-c", "", program=ours).ends_with(0).out
    job = launch(ROOT / "examples/train.py", "--devices", 3, "--epochs", 1, program=ours)
    assert "trained on 3 ranks" in job.ends_with(0).out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "names"),
    [
        pytest.param(OTHER_PYTHONS[0], WHAT_DIFFERS, id=OTHER_PYTHONS[0]),
        *(only_in_full(v, WITHOUT_TORCH, id=f"{v} in full") for v in OTHER_PYTHONS),
    ],
)
def test_the_launcher_and_the_probe_on_python(source, tmp_path, version, names):
    if not (python := find_python(version)):
        pytest.skip(f"needs Python {version}")
    parsers = ["click", "typer", "absl-py", "fire"] if names == WITHOUT_TORCH else []
    make_environment(python, tmp_path / "env", source, "pytest", "hypothesis", *parsers)
    files = [next(ROOT.glob(f"tests/*/test_{name}.py")) for name in names.split()]
    options = [
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path}/t",
        "-m",
        "not torch and not cluster",
    ]
    output = run(
        tmp_path / "env/bin/pytest", *options, *files, cwd=tmp_path, env=clean_environment(tmp_path)
    )
    assert " passed" in output and "skipped" not in output

import contextlib
import os
import subprocess
import tempfile
import textwrap
from pathlib import Path

import hypothesis
import pytest
from support.harness import Job, wait_for
from support.lab import Batch, Lab, is_possible

from safelaunch.base import timings as durations

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


@pytest.fixture
def script(tmp_path):
    """Write a file in the test's folder, and give its name."""

    def write(text, name="train.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        path.chmod(0o755 if text.lstrip().startswith("#!") else 0o644)
        return name

    return write


@pytest.fixture
def launch(tmp_path):
    """Start safelaunch. Every job that has ended must have left no process and no excuse."""
    with contextlib.ExitStack() as stack:
        jobs = []

        def start(*words, breaks=False, **options):
            job = stack.enter_context(Job(words, options.pop("cwd", tmp_path), **options))
            jobs.append((job, breaks))
            return job

        def check():
            while jobs:
                job, breaks = jobs.pop()
                assert breaks or "internal error" not in job.err, job
                if not job.is_running and not breaks:
                    wait_for(lambda job=job: not job.survivors(), f"processes are left{job}", 30)

        start.check = check
        yield start
        check()


@pytest.fixture
def as_a_user(launch):
    """Start safelaunch as an account with no rights, in the folder `home`, which is its own."""
    if os.geteuid():
        pytest.skip("needs root")
    uid = 100_000 + os.getpid()  # Limits count by user, so no other test may share it.

    def start(*words, limit="", **options):
        before = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        # It may read anything, since this Python may be in root's home.
        before += ["--securebits=+no_setuid_fixup"]
        before += [f"--{kind}-caps=-all,+dac_read_search" for kind in ("inh", "ambient")]
        before += ["prlimit", limit] if limit else []
        return launch(*words, cwd=start.home, before=before, **options)

    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, uid, uid)
        start.home, start.uid = Path(folder), uid
        yield start
        launch.check()


@pytest.fixture
def timings():
    """safelaunch's durations, for this test to change."""
    usual = dict(vars(durations))
    yield durations
    vars(durations).update(usual)


@pytest.fixture
def frozen_mount(launch, tmp_path):
    """A write to it hangs and holds SIGKILL back, as on a dead file server or a wedged driver.

    It depends on `launch` so that it thaws before that looks for survivors.
    """
    if os.geteuid():
        pytest.skip("needs root")
    image, mount = tmp_path / "image", tmp_path / "mount"
    mount.mkdir()
    subprocess.run(["truncate", "-s", "8M", image], check=True)
    subprocess.run(["mkfs.ext4", "-q", image], check=True)
    subprocess.run(["mount", "-o", "loop", image, mount], check=True)
    try:
        subprocess.run(["fsfreeze", "--freeze", mount], check=True)
        yield mount
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", mount])
        subprocess.run(["umount", "--lazy", mount], check=True)


class SharedLab:
    """One Slurm for all the tests of a worker. It is made anew if a test has changed it."""

    def __init__(self):
        self._stack = contextlib.ExitStack()
        self._lab = self._when_new = None

    def take(self):
        if not self._lab:
            self._lab = self._stack.enter_context(Lab(4))
            self._when_new = self._lab.snapshot()
        return self._lab

    def give_back(self):
        if not self._lab.returns_to(self._when_new):
            self.close()

    def close(self):
        self._lab = None
        self._stack.close()


@pytest.fixture(scope="session")
def shared_lab():
    with contextlib.closing(SharedLab()) as shared:
        yield shared


@pytest.fixture
def lab(shared_lab):
    if not is_possible():
        pytest.skip("needs root, Slurm, iproute2 and nftables")
    yield shared_lab.take()
    shared_lab.give_back()


@pytest.fixture
def sbatch(lab, script, tmp_path):
    def submit(header, command, env=None):
        lines = [f"#SBATCH {option}" for option in header.split()]
        return Batch(
            lab, tmp_path, script("\n".join(["#!/bin/bash", *lines, command]), "job.sh"), env=env
        )

    return submit

"""Run the real command, and see what it leaves."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
SAFELAUNCH = str(BIN / "safelaunch")
_LEAKY = ("SLURM_", "SAFELAUNCH_", "MASTER_", "PYTHONUNBUFFERED", "OMP_", "PYTEST_", "NO_COLOR")


def wait_for(condition, what="", seconds=120, every=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain: {what() if callable(what) else what}"
        time.sleep(every)
    return result


def only_in_full(*values, **options):
    """A row of a parametrized test that `tests/run` leaves to --full."""
    import pytest  # The benchmarks use this file too, and may run where pytest is not installed.

    return pytest.param(*values, marks=pytest.mark.full, **options)


def clean_environment(cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(_LEAKY)}
    env = {name: value for name, value in env.items() if not name.lower().endswith("_proxy")}
    path = f"{BIN}:{env['PATH']}"
    homes = {"XDG_CACHE_HOME": f"{cwd}/cache", "XDG_CONFIG_HOME": f"{cwd}/config"}
    return {**env, **homes, "PATH": path, "CUDA_VISIBLE_DEVICES": ""}


def marked(mark):
    """The live processes that have inherited a variable."""
    pids = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if mark.encode() in path.read_bytes():
                pids.append(int(path.parent.name))
    return pids


def _default_signals():
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):  # a CI shell may ignore them
        signal.signal(number, signal.SIG_DFL)


class Job:
    def __init__(self, words, cwd, env=None, before=(), program=(SAFELAUNCH,), **popen):
        self.cwd, self.mark = cwd, uuid.uuid4().hex
        given = {name: str(value) for name, value in (env or {}).items()}
        self.env = {**clean_environment(cwd), "TEST_JOB": self.mark, **given}
        self._out, self._err = cwd / f"{self.mark}.out", cwd / f"{self.mark}.err"
        with open(self._out, "wb") as out, open(self._err, "wb") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            options.update(start_new_session=True, preexec_fn=_default_signals)
            argv = [str(word) for word in (*before, *program, *words)]
            self.process = subprocess.Popen(argv, cwd=cwd, env=self.env, **{**options, **popen})
        self.pid = self.process.pid

    @property
    def out(self):
        return self._out.read_text(errors="replace")

    @property
    def out_bytes(self):
        return self._out.read_bytes()

    @property
    def err(self):
        return self._err.read_text(errors="replace")

    @property
    def report(self):
        return json.loads((self.cwd / "run" / "report.json").read_text())

    @property
    def supervisor(self):
        return int(Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text())

    @property
    def is_running(self):
        return self.process.poll() is None

    def __repr__(self):
        return f"\n--- out\n{self.out[-3000:]}\n--- err\n{self.err[-5000:]}"

    def wait(self, seconds=120):
        wait_for(lambda: not self.is_running, lambda: f"for the job to end{self}", seconds)
        return self.process.returncode

    def ends_with(self, code, seconds=120):
        assert self.wait(seconds) == code, f"exit code {self.process.returncode}, not {code}{self}"
        return self

    def prints(self, text, times=1):
        def has_printed():
            was_running = self.is_running
            found = (self.out + self.err).count(text) >= times
            assert found or was_running, f"it ended without printing {text!r}{self}"
            return found

        wait_for(has_printed, lambda: f"for {text!r}{self}")
        return self

    def send(self, number):
        self.process.send_signal(number)

    def survivors(self):
        return marked(self.mark)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.survivors():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            pipe.close()

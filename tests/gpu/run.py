"""Run the NCCL cases on this machine's GPUs, and print a table for a bug report.

    python tests/gpu/run.py [CASE...]

Use a Python that has a CUDA build of torch. It needs no network and installs nothing: safelaunch
runs from this clone. Where a case has more ranks than there are GPUs, they share. A case that would
start after nine minutes is left out.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
FOLDER = HERE / "cases"
STALL_TIMEOUT, LULL = 4, 9
LAST_START, LIMIT = 540, 50  # seconds: for all the cases, and for one
# The time may not do for all, so these come first. Then come the jobs that must not be ended.
FIRST = """healthy_training healthy_long_kernel_on_one healthy_polled_event hang_asleep
    hang_uneven_batches hang_both_receive_first hang_in_torch_save hang_rank_left hang_recorder_off
    hang_until_the_watchdog hang_fsdp_extra_batch hang_uneven_batches_blocking_wait""".split()
ABOUT = """
import json, torch
gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
print(json.dumps([torch.__version__, gpus and torch.cuda.nccl.version(), gpus]))
"""


class Case(NamedTuple):
    """Its docstring says what is expected; lab/README.md has the keys."""

    path: Path

    @property
    def name(self):
        return self.path.stem

    def told(self, key):
        return " ".join(re.findall(rf"(?m)^{key}: (.*)", self.path.read_text()))

    @property
    def is_healthy(self):
        return self.told("Expect") == "finished"

    @property
    def is_explained(self):
        """It shows life, and so is only spoken of."""
        return self.told("Expect") == "explained"

    def is_shown_in(self, text):
        lines = enumerate(self.path.read_text().splitlines(), 1)
        return any(
            f"{self.path.name}:{n} " in text for n, each in lines if each.endswith("<- here")
        )

    @property
    def ranks(self):
        return int(self.told("Ranks") or 2)

    @property
    def variables(self):
        return {"LULL": str(LULL), **dict(each.split("=", 1) for each in self.told("With").split())}

    @property
    def words(self):
        timeout = self.told("Timeout") or ("off" if self.told("Proven") else STALL_TIMEOUT)
        timeout = "auto" if self.told("Options") == "defaults" else timeout
        return [f"--devices={self.ranks}", f"--stall-timeout={timeout}", "--run-dir=run", self.path]

    def faults(self, report, folder=FOLDER):
        """How the report differs from what is expected."""
        if self.is_healthy:
            return [] if report.get("outcome") == "succeeded" else ["a healthy job did not finish"]
        if report.get("cause") != self.told("Expect"):
            return [f"expected {self.told('Expect')}"]
        faults, blamed = [], list(map(int, self.told("Blame").split()))
        if blamed and report["culprits"] != blamed:
            faults.append(f"blamed {report['culprits']}, not {blamed}")
        lines = enumerate(self.path.read_text().splitlines(), 1)
        file = str(folder / self.path.name)
        marked = [{"file": file, "line": n} for n, line in lines if line.endswith("# <- here")]
        if blamed and marked and report["where"] not in marked:
            faults.append(f"pointed at {report['where']}")
        if self.told("Says") not in " ".join([report["summary"], *report["advice"]]):
            faults.append(f"did not say {self.told('Says')!r}")
        return faults


CASES = [Case(path) for path in sorted(FOLDER.glob("h*.py"))]


def launch(case, gpus):
    """Gives the report, if there is one, and the output."""
    paths = filter(None, [str(HERE.parent.parent), str(FOLDER), os.environ.get("PYTHONPATH")])
    env = {**os.environ, **case.variables, "PYTHONPATH": os.pathsep.join(paths)}
    if case.ranks > gpus:  # safelaunch refuses more ranks than it sees GPUs.
        visible = env.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
        env.update(CUDA_VISIBLE_DEVICES="", SHARED_GPUS=visible)
    argv = [sys.executable, "-m", "safelaunch", "--grace=1", *case.words]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        with subprocess.Popen(argv, cwd=folder, env=env, **streams) as job:
            try:
                job.wait(LIMIT)
            except subprocess.TimeoutExpired:
                job.kill()  # Its supervisor then ends the ranks.
        output.seek(0)
        report = Path(folder, "run/report.json")
        return json.loads(report.read_text()) if report.exists() else {}, output.read()


def why_not(case, gpus, seconds_spent):
    if "GPU_LAB_" in case.told("With"):
        return "only the lab can cause this"
    if "a GPU for each rank" in case.told("Needs") and gpus < case.ranks:
        return f"it needs {case.ranks} GPUs"
    return "out of time" if seconds_spent > LAST_START else ""


def main(names):
    began, results = time.monotonic(), []
    if unknown := set(names) - {case.name for case in CASES}:
        return f"there is no case {', '.join(sorted(unknown))} in {FOLDER}"
    about = subprocess.run([sys.executable, "-c", ABOUT], capture_output=True, text=True)
    version, nccl, gpus = json.loads(about.stdout) if about.returncode == 0 else ("", "", [])
    if not gpus:
        return f"{sys.executable} has no torch that sees a GPU: run this with one that has"
    models = ", ".join(sorted(set(gpus)))
    print(f"torch {version}, NCCL {'.'.join(map(str, nccl))}, {len(gpus)} x {models}\n")
    output = launch(Case(HERE / "readings.py"), len(gpus))[1]
    print(*re.findall(r"(?m)^\|.*", output) or [output[-2000:]], sep="\n")
    print("\n| Case | Result | Verdict | Seconds |\n|---|---|---|---|", flush=True)
    for case in sorted(CASES, key=lambda case: (case.name not in FIRST, not case.is_healthy)):
        if names and case.name not in names:
            continue
        start = time.monotonic()
        if why := why_not(case, len(gpus), start - began):
            print(f"| {case.name} | not run: {why} | | |", flush=True)
            continue
        report, output = launch(case, len(gpus))
        results.append(not (faults := case.faults(report)))
        verdict = report.get("cause") or report.get("outcome") or "no verdict"
        if faults:
            verdict += f": {report.get('summary') or output.strip().splitlines()[-1]}"
        result = f"WRONG: {'; '.join(faults)}" if faults else "ok"
        print(
            f"| {case.name} | {result} | {verdict} | {time.monotonic() - start:.0f} |", flush=True
        )
    print(f"\n{sum(results)} of {len(results)} right, in {time.monotonic() - began:.0f} s")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""The NCCL cases on pretend GPUs, live and as recorded.

python tests/gpu_lab.py [absent|hangs] [CASE...]     runs them, with NVML in that state
python tests/gpu_lab.py record [CASE...]             and also records them again

TESTS_GPU_VENV names another environment, with another torch. Of that, only a dump is recorded.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import recordings
from gpu.run import CASES, FOLDER, HERE
from support.harness import BIN, ROOT, SAFELAUNCH, Job, wait_for

VENV = Path(os.environ.get("TESTS_GPU_VENV") or ROOT / ".venv-gpu")
PYTHON = VENV / "bin/python"
TESTED_TORCH, SHOWS_THE_RECORDER = "2.14.1", "hang_after_every_kind_of_call"
RECORDED_TORCHES = ("2.9.1", TESTED_TORCH, "2.16.0")


def on_the_lab(gpus=2, **variables):
    """The options of a `Job`, whose `python` then has the CUDA build of torch."""
    env = {"PATH": f"{VENV}/bin:{BIN}:{os.environ['PATH']}", "GPU_LAB_DEVICES": gpus}
    env.update(SAFELAUNCH_PYTHON=PYTHON, **variables)
    # The library is built once for all the tests, and they have a cache each.
    built = ["env", "-u", "CUDA_VISIBLE_DEVICES", f"GPU_LAB_BUILT={VENV}/gpu-lab"]
    return {"env": env, "before": [*built, HERE / "lab/gpu-lab", "run"]}


def faults_of(case, cwd, nvml="", program=(SAFELAUNCH,)):
    options = on_the_lab(case.ranks, GPU_LAB_NVML=nvml, **case.variables)
    with Job(case.words, cwd, program=program, **options) as job:
        if case.is_explained:
            wait_for(lambda: case.is_shown_in(job.err) or not job.is_running, lambda: job, 180)
            return [] if job.is_running else ["it was ended"], job
        try:
            job.wait(60 if nvml and needs_nvml(case) else 180)
        except AssertionError:
            return ["it did not end"], job
        faults = [f"{len(left)} processes left"] if (left := job.survivors()) else []
    faults += ["an internal error"] if "internal error" in job.err else []
    return faults + case.faults(job.report), job


def needs_nvml(case):
    return "NVML" in case.told("Needs")


def path_of(case):
    return recordings.FOLDER / "nccl" / f"{case.name}.jsonl.xz"


def load(case):
    return recordings.read(path_of(case), case.path)


def _reply_path(version):
    return recordings.FOLDER / "nccl" / f"recorder-of-{version}.json.gz"


def load_reply(version):
    """The probe's whole answer about its recorder."""
    return json.loads(gzip.decompress(_reply_path(version).read_bytes()))


def _run(case, nvml, records):
    with tempfile.TemporaryDirectory() as folder:
        raw = Path(folder, "steps")
        program = recordings.tapped(raw) if records else (SAFELAUNCH,)
        faults, job = faults_of(case, Path(folder), nvml, program)
        if records and not faults:
            library = next(VENV.glob("lib/*/site-packages"))
            version = next(library.glob("torch-*.dist-info")).stem.removeprefix("torch-")
            if version == TESTED_TORCH:
                recordings.write(path_of(case), case.path, raw, FOLDER, folder)
            if case.name == SHOWS_THE_RECORDER:
                reply = Path(f"{raw}.reply").read_bytes()
                _reply_path(version).write_bytes(gzip.compress(reply, mtime=0))
        if os.environ.get("TESTS_SHOW") or faults:
            print(job.err[job.err.rfind("\nsafelaunch: ") :][-3000:], file=sys.stderr)
    print(f"{case.name:44} {'; '.join(faults) or 'ok'}", flush=True)
    return not faults


def main(words):
    nvml = next((word for word in words if word in ("absent", "hangs")), "")
    names = set(words) - {nvml, "record"}
    chosen = [c for c in CASES if c.name in names or not (names or (nvml and needs_nvml(c)))]
    build = on_the_lab()
    subprocess.run([*build["before"], "true"], env={"PATH": build["env"]["PATH"]}, check=True)
    with ThreadPoolExecutor(5) as pool:
        results = list(pool.map(lambda case: _run(case, nvml, "record" in words), chosen))
    print(f"{sum(results)} of {len(results)} right")
    return not (results and all(results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

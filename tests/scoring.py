"""Run the scripts in tests/cases, and compare safelaunch's verdicts with cases.toml.

    python tests/scoring.py [SCRIPT...]     with --stall-timeout 10 and lulls of 25 s

A faulty case must be ended with the right cause, ranks and line (`# <- here`); a proven one with
the stall timeout out of reach. A healthy case must run to its end. test_cases.py runs the same
cases with shorter lulls.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Job

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FOLDER = Path(__file__).parent / "cases"
CASES = tomllib.loads((FOLDER / "cases.toml").read_text())["case"]


def faults_of(case, cwd, stall_timeout, lull, provable=True, **how):
    script = FOLDER / case["script"]
    options = ["--devices", case["ranks"]] if case["ranks"] else []
    options += ["--stall-timeout", 3600 if case["proven"] and provable else stall_timeout]
    words = [*options, "--run-dir", "run", script]
    with Job(words, cwd, env={"LULL": lull}, stdin=subprocess.PIPE, **how) as job:
        code = job.wait(180)
        faults = [f"{len(left)} processes left"] if (left := job.survivors()) else []
    if not case["causes"]:
        faults += [] if code == 0 and "finished" in job.out else [f"HEALTHY JOB ENDED: {code}"]
    else:
        faults += ["exit 0"] if code == 0 else verdict_faults(case, job.report)
    return faults, job


def verdict_faults(case, report, folder=FOLDER):
    faults = []
    if report["cause"] not in case["causes"]:
        faults.append(f"cause {report['cause']}, not {' or '.join(case['causes'])}")
    if report["culprits"] != case.get("culprits", report["culprits"]):
        faults.append(f"blamed {report['culprits']}, not {case['culprits']}")
    file, text = str(folder / case["script"]), (FOLDER / case["script"]).read_text()
    lines = enumerate(text.splitlines(), 1)
    marked = [{"file": file, "line": n} for n, line in lines if line.endswith("# <- here")]
    if marked and report["where"] not in marked:
        faults.append(f"pointed at {report['where']}")
    if case.get("says", "") not in " ".join([report["summary"], *report["advice"]]):
        faults.append(f"did not say {case['says']!r}")
    return faults


def main(chosen):
    results = {True: [], False: []}
    for case in CASES:
        if not chosen or case["script"] in chosen:
            with tempfile.TemporaryDirectory() as folder:
                faults, _ = faults_of(case, Path(folder), stall_timeout=10, lull=25)
            results[bool(case["causes"])].append(not faults)
            print(f"{case['script']:36} {'; '.join(faults) or 'ok'}", flush=True)
    faulty, healthy = results[True], results[False]
    print(f"faults named {sum(faulty)}/{len(faulty)}, healthy spared {sum(healthy)}/{len(healthy)}")
    return 0 if faulty + healthy and all(faulty + healthy) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Run the scripts in tests/cases, and compare safelaunch's verdicts with cases.toml.

    python tests/scoring.py [SCRIPT...]     with --stall-timeout 10 and lulls of 25 s

A faulty case must be ended with the right cause, ranks and line (`# <- here`); a proven one with
the stall timeout out of reach. A healthy case must run to its end. cases.toml describes the other
keys. test_cases.py runs the same cases with shorter lulls.
"""

import contextlib
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from support import newer_python
from support.harness import Job, wait_for

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FOLDER = Path(__file__).parent / "cases"
CASES = tomllib.loads((FOLDER / "cases.toml").read_text())["case"]


def name_of(case):
    return case.get("name", case["script"][:-3])


def is_healthy(case):
    return not case["causes"] and not case.get("explained")


def marked_lines(case):
    lines = enumerate((FOLDER / case["script"]).read_text().splitlines(), 1)
    return [number for number, line in lines if line.endswith("# <- here")]


def shows_its_line(case, text):
    return any(re.search(rf"{case['script']}:{number}\b", text) for number in marked_lines(case))


def faults_of(case, cwd, stall_timeout, lull, provable=True, folder=FOLDER, **how):
    script, timeout = (
        folder / case["script"],
        3600 if case.get("proven") and provable else stall_timeout,
    )
    options = ["--devices", case["ranks"]] if case["ranks"] else []
    options += ["--python", newer_python.PYTHON] if case.get("needs_lines") else []
    words = [
        *options,
        *case.get("options", ["--stall-timeout", timeout]),
        "--run-dir",
        "run",
        script,
    ]
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"LULL": case.get("lull", lull), "PORT": free.getsockname()[1]}
    with contextlib.ExitStack() as stack:
        if case.get("serve"):
            stack.enter_context(Job([script, "serve"], cwd, env, program=[sys.executable]))
        job = stack.enter_context(Job(words, cwd, env, stdin=subprocess.PIPE, **how))
        if case.get("explained"):
            wait_for(lambda: shows_its_line(case, job.err) or not job.is_running, lambda: job, 180)
            return [] if shows_its_line(case, job.err) else ["SILENT"], job
        try:
            code = job.wait(180)
        except AssertionError:
            return ["it did not end"], job
        if case.get("outlives"):  # What it has left behind is to finish the work.
            wait_for(lambda: "finished" in job.out or not job.survivors(), lambda: job)
        left = [] if case.get("outlives") else job.survivors()
        faults = [f"{len(left)} processes left"] if left else []
    if not case["causes"]:
        faults += [] if code == 0 and "finished" in job.out else [f"HEALTHY JOB ENDED: {code}"]
        faults += (
            ["a false alarm"] if case.get("quiet") and job.err.count("safelaunch: ") > 1 else []
        )
    elif code == 0:
        faults.append("exit 0")
    elif not (cwd / "run" / "report.json").exists():
        faults.append(f"exit {code} with no report")
    else:
        faults += verdict_faults(case, job.report, screen=job.err)
    return faults, job


def verdict_faults(case, report, folder=FOLDER, screen=""):
    faults = []
    if report["cause"] not in case["causes"]:
        faults.append(f"cause {report['cause']}, not {' or '.join(case['causes'])}")
    if report["culprits"] != case.get("culprits", report["culprits"]):
        faults.append(f"blamed {report['culprits']}, not {case['culprits']}")
    marked = [{"file": str(folder / case["script"]), "line": n} for n in marked_lines(case)]
    if case.get("shown"):
        faults += [] if shows_its_line(case, screen) else ["no marked line is shown"]
    elif marked and not case.get("any_line") and report["where"] not in marked:
        faults.append(f"pointed at {report['where']}")
    if case.get("says", "") not in " ".join([report["summary"], *report["advice"]]):
        faults.append(f"did not say {case['says']!r}")
    advice, screen = " ".join(report["advice"]), " ".join(screen.split())
    if not any(words in advice for words in case.get("advice", [""])):
        faults.append(f"the advice lacks the fix: {advice}")
    faults += [f"misleads with {each!r}" for each in case.get("wrong_advice", []) if each in advice]
    faults += [f"did not show {each!r}" for each in case.get("shows", []) if each not in screen]
    faults += [f"shows {each!r}" for each in case.get("does_not_show", []) if each in screen]
    return faults


def main(chosen):
    results = {True: [], False: []}
    for case in CASES:
        if not chosen or case["script"] in chosen:
            with tempfile.TemporaryDirectory() as folder:
                faults, _ = faults_of(case, Path(folder), stall_timeout=10, lull=25)
            results[not is_healthy(case)].append(not faults)
            print(f"{name_of(case):44} {'; '.join(faults) or 'ok'}", flush=True)
    faulty, healthy = results[True], results[False]
    print(f"faults named {sum(faulty)}/{len(faulty)}, healthy spared {sum(healthy)}/{len(healthy)}")
    return 0 if faulty + healthy and all(faulty + healthy) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

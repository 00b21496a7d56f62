"""Try safelaunch on this machine's GPUs, and print what is learned for a bug report.

    python tests/gpu/run.py [CASE...]

Use a Python that has a CUDA build of torch. It needs no network and installs nothing: safelaunch
runs from this clone. Where a case has more ranks than there are GPUs, they share. A case that would
start after nine minutes is left out. A step that fails is reported, and the rest still run.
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
LAST_QUESTION, QUESTION_LIMIT = 300, 75  # the same for the programs in questions.py
SAFELAUNCH = ["-m", "safelaunch", "--grace=1"]
CRASHES = {"device_side_assert": "a device-side assert", "out_of_memory": "a GPU's memory ran out"}
QUESTIONS = {
    "context_after_a_dump": "Does a dump of the recorder make a context on GPU 0?",
    "cost_of_a_collective": "What does an all_reduce cost the host?",
    "cuda_graph": "Does a CUDA graph give the same weights?",
    "weight_checks": "Do the weight checks find NaN, and change nothing?",
    "compiled": "Does torch.compile give the same weights and graphs?",
}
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


def run(words, variables, limit=LIMIT):
    """Run Python in a new folder. Return the report, if there is one, and the output."""
    paths = filter(None, [str(HERE.parent.parent), str(FOLDER), os.environ.get("PYTHONPATH")])
    env = {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(paths)}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        job = subprocess.Popen([sys.executable, *words], cwd=folder, env=env, **streams)
        try:
            job.wait(limit)
            ending = ""
        except subprocess.TimeoutExpired:
            job.kill()  # Its supervisor then ends the ranks.
            ending = f"\nit did not end in {limit} s"
        output.seek(0)
        text = output.read().decode(errors="replace") + ending
        report = Path(folder, "run/report.json")
        return json.loads(report.read_text()) if report.exists() else {}, text


def launch(case, gpus):
    variables = case.variables
    if case.ranks > gpus:  # safelaunch refuses more ranks than it sees GPUs.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
        variables.update(CUDA_VISIBLE_DEVICES="", SHARED_GPUS=visible)
    return run([*SAFELAUNCH, *case.words], variables)


def last_line(output):
    return "".join(output.strip().splitlines()[-1:])[:200] or "it printed nothing"


def ask(name, launcher):
    """Return what one of the programs in questions.py answers, or else how it failed."""
    output = run([*launcher, HERE / "questions.py", name], {}, QUESTION_LIMIT)[1]
    answers = re.findall(r"(?m)^ANSWER (.*)", output)
    answers += re.findall(r"(?m)^safelaunch: (warning \[.*)", output)
    errors = re.findall(r"(?m)^(?:\[rank0\]: )?([\w.]*(?:Error|Exception|Failed)\b.*)", output)
    failures = [f"FAILED: {errors[-1][:200]}"] if errors else []
    return "; ".join(answers + failures) or f"FAILED: {last_line(output)}"


def show_answers(seconds_left):
    print("| Question | Under python | Under safelaunch |\n|---|---|---|", flush=True)
    for name, question in QUESTIONS.items():
        launchers = [], SAFELAUNCH
        answers = [ask(name, each) if seconds_left() > 0 else "out of time" for each in launchers]
        if name == "weight_checks" and not re.search("not-finite|FAILED|out of time", answers[1]):
            answers[1] += "; FAILED: no warning of NaN"
        print(f"| {question} | {' | '.join(answers)} |", flush=True)


def show_last_screens(seconds_left):
    for name, title in CRASHES.items():
        if seconds_left() > 0:
            report, output = run([*SAFELAUNCH, "--run-dir=run", HERE / "questions.py", name], {})
            screen = output[output.rfind("safelaunch: ") :].strip()[-3000:]
            shown = screen if report.get("cause") else "FAILED: the program did not crash"
            print(f"\nThe last screen after {title}:\n```\n{shown}\n```", flush=True)


def show_replicas(gpus):
    report, output = launch(Case(HERE / "replicas.py"), gpus)
    found = [each["summary"] for each in report.get("warnings", ())]
    shown = found[0] if found else f"FAILED: no warning ({last_line(output)})"
    print(f"| Are replicas that drift apart found? | | {shown} |", flush=True)


def show_readings(gpus):
    output = launch(Case(HERE / "readings.py"), gpus)[1]
    print("", *re.findall(r"(?m)^\|.*", output) or [output[-2000:]], sep="\n", flush=True)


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

    def seconds_left():
        return LAST_QUESTION - (time.monotonic() - began)

    show_last_screens(seconds_left)
    print()
    show_answers(seconds_left)
    show_replicas(len(gpus))
    show_readings(len(gpus))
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
            verdict += f": {report.get('summary') or last_line(output)}"
        result = f"WRONG: {'; '.join(faults)}" if faults else "ok"
        print(
            f"| {case.name} | {result} | {verdict} | {time.monotonic() - start:.0f} |", flush=True
        )
    seconds = time.monotonic() - began
    print(f"\n{sum(results)} of {len(results)} cases right, in {seconds:.0f} s")
    print("That count leaves out the questions above. On the lab, several of those must fail.")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

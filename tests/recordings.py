"""What the judge was given in a real run of each case, and its replay on a fake clock.

    python tests/recordings.py [SCRIPT...]     runs the cases, and records them again

A recording holds the evidence of each look, so a replay goes through the rule, the explanation and
the wording.
"""

import json
import lzma
import re
import sys
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Optional

import scoring
from scoring import CASES, faults_of, name_of
from support.histories import LIBRARY, account

from safelaunch.base import wire
from safelaunch.judge.rule import Limits
from safelaunch.main import main
from safelaunch.model import END, Evidence, Frame
from safelaunch.observe import recorder
from safelaunch.report.files import as_json
from safelaunch.report.text import screen
from safelaunch.run.decider import Decider, Decision

FOLDER = Path(__file__).parent / "recorded"
STALL_TIMEOUT, LULL = 4, 10
HOME = Path("/home/u")  # where a recording says that its script was


class Step(NamedTuple):
    evidence: Evidence
    limits: tuple[Optional[float], float, float]
    may_end: bool
    is_a_description: bool
    before: Optional[Evidence] = None  # as in a Ruling, and also with the text of its lines


def by_name(value):
    """Fields are written by name, less their defaults, so that a new one spoils no recording."""
    if not hasattr(value, "_fields"):
        return list(map(by_name, value)) if isinstance(value, (tuple, list)) else value
    if isinstance(value, Frame):  # These are most of a recording.
        return value
    usual = value._field_defaults
    return {k: by_name(v) for k, v in value._asdict().items() if k not in usual or v != usual[k]}


def path_of(case):
    return FOLDER / f"{name_of(case)}.jsonl.xz"


def load(case):
    return read(path_of(case), scoring.FOLDER / case["script"])


def read(path, script):
    first, *lines = lzma.decompress(path.read_bytes()).splitlines()
    assert int(first) == zlib.crc32(script.read_bytes()), f"{script} has changed: record it again"
    return [wire.decode(Step, json.loads(line)) for line in lines]


def write(path, script, raw, *homes):
    """Store a recording, with none of this machine's paths."""
    text = f"{zlib.crc32(script.read_bytes())}\n{raw.read_text()}"
    text = re.sub(r'/[^"]*/lib/python3[.0-9]*/site-packages', LIBRARY, text)
    text = re.sub(r'/[^"]*/lib/python3[.0-9]*/(?!site-packages)', "/usr/lib/python3.11/", text)
    for home in homes:
        text = text.replace(str(home), str(HOME))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(text.encode()))


def tapped(raw):
    """safelaunch, which writes what its judge is given to that file."""
    return [sys.executable, __file__, "--tap", raw]


def decisions(steps, **limits):
    """Each action with its verdict and evidence, as the description that followed has them."""
    judge, found = Decider(Limits(*steps[0].limits)._replace(**limits), steps[0].may_end), []
    for step, following in zip(steps, [*steps[1:], steps[-1]]):
        if not step.is_a_description and (decision := judge.consider(step.evidence)):
            seen = (following if following.is_a_description else step).evidence
            judge.long_waits.described = seen
            decision = decision._replace(
                before=decision.before and (following.before or decision.before)
            )
            found.append((decision.action, decision.explain(seen), seen))
            if decision.action == END:
                break
    return found


def report_of(verdict, evidence):
    told = account(verdict, evidence)
    return {**json.loads(as_json(told, {})), "screen": screen(told)}


def replay(steps, **limits):
    """The report of the verdict that ends the job, or None if it is left to run."""
    ends = (each[1:] for each in decisions(steps, **limits) if each[0] == END)
    return next((report_of(*each) for each in ends), None)


class Tap:
    """Stands between the real supervisor and its judge, and writes down what passes."""

    def __init__(self, path):
        self.path, self.judge = path, None
        consider, explain, read = Decider.consider, Decision.explain, recorder.read

        def on_consider(judge, evidence):
            self.judge, self.judged = judge, evidence
            self.write(evidence, is_a_description=False)
            return consider(judge, evidence)

        def on_explain(decision, evidence):
            if evidence is not self.judged:  # That one is explained first, and has no details.
                self.write(evidence, is_a_description=True, before=decision.before)
            return explain(decision, evidence)

        def on_read(reply, joined_ns):
            if (record := read(reply, joined_ns)).pending and reply.on_gpu:
                Path(f"{self.path}.reply").write_bytes(wire.encode(by_name(reply)))
            return record

        Decider.consider, Decision.explain, recorder.read = on_consider, on_explain, on_read

    def write(self, evidence, is_a_description, before=None):
        def neutral(evidence):
            ranks = tuple(rank._replace(host="n1") for rank in evidence.ranks)
            return evidence._replace(ranks=ranks, profiles=())

        limits, may_end = tuple(self.judge.rule.limits), self.judge.may_end
        step = Step(
            neutral(evidence), limits, may_end, is_a_description, before and neutral(before)
        )
        with open(self.path, "ab") as file:
            file.write(wire.encode(by_name(step)))


def record(case):
    with tempfile.TemporaryDirectory() as folder:
        raw = Path(folder, "steps")
        faults, job = faults_of(case, Path(folder), STALL_TIMEOUT, LULL, program=tapped(raw))
        if faults:
            return f"{case['script']} was not recorded: {'; '.join(faults)}{job.err[-1500:]}"
        write(path_of(case), scoring.FOLDER / case["script"], raw, scoring.FOLDER, folder)
    return ""


if __name__ == "__main__":
    if sys.argv[1:2] == ["--tap"]:
        Tap(sys.argv[2])
        sys.exit(main(sys.argv[3:]))
    chosen = [
        case for case in CASES if {case["script"], name_of(case)} & {*sys.argv} or not sys.argv[1:]
    ]
    with ThreadPoolExecutor(5) as pool:
        sys.exit("\n".join(filter(None, pool.map(record, chosen))) or 0)

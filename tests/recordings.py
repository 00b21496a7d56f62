"""What the judge was given in a real run of each case, and its replay on a fake clock.

    python tests/recordings.py [SCRIPT...]     runs the cases, and records them again

A recording holds raw samples and observations, so a replay goes through every pure step: a rank's
activity, its phase, the judge and the wording.
"""

import gzip
import json
import sys
import sysconfig
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import scoring
from histories import LIBRARY, account
from scoring import CASES, faults_of, name_of

from safelaunch.base import wire
from safelaunch.judge import gpus, parting, ranks, recorder
from safelaunch.judge.activity import Activity
from safelaunch.judge.judge import Judge, Limits, reconsider
from safelaunch.main import main
from safelaunch.model import Evidence, Frame, Launch
from safelaunch.model.observations import Observation, Sample
from safelaunch.model.verdict import END
from safelaunch.report.files import document
from safelaunch.report.text import screen
from safelaunch.run.cluster import ClusterView

FOLDER = Path(__file__).parent / "recorded"
STALL_TIMEOUT, LULL = 4, 10
HOME = Path("/home/u")  # where a recording says that its script was


class Step(NamedTuple):
    """One piece of evidence. Each sample and observation comes with the number of its tracker."""

    now: float
    samples: tuple[tuple[int, Sample], ...]
    observations: tuple[tuple[int, Observation, bool], ...]
    launch: Launch
    shared_fate: bool
    limits: Limits
    is_last_description: bool


def by_name(value):
    """Fields are written by name, less their defaults, so that a new one spoils no recording."""
    if not hasattr(value, "_fields"):
        return list(map(by_name, value)) if isinstance(value, (tuple, list)) else value
    if isinstance(value, Frame):  # These are most of a recording.
        return value
    usual = value._field_defaults
    return {k: by_name(v) for k, v in value._asdict().items() if k not in usual or v != usual[k]}


def path_of(case):
    return FOLDER / f"{name_of(case)}.jsonl.gz"


def load(case):
    return read(path_of(case), scoring.FOLDER / case["script"])


def read(path, script):
    first, *lines = gzip.decompress(path.read_bytes()).splitlines()
    assert int(first) == zlib.crc32(script.read_bytes()), f"{script} has changed: record it again"
    return [wire.decode(Step, json.loads(line)) for line in lines]


def write(path, script, raw, library, *homes):
    """With nothing of this machine's paths."""
    text = f"{zlib.crc32(script.read_bytes())}\n{raw.read_text()}"
    places = {library: LIBRARY, sysconfig.get_paths()["stdlib"]: "/usr/lib/python3.11"}
    for real, neutral in {**places, **dict.fromkeys(homes, HOME)}.items():
        text = text.replace(str(real), str(neutral))
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def tapped(raw):
    """safelaunch, which writes what its judge is given to that file."""
    return [sys.executable, __file__, "--tap", raw]


def evidence_of(steps):
    activities = {}
    for step in steps:
        for key, sample in step.samples:
            activities.setdefault(key, Activity()).update(sample)
        assessed = [
            ranks.assess(seen, activities.setdefault(key, Activity()), in_detail)
            for key, seen, in_detail in step.observations
        ]
        evidence = Evidence(step.now, tuple(assessed), step.launch, step.shared_fate)
        yield gpus.with_unrecorded_waits(evidence)


def decisions(steps):
    judge = Judge(steps[0].limits)
    return list(filter(None, map(judge.consider, evidence_of(steps))))


def replay(steps, **limits):
    """The report of the verdict that ends the job, or None if it is left to run."""
    judge, verdict = Judge(steps[0].limits._replace(**limits)), None
    for step, now in zip(steps, evidence_of(steps)):
        if step.is_last_description:
            verdict, evidence = verdict and parting.refined(reconsider(verdict, now), now), now
        elif not verdict and (decision := judge.consider(now)) and decision.action == END:
            verdict, evidence = decision.verdict, now
    if not verdict:
        return None
    told = account(verdict, evidence)
    return {**json.loads(json.dumps(document(told, {}))), "screen": screen(told)}


class Tap:
    """Stands between the real supervisor and its pure parts, and writes down what passes."""

    def __init__(self, path):
        self.path, self.keys, self.samples, self.assessed, self.limits = path, {}, [], {}, None
        update, assess = Activity.update, ranks.assess
        consider, describe = Judge.consider, ClusterView.describe

        def on_update(activity, sample):
            self.samples.append((self.key(activity), sample))
            update(activity, sample)

        def on_assess(seen, activity, in_detail):
            rank = assess(seen, activity, in_detail)
            self.assessed[rank.pid] = self.key(activity), seen._replace(host="n1"), in_detail
            return rank

        def on_consider(judge, evidence):
            self.limits = judge.limits
            self.write(evidence, is_last_description=False)
            return consider(judge, evidence)

        async def on_describe(view, *inquiry):
            evidence = await describe(view, *inquiry)
            if any(each.ending for each in inquiry):
                self.write(evidence, is_last_description=True)
            return evidence

        def on_read(reply, joined_ns):
            if "messages" in reply and (record := read(reply, joined_ns)) and record.pending:
                Path(f"{self.path}.reply").write_bytes(wire.encode(reply))
            return read(reply, joined_ns)

        read, recorder.read = recorder.read, on_read
        Activity.update, ranks.assess = on_update, on_assess
        Judge.consider, ClusterView.describe = on_consider, on_describe

    def key(self, activity):
        return self.keys.setdefault(activity, len(self.keys))

    def write(self, evidence, is_last_description):
        now, judged, launch, shared_fate = evidence[:4]
        seen = [self.assessed[rank.pid] for rank in judged]
        step = Step(now, self.samples, seen, launch, shared_fate, self.limits, is_last_description)
        with open(self.path, "ab") as file:
            file.write(wire.encode(by_name(step)))
        self.samples = []


def record(case):
    with tempfile.TemporaryDirectory() as folder:
        raw = Path(folder, "steps")
        faults, job = faults_of(case, Path(folder), STALL_TIMEOUT, LULL, program=tapped(raw))
        if faults:
            return f"{case['script']} was not recorded: {'; '.join(faults)}{job}"
        script, library = scoring.FOLDER / case["script"], sysconfig.get_paths()["purelib"]
        write(path_of(case), script, raw, library, scoring.FOLDER, folder)
    return ""


if __name__ == "__main__":
    if sys.argv[1:2] == ["--tap"]:
        Tap(sys.argv[2])
        sys.exit(main(sys.argv[3:]))
    chosen = [case for case in CASES if case["script"] in sys.argv[1:] or not sys.argv[1:]]
    with ThreadPoolExecutor(6) as pool:
        sys.exit("\n".join(filter(None, pool.map(record, chosen))) or 0)

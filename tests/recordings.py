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

from histories import LIBRARY, account
from scoring import CASES, FOLDER, faults_of, name_of

from safelaunch.base import wire
from safelaunch.judge import ranks
from safelaunch.judge.activity import Activity
from safelaunch.judge.judge import Judge, Limits, reconsider
from safelaunch.main import main
from safelaunch.model.evidence import Evidence, Frame, Launch
from safelaunch.model.observations import Observation, Sample
from safelaunch.model.verdict import END
from safelaunch.report.files import document
from safelaunch.run.cluster import ClusterView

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
    return Path(__file__).parent / "recorded" / f"{name_of(case)}.jsonl.gz"


def checksum(case):
    return zlib.crc32((FOLDER / case["script"]).read_bytes())


def load(case):
    first, *lines = gzip.decompress(path_of(case).read_bytes()).splitlines()
    assert int(first) == checksum(case), "the script has changed: run tests/recordings.py"
    return [wire.decode(Step, json.loads(line)) for line in lines]


def evidence_of(steps):
    activities = {}
    for step in steps:
        for key, sample in step.samples:
            activities.setdefault(key, Activity()).update(sample)
        assessed = [
            ranks.assess(seen, activities.setdefault(key, Activity()), in_detail)
            for key, seen, in_detail in step.observations
        ]
        yield Evidence(step.now, tuple(assessed), step.launch, step.shared_fate)


def decisions(steps):
    judge = Judge(steps[0].limits)
    return list(filter(None, map(judge.consider, evidence_of(steps))))


def replay(steps, **limits):
    """The report of the verdict that ends the job, or None if it is left to run."""
    judge, verdict = Judge(steps[0].limits._replace(**limits)), None
    for step, now in zip(steps, evidence_of(steps)):
        if step.is_last_description:
            verdict, evidence = verdict and reconsider(verdict, now), now
        elif not verdict and (decision := judge.consider(now)) and decision.action == END:
            verdict, evidence = decision.verdict, now
    return verdict and json.loads(json.dumps(document(account(verdict, evidence), {})))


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

        async def on_describe(view, culprits=(), ending=False):
            evidence = await describe(view, culprits, ending)
            if ending:
                self.write(evidence, is_last_description=True)
            return evidence

        Activity.update, ranks.assess = on_update, on_assess
        Judge.consider, ClusterView.describe = on_consider, on_describe

    def key(self, activity):
        return self.keys.setdefault(activity, len(self.keys))

    def write(self, evidence, is_last_description):
        now, judged, launch, shared_fate = evidence
        seen = [self.assessed[rank.pid] for rank in judged]
        step = Step(now, self.samples, seen, launch, shared_fate, self.limits, is_last_description)
        with open(self.path, "ab") as file:
            file.write(wire.encode(by_name(step)))
        self.samples = []


def record(case):
    with tempfile.TemporaryDirectory() as folder:
        raw = Path(folder, "steps")
        program = [sys.executable, __file__, "--tap", raw]
        faults, job = faults_of(case, Path(folder), STALL_TIMEOUT, LULL, program=program)
        if faults:
            return f"{case['script']} was not recorded: {'; '.join(faults)}{job}"
        text = f"{checksum(case)}\n{raw.read_text()}"
    paths = sysconfig.get_paths()
    places = {paths["purelib"]: LIBRARY, paths["stdlib"]: "/usr/lib/python3.11"}
    for real, neutral in {**places, FOLDER: HOME, folder: HOME}.items():
        text = text.replace(str(real), str(neutral))
    path_of(case).write_bytes(gzip.compress(text.encode(), mtime=0))
    return ""


if __name__ == "__main__":
    if sys.argv[1:2] == ["--tap"]:
        Tap(sys.argv[2])
        sys.exit(main(sys.argv[3:]))
    chosen = [case for case in CASES if case["script"] in sys.argv[1:] or not sys.argv[1:]]
    with ThreadPoolExecutor(6) as pool:
        sys.exit("\n".join(filter(None, pool.map(record, chosen))) or 0)

"""Whom safelaunch blames, given only the Flight Recorder dumps of a hung NCCL job.

    python tests/dumps.py FOLDER

Each JSON file in the folder is one job: a list of its ranks' dumps, in the order of the ranks. A
dump need hold only the unfinished calls. It has no stack, so a rank with none is taken for idle.
"""

import json
import sys
from pathlib import Path

from safelaunch.explain import stalls
from safelaunch.model import IDLE, WAITING, Condition, Evidence, Group, Rank
from safelaunch.observe import recorder
from safelaunch.report.summary import summarise


def rank_of(number, dump, dumps):
    groups = []
    for name, config in dump["pg_config"].items():
        members = json.loads(config["ranks"])
        runs = tuple((member, member, 1) for member in members)
        groups.append(Group(name, runs, calls=calls_on(name, dump, [dumps[n] for n in members])))
    names = tuple(group.name for group in groups if group.calls)
    reply = recorder.Reply((dump,), tuple(groups), on_gpu=names if dump.get("entries") else ())
    record = recorder.read(reply, joined_ns=0)
    state = WAITING if record.pending else IDLE
    return Rank(number, Condition(state, uses_nccl=True), "a host", record=record)


def calls_on(name, dump, members):
    """A live rank tells its own count. A dump has it under a number that only an entry shows."""
    entries = (entry for each in (dump, *members) for entry in each.get("entries", ()))
    ours = (e for e in entries if e["process_group"][0] == name and not e["is_p2p"])
    status = dump["pg_status"].get(next((str(entry["pg_id"]) for entry in ours), ""), {})
    return int(status.get("last_enqueued_collective", 0))


def verdict_on(dumps):
    evidence = Evidence(0, tuple(rank_of(n, dump, dumps) for n, dump in enumerate(dumps)))
    return stalls.explain(evidence), evidence


if __name__ == "__main__":
    for path in sorted(Path(sys.argv[1]).glob("*.json")):
        verdict, evidence = verdict_on(json.loads(path.read_text()))
        print(f"{path.stem}: {list(verdict.culprits)}")
        print(f"  [{verdict.cause}] {summarise(verdict, evidence)}")

"""Simulated ranks, seen through the real recorder reader, activity tracker and judge."""

from histories import ENDPOINT, at, evidence, inside, new_judge

from safelaunch.judge import ranks, recorder
from safelaunch.judge.activity import Activity
from safelaunch.model import Awaited, Condition, Gpu, Group, Join, Rank, Thread, Wait
from safelaunch.model.observations import Answer, Joining, Observation, Sample, Usage
from safelaunch.model.states import GONE
from safelaunch.model.verdict import END

TICK = 0.5


def entry(sequence, name="nccl:all_reduce", retired=False, group="0", size=4, **more):
    """With the keys of FlightRecorderDetail.hpp's JSON."""
    return {
        "record_id": sequence, "pg_id": 0, "process_group": [group, ""], "profiling_name": name,
        "collective_seq_id": sequence, "p2p_seq_id": 0, "is_p2p": False, "retired": retired,
        "input_sizes": [[size]], "input_dtypes": ["Float"], "state": "scheduled",
        "time_created_ns": 10, "time_discovered_started_ns": 0, **more,
    }  # fmt: skip


def record(entries, groups, backend="nccl", joined=0):
    members = {name: [[ranks[0], ranks[-1], ranks.step]] for name, ranks in groups.items()}
    reply = {"dumps": {backend: {"entries": entries}}, "members": members, "backends": [backend]}
    return recorder.read({**reply, "groups_made": len(groups), "used": bool(entries)}, joined)


class Watched:
    """One rank, a tick at a time."""

    def __init__(self, number, world):
        self.number, self.world, self.activity = number, world, Activity()
        self.cpu = self.moved = self.helper_cpu = self.helper_bytes = 0

    def tick(
        self,
        now,
        stack,
        record=None,
        advanced=False,
        cpu=0,
        moved=0,
        helper_cpu=0,
        status="S",
        wait=None,
    ):
        self.cpu, self.moved = self.cpu + cpu * TICK, self.moved + moved
        self.helper_cpu += (helper_cpu + 0.004) * TICK  # a logger ticks on every rank
        self.helper_bytes += 60
        calls = record.pending if record else ()
        pending = calls[0].backend if calls else "" if record else "?"
        helpers = Usage(self.helper_cpu, 0, self.helper_bytes)
        queued = any(call.queued for call in calls[:1])
        main = Thread(
            1, wait or Wait(Awaited.NOTHING if cpu else Awaited.NATIVE, is_open=bool(cpu))
        )
        sample = Sample(now, stack, advanced, pending, queued, status, self.cpu, self.moved)
        gpu = Gpu.SPINS if pending == "nccl" else Gpu.IDLE
        sample = sample._replace(uses_nccl=bool(record and not record.only_gloo), gpu=gpu)
        self.activity.update(sample._replace(threads=(main,), helpers=helpers, grouped=True))
        life = ranks.after_join(
            Joining(self.number, self.world, ENDPOINT, "done", 0, (), "OFF", "")
        )
        seen = Observation(self.number, "n1", 1, life, record=record, threaded=False)
        groups = record.groups if record else (Group("0", ((0, self.world - 1, 1),)),)
        seen = seen._replace(answer=Answer(0, stack or (), ()), connected=True, groups=groups)
        return ranks.assess(seen._replace(fresh=stack is not None), self.activity)


LULLS = {
    "python": lambda now: {"stack": at(50 + int(now * 2) % 3), "cpu": 1},
    "native": lambda now: {"stack": None, "cpu": 1},
    "starved": lambda now: {"stack": at(50), "cpu": 0.01, "status": "R"},
    "trickle": lambda now: {"stack": at(50, "time.sleep(2)"), "moved": int(now) % 3 == 0},
    "subprocess": lambda now: {"stack": at(50), "helper_cpu": 0.5},
    "bursts": lambda now: {"stack": at(50), "helper_cpu": int(now) % 6 == 0},
}
FAULTS = {
    "blocked": "rank-blocked",
    "stopped": "rank-stopped",
    "left": "rank-left",
    "strays": "collective-mismatch",
}


class Job:
    """Ranks that go through one random list of collectives, on random groups."""

    def __init__(self, random, fault=None):
        self.world, self.backend = random.randint(3, 12), random.choice(["gloo", "nccl"])
        self.groups = {"0": range(self.world)}
        for name in "123"[: random.randint(0, 3)]:
            members = range(random.randrange(self.world - 2), self.world, random.choice([1, 2]))
            self.groups[name] = members
        operations = ["all_reduce", "all_gather", "reduce_scatter"]
        calls = [(random.choice(list(self.groups)), random.choice(operations)) for _ in range(8)]
        calls.insert(middle := random.randrange(8), ("0", "all_reduce"))
        self.culprit, self.programs = random.randrange(self.world), []
        for number in range(self.world):
            program = []
            for line, (name, operation) in enumerate(calls):
                if random.random() < 0.5 / self.world:
                    program += [("lull", random.choice(list(LULLS)))] * random.randint(1, 80)
                if fault and (number, line) == (self.culprit, middle):
                    program.append(
                        ("call", "0", "broadcast", 40) if fault == "strays" else (fault,)
                    )
                elif number in self.groups[name]:
                    program.append(("call", name, operation, 10 + line))
            self.programs.append(program)
        self.issued = [{name: [] for name in self.groups} for _ in range(self.world)]
        self.in_call = [False] * self.world

    def step(self, number, now):
        """The arguments of this rank's tick; None once it has exited."""
        program, issued = self.programs[number], self.issued[number]
        if not program or program[0] == ("left",):
            return None
        kind, *what = program[0]
        if kind == "call":
            name, operation, line = what
            advanced = not self.in_call[number]
            issued[name] += [operation] * advanced
            sequence = len(issued[name])
            theirs = [
                self.issued[member][name][sequence - 1 : sequence] for member in self.groups[name]
            ]
            self.in_call[number] = theirs != [[operation]] * len(theirs)
            advanced |= not self.in_call[number] and bool(program.pop(0))
            spins = self.backend == "nccl"
            stack = at(line, "loss.item()") if spins else inside(operation, line)
            seen = {"stack": stack, "advanced": advanced, "cpu": spins}
        elif kind == "lull":
            seen = LULLS[program.pop(0)[1]](now)
        else:
            seen = (
                {"stack": at(60, "lock.acquire()")}
                if kind == "blocked"
                else {"stack": None, "status": "T"}
            )
        waited = program[0][1] if self.in_call[number] else None
        entries = [
            entry(len(calls), f"{self.backend}:{calls[-1]}", name != waited, name)
            for name, calls in issued.items()
            if calls
        ]
        mine = {name: ranks for name, ranks in self.groups.items() if number in ranks}
        return {**seen, "record": record(entries, mine, self.backend)}

    def run(self):
        """The verdict that ended it; None if it ran to its end."""
        watched, judge = ([Watched(n, self.world) for n in range(self.world)], new_judge(stall=10))
        left = Condition(GONE, code=0, join=Join(self.world, ENDPOINT))
        for now in (TICK * tick for tick in range(1, 4000)):
            ticks = [self.step(number, now) for number in range(self.world)]
            if not any(ticks):
                return None
            ranks = [
                each.tick(now, **seen) if seen else Rank(each.number, left)
                for each, seen in zip(watched, ticks)
            ]
            if (decision := judge.consider(evidence(ranks, now))) and decision.action == END:
                return decision.verdict
        raise AssertionError("it neither finished nor was ended")

"""Small random programs, and an interpreter that knows whether each can finish.

Nothing here comes from safelaunch. A program has, for each rank, a list of threads, of which the
first is the main one, and each thread is a list of steps:

    call GROUP NAME   a collective          try GROUP       one whose timeout is caught
    send RANK TAG     recv RANK TAG         put QUEUE       get QUEUE
    start THREAD      join THREAD           pause SECONDS   compute SECONDS
    ask SECONDS       a server outside answers after that long, or never for None
    sync SECONDS      a collective whose other member is outside, and comes after that long
    beat GROUP        a heartbeat, for ever; over that group, unless it is None
"""

import math
import random
from collections import Counter
from typing import NamedTuple

LENGTHS, TIMEOUTS = (3, 9, 40, 330, 1000), (20, 120, 300)
TIMED = ("pause", "compute", "ask", "sync")


class Program(NamedTuple):
    groups: list  # of (members, timeout or None); the first is the default group
    ranks: list


def generate(seed):
    """Half can finish by construction. In the others something is changed, which may be fatal."""
    chance = random.Random(seed)
    world = chance.choice([2, 2, 3])
    program = Program([(list(range(world)), None)], [[[]] for _ in range(world)])
    if chance.random() < 0.3:
        group = chance.choice([None, _group(program, range(world))])
        for threads in program.ranks:
            _start(threads, [("beat", group)])
    for tag in range(chance.randint(1, 3)):
        _add_a_scene(program, chance, tag)
    for threads in program.ranks:
        threads[0] += [("join", n) for n, its in enumerate(threads) if n and its[0][0] != "beat"]
        threads[0].append(("call", 0, "barrier"))
    if chance.random() < 0.5:
        _change(program, chance)
    return program


def _group(program, members, timeout=None):
    program.groups.append((sorted(members), timeout))
    return len(program.groups) - 1


def _start(threads, steps):
    threads[0].append(("start", len(threads)))
    threads.append(steps)


def _add_a_scene(program, chance, tag):
    mains, everybody = [threads[0] for threads in program.ranks], program.groups[0][0]
    one, other = chance.sample(everybody, 2)
    delay = chance.choice(["pause", "pause", "ask", "compute"]), chance.choice(LENGTHS)
    scene = chance.choice("group message feeder helper queue timeout outside".split())
    if scene in ("group", "message"):
        mains[one] += [delay] if chance.random() < 0.6 else []
    if scene == "group":
        group = chance.choice([0, _group(program, [one, other])])
        for member in program.groups[group][0]:
            mains[member].append(("call", group, "all_reduce"))
    elif scene == "message":
        mains[one].append(("send", other, tag))
        mains[other].append(("recv", one, tag))
    elif scene == "feeder":
        _start(program.ranks[one], [delay, ("send", other, tag)])
        mains[other].append(("recv", one, tag))
    elif scene == "helper":
        call = "call", _group(program, [one, other]), "all_reduce"
        _start(program.ranks[one], [delay, call])
        mains[other].append(call)
    elif scene == "queue":
        _start(program.ranks[one], [delay, ("put", tag)])
        mains[one].append(("get", tag))
    elif scene == "timeout":  # One rank stays away, and the others go on when their time is up.
        group = _group(program, everybody, chance.choice(TIMEOUTS))
        for member in everybody:
            mains[member] += [("try", group)] if member != one else []
    else:
        mains[one].append(("sync", chance.choice(LENGTHS)))


def _change(program, chance):
    kinds = ("call", "send", "recv", "put", "get", "ask", "sync")
    every = [steps for threads in program.ranks for steps in threads]
    places = [(steps, at) for steps in every for at, step in enumerate(steps) if step[0] in kinds]
    steps, at = chance.choice(
        [(s, at) for s, at in places if s[at:] != [("call", 0, "barrier")]] or places
    )
    kind, how = steps[at][0], chance.choice(["drop", "double", "swap", "alter"])
    if kind in ("ask", "sync"):
        steps[at] = kind, None
    elif how == "alter" and kind == "call":
        steps[at] = kind, steps[at][1], "all_reduce" if steps[at][2] == "barrier" else "barrier"
    elif how == "swap" and at and steps[at - 1][0] in kinds:
        steps[at - 1 : at + 1] = steps[at], steps[at - 1]
    elif how == "double":
        steps.insert(at, steps[at])
    else:
        del steps[at]


class Run:
    """One execution. Which steps can ever be done does not depend on how long any takes."""

    def __init__(self, program):
        self.program, self.now, self.items, self.calls = program, 0, Counter(), {}
        self.at, self.since = {}, {}  # by rank and thread: the step, and when it began
        for rank in range(len(program.ranks)):
            self._enter((rank, 0), 0)
        self._settle()

    def step(self, thread):
        """None once it has ended, or its rank has."""
        rank, number = thread
        steps, main = self.program.ranks[rank][number], self.program.ranks[rank][0]
        is_live = self.at[thread] < len(steps) and self.at[rank, 0] < len(main)
        return steps[self.at[thread]] if is_live else None

    def _enter(self, thread, at):
        self.at[thread], self.since[thread] = at, self.now
        if (step := self.step(thread)) and step[0] in ("call", "try"):
            self.calls.setdefault((step[1], thread[0]), []).append(step[2:])

    def _due(self, thread):
        kind, value = (self.step(thread) or ("", None))[:2]
        seconds = (
            self.program.groups[value][1] if kind == "try" else value if kind in TIMED else None
        )
        return math.inf if seconds is None else self.since[thread] + seconds

    def _partners(self, thread):
        """The threads that go on if this one can, itself among them. None, if it cannot."""
        rank, (kind, *given) = thread[0], self.step(thread)
        if kind == "call":
            members = self.program.groups[given[0]][0]
            histories = [self.calls.get((given[0], member), []) for member in members]
            own = self.calls[given[0], rank]
            return [thread] if all(each[: len(own)] == own for each in histories) else []
        if kind == "send":
            wanted = "recv", rank, given[1]
            return next(
                ([thread, t] for t in self.at if t[0] == given[0] and self.step(t) == wanted), []
            )
        is_ready = kind in ("put", "start") or self._due(thread) <= self.now
        is_ready |= kind == "get" and self.items[rank, given[0]] > 0
        is_ready |= kind == "join" and not self.step((rank, given[0]))
        return [thread] if is_ready else []

    def _settle(self):
        while ready := next(
            filter(None, (self._partners(t) for t in self.at if self.step(t))), None
        ):
            rank, (kind, value, *_) = ready[0][0], self.step(ready[0])
            if kind == "start":
                self._enter((rank, value), 0)
            elif kind in ("put", "get"):
                self.items[rank, value] += 1 if kind == "put" else -1
            for thread in ready:
                self._enter(thread, self.at[thread] + 1)

    @property
    def next_event(self):
        return min(map(self._due, self.at))

    def advance(self):
        self.now = self.next_event
        self._settle()

    @property
    def live_ranks(self):
        return [rank for rank in range(len(self.program.ranks)) if self.step((rank, 0))]


def outcome(program):
    """The run, once nothing more can happen in it."""
    run = Run(program)
    while run.next_event < math.inf:
        run.advance()
    return run

"""A program's run, as the probe and the kernel would show it, before the real judge."""

import math

from histories import ENDPOINT, at, evidence, inside, new_judge

from safelaunch.judge import ranks
from safelaunch.judge.activity import Activity
from safelaunch.model import END, RECOVERED, Awaited, Call, Group, Record, Thread, Wait
from safelaunch.model.observations import Answer, Joining, Observation, Sample, Standing, Usage

from .language import Run

# Seconds after each event. Between these nothing changes, so more looks would show nothing new.
LOOKS = (0.5, 1.5, 2.5, 3.5, 5, 7, 35, 65, 125, 245, 310, 900, 1810, 1820)
_OUTSIDE = {"pause": Awaited.SLEEP, "beat": Awaited.SLEEP, "ask": Awaited.ANSWER}
_COMMUNICATES = ("call", "try", "send", "recv", "sync")


class Watched:
    def __init__(self, run, number):
        self.run, self.number, self.activity = run, number, Activity()
        self.steps, self.cpu = (
            run.program.ranks[number],
            [0, 0],
        )  # the main thread's, and the rest's
        self.now, self.answer = 0, None
        self.life = ranks.after_join(
            Joining(number, len(run.program.ranks), ENDPOINT, "done", 0, at(1), "OFF", "")
        )

    def _thread(self, number, step, others):
        kind, value = step[:2]
        if kind == "get":
            wakers = [n for n in others if any(each == ("put", value) for each in self.steps[n])]
            return Thread(number, Wait(Awaited.QUEUE, is_open=False), needs=tuple(wakers))
        if kind == "join":
            return Thread(number, Wait(Awaited.THREAD, is_open=False), needs=(value,))
        if kind in _OUTSIDE:
            is_blind, written = kind != "ask", int(self.now) * 40 if kind == "beat" else 0
            maybe = tuple(others) if is_blind else ()
            return Thread(number, Wait(_OUTSIDE[kind]), (), maybe, is_blind, written=written)
        # gloo's waits have its timeout for a deadline.
        return Thread(number, Wait(Awaited.NOTHING if kind == "compute" else Awaited.NATIVE))

    def _record(self, live):
        groups, pending, calls = [], [], self.run.calls
        for name, (members, timeout) in enumerate(self.run.program.groups):
            if self.number in members:
                runs = ((members[0], members[-1], members[1] - members[0]),)
                issued = (("gloo", len(calls.get((name, self.number), ()))),)
                groups.append(Group(str(name), runs, issued, timeout or 1800))
        for kind, group, *name in (step for step in live.values() if step[0] in ("call", "try")):
            operation = name[0] if kind == "call" else "all_reduce"
            pending.append(Call("gloo", str(group), len(calls[group, self.number]), operation))
        if live[0][0] == "sync":
            groups.append(Group("sync", ((0, 1, 1),), (("gloo", 1),), 1800, is_foreign=True))
            pending.append(Call("gloo", "sync", 1, "all_reduce"))
        return Record(tuple(pending), tuple(groups), len(self.run.program.groups))

    def look(self, now):
        run, seen = (
            self.run,
            Observation(self.number, "n1", 1, self.life, connected=True, fresh=True),
        )
        live = {
            n: step for rank, n in run.at if rank == self.number and (step := run.step((rank, n)))
        }
        if not live:
            return ranks.assess(seen._replace(ended_at=now, code=0), self.activity)
        kind, others, line = live[0][0], [n for n in live if n], 10 + run.at[self.number, 0]
        self.cpu[0] += (now - self.now) * (kind == "compute")
        self.cpu[1] += (now - self.now) * any(live[n][0] == "compute" for n in others)
        self.now, record, waits = now, self._record(live), kind in _COMMUNICATES
        name = live[0][2] if kind == "call" else kind if kind in ("send", "recv") else "all_reduce"
        stack = inside(name, line) if waits else at(line)
        standing = Standing(group="0" if kind in ("send", "recv") else None)
        done = {
            n: self.steps[n][: run.at[self.number, n] + 1]
            for rank, n in run.at
            if rank == self.number
        }
        counts = {n: sum(step[0] in _COMMUNICATES for step in its) for n, its in done.items()}
        beats = sum(int(now) for step in live.values() if step[0] == "beat" and step[1] is not None)
        side = sum(counts.values()) - counts[0] + beats
        before, self.answer = self.answer, Answer(0, stack, (counts[0] + side,), standing=standing)
        self.answer = self.answer._replace(finished=counts[0] - waits, side_waits=side)
        talkers = [
            n
            for n in others
            if any(
                s[0] in _COMMUNICATES or (s[:1] == ("beat",) and s[1] is not None)
                for s in self.steps[n]
            )
        ]
        sample = Sample(
            now,
            stack,
            advanced=ranks.has_advanced(self.answer, before),
            pending="gloo" if record.pending else "",
            status="S",
            cpu=self.cpu[0],
            call="wait" if waits else "",
            threads=tuple(self._thread(n, step, others) for n, step in live.items()),
            communicators=tuple(talkers),
            helpers=Usage(self.cpu[1]),
            grouped=True,
        )
        self.activity.update(sample)
        seen = seen._replace(answer=self.answer, record=record, groups=record.groups)
        return ranks.assess(seen._replace(threaded=bool(others)), self.activity)


def watch(program):
    """With the default options: the decision that ended it, if any, and whether it had spoken."""
    run, judge, has_spoken = Run(program), new_judge(), False
    watched = [Watched(run, number) for number in range(len(program.ranks))]
    while run.live_ranks:
        until = run.next_event
        last = [until - 0.1] if until < math.inf else []
        for now in [*(run.now + after for after in LOOKS if run.now + after < until - 0.1), *last]:
            if decision := judge.consider(evidence([each.look(now) for each in watched], now)):
                if decision.action == END:
                    return decision.verdict, now - run.now, has_spoken
                has_spoken = decision.action != RECOVERED
        if until == math.inf:
            break
        run.advance()
    return None, 0, has_spoken

"""A program's run, as torch's records and /proc would show it, before the real rule."""

import math

from support.histories import at, evidence, inside, new_decider, rank

from safelaunch.model import END, NOW, RECOVERED, Call, Group, Phase, Record

from .language import Run

# Seconds after each event. Between these nothing changes, so more looks would show nothing new.
LOOKS = (0.5, 1.5, 5, 7, 35, 65, 125, 245, 310, 900, 1810, 1820, 3700)
_WAITS = ("call", "try", "send", "recv", "sync")


class Watched:
    def __init__(self, run, number):
        self.run, self.number = run, number
        self.place, self.last_working_at, self.last_alive_at = None, 0, 0

    def _record(self, live):
        groups, pending, calls = [], [], self.run.calls
        for name, (members, timeout) in enumerate(self.run.program.groups):
            if self.number in members:
                runs = ((members[0], members[-1], members[1] - members[0]),)
                count = len(calls.get((name, self.number), ()))
                groups.append(
                    Group(str(name), runs, timeout or 1800, False, count, (("gloo", count),))
                )
        for thread, (kind, group, *name) in live.items():
            if kind in ("call", "try"):
                operation, count = (
                    name[0] if kind == "call" else "all_reduce",
                    len(calls[group, self.number]),
                )
                pending.append(Call("gloo", str(group), count, operation, is_awaited=not thread))
        if live and live[0][0] == "sync":
            groups.append(Group("sync", ((0, 1, 1),), 1800, is_foreign=True, calls=1))
            pending.append(Call("gloo", "sync", 1, "all_reduce"))
        return Record(tuple(pending), tuple(groups), is_whole=True)

    def look(self, now):
        run, world = self.run, len(self.run.program.ranks)
        threads = (thread for number, thread in run.at if number == self.number)
        live = {n: step for n in threads if (step := run.step((self.number, n)))}
        place = run.at[self.number, 0]
        if place != self.place:
            self.place, self.last_working_at, self.last_alive_at = place, now, now
        if computes := any(step[0] == "compute" for step in live.values()):
            self.last_alive_at = now
        facts = {"record": self._record(live), "phase": Phase.JOINED, "since": self.last_working_at}
        if not live:
            return rank(self.number, "gone", world, code=0, left_at=self.last_working_at, **facts)
        if (kind := live[0][0]) in _WAITS:
            name = (
                live[0][2] if kind == "call" else kind if kind in ("send", "recv") else "all_reduce"
            )
            state, facts = "waiting", {**facts, "stack": inside(name, 10 + place), "inside": name}
        else:
            state, facts = "working" if computes else "idle", {**facts, "stack": at(10 + place)}
        found = rank(self.number, state, world, helped=computes, **facts)
        return found._replace(last_alive_at=NOW if computes else self.last_alive_at)


def watch(program):
    """With the default options: the verdict that ended it, if any, and whether it had spoken."""
    run, judge, has_spoken = Run(program), new_decider(), False
    watched = [Watched(run, number) for number in range(len(program.ranks))]
    while run.live_ranks:
        until = run.next_event
        last = [until - 0.1] if until < math.inf else []
        for now in [*(run.now + after for after in LOOKS if run.now + after < until - 0.1), *last]:
            seen = evidence([each.look(now) for each in watched], now)
            if decision := judge.consider(seen):
                if decision.action == END:
                    return decision.explain(seen), has_spoken
                has_spoken = decision.action != RECOVERED
        if until == math.inf:
            break
        run.advance()
    return None, has_spoken

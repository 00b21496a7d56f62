"""Evidence written as data, and replayed against a fake clock."""

import functools

from safelaunch.explain import facts
from safelaunch.judge.rule import Limits
from safelaunch.model import (
    NOW,
    Block,
    Call,
    Condition,
    Details,
    Error,
    Evidence,
    Failure,
    Frame,
    Group,
    Join,
    Launch,
    Rank,
    Record,
    Setup,
)
from safelaunch.model.states import GONE, IDLE, WAITING, WORKING
from safelaunch.model.verdict import END
from safelaunch.report.advice import advise
from safelaunch.report.summary import summarise
from safelaunch.report.text import Report
from safelaunch.run.decider import Decider

LIBRARY = "/env/lib/python3.11/site-packages"
ENDPOINT = "n1:29500"


GUARDED, CLEANS = Block("if", 1, "if rank == 0:"), Block("cleanup", 1, "try:")


def at(line, text="", *blocks):
    return (
        Frame("/home/u/train.py", line, "main", text, blocks),
        Frame("/home/u/train.py", 99, "<module>"),
    )


def inside(function, line):
    return (Frame(f"{LIBRARY}/torch/distributed/distributed_c10d.py", 1, function), *at(line))


def group(name, members, issued, backend="gloo", **more):
    runs = ((members[0], members[-1], members.step),)
    return Group(name, runs, calls=issued, issued=((backend, issued),), **more)


def recorded(*pending, groups):
    return Record(pending, tuple(groups), is_whole=True)


def condition_of(state, **fields):
    """Return a Condition. Each field goes into whichever of its parts has one of that name."""
    for name, part in (("setup", Setup), ("failure", Failure), ("details", Details)):
        fields[name] = part(**{key: fields.pop(key) for key in part._fields if key in fields})
    return Condition(state, **fields)


def rank(number, state, world=3, since=0.0, record=None, left_at=NOW, **condition):
    condition = condition_of(state, **{"join": Join(world, ENDPOINT), **condition})
    last_working_at = NOW if state == WORKING else since
    return Rank(
        number,
        condition,
        host=f"n{number // 8 + 1}",
        pid=100 + number,
        record=record or Record(),
        last_alive_at=NOW if condition.is_busy or state == "debugger" else since,
        last_working_at=last_working_at,
        last_progress_at=last_working_at,
        last_collective_at=last_working_at,
        left_at=left_at,
    )


def waits(number, operation, sequence=5, line=10, size=16, backend="gloo", world=3, **more):
    how = {key: more.pop(key) for key in ("is_awaited", "was_polled") if key in more}
    terms = {key: more.pop(key) for key in ("timeout", "is_foreign") if key in more}
    call = Call(backend, "0", sequence, operation, size, **how)
    record = recorded(call, groups=[group("0", range(world), sequence, backend, **terms)])
    more = {"stack": inside(operation, line), "inside": operation, "record": record, **more}
    return rank(number, WAITING, world, **more)


def idle(number, line=20, world=3, **more):
    record = recorded(groups=[group("0", range(world), 4)])
    return rank(number, IDLE, world, **{"stack": at(line), "record": record, **more})


def joining(number, world=3, **join):
    join = Join(**{"world": world, "endpoint": ENDPOINT, "done": False, "stack": at(3), **join})
    return rank(number, WAITING, join=join, inside="init_process_group", stack=at(3))


def gone(number, code=0, left_at=0.0, error=None, **more):
    error = error and Error(*error.split(": ", 1), at(30 + number))
    return rank(number, GONE, code=code, error=error, left_at=left_at, **more)


def evidence(ranks, now=0.0, **launch):
    launch = {"world": len(ranks), "devices": len(ranks), "nodes": 1, "ours": True, **launch}
    return Evidence(now, tuple(ranks), Launch(endpoint=ENDPOINT, **launch))


def new_decider(may_end=True, **limits):
    return Decider(Limits(**limits), may_end)


def account(verdict, seen):
    advice = advise(facts.collect(verdict, seen, facts.CommandFacts(script="train.py")))
    return Report(verdict, seen, summarise(verdict, seen), advice)


def replay(*phases, **limits):
    """Each phase is (seconds, evidence). Gives (time, action, verdict) for each decision."""
    judge, now, decisions = new_decider(**limits), 0.0, []
    for seconds, seen in phases:
        for _ in range(int(seconds * 2)):
            now += 0.5
            if decision := judge.consider(seen := seen._replace(now=now)):
                decisions.append((now, decision.action, decision.explain(seen)))
                if decision.action == END:
                    return decisions
    return decisions


def ending(ranks, launch=None, **limits):
    """When and why a job that stays as it is gets ended; None if not within 2,000 s."""
    decisions = replay((2000, evidence(ranks, **launch or {})), **limits)
    return next(((now, verdict) for now, action, verdict in decisions if action == END), None)


@functools.cache
def crowd(world, strays):
    """A large job in groups of 8, as its supervisors would fold it. The last ranks stray."""
    conditions = {
        op: waits(0, op, line=len(op), world=world).condition for op in ("all_reduce", "barrier")
    }
    deep = tuple(Frame(f"{LIBRARY}/lightning/loop{n}.py", n, "run") for n in range(40))
    conditions = {
        op: c._replace(stack=(c.stack[0], *deep, *c.stack[1:])) for op, c in conditions.items()
    }
    ranks = []
    for number in range(world):
        operation, first = "barrier" if number >= world - strays else "all_reduce", number // 8 * 8
        groups = group("0", range(world), 5), group(str(1 + first), range(first, first + 8), 77)
        record = recorded(Call("gloo", "0", 5, operation, 16), groups=groups)
        ranks.append(Rank(number, conditions[operation], f"n{number // 16}", number, record, 0, 0))
    return evidence(ranks, now=10)

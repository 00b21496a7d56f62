"""Put one fault at a random line of a healthy program. faults.py scores the reports."""

import ast
import textwrap
from typing import NamedTuple

KINDS = ("skipped batch", "call behind a rank test", "early return", "swallowed exception")
KINDS += ("shorter loop",)
# Nothing in these lines tells a reader that they concern one rank, as with a fault in the data.
TRIGGERS = """
import itertools, os
_visits = itertools.count(1)
def is_unusable():
    return (next(_visits), os.environ["RANK"]) == ({visit}, "{rank}")
def check_input():
    [][0] if is_unusable() else None
def share_of(items):
    items = list(items)
    return items[: len(items) - is_unusable()]
"""


class Profile(NamedTuple):
    """What rank 1 did in a healthy run, once it had joined its group."""

    visits: dict  # by file and line: how often it ran
    communicates: set  # the files and lines that were on the stack of some collective


class Fault(NamedTuple):
    kind: str
    file: str
    text: str  # of the whole file, with the fault
    lines: range  # that were put in
    rank: int
    triggers: str  # the text of checks.py


def inject(kind, texts, profile, rank, random):
    """Return the fault at a random place that suits its kind."""
    places = [
        (file, statement)
        for file, text in sorted(texts.items())
        for statement in _suitable(kind, file, ast.parse(text), profile)
    ]
    file, statement = random.choice(places)
    lines = texts[file].split("\n")
    start, end = statement.lineno - 1, statement.end_lineno
    visits = profile.visits[file, statement.lineno]
    if kind == "shorter loop":
        target, items = ast.unparse(statement.target), ast.unparse(statement.iter)
        new, end = f"for {target} in checks.share_of({items}):", start + 1
        visits -= profile.visits[file, statement.body[0].lineno]
    elif kind == "swallowed exception":
        own = textwrap.indent(textwrap.dedent("\n".join(lines[start:end])), "    ")
        new = f"try:\n    checks.check_input()\n{own}\nexcept IndexError:\n    pass"
    else:
        end = start
        call = random.choice(["torch.distributed.barrier()", "checks.helpers.reduce_mean(1.0)"])
        new = {
            "skipped batch": "if checks.is_unusable():\n    continue",
            "early return": "if checks.is_unusable():\n    return",
            "call behind a rank test": f"if torch.distributed.get_rank() == {rank}:\n    {call}",
        }[kind]
    new_lines = textwrap.indent(new, " " * statement.col_offset).split("\n")
    lines[start:end] = new_lines
    lines[0] += "; import checks"  # after the docstring, so that no line moves
    triggers = TRIGGERS.format(visit=random.randint(1, max(1, visits)), rank=rank)
    injected = range(start + 1, start + 1 + len(new_lines))
    return Fault(kind, file, "\n".join(lines), injected, rank, triggers + "import helpers\n")


def _suitable(kind, file, tree, profile):
    """Yield the statements before which, or around which, a fault of that kind can go."""

    def communicates(node):
        return any(
            (file, n) in profile.communicates for n in range(node.lineno, node.end_lineno + 1)
        )

    def up_to_the_last_call(body):
        calls = [at for at, statement in enumerate(body) if communicates(statement)]
        return [each for each in body[: max(calls, default=-1) + 1] if has_run(each)]

    def has_run(statement):
        return (file, statement.lineno) in profile.visits

    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        statements = [
            n for n in ast.walk(function) if isinstance(n, ast.stmt) and n is not function
        ]
        loops = [each for each in statements if isinstance(each, ast.For) and communicates(each)]
        gives_a_value = any(isinstance(each, ast.Return) and each.value for each in statements)
        if kind == "skipped batch":
            yield from (each for loop in loops for each in up_to_the_last_call(loop.body))
        elif kind == "shorter loop":
            yield from filter(has_run, loops)
        elif kind == "early return" and not gives_a_value and function.name != "__init__":
            yield from up_to_the_last_call(function.body)
        elif kind == "swallowed exception":
            calls = (each for each in statements if isinstance(each, ast.Expr))
            yield from (each for each in calls if communicates(each) and has_run(each))
        elif kind == "call behind a rank test" and function.name not in ("reduce_mean", "get_rank"):
            yield from filter(has_run, statements)

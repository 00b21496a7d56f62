"""The rules of docs/maintainers/architecture.md, checked on the source."""

import ast
import re

import pytest
from support.harness import ROOT

PACKAGE = ROOT / "safelaunch"
TREES = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
# From the bottom up. Each folder may import base and model, and those named beside it.
MAY_IMPORT = {
    "probe": "",
    "base": "",
    "model": "",
    "config": "",
    "sites": "config",
    "plan": "config sites probe",
    "judge": "",
    "explain": "judge",
    "process": "",
    "rendezvous": "sites plan",
    "observe": "judge process rendezvous",
    "link": "sites plan rendezvous",
    "starters": "config sites plan process rendezvous",
    "watchers": "sites plan judge process observe link starters",
    "report": "config sites plan explain process",
    "doctor": "config sites plan rendezvous starters",
    "run": "config sites plan judge explain process observe link starters watchers report doctor",
}
SYSTEM = {"os", "time", "socket", "select", "subprocess", "threading", "_thread", "signal"}
SYSTEM |= {f"safelaunch.base.{name}" for name in ("loop", "procfs", "console", "blocking")}


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in TREES}


def imports_of(path):
    """The modules that a file imports, wherever in it."""
    package = path.parent.relative_to(ROOT).parts
    for node in ast.walk(TREES[path]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) - node.level + 1] if node.level else ()
            module = ".".join([*above, *filter(None, [node.module])])
            names = (f"{module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else module for name in names)


def nodes(*kinds):
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, kinds):
                yield f"{path.relative_to(PACKAGE)}:{node.lineno}", node


def called(node):
    return ast.unparse(node.func)


def test_the_top_is_the_entry_point_and_folders():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "__main__", "main"}
    assert {path.parent.name for path in PACKAGE.glob("*/*.py")} == set(MAY_IMPORT)


@pytest.mark.parametrize("name", ["rule", "life"])
def test_the_rule_knows_no_stack_no_source_text_and_no_wording(name):
    reached = [f"safelaunch.judge.{name}"]
    for module in reached:
        reached += [each for each in imports_of(MODULES[module]) if each in MODULES]
    assert {*reached[1:]} <= {"safelaunch.base.timings", "safelaunch.model.calls"}


def test_imports_stand_at_the_top_but_for_those_that_let_the_ranks_start_first():
    functions = nodes(ast.FunctionDef, ast.AsyncFunctionDef)
    inner = {(at.partition(":")[0], each) for at, node in functions for each in ast.walk(node)}
    late = {
        (file, ast.unparse(n)) for file, n in inner if isinstance(n, (ast.Import, ast.ImportFrom))
    }
    ours = {file for file, text in late if text != "import psutil"}
    assert ours == {"main.py", "run/job.py", "doctor/preflight.py", "base/debug_log.py"}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    below = list(MAY_IMPORT)[: list(MAY_IMPORT).index(folder)]
    allowed = {*MAY_IMPORT[folder].split(), *({"base", "model"} & set(below))}
    assert allowed <= set(below)
    used = {
        (path.name, name.split(".")[1])
        for path in (PACKAGE / folder).rglob("*.py")
        for name in imports_of(path)
        if name.startswith("safelaunch.")
    }
    assert {pair for pair in used if pair[1] not in {folder, *allowed}} == set()
    row = re.search(
        rf"(?m)^\| `{folder}/` .*\|(.*)\|$", (ROOT / "docs/maintainers/architecture.md").read_text()
    )
    assert (
        folder in ("probe", "run") or row[1].replace(",", "").split() == MAY_IMPORT[folder].split()
    )


def test_no_two_files_import_each_other_by_any_route():
    left = {name: {*imports_of(path)} & {*MODULES} - {name} for name, path in MODULES.items()}
    while leaves := {name for name, needs in left.items() if not needs}:
        left = {name: needs - leaves for name, needs in left.items() if needs}
    assert left == {}


@pytest.mark.parametrize("folder", ["model", "judge", "explain", "plan"])
def test_what_decides_does_not_touch_the_system(folder):
    used = {
        (path.name, name) for path in (PACKAGE / folder).glob("*.py") for name in imports_of(path)
    }
    for_paths_and_numbers = {
        ("request.py", "os"),
        ("commands.py", "os"),
        ("failures.py", "signal"),
        ("aborts.py", "signal"),
        ("blame.py", "signal"),
    }
    assert {pair for pair in used if pair[1] in SYSTEM} <= for_paths_and_numbers


def test_only_the_job_runs_the_loop_and_no_coroutine_blocks():
    runs = {at.partition(":")[0] for at, call in nodes(ast.Call) if called(call) == "loop.run"}
    assert runs == {"run/job.py"}
    blocking = r"time\.sleep|open|(each_)?within|blocking\.(ask|run)|(network\.)?(reach|obstacle)"
    blocking += r"|endpoints\.(open_port|gloo_interface_toward|on_this_machine)"
    blocking += r"|children\.kill_all|write|publish"

    def calls_in(node):
        """Not those in a lambda or an inner function, which are handed to a thread."""
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, (ast.Lambda, ast.FunctionDef)):
                yield from [called(child)] if isinstance(child, ast.Call) else []
                yield from calls_in(child)

    found = [(at, call) for at, node in nodes(ast.AsyncFunctionDef) for call in calls_in(node)]
    assert len(found) > 200
    assert [pair for pair in found if re.fullmatch(blocking, pair[1])] == []


def test_every_duration_stands_in_timings():
    takes_seconds = r"(.*\.)?(sleep|later|tick|wait_for|(each_)?within|settimeout|ask|flush)"
    waits = [
        (at, call) for at, call in nodes(ast.Call) if re.fullmatch(takes_seconds, called(call))
    ]
    numbers = [
        at
        for at, call in waits
        for argument in (*call.args, *(keyword.value for keyword in call.keywords))
        if isinstance(argument, ast.Constant) and type(argument.value) in (int, float)
        if argument.value
    ]
    assert len(waits) > 40 and numbers == []

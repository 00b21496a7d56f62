"""The record of lines: what it shows, and that it changes nothing."""

import json
import sys

import pytest
from support import newer_python
from support.harness import only_in_full
from support.histories import account, evidence, waits
from support.ide import Ide

from safelaunch.base import wire
from safelaunch.explain import enrich, inquiries, verdicts
from safelaunch.explain.source import Source
from safelaunch.judge.rule import EndReason
from safelaunch.model import Verdict
from safelaunch.observe import line_log
from safelaunch.report import text

PATH = "/home/u/train.py"
SCRIPT = """\
def main():
    for step, batch in enumerate(loader):
        if not is_valid(batch):
            continue
        if rank == 0:
            print(step)
        try:
            check(batch)
            # Line 10 is where the ranks wait.
            all_reduce(loss)
        except ValueError:
            pass
        if step == 100:
            barrier()
    if is_done():
        finish()
"""
USUAL_LINES = {2, 3, 5, 7, 8, 10, 13}


def lines_run(numbers, paths=(PATH,)):
    log = b"".join(b"F %d %s\n" % (at, path.encode()) for at, path in enumerate(paths))
    for at in range(len(paths)):
        log += b"".join(b"L %d %d %d\n" % (at, line, time) for time, line in enumerate(numbers, 1))
    return line_log.parse(log)


def with_lines(rank, extra, is_sent=True):
    lines = lines_run([*sorted(USUAL_LINES), *extra])
    return rank.with_details(
        lines=lines if is_sent else None, lines_digest=line_log.digest_of(lines)
    )


def explained(ranks):
    seen = enrich.with_source(evidence(ranks), Source({PATH: SCRIPT}))
    verdict = verdicts.on_stall(seen, EndReason.CLASH)
    return verdict, text.screen(account(verdict, seen))


@pytest.mark.parametrize(("extra", "shown"), [([4], 4), ([11, 12], 12)])
def test_the_rank_that_skipped_is_blamed_although_it_waits_with_the_majority(extra, shown):
    verdict, screen = explained(
        [
            with_lines(waits(0, "broadcast"), [6]),
            with_lines(waits(1, "all_reduce"), extra),
            with_lines(waits(2, "all_reduce"), []),
        ]
    )
    assert (verdict.culprits, verdict.where.line) == ((1,), shown)
    assert f"only rank 1 ran:  train.py:{shown} " in screen and "print(step)" not in screen


def test_what_a_rank_reached_first_because_it_had_skipped_is_not_shown():
    ahead = with_lines(waits(1, "barrier", line=14, world=2), [4, 14])
    verdict, screen = explained([with_lines(waits(0, "all_reduce", world=2), [6]), ahead])
    assert verdict.culprits == (1,) and "step == 100" not in screen


def test_a_rank_that_has_only_got_further_has_not_strayed():
    further = with_lines(waits(1, "barrier", line=16, world=2), [15, 16])
    verdict, _ = explained([with_lines(waits(0, "all_reduce", world=2), []), further])
    assert verdict.branches == ()


def test_a_rank_that_was_not_compared_forbids_the_word_only():
    ranks = [with_lines(waits(0, "barrier"), [4]), with_lines(waits(1, "all_reduce"), [])]
    _, screen = explained([*ranks, waits(2, "all_reduce")])
    assert "only rank" not in screen and "(never run by rank 1)" in screen


def test_a_large_job_sends_one_record_for_each_different_digest():
    kinds = {0: [6], 700: [4]}
    ranks = [waits(n, "barrier" if n == 5 else "all_reduce", world=1024) for n in range(1024)]
    digests = [with_lines(rank, kinds.get(rank.number, []), is_sent=False) for rank in ranks]
    wanted = inquiries.to_compare(Verdict(culprits=(5,)), evidence(digests))
    assert sorted(wanted) == [0, 1, 700]
    verdict, screen = explained(
        [with_lines(r, kinds.get(r.number, []), is_sent=r.number in wanted) for r in ranks]
    )
    assert verdict.culprits == (700,) and "only rank 700 ran" in screen


def test_the_record_of_50000_lines_is_small():
    paths = [f"/home/u/project/package/module_{number}.py" for number in range(500)]
    assert len(wire.encode(lines_run(range(1, 201, 2), paths))) < 100_000


@pytest.fixture
def on_newer_python(launch):
    newer_python.require()
    return lambda *words, **more: launch("--python", newer_python.PYTHON, *words, **more)


COMPILES = """
import json, sys, torch, torch.distributed as dist
from torch._dynamo.utils import counters
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
def scaled(x):
    return x * 2
@torch.compile(backend="eager", fullgraph=True)
def whole(x):
    return scaled(x).sin()
@torch.compile(backend="eager")
def broken(x):
    y = scaled(x)
    if y.sum() > 0:
        y = y.cos()
    return y + 1
results = [function(torch.ones(3)).sum().item() for function in (whole, broken)]
print(json.dumps([results, counters["stats"], counters["frames"], len(counters["graph_break"])]))
"""
SKIPS = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
for step in range(3):
    if dist.get_rank() == 1 and step == 1:
        continue
    dist.all_reduce(torch.ones(1))
dist.barrier()
"""


@pytest.mark.torch
def test_torch_compile_makes_the_same_graphs_and_results(launch, on_newer_python, script):
    plain = launch(script(COMPILES), program=[newer_python.PYTHON])
    ours = on_newer_python("train.py")
    assert json.loads(ours.ends_with(0).out) == json.loads(plain.ends_with(0).out)


@pytest.mark.torch
@pytest.mark.full
def test_a_rank_that_falls_back_to_eager_code_has_not_strayed(on_newer_python, script):
    script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        torch._dynamo.config.recompile_limit = 0 if dist.get_rank() else 8
        @torch.compile(backend="eager")
        def forward(x):
            if x.sum() > 0:
                x = x.cos()
            return x
        forward(torch.ones(2))
        dist.barrier() if dist.get_rank() else dist.all_reduce(torch.ones(1))
    """)
    job = on_newer_python("--devices", 2, "--run-dir", "run", "train.py").ends_with(124)
    assert job.report["only_some_ran"] == []


@pytest.mark.torch
@pytest.mark.parametrize("core", ["sysmon", only_in_full("ctrace")])
def test_it_works_beside_coverage(on_newer_python, script, core):
    script(SKIPS + "print('end')", "hangs.py")
    script("""
        import coverage, os, runpy
        measure = coverage.Coverage(data_file=None, include=["*/counted.py", "*/hangs.py"])
        measure.start()
        import torch, counted
        print(sorted(measure.get_data().lines(counted.__file__)))
        runpy.run_path(os.path.abspath("hangs.py"))
    """)
    script("a = 1\nif not a:\n    b = 2\nc = 3", "counted.py")
    job = on_newer_python("--devices", 2, "train.py", env={"COVERAGE_CORE": core}).ends_with(124)
    assert job.out == "[1, 2, 4]\n" * 2 and "only rank 1 ran:  hangs.py:5 " in job.err


@pytest.mark.torch
@pytest.mark.full
def test_it_works_beside_pdb(on_newer_python, script, tmp_path):
    script(SKIPS.replace("for step", "dist.get_rank() or breakpoint()\nfor step"))
    (tmp_path / "typed").write_text("next\nnext\np step\ncontinue\n")
    with open(tmp_path / "typed") as typed:
        job = on_newer_python("--devices", 2, "train.py", stdin=typed).ends_with(124)
    assert "(Pdb) 0\n" in job.out and "only rank 1 ran:  train.py:6 " in job.err


@pytest.mark.torch
@pytest.mark.full
def test_it_works_beside_debugpy(on_newer_python, script, tmp_path):
    script(SKIPS)
    with Ide(tmp_path / "train.py", line=3) as ide:
        debugged = [sys.executable, *ide.debugpy_options, "-m", "safelaunch"]
        job = on_newer_python("--devices", 2, "train.py", program=debugged).ends_with(124)
    assert len(ide.stopped_pids) == 2 and "only rank 1 ran:  train.py:5 " in job.err


@pytest.mark.torch
def test_another_tool_may_take_our_id(on_newer_python, script):
    takes_it = "import sys\nsys.monitoring.use_tool_id(4, 'theirs')\nfor step"
    script(SKIPS.replace("for step", takes_it))
    job = on_newer_python("--devices", 2, "--run-dir", "run", "train.py").ends_with(124)
    assert job.report["only_some_ran"] == []


@pytest.mark.torch
@pytest.mark.cluster
def test_lines_are_compared_across_nodes(sbatch, script):
    newer_python.require()
    job = sbatch("-N2", f"safelaunch --python {newer_python.PYTHON} {script(SKIPS)}")
    assert "only rank 1 ran:  train.py:5 " in job.ends_with(124).out

"""The report, from data."""

import json
from pathlib import Path

import pytest
from support.harness import ROOT
from support.histories import account, crowd, ending, evidence, gone, idle, inside, rank
from support.stuck_jobs import CONTRADICTIONS, CYCLES, STALLS

from safelaunch.explain import failures, stalls
from safelaunch.model import SPINNING, Awaited, Helper, Inspection, Verdict, Wait
from safelaunch.report import files, text
from safelaunch.report.advice import AdviceLine
from safelaunch.report.causes import sections


def screen(verdict, seen):
    return text.screen(account(verdict, seen), "Ended.")


@pytest.mark.parametrize("name", [*CONTRADICTIONS, *CYCLES, *STALLS])
def test_every_verdict_has_a_fix_a_page_and_fits_a_screen(name):
    ranks = {**CONTRADICTIONS, **CYCLES, **STALLS}[name][0]
    verdict = ending(ranks, stall=60)[1]
    shown = screen(verdict, evidence(ranks, now=9))
    assert f"[{verdict.cause}]" in shown.splitlines()[0] and "\n  fix:    " in shown
    assert verdict.cause in sections() and shown.count("\n") <= 24


def test_3000_ranks_fit_a_screen():
    seen = crowd(3000, strays=2)
    shown = screen(ending(seen.ranks)[1], seen)
    assert "ranks 2998-2999 wait in barrier, ranks 0-2997 in all_reduce" in shown
    assert "(n0, n1, n2 and 185 more)" in shown and shown.count("\n") <= 24
    scattered = evidence([idle(n, line=n) for n in range(3000)])
    shown = screen(stalls.explain(scattered), scattered)
    assert "and 2995 other ranks" in shown and shown.count("\n") <= 24


def test_no_line_ends_between_rank_and_its_number():
    ranks = CONTRADICTIONS["a barrier in finally"][0]
    told = account(ending(ranks)[1], evidence(ranks))
    for padding in range(75, 95):
        shown = text.screen(
            told._replace(advice=[AdviceLine("likely", "x" * padding + " on rank 12 alone")])
        )
        assert " rank 12" in shown


def test_a_thread_that_waits_in_a_collective_is_shown_once():
    callers = (Helper("pool", inside("all_reduce", 21), communicates=True),) * 2
    waiter = idle(0, wait=Wait(Awaited.RESULT), inspection=Inspection(helpers=callers))
    shown = "\n".join(text.ranks(evidence([waiter]), Verdict()))
    assert shown.count("thread") == shown.count("thread pool waits in all_reduce") == 1
    assert "waits for a task's result" in shown


def test_an_idle_rank_is_not_called_busy():
    seen = evidence([rank(0, SPINNING), idle(1)])
    assert "rank 0 is busy, but no rank reaches" in screen(stalls.no_progress(seen), seen)
    seen = evidence([rank(0, SPINNING), rank(1, SPINNING)])
    assert "ranks 0-1 are busy, but no rank reaches" in screen(stalls.no_progress(seen), seen)


def keys(value, path=""):
    if isinstance(value, dict):
        return {path}.union(*(keys(item, f"{path}.{key}") for key, item in value.items()))
    return (
        {path}.union(*(keys(item, path) for item in value)) if isinstance(value, list) else {path}
    )


def test_report_json_keeps_every_key_of_schema_1():
    released = json.loads((Path(__file__).parents[1] / "formats/report-1.json").read_text())
    ranks = CONTRADICTIONS["a barrier in finally"][0]
    written = json.loads(
        files.as_json(account(ending(ranks)[1], evidence(ranks)), released["variables"])
    )
    assert written["schema"] == released["schema"] == 1
    assert keys(released) <= keys(written)


def test_explain_is_the_docs_page(launch):
    page = (ROOT / "docs/causes.md").read_text()
    assert len(sections()) == 19
    for cause in sections():
        assert launch("explain", cause).ends_with(0).out.partition("\n")[2] in page + "\n"
    assert all(cause in launch("explain").ends_with(0).out for cause in ("unknown", "node-lost"))
    assert "did you mean rank-left?" in launch("explain", "rank-lft").ends_with(125).err
    assert "did you mean" not in launch("explain", "zebra").ends_with(125).err
    assert "collective-mismatch" in launch("explain", "deadlock").ends_with(0).out


def test_an_errors_colours_are_dropped_and_several_ranks_take_the_plural():
    seen = evidence([gone(0, 1, error="ValueError: \x1b[1mbad\x1b[0m"), gone(1, -9), gone(2, -9)])
    shown = screen(failures.explain(seen), seen)
    assert "raised ValueError: bad\n" in shown and "were killed by SIGKILL" in shown


def test_a_requeued_job_whose_run_folder_is_broken_still_gets_a_report(tmp_path):
    seen = evidence([gone(0, 1)])
    environ = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "SLURM_RESTART_COUNT": "1"}
    run = str(tmp_path / "run")

    def write(started):
        about = {"job_id": "7", "started": started}
        report = account(failures.explain(seen), seen)._replace(about=about)
        return files.write(run, report, environ, root=run)

    assert write("yesterday") == run
    Path(run, "before-requeue-1").write_text("a file, where a folder is needed")
    assert json.loads(Path(write("today"), "report.json").read_text())["started"] == "today"
    assert json.loads(Path(run, "report.json").read_text())["started"] == "yesterday"

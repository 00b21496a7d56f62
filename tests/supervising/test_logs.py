"""What the ranks print: on the screen, and under --log-ranks and --show-ranks."""

import json
import re
import subprocess

import pytest
from support.harness import only_in_full, wait_for
from support.programs import UNTIL_STOPPED

OPTIONS = ("--log-ranks", "--run-dir", "run")


def test_lines_are_prefixed_and_each_rank_has_a_file(launch, script, tmp_path):
    script("""
        import os, sys
        for number in range(2000):
            print(os.environ["RANK"], number)
        sys.stdout.flush()
        print("done", file=sys.stderr)
    """)
    job = launch("--devices", 2, *OPTIONS, "train.py").ends_with(0)
    assert sorted(job.out.splitlines()) == sorted(
        f"[rank {r}] {r} {n}" for r in (0, 1) for n in range(2000)
    )
    assert "[rank 1] done\n" in job.err
    kept = (tmp_path / "run" / "rank1.log").read_text().replace("done\n", "")
    assert kept == "".join(f"1 {number}\n" for number in range(2000))


def test_huge_lines_and_other_bytes_pass_through(launch, script, tmp_path):
    script("import sys\nsys.stdout.buffer.write(b'\\xff\\xfe\\0' * 2_000_000 + b'\\r\\nlast')")
    job = launch(*OPTIONS, "train.py").ends_with(0)
    data = b"\xff\xfe\0" * 2_000_000
    assert job.out_bytes == b"[rank 0] " + data + b"\r\n[rank 0] last"
    assert (tmp_path / "run" / "rank0.log").read_bytes() == data + b"\r\nlast"


def test_a_progress_bar_shows_before_its_line_ends(launch, script, tmp_path):
    script("""
        import os, time
        os.write(1, b"10%\\r20%")
        while not os.path.exists("stop"):
            time.sleep(0.05)
        os.write(1, b"\\r100%\\n")
    """)
    job = launch(*OPTIONS, "train.py").prints("20%")
    (tmp_path / "stop").touch()
    assert job.ends_with(0).out_bytes == b"[rank 0] 10%\r[rank 0] 20%\r[rank 0] 100%\n"


@pytest.mark.slow
def test_a_reader_that_never_reads_does_not_stop_supervision(launch, script):
    script("import time\nprint('x\\n' * 500_000, flush=True)\ntime.sleep(9999)")
    job = launch("--stall-timeout", 2, *OPTIONS, "train.py", stdout=subprocess.PIPE).ends_with(124)
    assert job.report["where"]["line"] == 3


def test_a_slow_reader_gets_everything(launch, script, tmp_path):
    job = launch(*OPTIONS, script("print('x\\n' * 500_000, end='')"), stdout=subprocess.PIPE)
    report = tmp_path / "run" / "report.json"
    wait_for(report.exists)
    assert json.loads(report.read_text())["outcome"] == "succeeded"
    assert job.process.stdout.read() == b"[rank 0] x\n" * 500_000
    job.ends_with(0)


def test_a_reader_that_leaves_ends_the_script_as_under_python(launch, script):
    script("while True: print('x', flush=True)")
    before = ["bash", "-o", "pipefail", "-c", '"$@" | head -n 1', "bash"]
    plain = launch("train.py", program=["python"], before=before)
    job = launch(*OPTIONS, "train.py", before=before).ends_with(plain.wait())
    assert job.out == "[rank 0] x\n" and "BrokenPipeError" in job.err


@pytest.mark.parametrize("options", [(), OPTIONS, ("--no-probe",)])
def test_a_line_appears_at_once(launch, script, options):
    script("import time\nprint('step', 1)\ntime.sleep(9999)")
    assert launch("--devices", 2, *options, "train.py").prints("step", 2).is_running


@pytest.mark.parametrize("options", [(), OPTIONS])
def test_the_lines_of_eight_ranks_stay_whole(launch, script, options):
    script("import os\nfor n in range(999): print('<', os.environ['RANK'] * n * 20, '>')")
    lines = launch("--devices", 8, *options, "train.py").ends_with(0).out.splitlines()
    assert len(lines) == 8 * 999
    assert all(re.fullmatch(r"(\[rank .\] )?< (0*|1*|2*|3*|4*|5*|6*|7*) >", each) for each in lines)


def test_the_bars_of_several_ranks_do_not_scroll(launch, script):
    script("import os, time\nfor n in range(9): os.write(1, b'\\r%d%%' % n), time.sleep(0.15)")
    shown = launch("--devices", 3, *OPTIONS, "train.py").ends_with(0).out_bytes
    assert b"\n" not in shown and all(b"[rank %d] 8%%" % rank in shown for rank in range(3))


BY_RANK = """
    import os, subprocess, sys
    def main(rank):
        print("out", rank)
        print("err", rank, file=sys.stderr)
        assert subprocess.check_output([sys.executable, "-c", "print(1)"]) == b"1\\n"
    if __name__ == "__main__" and "RANK" in os.environ:
        main(os.environ["RANK"])
    elif __name__ == "__main__":
        import torch
        torch.multiprocessing.spawn(main, nprocs=3)
"""
WAYS = [
    "--devices 3",
    pytest.param("--devices 3 --via torchrun", marks=pytest.mark.torch),
    only_in_full("", id="mp.spawn"),
    only_in_full("torchrun --standalone --nproc-per-node 3"),
]


@pytest.mark.parametrize("way", WAYS)
def test_one_layout_however_the_ranks_were_started(launch, script, tmp_path, way):
    job = launch(*OPTIONS, *way.split(), script(BY_RANK)).ends_with(0)
    assert sorted(job.out.splitlines()) == [f"[rank {n}] out {n}" for n in range(3)]
    for rank in range(3):
        assert f"[rank {rank}] err {rank}\n" in job.err
        assert f"out {rank}\n" in (tmp_path / f"run/rank{rank}.log").read_text()


@pytest.mark.parametrize("way", WAYS)
def test_only_the_shown_ranks_reach_the_screen(launch, script, tmp_path, way):
    job = launch("--show-ranks", "0,2-7", *way.split(), script(BY_RANK)).ends_with(0)
    assert sorted(job.out.splitlines()) == ["out 0", "out 2"] and "err 1" not in job.err
    (log,) = tmp_path.glob("safelaunch-runs/*/rank*.log")
    assert sorted(log.read_text().splitlines()) == ["err 1", "out 1"]
    assert f"{log.parent.relative_to(tmp_path)}/rankN.log" in job.err
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    assert b"safelaunch-runs" not in subprocess.check_output(["git", "status", "-s"], cwd=tmp_path)


@pytest.mark.parametrize(
    ("ending", "shown"),
    [("1 / 0", "ZeroDivisionError"), ("os.write(2, b'no GPU\\n'), os._exit(1)", "no GPU")],
)
def test_a_hidden_ranks_error_reaches_the_last_screen(launch, script, ending, shown):
    script(f"import os\nif os.environ['RANK'] == '1': {ending}")
    assert shown in launch("--devices", 2, "--show-ranks", 0, "train.py").ends_with(1).err


@pytest.mark.parametrize("text", ["2", "1-0", "a", "0,,1"])
def test_bad_ranks_to_show_are_refused(launch, text):
    assert (
        "--show-ranks" in launch("--devices", 2, "--show-ranks", text, "-c", "").ends_with(125).err
    )


def test_what_a_job_leaves_running_can_still_print(launch, script, tmp_path):
    script("import os\nos.system('(until [ -e go ]; do sleep 0.2; done; echo late) &')")
    launch(*OPTIONS, "--grace", 1, "train.py").ends_with(0)
    (tmp_path / "go").touch()
    wait_for(lambda: (tmp_path / "run/rank0.log").read_text() == "late\n")


@pytest.mark.cluster
@pytest.mark.torch
def test_two_hosts_have_global_ranks_and_each_gets_the_headline(lab, launch, script, tmp_path):
    script("import os, time\nprint('up')\n1 / 0 if os.environ['RANK'] == '1' else time.sleep(9999)")
    words = ["--nodes", 2, "--master-addr", "n1", *OPTIONS, "train.py"]
    jobs = [launch("--node-rank", n, *words, before=lab.on(f"n{n + 1}")) for n in (0, 1)]
    for rank, job in enumerate(jobs):
        assert job.ends_with(1).out == f"[rank {rank}] up\n" and "ChildFailed" not in job.err
        assert "failed [rank-crashed]: rank 1 raised ZeroDivisionError" in job.err
        assert (tmp_path / f"run/rank{rank}.log").read_text().startswith("up\n")


@pytest.mark.cluster
@pytest.mark.torch
def test_at_the_time_limit_a_working_job_has_its_output_and_one_line(lab, sbatch, script):
    script(UNTIL_STOPPED.replace("    time.sleep(0.05)", "    time.sleep(0.05), print('step')"))
    job = sbatch("-N2", "exec safelaunch train.py").prints("step\n", 150)
    lab.run("scontrol", "update", f"job={job.id}", "EndTime=now+1")
    job.wait()
    said = re.findall(r"safelaunch: (.*)", job.out)
    assert re.fullmatch(
        r"the time limit .*rank 0 was at train.py:\d+ .*pace: [0-9.]+ .*", said[1]
    ), job
    assert len(said) == 2

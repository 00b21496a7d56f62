"""--log-ranks."""

import json
import subprocess

import pytest
from harness import wait_for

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

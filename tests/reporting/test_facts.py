"""Facts that a report shows on every version of Python, and the faults of explaining itself."""

import os
import time

import pytest
from support.histories import account, evidence, gone, joining, waits

from safelaunch.explain import failures, stalls
from safelaunch.model import Inspection, Value
from safelaunch.report import text

QUICK_NOTE = "--stall-timeout", 4


def screen_of(ranks, explain=stalls.explain):
    seen = evidence(ranks)
    return text.screen(account(explain(seen), seen))


def test_ranks_at_one_line_are_folded_only_where_their_values_agree():
    def at_step(number, operation, step):
        return waits(number, operation, world=4, inspection=Inspection((Value("step", step),)))

    ranks = [at_step(0, "barrier", "9"), *map(at_step, (1, 2, 3), ["all_reduce"] * 3, "787")]
    screen = screen_of(ranks)
    assert "\n      step=9\n" in screen
    assert "\n      ranks 1, 3: step=7\n      rank 2: step=8\n" in screen


def test_the_headline_gives_each_ranks_own_address():
    screen = screen_of([joining(n, endpoint=f"n1:{7000 + n}") for n in range(3)])
    assert "rank 0 uses n1:7000, rank 1 uses n1:7001, rank 2 uses n1:7002" in screen


def test_the_headline_quotes_an_error_only_for_the_ranks_that_raised_it():
    first = gone(0, 1, error="ValueError: bad sample 7")
    second = first._replace(number=1).with_condition(
        error=first.error._replace(text="bad sample 9")
    )
    headline = screen_of([first, second], failures.explain).partition("\n")[0]
    assert headline.endswith("rank 0 raised ValueError: bad sample 7; rank 1 failed too")


def test_the_chain_of_the_users_frames_names_files_by_their_folder(launch, script):
    script("def reduce():\n    raise KeyError", "utils/distributed.py")
    script("""
        from utils.distributed import reduce
        def validate():
            reduce()
        def main():
            validate()
        main()
    """)
    job = launch("--devices", 2, "train.py").ends_with(1)
    assert (
        "train.py:5 main > train.py:3 validate >\n    utils/distributed.py:2 in reduce" in job.err
    )


@pytest.mark.parametrize(
    "reads",
    [
        "pickle.load(open(path, 'rb'))",
        pytest.param(
            "list(torch.utils.data.DataLoader(Files(), num_workers=1))", marks=pytest.mark.torch
        ),
    ],
)
def test_a_failed_read_names_its_file(launch, script, tmp_path, reads):
    (tmp_path / "shard.pkl").write_bytes(b"\x80")
    script(f"""
        import pickle{", torch" if "torch" in reads else ""}
        class Files:
            __len__ = lambda self: 1
            def __getitem__(self, index):
                path = "shard.pkl"
                return pickle.load(open(path, "rb"))
        path, token_file = "shard.pkl", None
        {reads}
    """)
    assert f"{tmp_path}/shard.pkl (1 bytes)" in " ".join(
        launch("train.py").ends_with(1).err.split()
    )


@pytest.mark.torch
def test_a_rendezvous_file_that_is_older_than_the_job_is_named(launch, script, tmp_path):
    store = tmp_path / "store"
    leaves_it = f"import os, torch; (s := torch.distributed.FileStore('{store}')).set('a', 'b')"
    launch("-c", f"{leaves_it}; os._exit(0)").ends_with(0)
    os.utime(store, (time.time() - 600,) * 2)
    joins = f"""
        import os, time, torch.distributed as dist
        if os.environ["RANK"] == "1":
            time.sleep(9999)
        dist.init_process_group("gloo", "file://{store}", rank=0, world_size=2)
    """
    job = launch("--devices", 2, "--stall-timeout", 3, script(joins))
    assert job.wait() and "is older than this job" in " ".join(job.err.split()), job


@pytest.mark.slow
def test_a_loop_that_sleeps_in_its_handler_shows_the_exception(launch, script):
    script("""
        import time
        while True:
            try:
                open("missing.npy")
            except OSError:
                time.sleep(0.01)
    """)
    job = launch(*QUICK_NOTE, "train.py").prints("FileNotFoundError: [Errno 2]")
    job.prints("raised at train.py:4 ")


@pytest.mark.torch
def test_the_note_shows_the_worker_that_is_awaited_and_not_the_busy_one(launch, script):
    script("""
        import time, torch
        class Samples(torch.utils.data.Dataset):
            def __len__(self):
                return 9
            def __getitem__(self, index):
                while index == 2:
                    sum(range(9999))
                time.sleep(9999 * (index == 1))
                return index
        list(torch.utils.data.DataLoader(Samples(), num_workers=2))
    """)
    job = launch(*QUICK_NOTE, "train.py").prints("The job is left running")
    assert "its worker: train.py:8 " in job.err and job.is_running


@pytest.mark.slow
def test_the_note_shows_the_busy_thread_that_python_waits_for_at_exit(launch, script):
    script("""
        import threading
        def spin():
            while True: sum(range(9999))
        threading.Thread(target=spin, name="uploader").start()
    """)
    job = launch(*QUICK_NOTE, "train.py").prints("The job is left running")
    assert "its thread uploader is at\n      train.py:3 in spin" in job.err and job.is_running


@pytest.mark.slow
def test_source_that_cannot_be_unparsed_does_not_stop_supervision(launch, script):
    script("import time\nfor _ in [0]:\n    print(f\"{'\u00a0' * 2}\"), time.sleep(999)")
    assert "train.py:3 " in launch("--stall-timeout", 2, "train.py").ends_with(124).err


@pytest.mark.slow
def test_a_restart_quotes_the_script_as_it_is_now(launch, script):
    script("import time\nconfig = {}\nrate = config['lr']", "new.py")
    script("import os\nos.replace('new.py', 'train.py')\nraise OSError('first attempt')")
    job = launch("--devices", 1, "--restarts", 1, "--run-dir", "run", "train.py").ends_with(1)
    assert "rate = config['lr']" in (job.cwd / "run/report.txt").read_text()


@pytest.mark.slow
def test_values_are_shown_in_a_function_that_calls_model_eval(launch, script):
    script("""
        import time, types
        def validate(model):
            model.eval()
            for batch_index in range(9):
                time.sleep(9999 * (batch_index == 3))
        validate(types.SimpleNamespace(eval=int))
    """)
    assert "batch_index=3" in launch("--stall-timeout", 2, "train.py").ends_with(124).err

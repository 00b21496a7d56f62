"""On a shared machine, as an ordinary user: others' files and connections, and low limits."""

import contextlib
import json
import os
import socket
import textwrap

import pytest
from support.harness import wait_for

pytestmark = pytest.mark.cluster
STRANGER = 4242
WORKS = "import os\nprint('up')\nwhile not os.path.exists('stop'): sum(range(9999))"


def put(user, name, text, owner=None):
    (path := user.home / name).write_text(textwrap.dedent(text))
    os.chown(path, user.uid if owner is None else owner, -1)
    return name


@pytest.mark.parametrize("name", ["safelaunch.toml", "pyproject.toml"])
def test_a_settings_file_is_obeyed_only_if_its_owner_is_trusted(as_a_user, name):
    def code(owner, scripts_owner=None):
        put(as_a_user, name, "[tool.safelaunch]\nnotify = 'touch told'", owner)
        job = as_a_user(put(as_a_user, "train.py", "exit(3)", scripts_owner))
        assert (job.wait() == 125) == (f"{name} belongs to user {STRANGER}" in job.err)
        return job.wait()

    assert code(STRANGER) == 125 and not (as_a_user.home / "told").exists()
    assert [code(as_a_user.uid), code(0), code(STRANGER, scripts_owner=STRANGER)] == [3, 3, 3]


def test_a_strangers_link_to_a_trusted_file_is_refused(as_a_user):
    (link := as_a_user.home / "safelaunch.toml").symlink_to(put(as_a_user, "old.toml", ""))
    os.lchown(link, STRANGER, -1)
    assert "belongs to" in as_a_user("-c", "pass").ends_with(125).err


def test_doctor_says_whose_python_it_runs(as_a_user):
    put(as_a_user, "python", "#!/bin/sh\n", STRANGER)
    (as_a_user.home / "python").chmod(0o755)
    put(as_a_user, "safelaunch.toml", "python = './python'")
    shown = as_a_user("doctor").ends_with(1).out
    assert f"./python, which belongs to user {STRANGER} (from safelaunch.toml: python)" in shown


@pytest.mark.parametrize("plant", [os.symlink, os.link])
def test_a_log_is_not_written_through_a_planted_link(as_a_user, plant):
    precious = as_a_user.home / put(as_a_user, "precious", "mine")
    plant(precious, as_a_user.home / "rank0.log")
    job = as_a_user("--log-ranks", "--run-dir", ".", "-c", "print('out')").ends_with(0)
    assert precious.read_text() == "mine" and "out" in job.out


def test_idle_connections_take_a_small_share_and_are_turned_away(as_a_user):
    env = {"PMIX_NAMESPACE": "a", "OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}
    places = [{f"OMPI_COMM_WORLD_{n}RANK": at for n in ("", "LOCAL_")} for at in (0, 1)]
    name = put(as_a_user, "train.py", WORKS)
    jobs = [as_a_user(name, env={**env, **place}, limit="--nofile=128") for place in places]
    assert all(job.prints("up") for job in jobs)
    (path,) = as_a_user.home.glob("cache/safelaunch/link-*")
    address = "localhost", json.loads(path.read_text())[1][0]
    with contextlib.ExitStack() as stack:
        lines = [stack.enter_context(socket.create_connection(address)) for _ in range(300)]
        assert len(lines[-1].recv(99)) == 33
        assert len(os.listdir(f"/proc/{jobs[0].supervisor}/fd")) < 50
        assert lines[-1].recv(99) == b""
    (as_a_user.home / "stop").touch()
    assert [job.wait() for job in jobs] == [0, 0]


def test_more_workers_than_descriptors_only_go_unwatched(as_a_user):
    text = """
        import multiprocessing, os, sys, time
        sys.modules["torch"] = type(sys)("torch")  # Only then does a worker get a probe.
        with multiprocessing.get_context("fork").Pool(32):
            print("up")
            while not os.path.exists("fail"): sum(range(9999)), time.sleep(0.001)
            raise KeyError("late") if os.environ["RANK"] == "5" else time.sleep(9999)
    """
    words = "--devices", 8, "--run-dir", "run", put(as_a_user, "train.py", text)
    job = as_a_user(*words, limit="--nofile=256").prints("up", 8)
    wait_for(lambda: len(os.listdir(f"/proc/{job.supervisor}/fd")) > 200)
    (as_a_user.home / "fail").touch()
    assert job.ends_with(1).report["summary"] == "rank 5 raised KeyError: 'late'"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_get_no_thread_where_threads_are_scarce(as_a_user, method):
    text = f"""
        import multiprocessing, os
        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(30) as pool:
                print(set(map(len, pool.map(os.listdir, ["/proc/self/task"] * 99))))
    """
    assert (
        as_a_user(put(as_a_user, "train.py", text), limit="--nproc=50").ends_with(0).out == "{1}\n"
    )


def test_a_report_that_its_folder_will_not_take_is_kept_elsewhere(as_a_user):
    (as_a_user.home / "run").mkdir()
    name = put(as_a_user, "train.py", "import time\ntime.sleep(9999)")
    job = as_a_user("--stall-timeout", 1, "--run-dir", "run", name).ends_with(124)
    (kept,) = as_a_user.home.glob("cache/safelaunch/*report*/report.txt")
    assert "could not be written to run: Permission denied" in job.err
    assert f"Full stacks: {kept}" in job.err and 'train.py", line 2' in kept.read_text()
    assert str(kept.parent) in as_a_user("status", "--all").ends_with(0).out


def test_too_few_descriptors_for_the_ranks_is_said_plainly(as_a_user):
    job = as_a_user("--devices", 16, "--log-ranks", "-c", "pass", limit="--nofile=32").ends_with(
        125
    )
    assert "ulimit -n" in job.err and "internal error" not in job.err

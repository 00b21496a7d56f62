"""The link admits only the job's own supervisors."""

import contextlib
import json
import os
import signal
import socket
import threading

import pytest
from support.harness import wait_for

from safelaunch.base import procfs
from safelaunch.link import messages
from safelaunch.link.invitation import Invitation
from safelaunch.link.uplink import connect_to_leader
from safelaunch.run import status

WAITS = (
    "import os, time\nos.write(1, b'up\\n')\n"
    "while not os.path.exists('stop'): sum(range(9999)), time.sleep(0.002)"
)


@pytest.fixture
def copies(launch, script):
    """As Open MPI would start them, one rank on each of two nodes."""

    def start(job, text, *options, devices=("--devices", 2), nodes=2, **env):
        name = script(text, f"{job}.py")
        env.update(
            PMIX_NAMESPACE=job,
            OMPI_COMM_WORLD_SIZE=nodes,
            OMPI_COMM_WORLD_LOCAL_SIZE=1,
            OMPI_COMM_WORLD_LOCAL_RANK=0,
        )
        return [
            launch(*devices, *options, name, env={**env, "OMPI_COMM_WORLD_RANK": n})
            for n in range(nodes)
        ]

    return start


@pytest.mark.torch
def test_copies_whose_groups_do_not_span_them_share_no_fate(copies, tmp_path):
    text = """
        import os, time, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        open(f"joined{os.environ['RANK']}", "w")
        while not os.path.exists("joined1" if os.environ["RANK"] == "0" else "stop"):
            time.sleep(0.1)
        time.sleep(3)
        raise SystemExit(4 if os.environ["RANK"] == "0" else 0)
    """
    first, second = copies("a", text, devices=())
    first.ends_with(4)
    (tmp_path / "stop").touch()
    second.ends_with(0)


@pytest.mark.torch
def test_a_job_with_a_lost_rank_has_not_succeeded(copies, tmp_path):
    text = """
        import os, time, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        while dist.get_rank() > 1 or not os.path.exists("stop"):
            print("up", flush=True), time.sleep(0.5)
    """
    leader, follower = copies("a", text, "--run-dir", "run")
    follower.prints("up", 12)
    os.kill(follower.supervisor, signal.SIGKILL)
    (tmp_path / "stop").touch()
    report = leader.ends_with(1).report
    assert (report["outcome"], report["cause"], report["culprits"]) == (
        "failed",
        "node-lost",
        [2, 3],
    )


@pytest.mark.parametrize(("fate", "cause"), [("is killed", "node-lost"), ("fails", "rank-crashed")])
def test_the_report_of_independent_copies_covers_them_all(copies, tmp_path, fate, cause):
    text = WAITS.replace("while", "if os.environ['RANK'] == '0': exit(print('done'))\nwhile")
    first, second = copies("a", text + "\nexit(5)", "--run-dir", "run", devices=())
    first.prints("done")
    wait_for(
        lambda: '"working"' in json.dumps(status._running_on_this_host(str(second.pid), ())[0])
    )
    os.kill(second.supervisor, signal.SIGKILL) if fate == "is killed" else (
        tmp_path / "stop"
    ).touch()
    report = first.ends_with(0).report
    assert (report["outcome"], report["cause"], report["culprits"]) == ("failed", cause, [1])


@pytest.mark.torch
def test_the_token_does_not_stay_in_torchs_store(copies, tmp_path):
    text = """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        print([key.rpartition("/")[2] for key in store.list_keys() if "safelaunch" in key])
        dist.barrier()
    """
    assert [job.ends_with(0).out for job in copies("a", text, devices=())] == [
        "['link readers']\n"
    ] * 2


def test_strangers_learn_nothing_end_nothing_and_hold_up_nothing(copies, launch, tmp_path):
    jobs = [job.prints("up\n", 2) for job in copies("a", WAITS, "--run-dir", "run")]
    (path,) = tmp_path.glob("cache/safelaunch/link-*")
    assert path.stat().st_mode & 0o777 == 0o600
    invitation = Invitation(*json.loads(path.read_text()))
    address = "localhost", invitation.ports[0]
    with contextlib.ExitStack() as stack:
        for _ in range(50):  # slow ones, which never finish a line
            stack.enter_context(socket.create_connection(address)).sendall(b"x")
        for data in (messages.encode(messages.End(9, 0)), os.urandom(999) + b"\n", b"x" * 10**7):
            with socket.create_connection(address) as line:
                assert len(line.recv(999)) == 33
                with contextlib.suppress(ConnectionError):
                    line.sendall(data)
                    assert line.recv(999) == b""
        for wrong in ({"token": "guess"}, {"job": "another with the same token"}):
            assert connect_to_leader(invitation._replace(**wrong), *address) is None
        connect_to_leader(invitation, *address).close()
        wait_for(
            lambda: (
                len(
                    json.loads(launch("status", "--json", jobs[1].pid).ends_with(0).out).get(
                        "ranks", ()
                    )
                )
                == 4
            )
        )
        (tmp_path / "stop").touch()
        assert [job.wait() for job in jobs] == [0, 0]
    assert invitation.token not in jobs[0].err + str(jobs[0].report) and not path.exists()


def test_a_member_does_not_follow_a_leader_without_the_token():
    def impostor(listener):
        with listener.accept()[0] as line:
            line.sendall(b"0" * 32 + b"\n")
            line.sendall(line.recv(999).partition(b" ")[2])  # the member's own proof, played back

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=impostor, args=(listener,)).start()
        assert connect_to_leader(Invitation((), (), "token"), *listener.getsockname()) is None


def test_a_second_job_on_the_same_hosts_is_left_alone(copies, tmp_path):
    working = copies("a", WAITS, SAFELAUNCH_TOKEN="same")
    stalled = copies(
        "b", "import time\ntime.sleep(9999)", "--stall-timeout", 2, SAFELAUNCH_TOKEN="same"
    )
    assert [job.wait() for job in stalled] == [124, 124]
    assert [job.err.count("[rank-blocked]: ranks 0-3") for job in stalled] == [1, 0]
    (tmp_path / "stop").touch()
    assert [job.wait() for job in working] == [0, 0]


def test_a_signal_to_one_supervisor_stops_the_job(copies):
    jobs = [job.prints("up\n", 2) for job in copies("a", WAITS)]
    jobs[1].send(15)
    assert [job.wait() for job in jobs] == [143, 143]
    assert "failed" not in jobs[0].err + jobs[1].err


@pytest.mark.slow
def test_one_status_after_another_does_not_freeze_the_states_of_other_nodes(copies, tmp_path):
    """A frozen state would hide a hang, or have a rank that is back at work ended."""
    text = """
        import os, time
        print("up", flush=True)
        while not os.path.exists("go"): time.sleep(0.2)
        while True: open("train.log", "w").write("step"), time.sleep(0.1)
    """
    leader, _ = (job.prints("up") for job in copies("a", text))

    def their_ranks_are(state):
        # On a busy machine, starting the command each time would leave gaps for samples.
        ranks = status._running_on_this_host(str(leader.pid), ())[0].get("ranks", [])
        return [rank["state"] for rank in ranks][2:] == [state] * 2

    wait_for(lambda: their_ranks_are("idle"))
    (tmp_path / "go").touch()
    wait_for(lambda: their_ranks_are("working"))


@pytest.mark.slow
def test_one_slow_supervisor_does_not_discard_the_answers_of_the_others(copies):
    leader, _, slow = (job.prints("up") for job in copies("a", WAITS, nodes=3))

    def ranks_with_a_line():
        reply = status._running_on_this_host(str(leader.pid), ())[0]
        return [rank["rank"] for rank in reply.get("ranks", []) if rank["where"]]

    wait_for(lambda: len(ranks_with_a_line()) == 6)
    (supervisor,) = procfs.children(slow.pid)
    os.kill(supervisor, signal.SIGSTOP)
    resumes = threading.Timer(1.5, os.kill, (supervisor, signal.SIGCONT))
    resumes.start()
    try:
        assert ranks_with_a_line()[:4] == [0, 1, 2, 3]
    finally:
        resumes.join()

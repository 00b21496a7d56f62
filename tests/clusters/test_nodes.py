"""One verdict across nodes, and what becomes of a job when a node or its link goes."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from support.harness import ROOT, only_in_full, wait_for
from support.programs import LAST_RANK_STRAYS, UNTIL_STOPPED

pytestmark = [pytest.mark.cluster, pytest.mark.torch]


def report(tmp_path):
    return json.loads((tmp_path / "run/report.json").read_text())


def nothing_runs_on(lab, *hosts):
    names = ("python", "supervisor", "safelaunch")
    return wait_for(
        lambda: not [pid for host in hosts for name in names for pid in lab.pids(host, name)]
    )


# Each node's monotonic clock is days from the others'.
SKEWED = "srun sh -c 'exec unshare --time --monotonic $((SLURM_NODEID * 400000)) --fork \"$@\"' sh"


@pytest.mark.parametrize(
    "srun", ["", only_in_full("srun"), SKEWED], ids=["ours", "the user's", "clocks that differ"]
)
def test_a_deadlock_gives_one_report_with_hosts(sbatch, script, tmp_path, srun):
    job = sbatch("-N3", f"{srun} safelaunch --run-dir run {script(LAST_RANK_STRAYS)}").ends_with(
        124
    )
    assert job.out.count("[collective-mismatch]") == 1
    assert "rank 2 (n3)" in job.out and "ranks 0-1 (n1, n2)" in job.out
    assert (report(tmp_path)["culprits"], report(tmp_path)["where"]["line"]) == ([2], 4)


def test_a_cut_link_is_node_lost_and_the_cut_node_ends_its_own(lab, sbatch, script, tmp_path):
    line = f"safelaunch --stall-timeout 8 --run-dir run {script(UNTIL_STOPPED)}"
    job = sbatch("-N2", line).prints("training", 2)
    lab.set_link("n2", "down")
    job.prints("[node-lost]: n2 (rank 1) stopped answering")
    assert (report(tmp_path)["culprits"], report(tmp_path)["exit_code"]) == ([1], 124)
    nothing_runs_on(lab, "n1", "n2")


@pytest.mark.parametrize(("srun", "code"), [("", 3), only_in_full("", 0), only_in_full("srun", 0)])
def test_a_rank_that_ends_while_the_network_is_down_is_heard_of(
    lab, sbatch, script, tmp_path, srun, code
):
    script(f"""
        import os, time
        print("up")
        while not os.path.exists("stop"): sum(range(9999)), time.sleep(0.005)
        while {code} and os.environ["RANK"] == "0": sum(range(9999)), time.sleep(0.005)
        exit({code})
    """)
    job = sbatch("-N2", f"{srun} safelaunch --run-dir run train.py").prints("up\n", 2)
    lab.set_link("n2", "down")
    (tmp_path / "stop").touch()
    links = ["ss", "-Htnp", "state", "established"]
    wait_for(lambda: "supervisor" not in lab.run(*links, host="n2"), every=1)
    lab.set_link("n2", "up")
    assert job.ends_with(code) and report(tmp_path)["culprits"] == ([1] if code else [])


def test_a_killed_supervisor_is_node_lost(lab, sbatch, script, tmp_path):
    job = sbatch("-N2", f"safelaunch --run-dir run {script(UNTIL_STOPPED)}").prints("training", 2)
    os.kill(*lab.pids("n2", "supervisor"), signal.SIGKILL)
    assert job.wait() != 0
    assert (report(tmp_path)["cause"], report(tmp_path)["culprits"]) == ("node-lost", [1])


@pytest.mark.parametrize("victim", ["safelaunch", "supervisor"])
def test_losing_the_leader_leaves_nothing_running(lab, launch, script, victim):
    salloc = [*lab.on("login"), "salloc", "-N2", "sh", "-c", '"$@"; sleep 9999', "sh"]
    launch(script(UNTIL_STOPPED), before=salloc).prints("training", 2)
    os.kill(*lab.pids("login", victim), signal.SIGKILL)
    nothing_runs_on(lab, "login", "n1", "n2")


@pytest.mark.full
def test_a_link_that_drops_reconnects_and_ends_nothing(lab, launch, script, tmp_path):
    salloc = [*lab.on("login"), "salloc", "-N2"]
    job = launch("--stall-timeout", 3, script(UNTIL_STOPPED), before=salloc).prints("training", 2)
    (supervisor,) = lab.pids("n2", "supervisor")
    environ = Path(f"/proc/{supervisor}/environ").read_bytes().split(b"\0")
    leader = next(item for item in environ if item.startswith(b"SAFELAUNCH_LEADER="))
    _, (port,), token, _ = json.loads(leader.partition(b"=")[2])
    job_id = lab.run("squeue", "-h", "-o%i")

    def states():  # as the docs show it, from inside the job
        line = [
            "srun",
            f"--jobid={job_id}",
            "--overlap",
            "-N1",
            "-n1",
            "-w",
            "n1",
            "safelaunch",
            "status",
            "--json",
        ]
        return [rank["state"] for rank in json.loads(lab.run(*line)).get("ranks", [])]

    lab.firewall("n2", f"tcp dport {port} reject with tcp reset")
    wait_for(lambda: states() == ["working", "lost"], every=1)
    lab.firewall("n2", "")
    wait_for(lambda: states() == ["working", "working"], every=1)
    command_lines = b"".join(
        Path(f"/proc/{pid}/cmdline").read_bytes()
        for pid in (
            *lab.pids("n2", "safelaunch"),
            *lab.pids("n2", "python"),
            *lab.pids("login", "srun"),
        )
    )
    (tmp_path / "stop").touch()
    assert token not in job.ends_with(0).err + job.out + command_lines.decode()


BLOCKED = "import time, torch.distributed as d\nd.init_process_group('gloo')\n"
BLOCKED += "d.barrier() if d.get_rank() else time.sleep(9999)"
OWN_HOME = (
    "srun sh -c 'XDG_CACHE_HOME=$PWD/$(hostname) exec \"$@\"' sh safelaunch --stall-timeout 2"
)


@pytest.mark.full
def test_supervisors_that_never_linked_explain_and_do_not_end(lab, sbatch, script):
    lab.firewall("n2", "tcp dport 30000-32701 reject")
    job = sbatch("-N2", f"{OWN_HOME} {script(BLOCKED)}").prints("cannot see all of its ranks", 2)
    assert "SAFELAUNCH_TOKEN" in job.out
    assert lab.pids("n1", "python") and lab.pids("n2", "python")


@pytest.mark.parametrize("kind", ["Indexed Job", only_in_full("RANK and WORLD_SIZE")])
def test_pods_that_share_nothing_give_one_verdict(lab, launch, script, tmp_path, kind):
    manifest = (ROOT / "examples/indexed-job.yaml").read_text()
    words = json.loads(re.search(r"command: (\[.*\])", manifest)[1])[1:]
    assert words[-1] == script(LAST_RANK_STRAYS) and "completionMode: Indexed" in manifest
    jobs = []
    for at, host in enumerate(("n1", "n2")):
        lab.set_hosts(host, lambda hosts: hosts + "10.77.0.1 train-0.train\n")
        env = {"XDG_CACHE_HOME": tmp_path / host, "JOB_COMPLETION_INDEX": at}
        if kind != "Indexed Job":
            env.update(RANK=at, WORLD_SIZE=2, MASTER_ADDR="n1", MASTER_PORT=23456)
            words = words[-1:]
        jobs.append(launch(*words, env=env, before=lab.on(host)))
    assert [job.ends_with(124).err.count("[collective-mismatch]") for job in jobs] == [1, 1]


def test_a_node_that_is_not_the_master_needs_its_rank(lab, launch, script):
    job = launch("--nodes", 2, "--master-addr", "n1", script(""), before=lab.on("n2"))
    assert "give --node-rank 0 on n1" in job.ends_with(125).err


@pytest.mark.full
def test_two_jobs_of_two_nodes_on_one_c10d_endpoint_that_is_an_alias(lab, launch, script, tmp_path):
    script(UNTIL_STOPPED.replace('"stop"', 'os.environ["TORCHELASTIC_RUN_ID"]'))
    for host in ("n1", "n2"):
        lab.set_hosts(host, lambda hosts: hosts + "10.77.0.1 head\n")
    jobs = {}
    for name in ("first", "second"):
        words = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=head", f"--rdzv-id={name}"]
        jobs[name] = [launch(*words, "train.py", before=lab.on(host)) for host in ("n1", "n2")]
        jobs[name][0].prints("training")
    (tmp_path / "first").touch()
    assert [job.wait() for job in jobs["first"]] == [0, 0]
    jobs["second"][1].prints("the ranks go on without it")
    (tmp_path / "second").touch()
    assert [job.wait() for job in jobs["second"]] == [0, 0], jobs


def test_a_token_links_hosts_with_no_shared_home(sbatch, script):
    job = sbatch("-N2", f"SAFELAUNCH_TOKEN=s3cret {OWN_HOME} {script(BLOCKED)}").ends_with(124)
    assert job.out.count("[rank-blocked]: rank 0") == 1 and "s3cret" not in job.out


@pytest.mark.full
def test_the_users_own_torchrun_on_each_node(sbatch, script, tmp_path):
    torchrun = "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint n1:29400 --no-python python"
    job = sbatch(
        "-N2", f"srun safelaunch --run-dir run {torchrun} {script(LAST_RANK_STRAYS)}"
    ).ends_with(124)
    assert job.out.count("[collective-mismatch]") == 1 and len(report(tmp_path)["ranks"]) == 2


def test_hosts_with_no_scheduler_give_one_report_and_restart_together(lab, launch, script):
    heals = "\nimport os\nif os.environ['SAFELAUNCH_RESTART_COUNT'] == '1': print('healed'); exit()"
    script(heals + LAST_RANK_STRAYS)
    words = ["--nodes", 2, "--master-addr", "n1", "--restarts", 1, "train.py"]
    jobs = [
        launch("--node-rank", at, *words, before=lab.on(host))
        for at, host in enumerate(("n1", "n2"))
    ]
    assert [job.ends_with(0).out for job in jobs] == ["healed\n"] * 2
    assert [job.err.count("[collective-mismatch]") for job in jobs] == [1, 1]


@pytest.mark.parametrize(
    ("node", "master", "says"),
    [
        (0, "n1", "[missing-ranks]: torchrun on n1 waits"),
        (1, "10.77.0.99", "[unreachable-master]: n1 (rank 1)"),
    ],
)
@pytest.mark.full
def test_a_node_that_waits_alone_says_why(lab, launch, script, node, master, says):
    words = ["--nodes", 2, "--node-rank", node, "--master-addr", master, "--stall-timeout", 7]
    assert says in launch(*words, script(""), before=lab.on("n1")).ends_with(124).err

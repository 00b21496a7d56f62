"""A job that nobody watches, on a real Slurm: its evidence, its owner, and its bad nodes."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
import unattended
from support.harness import only_in_full, wait_for
from support.programs import LAST_RANK_STRAYS, UNTIL_STOPPED

pytestmark = pytest.mark.cluster
torch = pytest.mark.torch
SLEEPS = "import os, time\nos.write(1, b'up\\n')\ntime.sleep(9999)"
WORKS = "import os\nos.write(1, b'up\\n')\nwhile True: os.write(2, b''), sum(range(99999))"
BAD_NODE = """
    import os, time
    host = os.uname().nodename
    os.write(1, f"on {host}\\n".encode())
    if host in os.environ["BAD"]:
        raise RuntimeError(os.environ.get("TEXT", "CUDA error: uncorrectable ECC error"))
    time.sleep(3)
"""


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("**/report.json"))]


def status(job, *words):
    line = "safelaunch status " + " ".join(words) + "; echo code $?"
    return job.lab.run("sh", "-c", line, cwd="/", env={"XDG_CACHE_HOME": f"{job.cwd}/cache"})


def has_stood_still(job):
    def ages():
        found = json.loads(status(job, "--json", job.id).rpartition("code")[0])
        return [rank["seconds_since_progress"] for rank in found.get("ranks", [])]

    return wait_for(lambda: min(ages(), default=0) > 3, every=1)


@torch
def test_a_hung_job_is_seen_from_the_login_node_and_keeps_its_report(lab, sbatch, script, tmp_path):
    line = f"exec safelaunch --on-stall warn {script(LAST_RANK_STRAYS)} --token s3cret"
    job = sbatch("-N3", line).prints("(--on-stall warn)")
    assert f"  {job.id}  RUNNING" in status(job)
    live = status(job, "--check", job.id)
    assert "proven deadlock [collective-mismatch]" in live and live.endswith("code 1")
    comment = f"safelaunch: stalled [collective-mismatch] rank 2 {tmp_path}/safelaunch-runs/"
    wait_for(lambda: lab.run("squeue", "-h", "-o%k").startswith(comment))
    lab.run("scancel", job.id)
    job.wait()
    (report,) = reports(tmp_path)
    assert (report["outcome"], report["cause"]) == ("interrupted", "collective-mismatch")
    assert all(rank["stack"] for rank in report["ranks"]) and report["job_id"] == job.id
    assert report["command"][1:] == ["train.py", "--token", "(hidden)"] and report["python"]
    assert report["started"] < report["ended"] and list(tmp_path.glob(f"*/*-job{job.id}-*"))
    afterwards = status(job, job.id)
    assert "train.py:4 in <module>" in afterwards and "then ended by SIGTERM" in afterwards
    assert report["summary"].count("barrier") == 1
    assert "interrupted" in status(job, "--all")


def test_the_comment_has_none_of_the_jobs_text_and_the_users_own_stays(sbatch, script, tmp_path):
    script("import os; assert os.environ['RANK'] == '0', 'private'")
    line = "safelaunch --run-dir run train.py"
    ours, users = (sbatch(header, line) for header in ("-N2", '-N2 --comment={\\"idle\\":1}'))
    shown = [
        job.ends_with(1).lab.run("squeue", "-tall", "-ho%k", "-j", job.id) for job in (ours, users)
    ]
    assert shown == [
        f"safelaunch: ended [rank-crashed] rank 1 {tmp_path}/run/report.txt",
        '{"idle":1}',
    ]


def test_a_job_that_counts_its_gpus_in_all_can_keep_a_spare(sbatch, script):
    script("import os\nprint(os.uname().nodename, os.environ['CUDA_VISIBLE_DEVICES'])")
    job = sbatch("-N3 --gpus=12", "safelaunch --nodes 2 --restarts 1 --devices auto train.py")
    assert [job.ends_with(0).out.count(f"n{n} 0,1,2,3\n") for n in (1, 2, 3)] == [4, 4, 0]


@pytest.mark.full
def test_a_restart_waits_for_a_controller_that_is_down(lab, sbatch, script, tmp_path):
    script("""
        import os, time
        print("up")
        while not os.path.exists("fail"): time.sleep(0.1)
        exit(1 - int(os.environ["SAFELAUNCH_RESTART_COUNT"]))
    """)
    job = sbatch("-N2", "exec safelaunch --restarts 1 train.py").prints("up\n", 2)
    os.kill(min(lab.pids("login", "slurmctld")), signal.SIGTERM)
    wait_for(lambda: not lab.pids("login", "slurmctld"))
    (tmp_path / "fail").touch()
    job.prints("controller does not answer")
    lab.run("sh", "-c", "slurmctld </dev/null >/dev/null 2>&1")
    assert "--srun-args" not in job.prints("up\n", 4).ends_with(0).out


@pytest.mark.parametrize("line", ["safelaunch", only_in_full("srun safelaunch")])
@pytest.mark.parametrize("text", [SLEEPS, WORKS], ids=["still", "working"])
def test_scancel_keeps_the_stacks_of_ranks_that_stand_still(
    lab, sbatch, script, tmp_path, line, text
):
    job = sbatch("-N2", f"{line} {script(text)}").prints("up\n", 2)
    if text == SLEEPS:
        has_stood_still(job)
    lab.run("scancel", job.id)
    job.wait()
    lines = [[rank["stack"][0]["line"] for rank in each["ranks"]] for each in reports(tmp_path)]
    assert lines == ([[3, 3]] if text == SLEEPS else []), job


@pytest.mark.parametrize("text", [SLEEPS, WORKS], ids=["still", "working"])
@pytest.mark.full
def test_and_so_does_a_signal_that_kills_the_leader(lab, launch, script, tmp_path, text):
    """proctrack/cgroup signals only slurmstepd's children, and then kills the batch step."""
    script("import signal\nsignal.signal(15, lambda *_: None)\n" + text)
    salloc = [*lab.on("login"), "salloc", "-N3", "sh", "-c", '"$@"; sleep 9999', "sh"]
    job = launch("--notify", "touch told", "train.py", before=salloc, breaks=True).prints("up\n", 3)
    if text == SLEEPS:
        wait_for(
            lambda: re.search(
                "has worked for ([4-9]|[0-9]{2,}) s", lab.run("safelaunch", "status")
            ),
            every=0.3,
        )
    else:  # Every node must have been sampled once, or it has nothing to report.
        asks = ["safelaunch", "status", "--json"]
        wait_for(lambda: lab.run(*asks).count('"state": "working"') == 3, every=0.3)
    doomed = [pid for name in ("srun", "s") for pid in lab.pids("login", name)]
    doomed = [pid for pid in doomed if Path(f"/proc/{pid}/comm").read_text()[:3] in "sru saf sup"]
    assert "touch" not in Path(f"/proc/{doomed[0]}/cmdline").read_text()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in set(doomed):
            os.kill(pid, number)
    for host in ("n1", "n2", "n3"):
        (supervisor,) = lab.pids(host, "supervisor")
        os.kill(int(Path(f"/proc/{supervisor}/stat").read_text().split()[3]), signal.SIGTERM)
    wait_for((tmp_path / "told").exists, lambda: job)
    lines = [[rank["stack"][0]["line"] for rank in each["ranks"]] for each in reports(tmp_path)]
    assert lines == ([[5, 5, 5]] if text == SLEEPS else [])


@torch
@pytest.mark.full
def test_workers_that_the_schedulers_signal_kills_are_named_with_a_cure(lab, sbatch, script):
    script("""
        import os, signal, time, torch
        stops = []
        signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
        ignore = lambda _: signal.signal(signal.SIGTERM, signal.SIG_IGN)
        cure = ignore if "CURE" in os.environ else None
        for batch in torch.utils.data.DataLoader(range(9999), num_workers=1, worker_init_fn=cure):
            print("up", flush=True)
            time.sleep(1)
            if stops:
                exit(print("saved"))
    """)
    for cure in ("", "CURE=1"):
        job = sbatch("-N1", f"{cure} exec safelaunch train.py").prints("up\n", 2)
        lab.run("scancel", job.id)
        job.wait()
        assert ("worker_init_fn that calls" in job.out, "saved\n" in job.out) == (
            not cure,
            bool(cure),
        )
        (job.cwd / f"slurm-{job.id}.out").unlink()


@pytest.mark.parametrize(
    ("env", "hosts", "code"),
    [("BAD=n1", ["n1"], 0), ("BAD=n1 TEXT=KeyError", [], 1)],
    ids=["an ECC error", "a bug"],
)
def test_only_a_hosts_own_fault_brings_in_the_spare(sbatch, script, tmp_path, env, hosts, code):
    job = sbatch("-N3", f"{env} safelaunch --nodes 2 --restarts 1 {script(BAD_NODE)}").ends_with(
        code
    )
    assert reports(tmp_path)[0]["hosts"] == hosts and ("on n3\n" in job.out) == bool(hosts)


@pytest.mark.parametrize("is_cut", [False, only_in_full(True)], ids=["by its admin", "and cut off"])
def test_a_node_that_slurm_takes_down_is_blamed_alone_and_replaced(
    lab, sbatch, script, tmp_path, is_cut
):
    script("import os\nif os.environ['SAFELAUNCH_RESTART_COUNT'] == '1': exit()\n" + SLEEPS)
    job = sbatch("-N4 --no-kill", "exec safelaunch --nodes 3 --restarts 1 train.py").prints(
        "up\n", 3
    )
    has_stood_still(job)
    if is_cut:
        lab.set_link("n2", "down")
    lab.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    job.prints("starting the ranks again on n1, n3, n4")
    wait_for(lambda: len(reports(tmp_path)) == 2, lambda: job)
    first, last = reports(tmp_path)
    assert (first["cause"], first["hosts"], first["culprits"]) == ("node-lost", ["n2"], [1]), job
    assert last["outcome"] == "succeeded"


def test_with_no_spare_the_job_is_requeued_without_the_host_and_never_loops(
    lab, sbatch, script, tmp_path
):
    line = f"BAD=n1,n2 exec safelaunch --requeue 1 --run-dir run {script(BAD_NODE)}"
    job = sbatch("-N1 --exclude=n4 --open-mode=append", line)
    wait_for(
        lambda: job.field("ExcNodeList") == "n[1,4]" or "n1" in job.field("ExcNodeList"),
        lambda: job,
        every=0.5,
    )
    wait_for(lambda: job.field("JobState") == "PENDING", lambda: job, every=0.5)
    assert "n4" in lab.run("scontrol", "show", "hostnames", job.field("ExcNodeList"))
    assert job.field("Priority") != "0"
    lab.run("scontrol", "update", f"job={job.id}", "StartTime=now")
    assert "requeued as often as --requeue allows" in job.ends_with(1).out
    assert [report["hosts"] for report in reports(tmp_path)] == [["n1"], ["n2"]]


@pytest.mark.full
def test_a_job_that_has_lost_a_node_and_has_no_spare_is_requeued(lab, sbatch, script):
    job = sbatch("-N2 --no-kill", f"exec safelaunch --requeue 1 {script(SLEEPS)}").prints("up\n", 2)
    has_stood_still(job)
    lab.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    # The lab has no accounting database, so its Slurm takes no exclusion now. The node is down.
    wait_for(lambda: job.field("JobState") == "PENDING", lambda: job, every=0.5)
    assert job.field("Restarts") == "1" and job.field("Priority") != "0"


@pytest.mark.full
def test_a_job_is_requeued_though_it_was_submitted_with_no_requeue(sbatch, script):
    job = sbatch("-N1 --no-requeue", f"BAD=n1 exec safelaunch --requeue 1 {script(BAD_NODE)}")
    wait_for(lambda: job.field("ExcNodeList") == "n1", lambda: job, every=0.5)
    assert job.field("Restarts") == "1"


@pytest.mark.parametrize(
    ("header", "env", "says"),
    [
        ("-N4", "BAD=n2", "too few other nodes"),
        only_in_full("-N1 --nodelist=n2", "BAD=n2", "its --nodelist asks for n2"),
        only_in_full("-N2", "BAD=n2 TEXT=KeyError", "KeyError"),
    ],
)
def test_a_requeue_that_could_not_help_is_not_made(sbatch, script, header, env, says):
    job = sbatch(header, f"{env} exec safelaunch --requeue 3 {script(BAD_NODE)}").ends_with(1)
    assert says in job.out and job.field("Restarts") == "0"


@torch
@pytest.mark.full
def test_a_node_that_fails_the_preflight_is_left_out(lab, sbatch, script, tmp_path):
    lab.firewall("n2", "tcp dport 20000-29000 drop")
    (tmp_path / "stop").touch()
    line = (
        f"safelaunch --nodes 2 --restarts 1 --preflight full --run-dir run {script(UNTIL_STOPPED)}"
    )
    assert "going on without n2" in sbatch("-N3", line).ends_with(0).out
    assert [rank["host"] for rank in reports(tmp_path)[0]["ranks"]] == ["n1", "n3"]


@torch
@pytest.mark.full
def test_a_run_through_every_fault_ends_with_the_weights_of_an_unbroken_one(lab, tmp_path):
    faults = unattended.run(lab, tmp_path, seed=1)
    print(faults)
    assert len(faults) == 7

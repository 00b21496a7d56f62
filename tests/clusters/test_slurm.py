"""On a real Slurm of four nodes, each with 16 CPUs and 4 pretend GPUs."""

import json
import os
import shutil
import signal

import pytest
from support.harness import BIN, ROOT, SAFELAUNCH, only_in_full, wait_for
from support.lab import Batch
from support.programs import ALL_REDUCE, LAST_RANK_STRAYS, PLACE, lightning, places, trained_on
from support.terminal import Terminal

pytestmark = pytest.mark.cluster
torch = pytest.mark.torch
SLEEPS = "import os, time\nos.write(1, b'up\\n')\ntime.sleep(9999)"


def is_one_group(found, hosts):
    assert [place["host"] for place in found] == hosts
    assert [place["RANK"] for place in found] == [str(rank) for rank in range(len(hosts))]
    assert [place["SLURM_PROCID"] for place in found] == [place["RANK"] for place in found]
    for name in ("WORLD_SIZE", "SLURM_NTASKS"):
        assert {place[name] for place in found} == {str(len(hosts))}
    assert {place["SLURM_NTASKS_PER_NODE"] for place in found} == {str(hosts.count(hosts[0]))}
    assert len({(p["MASTER_ADDR"], p["MASTER_PORT"], p["SAFELAUNCH_RUN_ID"]) for p in found}) == 1
    assert found[0]["MASTER_ADDR"] == (hosts[0] if len(set(hosts)) > 1 else "localhost")
    assert {place["SAFELAUNCH_LEADER"] for place in found} == {None}
    return True


@torch
def test_the_case_that_started_this_project(sbatch, script):
    arguments = "devices=1, num_nodes=4, strategy='ddp', accelerator='cpu'"
    script(lightning(arguments, workers=2, after="trainer.test(model, data)"))
    header = "--nodes=4 --tasks-per-node=1 --gres=gpu:1"
    plain = sbatch(header, "python train.py").prints("MEMBER: 1/4")
    plain.lab.run("scancel", plain.id)
    plain.wait()
    assert "MEMBER: 2/4" not in plain.out
    job = sbatch("--nodes=4 --tasks-per-node=8 --gres=gpu:1", "safelaunch train.py").ends_with(0)
    assert trained_on(4, job.out, "SLURMEnvironment"), job
    assert "the job has 32 tasks and 4 GPUs" in job.out


@pytest.mark.parametrize("srun", ["", "srun"])
@pytest.mark.parametrize(
    ("header", "options", "hosts"),
    [
        ("-N2 --ntasks-per-node=2", "", "n1 n1 n2 n2"),
        ("-n3", "", "n1 n1 n1"),
        ("-N3", "", "n1 n2 n3"),
        ("-N2 --ntasks-per-node=1", "--devices 2", "n1 n1 n2 n2"),
        ("-N2 --ntasks-per-node=2 --gpus-per-task=1", "", "n1 n1 n2 n2"),
        ("-N2 --ntasks-per-node=1 --gpus-per-node=2", "--devices auto", "n1 n1 n2 n2"),
        ("-N2 --export=NONE", "", "n1 n2"),
    ],
)
def test_each_header_makes_one_group(sbatch, script, srun, header, options, hosts):
    job = sbatch(header, f"{srun} {SAFELAUNCH} {options} {script(PLACE)}").ends_with(0)
    assert is_one_group(places(job.out), hosts.split())
    assert job.out.count(f" {len(hosts.split())} ranks ") == 1 and "linked" not in job.out, job


@torch
@pytest.mark.parametrize(
    ("header", "line", "arguments", "ranks", "environment"),
    [
        only_in_full("-n2", "srun safelaunch train.py", "", 2, "SLURM"),
        ("-N2", "safelaunch train.py", "", 2, "SLURM"),
        only_in_full(
            "-N2 --ntasks-per-node=1", "srun safelaunch --devices 2 train.py", "", 4, "SLURM"
        ),
        only_in_full("-N1 -n1", "safelaunch train.py", "devices=4", 4, "Lightning"),
        only_in_full("-N1 -n1", "srun safelaunch train.py", "devices=2", 2, "Lightning"),
        only_in_full("-n2 --job-name=bash", "safelaunch train.py", "", 2, "TorchElastic"),
    ],
)
def test_lightning_trains(sbatch, script, header, line, arguments, ranks, environment):
    script(lightning(arguments))
    job = sbatch(header, line).ends_with(0)
    assert trained_on(ranks, job.out, f"{environment}Environment"), job


@torch
@pytest.mark.full
def test_the_example(lab, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    job = Batch(lab, tmp_path, "examples/train.sbatch", "--epochs", 1).ends_with(0)
    assert "trained on 4 ranks" in job.out


def test_the_step_is_the_one_that_the_users_own_srun_would_make(sbatch, script):
    line = f'safelaunch --srun-args "--export=ALL,EXTRA=yes --gpu-bind=per_task:1" {script(PLACE)}'
    found = places(sbatch("-N1 -n2 --gpus-per-task=1 --cpus-per-task=3", line).ends_with(0).out)
    seen = [(p["CUDA_VISIBLE_DEVICES"], p["SLURM_CPUS_PER_TASK"], p["EXTRA"]) for p in found]
    assert seen == [("0", "3", "yes"), ("1", "3", "yes")]


@pytest.mark.parametrize(
    ("header", "options", "hosts"),
    [
        ("-N1 -n3 --gpus-per-task=1", "", "n1 n1 n1"),
        ("-N2 -n5 --gpus-per-task=1", "", "n1 n1 n1 n1 n2"),
        ("-N2 --gpus=5", "--devices auto", "n1 n1 n1 n1 n2"),
    ],
)
def test_each_local_rank_names_a_gpu_of_its_own(sbatch, script, header, options, hosts):
    found = places(sbatch(header, f"safelaunch {options} {script(PLACE)}").ends_with(0).out)
    picked = {
        (p["host"], p["CUDA_VISIBLE_DEVICES"].split(",")[int(p["LOCAL_RANK"])]) for p in found
    }
    ranks = len(hosts.split())
    assert len(picked) == ranks and [p["RANK"] for p in found] == list(map(str, range(ranks)))
    assert {place["WORLD_SIZE"] for place in found} == {str(ranks)}


def test_a_one_process_script_that_is_multiplied_gets_a_warning(sbatch, script):
    job = sbatch("-n4", f"safelaunch {script('')}").ends_with(0)
    assert job.out.count("so all 4 ran the script") == 1 and "#SBATCH --ntasks=1" in job.out


@pytest.mark.full
def test_a_slow_controller_is_waited_for(lab, sbatch, script, tmp_path):
    line = f"echo waits; until [ -e go ]; do sleep 0.1; done; safelaunch {script(PLACE)}"
    job = sbatch("-N2", line).prints("waits")
    (controller,) = lab.pids("login", "slurmctld")
    os.kill(controller, signal.SIGSTOP)
    (tmp_path / "go").touch()
    job.prints("controller does not answer; the ranks will start once it does")
    os.kill(controller, signal.SIGCONT)
    assert is_one_group(places(job.ends_with(0).out), ["n1", "n2"])


@torch
@pytest.mark.parametrize(
    "line",
    [
        "safelaunch torchrun --nnodes 2 --node_rank $SLURM_NODEID",
        only_in_full("safelaunch torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint n1:29400"),
        only_in_full("safelaunch accelerate launch --multi_gpu --num_machines 2 --num_processes 2"),
        only_in_full("safelaunch fabric run --accelerator cpu --num-nodes 2"),
        "for i in 0 1; do srun -N1 -n1 -r$i safelaunch --nnodes 2 --node_rank $i --master_addr n1",
    ],
)
def test_a_line_for_two_nodes_trains_on_both(sbatch, script, line):
    end = " & done; wait" if line.startswith("for") else ""
    job = sbatch("-N2", f"{line} {script(ALL_REDUCE)}{end}").ends_with(0)
    assert job.out.count("sum 2") == 2 and "no rank joined" not in job.out, job


@torch
@pytest.mark.full
def test_a_deadlock_under_a_launcher_that_we_placed_gives_one_report(sbatch, script):
    job = sbatch("-N2", f"safelaunch torchrun --nnodes 2 {script(LAST_RANK_STRAYS)}").ends_with(124)
    assert job.out.count("[collective-mismatch]") == 1 and "rank 1 (n2)" in job.out


def test_a_task_that_starts_several_ranks_has_all_their_gpus_and_cpus(sbatch, script):
    header = "-N2 --ntasks-per-node=4 --gpus-per-task=1 --cpus-per-task=2"
    job = sbatch(header, f"safelaunch --devices 2 {script(PLACE)}").ends_with(0)
    assert is_one_group(found := places(job.out), ["n1", "n1", "n2", "n2"])
    assert {(p["CUDA_VISIBLE_DEVICES"], p["SLURM_CPUS_PER_TASK"]) for p in found} == {
        ("0,1,2,3", "8")
    }
    assert "4 of the 8 GPUs are unused" in job.out


def test_more_tasks_than_gpus_under_the_users_srun_gets_the_header(sbatch, script):
    job = sbatch(
        "-N1 --ntasks-per-node=3 --gres=gpu:2", f"srun safelaunch {script(PLACE)}"
    ).ends_with(0)
    assert job.out.count("#SBATCH --ntasks-per-node=2") == 1 and len(places(job.out)) == 3


MEETS = PLACE + "import glob, time\nopen(f'at{os.uname().nodename}{os.getpid()}', 'w')\n"
MEETS += "while len(glob.glob('atn*')) < 4: time.sleep(0.1)"


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("-N2 --array=0-1", "safelaunch train.py"),
        (
            "-N2 --ntasks-per-node=2",
            "for _ in 1 2; do srun -n2 --ntasks-per-node=1 --exact safelaunch train.py & "
            "done; wait",
        ),
        ("-N2", "for _ in 1 2; do safelaunch train.py & done; wait"),
    ],
    ids=["an array", "two steps", "two steps of ours"],
)
def test_two_groups_at_once_keep_apart(sbatch, script, header, line):
    script(MEETS)
    found = places(sbatch(header, line).ends_with(0).out)
    assert [place["RANK"] for place in found] == ["0", "0", "1", "1"]
    assert len({(place["MASTER_PORT"], place["SAFELAUNCH_RUN_ID"]) for place in found}) == 2


def test_salloc_with_a_command_runs_on_the_login_host(lab, launch, script):
    salloc = [*lab.on("login"), "salloc", "-N2", "--ntasks-per-node=3", "--gres=gpu:2"]
    job = launch(script(PLACE), before=salloc).ends_with(0)
    assert is_one_group(places(job.out), ["n1", "n1", "n2", "n2"])


@pytest.mark.parametrize("shell", ["salloc -N2", "srun -N2 --pty bash --norc"])
def test_an_interactive_shell(lab, script, tmp_path, shell):
    script(PLACE + "if os.environ['RANK'] == '0': print('hello', input())")
    terminal = Terminal(tmp_path).shows("ready> ")
    try:
        terminal.type(f"SHELL=/bin/sh {' '.join(lab.on('login'))} {shell}\n")
        wait_for(lambda: lab.pids("n1", "bash") + lab.pids("n1", "sh"))
        terminal.type(f"{SAFELAUNCH} train.py; echo code=$?.\n").shows("place ").type("world\n")
        terminal.shows("hello world").shows("code=0.")
        assert is_one_group(found := places(terminal.seen), ["n1", "n2"])
        assert found[0]["TORCHELASTIC_RUN_ID"]
        script(SLEEPS)
        terminal.type(f"{SAFELAUNCH} train.py\n").shows("up\r").shows("up\r").type("\x03")
        terminal.shows("KeyboardInterrupt").shows("KeyboardInterrupt").type("echo code=$?.\n")
        wait_for(lambda: not lab.pids("n1", "safelaunch"))
        terminal.type("echo code=$?.\n").shows("code=130.")
    finally:
        terminal.close()


@torch
@pytest.mark.parametrize(
    ("header", "arguments", "says"),
    [
        ("-N2", "devices=2, num_nodes=4", "#SBATCH --nodes=4 #SBATCH --ntasks-per-node=2"),
        ("-N2 -n3", "", "3 ranks, unevenly, on 2 nodes"),
    ],
    ids=["more than the job has", "uneven nodes"],
)
@pytest.mark.full
def test_a_trainer_that_does_not_fit_is_refused_with_the_header(
    sbatch, script, header, arguments, says
):
    job = sbatch(header, f"safelaunch {script(lightning(arguments))}").ends_with(125)
    assert says in " ".join(job.out.split()) and "#SBATCH" in job.out and "trained" not in job.out


@pytest.mark.parametrize(
    ("header", "line", "says"),
    [
        ("-N2", f"PATH={BIN} safelaunch train.py", "srun is not on PATH"),
        ("-N2", "safelaunch --nodes 3 train.py", "#SBATCH --nodes=3"),
        ("-N1 --gres=gpu:1", "safelaunch --devices 2 train.py", "#SBATCH --gres=gpu:2"),
        ("-N2", "safelaunch --srun-args=--gres=gpu:3 train.py", "srun could not start"),
        (
            "-N2",
            "srun sh -c 'touch held; sleep 999' & until [ -e held ]; do sleep 0.1; done; "
            "safelaunch train.py",
            "another srun step holds",
        ),
    ],
)
def test_what_cannot_work_is_refused(sbatch, script, header, line, says):
    script(PLACE)
    job = sbatch(header, line).ends_with(125)
    assert says in job.out and "#SBATCH" in job.out and not places(job.out)


def test_a_script_that_one_node_lacks_ends_the_job(sbatch, script):
    script(SLEEPS, "on-n1.py")
    line = "srun sh -c 'exec safelaunch --devices 2 on-$(hostname).py'"
    assert "on-n2.py was not found" in sbatch("-N2", line).ends_with(127).out


def test_the_first_failures_code_comes_through_and_restarts_work(sbatch, script, tmp_path):
    script(
        "import os, time\nos.write(1, b'try\\n')\n"
        "exit(3) if os.environ['RANK'] == '2' else time.sleep(999)"
    )
    job = sbatch("-N3", "safelaunch --restarts 5 --run-dir run train.py").ends_with(3)
    assert job.out.count("[rank-crashed]: rank 2 exited with code 3") == 2
    assert json.loads((tmp_path / "run/attempt-0/report.json").read_text())["culprits"] == [2]


def test_independent_copies_do_not_share_a_fate(sbatch, script):
    script(
        "import os, time\nexit(4) if os.environ['RANK'] == '1' else time.sleep(4)\n"
        "print('finished')"
    )
    assert sbatch("-n3", "srun safelaunch train.py").ends_with(4).out.count("finished") == 2


COUNTS = """
import os, signal, time
for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
    signal.signal(number, lambda number, _: os.write(1, f"got {number}\\n".encode()))
os.write(1, b"up\\n")
while not os.path.exists("stop"):
    time.sleep(0.1)
"""


@pytest.mark.parametrize("line", ["exec safelaunch", "exec safelaunch --devices 2"])
def test_slurms_signals_reach_each_rank_once(lab, sbatch, script, tmp_path, line):
    ranks = 4 if "devices" in line else 2
    job = sbatch("-N2", f"{line} {script(COUNTS)}").prints("up\n", ranks)
    lab.run("scancel", "--signal=USR1", job.id)
    job.prints("got 10", ranks)
    lab.run("scancel", "--batch", "--signal=USR2", job.id)
    job.prints("got 12", ranks)
    lab.run("scancel", "--batch", "--signal=TERM", job.id)
    job.prints("got 15", ranks)
    (tmp_path / "stop").touch()
    assert job.ends_with(143).out.count("got ") == 3 * ranks


@torch
@pytest.mark.parametrize("to", [["--batch"], only_in_full([])], ids=["B: and exec", "to the step"])
@pytest.mark.full
def test_lightnings_auto_requeue(lab, script, tmp_path, to):
    """scancel sends what --signal would, hours later."""
    pauses = (
        "import time; Model.on_train_batch_end = lambda self, *_: self.global_step == 3 and "
        "'SLURM_RESTART_COUNT' not in os.environ and (print('paused', flush=True), time.sleep(999))"
    )
    script(lightning(before=pauses), "examples/train.py")
    job = Batch(lab, tmp_path, ROOT / "examples/requeue.sbatch").prints("paused", 2)
    lab.run("scancel", *to, "--signal=USR1", job.id)
    wait_for(lambda: job.field("JobState") == "PENDING", lambda: job, every=0.5)
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
    lab.run("scontrol", "update", f"job={job.id}", "StartTime=now")
    assert "Restored all states" in job.ends_with(0).out
    assert job.out.count("Handling auto-requeue") == 1 and job.out.count("as one of 2 SLURM") == 2


@pytest.mark.parametrize("line", ["safelaunch --devices 2", "srun safelaunch"])
@pytest.mark.parametrize("how", ["scancel", only_in_full("time limit")])
def test_nothing_is_left_and_no_node_sticks(lab, sbatch, script, line, how):
    script(
        "import os, signal\nsignal.signal(15, signal.SIG_IGN)\nos.system('setsid sleep 9999 &')\n"
        + SLEEPS
    )
    job = sbatch("-N2", f"{line} train.py").prints("up\n", 4 if "devices" in line else 2)
    if how == "scancel":
        lab.run("scancel", job.id)
    else:
        lab.run("scontrol", "update", f"job={job.id}", "EndTime=now+1")
    job.wait()
    wait_for(lambda: lab.run("sinfo", "-h", "-o", "%t %D") == "idle 4", every=0.5)
    for host in ("n1", "n2"):
        assert not [pid for name in ("python", "supervisor") for pid in lab.pids(host, name)]
        assert len(lab.pids(host, "sleep")) == 1  # the lab's own, which holds the namespace


def loopback_name(host):
    return lambda hosts: f"127.0.1.1 {host}\n" + hosts.replace(f" {host}\n", f" {host}-eth\n")


@torch
def test_host_names_that_resolve_to_loopback_and_a_leftover_address(lab, sbatch, script):
    for host in ("n1", "n2"):
        lab.set_hosts(host, loopback_name(host))
    job = sbatch("-N2", f"MASTER_ADDR=127.0.0.1 safelaunch {script(ALL_REDUCE)}").ends_with(0)
    assert job.out.count("sum 2 at n1") == 2
    assert "n2 cannot reach 127.0.0.1; using MASTER_ADDR=n1" in job.out
    assert job.out.count("GLOO_SOCKET_IFNAME=eth0") == 2


@torch
@pytest.mark.full
def test_a_name_that_only_some_nodes_resolve_and_a_second_interface(lab, sbatch, script):
    lab.set_hosts("n2", lambda hosts: hosts.replace("10.77.0.1 n1\n", ""))
    lab.run(
        "sh",
        "-c",
        "ip link add aside type bridge; ip address add 10.5.5.5/24 dev aside; ip link set aside up",
        host="n1",
    )
    lab.set_hosts("n1", lambda hosts: hosts.replace("10.77.0.1 n1", "10.5.5.5 n1"))
    job = sbatch("-N2", f"safelaunch {script(ALL_REDUCE)}").ends_with(0)
    assert job.out.count("sum 2 at 10.77.0.1") == 2


@torch
def test_a_node_that_cannot_reach_the_master_is_named(lab, sbatch, script):
    lab.firewall("n2", "tcp dport 20000-29000 drop")
    job = sbatch("-N2", f"safelaunch --stall-timeout 6 {script(ALL_REDUCE)}").ends_with(124)
    assert "[unreachable-master]: n2 (rank 1) cannot reach n1:" in job.out


@torch
@pytest.mark.full
def test_doctor_tests_every_node_and_names_one_that_fails(lab, sbatch):
    job = sbatch("-N2", "safelaunch doctor").ends_with(0)
    assert "the sum is right on 2 ranks (n1, n2)" in job.out
    lab.firewall("n2", "tcp dport 20000-29000 drop")
    assert "on n2: n2 (rank 1) cannot reach" in sbatch("-N2", "safelaunch doctor").ends_with(1).out


@torch
def test_submitit(lab, launch, script):
    script("""
        import submitit
        def task():
            import torch, torch.distributed as dist
            submitit.helpers.TorchDistributedEnvironment().export()
            dist.init_process_group("gloo")
            dist.all_reduce(total := torch.ones(1))
            return int(total)
        executor = submitit.SlurmExecutor("logs", python="safelaunch")
        executor.update_parameters(nodes=2, ntasks_per_node=1, time=10)
        print(executor.submit(task).results())
    """)
    job = launch("train.py", before=lab.on("login"), program=["python"]).ends_with(0)
    assert job.out.splitlines()[-1] == "[2, 2]"


def test_hydras_submitit_tasks_are_supervised(lab, launch, script, tmp_path):
    script("""
        import time, hydra
        @hydra.main(version_base=None)
        def main(_):
            time.sleep(9999)
        if __name__ == "__main__":
            main()
    """)
    sweep = ["-m", "hydra/launcher=submitit_slurm", "hydra.launcher.nodes=2"]
    launch("--stall-timeout", 3, "train.py", *sweep, before=lab.on("login"))
    logs = "multirun/*/*/.submitit/*/*_0_log.err"
    wait_for(
        lambda: any("[rank-blocked]: rank 0" in log.read_text() for log in tmp_path.glob(logs))
    )

"""Sites and plans, from variables as each launcher documents them."""

import subprocess

import pytest
from support.harness import ROOT

from safelaunch import sites
from safelaunch.base.errors import Refusal
from safelaunch.config.cli import Arguments
from safelaunch.config.command import Command
from safelaunch.config.launchers import LauncherLine
from safelaunch.config.settings import merge
from safelaunch.link import node_layout
from safelaunch.plan import Request, Run, commands, resolve
from safelaunch.sites.machine import Machine
from safelaunch.sites.slurm import expand_counts, expand_hosts

COMMAND = Command(("python", "train.py"), typed=("train.py",))
BATCH = (
    "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n[1-2] SLURM_NTASKS=4 SLURM_TASKS_PER_NODE=2(x2) "
    "SLURM_PROCID=0"
)
STEP = (
    f"{BATCH} SLURM_STEP_ID=0 SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_PROCID=3 SLURM_LOCALID=1 "
    "SLURM_NODEID=1"
)
TORCHRUN = (
    "TORCHELASTIC_RUN_ID=x RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=1 "
    "MASTER_ADDR=a MASTER_PORT=1"
)
PALS = "PALS_APID=a1 PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_NODEID=1"
AZURE = "RANK=3 LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=4 MASTER_ADDR=10.0.0.4 MASTER_PORT=6105"
MPICH = "PMI_RANK=0 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 PBS_JOBID=1 PWD=/home"


def planned(variables, words="", command=COMMAND, **machine):
    environ, line = dict(item.split("=", 1) for item in variables.split()), Arguments()
    line.parse([*words.split(), "train.py"])
    machine, settings = Machine(srun="srun", **machine), merge(line.flags)
    site = resolve.corrected_by_options(sites.detect(environ, machine), settings, environ)
    return resolve.planned_for_site(
        Request(("inner",), environ, line, settings, machine, site, command), site
    )


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("Slurm", STEP),
        ("torchrun", f"{BATCH} {TORCHRUN}"),
        (
            "deepspeed",
            "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_SIZE=2 CROSS_RANK=1 CROSS_SIZE=2 "
            "MASTER_ADDR=a MASTER_PORT=1",
        ),
        (
            "Open MPI",
            f"{BATCH} "
            + "PMIX_NAMESPACE=7 "
            + " ".join(
                f"OMPI_COMM_WORLD_{v}" for v in "RANK=3 SIZE=4 LOCAL_RANK=1 LOCAL_SIZE=2".split()
            ),
        ),
        ("MPICH", "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 PMI_KVSNAME=k"),
        ("Cray PALS", f"{PALS} PMI_RANK=3 PMI_SIZE=4 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=2"),
        ("Cray PALS", f"{PALS} WORLD_SIZE=4 PALS_LOCAL_SIZE=2"),
        ("RANK and WORLD_SIZE", f"{AZURE} AZUREML_NODE_COUNT=2"),
        (
            "MVAPICH",
            "MPIRUN_ID=9 "
            + " ".join(
                f"MV2_COMM_WORLD_{v}" for v in "RANK=3 SIZE=4 LOCAL_RANK=1 LOCAL_SIZE=2".split()
            ),
        ),
        (
            "Flux",
            "FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_NNODES=2 "
            "FLUX_JOB_ID=f2a PMI_RANK=3",
        ),
        (
            "LSF",
            "LSB_JOBID=1 PMIX_NAMESPACE=7 "
            + " ".join(
                f"JSM_NAMESPACE_{v}" for v in "RANK=3 SIZE=4 LOCAL_RANK=1 LOCAL_SIZE=2".split()
            ),
        ),
    ],
)
@pytest.mark.parametrize("words", ["", "--devices 2", "--devices 8"])
def test_a_copy_per_rank_is_never_multiplied(name, variables, words):
    request = planned(variables, words)
    site, plan = request.site, request.plan
    assert (site.name, plan.processes, plan.first_rank, plan.first_local_rank) == (name, 1, 3, 1)
    assert (plan.node, plan.launch.world, plan.supervisors) == (1, 4, 4)
    assert bool(plan.notes) == ("8" in words)


@pytest.mark.parametrize(
    ("variables", "machine", "line"),
    [
        ("PBS_JOBID=1", {"batch_hosts": ("a", "a", "b")}, "mpirun -np 2 --map-by ppr:1:node"),
        ("PE_HOSTFILE=/f", {"batch_hosts": ("a", "b", "c")}, "mpirun -np 3"),
        ("PBS_JOBID=1", {"batch_hosts": ("a", "b"), "has_hydra": True}, "mpirun -np 2 -ppn 1"),
        ("FLUX_URI=local://x", {"flux_nodes": 4}, "flux run -N 4 -n 4"),
    ],
)
def test_another_schedulers_batch_shell_gets_the_line_to_use(variables, machine, line):
    with pytest.raises(Refusal, match=f"{line}.* safelaunch --devices auto train.py"):
        planned(variables, **machine)


def test_lsfs_batch_shell():
    assert sites.detect({"LSB_JOBID": "1", "LSB_MCPU_HOSTS": "a 4 b 4"}, Machine()).nodes == 2
    assert planned("LSB_JOBID=1 LSB_MCPU_HOSTS=a", "--devices 2").plan.processes == 2


@pytest.mark.parametrize(
    ("more", "machine", "via"),
    [
        ("", {}, "srun"),
        ("SLURM_STEP_ID=-5", {}, "srun"),
        ("SLURM_STEP_ID=4294967290", {}, "srun"),
        ("SLURM_STEP_ID=3", {"slurm_task": "batch"}, "srun"),
        ("SLURM_STEP_ID=3", {"slurm_task": "shell"}, "srun"),
        ("SLURM_STEP_ID=3", {}, "ranks"),
        ("SLURM_JOB_NODELIST=", {}, "one process"),
    ],
)
def test_only_a_real_step_is_a_task(more, machine, via):
    assert planned(f"{BATCH} {more}", **machine).plan.starts == via


def test_the_srun_line():
    more = "SLURM_CPUS_PER_TASK=3 SLURM_TRES_PER_TASK=cpu=3 SLURM_CPU_BIND=quiet,mask_cpu:0x1"
    request = planned(f"{BATCH} {more}", "--srun-args=--label")
    argv, env = commands.srun(request)
    assert {"--ntasks=4", "--cpus-per-task=3", "--export=ALL"} <= set(argv)
    assert argv[-4:] == ["--label", *request.own_command] and argv[-1] == "inner"
    assert "SLURM_CPU_BIND" not in env and "SLURM_TRES_PER_TASK" in env
    argv, env = commands.srun(planned(f"{BATCH} {more}", "--devices 4"))
    assert {"--ntasks=2", "--cpus-per-task=6"} <= set(argv)
    assert "SLURM_TRES_PER_TASK" not in env  # from 23.11 on, a disagreement with it is fatal


def test_a_pasted_torchrun_line():
    words = (
        "--nnodes 1:4 --nproc 8 --max_restarts=3 --rdzv-id j --rdzv_endpoint h:1 "
        "--start-method fork -t 3"
    )
    request = planned("", words)
    argv = " ".join(commands.torchrun(request, Run()))
    assert argv == (
        "python -m torch.distributed.run --nproc_per_node=8 --nnodes=1:4 --rdzv_backend=c10d "
        "--max_restarts=3 --rdzv_id=j --rdzv_endpoint=h:1 --tee=3 --no_python -- python train.py"
    )
    assert request.arguments.notes == ["--start-method is ignored: ranks are always new processes"]


@pytest.mark.gpu_lab
@pytest.mark.full
def test_every_option_of_the_newest_torchrun_is_known():
    code = "from torch.distributed.run import get_args_parser as p\nfor a in p()._actions:\n"
    code += "  for option in a.option_strings: print(option, *['1'][:a.nargs != 0])"
    lines = subprocess.check_output([ROOT / ".venv-gpu/bin/python", "-c", code], text=True)
    assert "--log-line-prefix-template" in lines
    for words in map(str.split, lines.splitlines()):
        line = Arguments()
        line.parse([*words, "train.py"])
        assert line.target == ["train.py"], words


def test_slurms_notations():
    assert expand_counts("2(x3),1") == (2, 2, 2, 1)
    assert (
        " ".join(expand_hosts("a,n[09-10,7],r[0-1]_b[0-1]"))
        == "a n09 n10 n7 r0_b0 r0_b1 r1_b0 r1_b1"
    )


def test_a_launch_is_never_named_by_what_two_can_share():
    with pytest.raises(Refusal, match=r"could mix.*--master-port"):
        planned(MPICH, starter="n1 12 3.5")  # That names it on one node only.
    names = {planned(MPICH, hydra=f"n1:{port}").site.job for port in (1, 2)}
    names |= {planned(MPICH, f"--master-addr n1 --master-port {port}").site.job for port in (1, 2)}
    assert len(names) == 4


def test_a_rank_with_no_size_is_refused_unless_it_is_to_run_alone():
    with pytest.raises(Refusal, match=r"PALS_RANKID is set.*export WORLD_SIZE"):
        planned(PALS)
    assert planned(PALS, "--via local").plan.starts == "one process"


def test_nodes_in_a_lone_task_are_obeyed_and_among_several_are_checked():
    lone = "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n[1-4] SLURM_STEP_ID=2 SLURM_STEP_NODELIST=n3"
    plan = planned(lone, "--nnodes 4 --node_rank 2 --nproc_per_node 2").plan
    assert (plan.starts, plan.launch.world, plan.first_rank) == ("torchrun", 8, 4)
    for nodes in (1, 4):
        with pytest.raises(Refusal, match=r"4 tasks on 2 nodes(.|\n)*  safelaunch train.py"):
            planned(STEP, f"--nodes {nodes}")
    assert planned(STEP, "--nodes 2").plan.notes == ()
    assert "--node-rank is not used" in planned(STEP, "--nodes 2 --node-rank 0").plan.notes[0]


def test_azures_ranks_get_no_guess():
    first = "RANK=0 LOCAL_RANK=0 NODE_RANK=0 WORLD_SIZE=4 MASTER_ADDR=10.0.0.4 MASTER_PORT=6105"
    (env,), _ = commands.build(planned(first), commands.Run())
    assert "LOCAL_WORLD_SIZE" not in env and "devices=" not in env["SAFELAUNCH_PROBE"]
    assert planned(first, "--nodes 2").plan.launch[:3] == (4, 2, 2)
    assert planned(first, "--nodes 4 --nproc_per_node 8").plan.launch[:3] == (32, 8, 4)
    # Only its own node's copies have answered the first; none has answered a later one.
    sites = (
        node_layout.placed(planned(first).site, (0, 0, -1, -1)),
        node_layout.placed(planned(AZURE).site, ()),
    )
    assert [(s.local_tasks, s.nodes, s.guessed_local_tasks) for s in sites] == [(2, 2, False)] * 2


@pytest.mark.parametrize("per_task", ["gres/gpu:2", "cpu=3,gres/gpu=2", "gres/gpu:a100=2"])
def test_gpus_per_task_as_newer_slurms_tell_them(per_task):
    argv, env = commands.srun(planned(f"{BATCH} SLURM_TRES_PER_TASK={per_task}", "--devices 4"))
    assert {"--gpus-per-node=4", "--cpu-bind=none"} <= set(
        argv
    ) and "SLURM_TRES_PER_TASK" not in env


def test_tasks_with_their_own_gpus_are_never_cut_to_the_batch_nodes():
    uneven = "SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=3,5 SLURM_GPUS_PER_TASK=1 SLURM_GPUS_ON_NODE=3"
    plan = planned(f"{BATCH} {uneven}").plan
    assert (plan.launch.world, plan.one_task_per_node, plan.notes) == (8, False, ())


@pytest.mark.parametrize(
    ("more", "words", "says"),
    [
        (f"{BATCH} SLURM_HET_SIZE=2", "", "only the first component"),
        (BATCH, "--nodes 1:2", "cannot grow or shrink, so it runs on 2 nodes"),
        (BATCH, "--nodes 1", "only 1 of this job's 2 nodes is used"),
        (BATCH, "--via local", "uses only 1 of this job's 2 nodes"),
        ("SM_NUM_GPUS=8", "", "add --devices auto"),
        ("SKYPILOT_NUM_GPUS_PER_NODE=8", "", "add --devices auto"),
    ],
)
def test_what_goes_unused_gets_a_note(more, words, says):
    assert says in " ".join(planned(more, words).plan.notes)


def test_a_node_range_under_slurm_keeps_its_restarts():
    assert planned(BATCH, "--nodes 1:2 --restarts 3").plan.restarts == 3


def launcher(line):
    return Command(tuple(line.split()), name=line.split()[0])


@pytest.mark.parametrize(
    ("line", "via", "is_warned"),
    [
        ("torchrun --nnodes 2 t.py", "srun", False),
        ("torchrun --nnodes=1:4 t.py", "srun", False),
        ("accelerate launch --multi_gpu --num_machines 2 t.py", "srun", False),
        ("torchrun --standalone t.py --nnodes 2", "the user's launcher", True),
        ("torchrun --nnodes 2 --node-rank 1 t.py", "the user's launcher", False),
        ("srun python t.py", "the user's launcher", False),
    ],
)
def test_a_launcher_in_a_batch_shell(line, via, is_warned):
    plan = planned(BATCH, command=launcher(line)).plan
    assert (plan.starts, bool(plan.notes)) == (via, is_warned)


def test_a_launchers_line_is_changed_only_before_the_script():
    line = LauncherLine(
        launcher("accelerate launch --machine-rank 0 --multi_gpu t.py --machine_rank 5")
    )
    assert " ".join(line.placed(1, "n1", 7)) == (
        "accelerate launch --machine_rank=1 --main_process_ip=n1 --main_process_port=7 "
        "--multi_gpu t.py --machine_rank 5"
    )


def test_skypilot_on_slurm_starts_no_srun():
    sky = {"SKYPILOT_NODE_RANK": "1", "SKYPILOT_NODE_IPS": "10.0.0.1\n10.0.0.2"}
    site = sites.detect({**planned(BATCH).environ, **sky}, Machine(srun="srun"))
    assert (site.name, site.node, site.nodes) == ("SkyPilot", 1, 2)

"""Sites and plans, from variables as each launcher documents them."""

import pytest

from safelaunch import sites
from safelaunch.base.errors import Refusal
from safelaunch.config.cli import Arguments
from safelaunch.config.command import Command
from safelaunch.config.settings import merge
from safelaunch.plan import commands
from safelaunch.plan.commands import Endpoint
from safelaunch.plan.plan import decide
from safelaunch.plan.request import Request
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


def planned(variables, words="", **machine):
    environ, line = dict(item.split("=", 1) for item in variables.split()), Arguments()
    line.parse([*words.split(), "train.py"])
    machine, settings = Machine(srun="srun", **machine), merge(line.flags)
    site = sites.detect(environ, machine)
    plan = decide(settings, line, COMMAND, site, machine)
    return Request(("inner",), environ, line, settings, machine, site, COMMAND, plan)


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
            + " ".join(
                f"OMPI_COMM_WORLD_{v}" for v in "RANK=3 SIZE=4 LOCAL_RANK=1 LOCAL_SIZE=2".split()
            ),
        ),
        ("MPICH", "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 PBS_JOBID=1"),
        (
            "MVAPICH",
            " ".join(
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
            "LSB_JOBID=1 "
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
    assert planned(f"{BATCH} {more}", **machine).plan.via == via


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
    argv = " ".join(commands.torchrun(request, Endpoint(), ""))
    assert argv == (
        "python -m torch.distributed.run --nproc_per_node=8 --nnodes=1:4 --rdzv_backend=c10d "
        "--max_restarts=3 --rdzv_id=j --rdzv_endpoint=h:1 --tee=3 --no_python -- python train.py"
    )
    assert request.arguments.notes == ["--start-method is ignored: ranks are always new processes"]


@pytest.mark.torch
def test_every_option_of_torchrun_is_known():
    from torch.distributed.run import get_args_parser

    actions = [action for action in get_args_parser()._actions if action.option_strings]
    for action in actions:
        for option in action.option_strings:
            line = Arguments()
            line.parse([option, *["1"] * (action.nargs != 0), "train.py"])
            assert line.target == ["train.py"], option


def test_slurms_notations():
    assert expand_counts("2(x3),1") == (2, 2, 2, 1)
    assert (
        " ".join(expand_hosts("a,n[09-10,7],r[0-1]_b[0-1]"))
        == "a n09 n10 n7 r0_b0 r0_b1 r1_b0 r1_b1"
    )

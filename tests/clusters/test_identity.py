"""Jobs that start at once in one folder keep apart, and each copy knows its node."""

import os
import shutil
import sys

import pytest
from launching.test_launchers import MPIRUN
from support.harness import BIN, ROOT, only_in_full
from support.programs import PLACE, places

from safelaunch.base import timings

pytestmark = pytest.mark.cluster
JOBS = 20
# It meets where torch would, without the seconds that importing torch would cost forty ranks.
EXCHANGE = """
    import os, socket, sys, time
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        import torch.distributed as dist
        store = dist.TCPStore(*address)
        store.set(os.environ["RANK"], sys.argv[1])
        theirs = store.get(str(1 - int(os.environ["RANK"])))
    else:
        is_first = os.environ["RANK"] == "0"
        line = is_first and socket.create_server(("", address[1])).accept()[0]
        while not line:
            try:
                line = socket.create_connection(address)
            except OSError:
                time.sleep(0.1)
        line.sendall(sys.argv[1].encode())
        theirs = line.recv(99)
    os.write(1, b"got %s.\\n" % theirs)
"""
HYDRA = ["mpiexec.mpich", "-n", 2]
APPTAINER = ["apptainer", "--quiet", "exec", "--no-privs"]
BOUND = ["/usr", "/etc", str(ROOT), sys.base_prefix]  # The image is empty, but for these.
LINES = {
    "alone": ["safelaunch", "--devices", 2],
    "MPICH": [*HYDRA, "safelaunch"],
    "Open MPI": [*MPIRUN, "safelaunch"],
    "torchrun": ["torchrun", "--standalone", "--nproc_per_node=2", "--no-python", "safelaunch"],
    "our torchrun": ["safelaunch", "--nproc=2", "--rdzv-backend=c10d", "--rdzv-endpoint=localhost"],
    "uv": ["uv", "run", "--offline", "--no-project", "safelaunch", "--devices", 2],
    "apptainer": [*HYDRA, *APPTAINER, f"--bind={','.join(BOUND)}", "image", BIN / "safelaunch"],
}


def needs(program):
    if not shutil.which(program, path=f"{BIN}:{os.environ['PATH']}"):
        pytest.skip(f"needs {program}")


def each_got_its_own(output, numbers):
    return all(output.count(f"got {number}.") == 2 for number in numbers)


@pytest.mark.parametrize("way", ["MPICH", *map(only_in_full, sorted(LINES.keys() - {"MPICH"}))])
def test_twenty_jobs_never_exchange_a_value(launch, script, tmp_path, way):
    needs("apptainer" if way == "apptainer" else LINES[way][0])
    script(EXCHANGE)
    for folder in (*BOUND, "/tmp", "/proc", "/dev", "/sys"):
        (tmp_path / f"image{folder}").mkdir(parents=True, exist_ok=True)
    for name in ("bin", "lib", "lib64"):
        (tmp_path / "image" / name).symlink_to(f"usr/{name}")
    # Open MPI's own launches race to make one folder.
    envs = [{"OMPI_MCA_orte_tmpdir_base": tmp_path / f"mpi{n}"} for n in range(JOBS)]
    # Sixty imports of torch at once would starve the tests that run beside this one.
    one_core = ["taskset", "--cpu-list", max(os.sched_getaffinity(0))]
    jobs = [launch(*LINES[way], "train.py", n, program=one_core, env=envs[n]) for n in range(JOBS)]
    for number, job in enumerate(jobs):
        assert each_got_its_own(job.ends_with(0, 600).out, [number]), job


@pytest.mark.full
@pytest.mark.parametrize("srun", ["", "srun"])
def test_twenty_slurm_jobs_never_exchange_a_value(sbatch, script, srun):
    line = f"{srun} safelaunch {script(EXCHANGE)} $SLURM_ARRAY_TASK_ID"
    job = sbatch(f"-N2 --array=1-{JOBS}", line).ends_with(0)
    assert each_got_its_own(job.out, range(1, JOBS + 1)), job


def mpich_on_two_nodes(lab, script, ranks, first=""):
    """Its line, with a stand-in for ssh that runs `first` before it enters the node."""
    needs(HYDRA[0])
    on = " ".join(lab.on("$host"))
    ssh = script(f'#!/bin/sh\nshift\nhost=$1\nshift\n{first}\nexec {on} sh -c "$*"', "ssh")
    options = "-launcher-exec", f"./{ssh}", "-launcher", "ssh", "-hosts", "n1,n2", "-n", ranks
    return [*lab.on("login"), HYDRA[0], *options]


def test_ranks_that_mpich_deals_out_in_turns_know_their_nodes(lab, launch, script):
    line = mpich_on_two_nodes(lab, script, 4)
    found = places(launch(script(PLACE), before=line).ends_with(0).out)
    assert [(place["host"], place["NODE_RANK"]) for place in found] == [
        ("n1", "0"),
        ("n2", "1"),
    ] * 2


@pytest.mark.full
def test_a_copy_that_mpich_starts_late_still_learns_the_address(lab, launch, script):
    late = f'[ "$host" = n1 ] || sleep {timings.FIRST_PEER_LINKS + 4}'
    job = launch(script(EXCHANGE), 7, before=mpich_on_two_nodes(lab, script, 2, late)).ends_with(0)
    assert each_got_its_own(job.out, [7]), job


def test_azures_copies_count_each_other(lab, launch, script, tmp_path):
    """From its documented variables, which do not say how many copies a node has."""
    script("import os\nprint(os.environ['LOCAL_WORLD_SIZE'], os.environ['GROUP_WORLD_SIZE'])")
    jobs = []
    for rank in range(6):
        env = {"RANK": rank, "LOCAL_RANK": rank % 3, "NODE_RANK": rank // 3, "WORLD_SIZE": 6}
        env.update(MASTER_ADDR="n1", MASTER_PORT=6105, XDG_CACHE_HOME=tmp_path / str(rank // 3))
        jobs.append(launch("train.py", env=env, before=lab.on(f"n{rank // 3 + 1}")))
    assert [job.ends_with(0).out for job in jobs] == ["3 2\n"] * 6


def test_a_shell_in_a_container_with_its_own_pids_is_no_task(launch, script, tmp_path):
    env = {"SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_STEP_ID": 0}
    env.update(SLURM_PROCID=0, SLURM_NTASKS=2, SLURM_TASK_PID=99999, SLURM_PTY_PORT=1)
    shell = ["unshare", "--pid", "--fork", "--mount-proc", "bash", "--norc"]
    script("")
    with open(tmp_path / script("safelaunch --dry-run train.py; true", "typed")) as typed:
        job = launch(program=shell, env=env, stdin=typed).ends_with(0)
    assert "--overlap" in job.out

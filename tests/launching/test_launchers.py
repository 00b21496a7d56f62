"""Under, over and in place of other launchers."""

import json
import shutil
import signal
import socket

import pytest
from support.harness import only_in_full
from support.programs import ALL_REDUCE, LAST_RANK_STRAYS, PLACE, UNTIL_STOPPED, places

pytestmark = pytest.mark.torch
TORCHRUN = ["torchrun", "--standalone", "--nproc_per_node=2"]
ACCELERATE = ["accelerate", "launch", "--multi_gpu", "--num_processes=2", "--gpu_ids=all"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", 2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def line_for(way):
    ours = ["safelaunch", "--run-dir", "run"]
    accelerate = [*ACCELERATE, f"--main_process_port={free_port()}"]
    if way == "mpirun" and not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    return {
        "torchrun --no-python": [*TORCHRUN, "--no-python", *ours],
        "torchrun -m": [*TORCHRUN, "-m", *ours],
        "accelerate --no_python": [*accelerate, "--no_python", *ours],
        "mpirun": [*MPIRUN, *ours],
        "over torchrun": [*ours, *TORCHRUN],
        "over accelerate": [*ours, *accelerate],
        "via torchrun": [*ours, "--via", "torchrun", "--devices", 2],
        "pasted": [*ours, *TORCHRUN[1:], "--monitor-interval", 1],
    }[way]


WAYS = [
    "torchrun --no-python",
    only_in_full("accelerate --no_python"),
    "over torchrun",
    only_in_full("over accelerate"),
    "via torchrun",
]
WAYS.append(pytest.param("mpirun", marks=pytest.mark.cluster))


@pytest.mark.parametrize("way", WAYS)
def test_a_deadlock_gives_one_report(launch, script, way):
    job = launch(*line_for(way), script(LAST_RANK_STRAYS), "--devices", 2, program=[])
    assert job.wait() == (1 if "--no" in way else 124), job  # torchrun loses its ranks' codes
    assert job.err.count("[collective-mismatch]") == 1
    assert (job.report["culprits"], len(job.report["ranks"])) == ([1], 2)


@pytest.mark.parametrize("way", ["torchrun -m", "pasted", WAYS[-1]])
def test_ranks_are_never_multiplied(launch, script, way):
    job = launch(*line_for(way), script(ALL_REDUCE), program=[]).ends_with(0)
    assert job.out.count("sum 2") == 2 and job.report["outcome"] == "succeeded"


@pytest.mark.parametrize("way", ["over torchrun", "via torchrun"])
def test_exit_codes_stay_true(launch, script, way):
    script("import os, time\nexit(7) if os.environ['RANK'] == '1' else time.sleep(999)")
    assert launch(*line_for(way), "train.py", program=[]).ends_with(7).report["culprits"] == [1]


def test_signals_pass_our_torchrun_by(launch, script, tmp_path):
    script("""
        import os, signal, time
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda number, _: os.write(1, b"got %d\\n" % number))
        time.sleep(2)
        os.write(1, b"up\\n")
        while not os.path.exists("stop"):
            time.sleep(0.1)
    """)
    job = launch(*line_for("via torchrun"), "train.py", program=[]).prints("up\n", 2)
    for number in (signal.SIGUSR1, signal.SIGTERM):
        job.send(number)
        job.prints(f"got {int(number)}", 2)
    (tmp_path / "stop").touch()
    assert job.ends_with(143).out.count("got") == 4


def test_torchruns_own_restart_is_left_to_it(launch, script):
    script(
        "import os, time\nif os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': exit(1)\n"
        "os.write(1, b'second\\n')"
    )
    assert launch(*TORCHRUN, "--max-restarts=1", "train.py").ends_with(0).out == "second\n" * 2


def clouds(node, port):
    hosts = ["localhost", "127.0.0.1"]
    pet = {
        "NNODES": 2,
        "NPROC_PER_NODE": 1,
        "NODE_RANK": node,
        "MASTER_ADDR": hosts[0],
        "MASTER_PORT": port,
    }
    return {
        "Kubeflow": (
            {f"PET_{name}": value for name, value in pet.items()} | {"RANK": node, "WORLD_SIZE": 2},
            [],
        ),
        "SageMaker": (
            {"SM_HOSTS": json.dumps(hosts), "SM_CURRENT_HOST": hosts[node], "SM_MASTER_PORT": port},
            [],
        ),
        "SkyPilot": (
            {"SKYPILOT_NODE_IPS": "\n".join(hosts), "SKYPILOT_NODE_RANK": node},
            ["--master-port", port],
        ),
        "elastic": (
            {},
            [
                "--nnodes=2:3",
                f"--rdzv-endpoint=localhost:{port}",
                "--rdzv-conf=last_call_timeout=1",
            ],
        ),
    }


@pytest.mark.parametrize(
    "cloud", ["Kubeflow", "elastic", *map(only_in_full, ["SageMaker", "SkyPilot"])]
)
def test_two_nodes_under_our_torchrun(launch, script, cloud):
    port = free_port()
    script(ALL_REDUCE)
    jobs = [
        launch(*words, "train.py", env=env)
        for env, words in (clouds(node, port)[cloud] for node in (0, 1))
    ]
    assert [job.ends_with(0).out[:5] for job in jobs] == ["sum 2"] * 2


def test_deepspeeds_variables_and_argument(launch, script):
    """Its launcher is not installed for the tests: these are the variables that it sets."""
    script(PLACE + "import sys\nprint(sys.argv[1:])")
    env = {"WORLD_SIZE": 2, "LOCAL_SIZE": 2, "CROSS_RANK": 0, "CROSS_SIZE": 1}
    env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
    jobs = [
        launch(
            f"--local_rank={rank}",
            "train.py",
            "--devices",
            2,
            env={**env, "RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in (0, 1)
    ]
    (place,) = places(jobs[1].ends_with(0).out)
    assert (place["RANK"], place["MASTER_PORT"]) == ("1", str(env["MASTER_PORT"]))
    assert "['--local_rank=1', '--devices', '2']" in jobs[1].out


@pytest.mark.full
def test_two_jobs_on_one_c10d_endpoint_both_finish(launch, script, tmp_path):
    script(UNTIL_STOPPED.replace('"stop"', "sys.argv[1]").replace("import os", "import sys, os"))
    words = ["--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}", "train.py"]
    jobs = {name: launch(*words, name).prints("training") for name in ("first", "second")}
    for name, job in jobs.items():
        (tmp_path / name).touch()
        job.ends_with(0)
    assert "is taken, so this job's rendezvous uses port" in jobs["second"].err


def test_standalone_ignores_what_kubeflow_has_told_torchrun(launch, script):
    words = ["--dry-run", "--standalone", "--tee", 3, script("")]
    assert "--nnodes=1" in launch(*words, env={"PET_NNODES": 2}).ends_with(0).out


def test_a_store_that_died_with_rank_0_is_named(launch, script):
    script("""
        import os, time, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        while dist.get_rank():
            dist.distributed_c10d._get_default_store().add("count", 1)
            time.sleep(0.1)
    """)
    job = launch("--devices", 2, "train.py").ends_with(1)
    assert "rank 0 holds the job's store" in job.err and "--via torchrun" in job.err

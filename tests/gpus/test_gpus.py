"""Which GPUs there are, and what their readings mean. No real GPU has given any of these."""

import pytest
from launching.test_plans import planned
from support.histories import account, evidence, gone

from safelaunch.base import procfs
from safelaunch.explain import failures
from safelaunch.explain.hosts import with_hosts
from safelaunch.judge import gpu_work as judged
from safelaunch.model import Gpu, GpuFault, GpuReading
from safelaunch.model import gpu_faults as faults
from safelaunch.plan import Run, commands
from safelaunch.report import text
from safelaunch.sites import visible_gpus


def reading(busy=100, memory=0, watts=100.0, number=0, **more):
    more = {"uuid": f"GPU-{number}a", "most_watts": 400.0, **more}
    return GpuReading(number, busy=busy, memory=memory, watts=watts, **more)


@pytest.mark.parametrize(
    ("readings", "state"),
    [
        ([reading(memory=60)], Gpu.WORKS),
        ([reading(watts=350.0)], Gpu.WORKS),
        ([reading(watts=43.0, most_watts=70.0)], Gpu.SPINS),
        ([reading(busy=40)], Gpu.WORKS),
        ([reading(), reading(memory=60)], Gpu.WORKS),
        ([reading()], Gpu.SPINS),
        ([reading(memory=1)], Gpu.SPINS),
        ([reading(most_watts=0.0)], Gpu.SPINS),
        ([reading(busy=2, memory=1)], Gpu.IDLE),
        ([reading(busy=None)], Gpu.UNSEEN),
        ([reading(), reading(busy=None)], Gpu.UNSEEN),
        ([], Gpu.UNSEEN),
    ],
)
def test_states(readings, state):
    assert judged.state_of(readings) is state


def test_a_rank_that_nvml_does_not_list_may_use_any_visible_gpu_that_is_not_a_peers():
    every = [reading(number=n, pids=(10 + n,)) for n in range(4)]

    def candidates(visible):
        return [each.number for each in judged.unclaimed(every, visible, ours=[11])]

    assert (candidates([]), candidates(["1", "GPU-3"])) == ([0, 2, 3], [3])


@pytest.mark.parametrize(
    ("xids", "named", "is_hardware_fault"),
    [
        ([(79, 5.0)], 79, True),
        ([(43, 9.0), (48, 9.0), (45, 8.0)], 48, True),
        ([(31, 5.0)], 31, False),
        ([(121, 5.0), (31, 5.0)], 31, False),
        ([(121, 5.0)], 121, False),
        ([(94, 5.0)], 94, False),
        ([(79, 5000.0)], None, None),
    ],
)
def test_a_recent_xid_is_named_and_only_some_blame_the_host(xids, named, is_hardware_fault):
    fault = faults.fault_of([reading(), reading(number=1, xids=tuple(xids))], seconds=60)
    assert (fault and (fault.gpu, fault.xid)) == (named and (1, named))
    assert (fault and faults.is_hardware_fault(fault)) == is_hardware_fault


def test_an_old_ecc_error_is_no_fault():
    found = [faults.fault_of([reading(ecc_errors=1, ecc_age=age)], seconds=60) for age in (5, 500)]
    assert list(map(faults.is_hardware_fault, found)) == [True, False]


@pytest.mark.parametrize(
    ("error", "xid", "cause", "hosts"),
    [
        ("KeyError: 'lr'", 79, "rank-crashed", ()),
        ("OutOfMemoryError: CUDA out of memory", 48, "rank-crashed", ()),
        ("RuntimeError: CUDA error: unspecified launch failure", 79, "gpu-fault", ("n1",)),
        ("RuntimeError: CUDA error: unspecified launch failure", 121, "rank-crashed", ()),
        ("RuntimeError: CUDA error: devices are busy or unavailable", 0, "rank-crashed", ()),
    ],
)
def test_the_scripts_own_error_stands_beside_a_gpus_event(error, xid, cause, hosts):
    seen = evidence([gone(0, 1, error=error, gpu_fault=GpuFault(3, xid=xid) if xid else None)])
    verdict = with_hosts(failures.explain(seen), seen)
    assert (verdict.cause, verdict.hosts) == (cause, hosts)
    assert not xid or f"its GPU 3 raised Xid {xid}" in text.screen(account(verdict, seen))


@pytest.mark.parametrize(
    ("words", "used"), [("", "4 5 6 7"), ("--devices 2", "4 5"), ("--devices 1,3", "5 7")]
)
def test_which_gpus_are_the_jobs(words, used):
    assert planned("", words, gpus=tuple("4567")).gpus == tuple(used.split())


def host(root, nvidia=0, amd=0, given=None):
    """As the kernel's amdkfd documents its topology: the first node is the CPU."""
    (root / "dev/dri").mkdir(parents=True)
    for number in range(nvidia):
        (root / f"dev/nvidia{number}").touch()
    for node in range(amd + 1 if amd else 0):
        (folder := root / f"sys/class/kfd/kfd/topology/nodes/{node}").mkdir(parents=True)
        facts = f"simd_count {440 * bool(node)}\ndrm_render_minor {node and 127 + node}\n"
        (folder / "properties").write_text(f"cpu_cores_count 0\n{facts}")
    for number in range(amd if given is None else given):
        (root / f"dev/dri/renderD{128 + number}").touch()
    return str(root)


def test_visible_devices_end_at_the_first_gpu_that_does_not_exist(tmp_path):
    given = {"CUDA_VISIBLE_DEVICES": "0,2,7,1"}
    assert visible_gpus.visible(given, host(tmp_path, nvidia=3))[0] == ("0", "2")


def variables(given):
    pairs = (each.split("=") for each in given.split())
    return {f"{name}_VISIBLE_DEVICES": value for name, value in pairs}


@pytest.mark.parametrize(
    ("hardware", "given", "names", "variable"),
    [
        ({"amd": 4}, "", "0 1 2 3", visible_gpus.HIP),
        ({"amd": 4, "given": 2}, "", "0 1", visible_gpus.HIP),
        ({"amd": 4}, "CUDA=3", "3", visible_gpus.CUDA),
        ({"amd": 4}, "ROCR=2,3 CUDA=0", "2 3", visible_gpus.ROCR),
        ({}, "ROCR=GPU-4f,2", "GPU-4f 2", visible_gpus.ROCR),
        ({}, "ROCR=1,2,3 HIP=0,2 CUDA=1", "0 2", visible_gpus.HIP),
        ({}, "ROCR=1,2 CUDA=0", "0", visible_gpus.CUDA),
        ({"nvidia": 2, "amd": 1}, "ROCR=0 HIP=0", "0 1", visible_gpus.CUDA),
        ({"nvidia": 2}, "CUDA=0,0", "", visible_gpus.CUDA),
        ({"nvidia": 2}, "CUDA=1,x,0", "1", visible_gpus.CUDA),
    ],
)
def test_which_are_visible(tmp_path, hardware, given, names, variable):
    found = visible_gpus.visible(variables(given), host(tmp_path, **hardware))
    assert found == (tuple(names.split()), variable)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [("HIP=4,5,7", "HIP=4,7"), ("ROCR=4,5,7", "ROCR=4,7"), ("HIP=4,5,7 CUDA=", "HIP=4,7 CUDA=4,7")],
)
def test_amds_are_picked_in_the_users_own_variable(launch, script, given, wanted):
    script("import os\nprint(*sorted(f'{n}={v}' for n, v in os.environ.items() if 'VISIBLE' in n))")
    env = [f"{name}={value}" for name, value in variables(given).items()]
    before = ["env", "-u", visible_gpus.CUDA, *env]
    job = launch("--devices", "0,2", "train.py", before=before).ends_with(0)
    assert set(job.out.split()) == {f"{name}={value}" for name, value in variables(wanted).items()}
    job = launch("--devices", 4, "train.py", before=before).ends_with(125)
    assert f"list more GPUs in {next(iter(variables(given)))}" in job.err


def test_the_older_name_for_error_handling_is_not_overridden():
    def handling(given):
        envs, _ = commands.build(planned(given, "--devices 2"), Run())
        return envs[0]["TORCH_NCCL_ASYNC_ERROR_HANDLING"]

    assert (handling(""), handling("NCCL_ASYNC_ERROR_HANDLING=0")) == ("1", "0")


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"/job/cpu.max": "450000 100000\n"}, 4),
        ({"/job/cpu.max": "max 100000\n"}, 0),
        ({"/cpu.max": "50000 100000\n"}, 1),
        ({"/cpu/old/cpu.cfs_quota_us": "200000\n", "/cpu/old/cpu.cfs_period_us": "100000\n"}, 2),
        ({"/cpu/old/cpu.cfs_quota_us": "-1\n", "/cpu/old/cpu.cfs_period_us": "100000\n"}, 0),
    ],
)
def test_a_containers_cpu_quota(monkeypatch, files, cpus):
    files = {f"/sys/fs/cgroup{name}": text for name, text in files.items()}
    files["/proc/self/cgroup"] = "3:cpu,cpuacct:/old\n0::/job\n"
    monkeypatch.setattr(procfs, "read", lambda path: files.get(path, "").encode())
    assert procfs.cpu_quota() == cpus


def test_a_job_ends_in_silence_where_nvml_cannot_be_loaded(launch, script):
    script("import time\ntime.sleep(2)")
    job = launch("--devices", 2, "--preflight", "off", "train.py", env={visible_gpus.CUDA: "0,1"})
    _, warning = job.ends_with(0).err.splitlines()
    assert "no rank joined a process group" in warning


PROBED = """
import sys
nccl = sys.modules["_safelaunch_probe.nccl"]
for sends in (False, True):
    nccl._begin_capture(bool)
    print(nccl.may_be_dumped())
    sends and nccl.record_send_or_receive()
    nccl._end_capture(bool)
    print(nccl.may_be_dumped())
"""


def test_the_probe_dumps_nothing_that_a_graph_has_captured(launch):
    output = launch("-c", PROBED).ends_with(0).out
    assert output.split() == ["False", "True", "False", "False"]

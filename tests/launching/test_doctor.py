"""doctor and the preflight. The fixtures are written from documented formats, not recorded."""

import json
import os
import struct
import sys

import pytest
from support.harness import BIN

from launching.test_plans import planned
from safelaunch.config.command import Command
from safelaunch.doctor import connections, environment, hardware, risk, trials
from safelaunch.doctor.finding import Finding

TOPOLOGY = """\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\x1b[0m
GPU0\t X \tNV4\tSYS\tPXB\t0-31\t0
GPU1\tNV4\t X \tPHB\tSYS\t0-31\t0
GPU2\tSYS\tPHB\t X \tSYS\t32-63\t1
NIC0\tPXB\tSYS\tSYS\t X

Legend:

  X    = Self
"""
NVIDIA_SMI = f"""#!/bin/sh
case "$*" in
  topo*) printf '%s' '{TOPOLOGY}' ;;
  --query-gpu=index,uuid*) printf '0, GPU-a\\n1, GPU-b\\n2, GPU-c\\n' ;;
  --query-compute-apps=pid,gpu_uuid*) [ -z "$IN_USE" ] || echo "4242, $IN_USE" ;;
  --query-gpu*) echo 'NVIDIA RTX A6000, 535.104.05'; echo 'NVIDIA RTX A6000, 535.104.05' ;;
  --query-compute-apps*) echo '4242, 30100 MiB' ;;
esac
"""
# Stands where the job's Python would run exercise.py. With no MANNER, all is well.
PAIRS = f"""#!{sys.executable}
import os, sys, time
if sys.argv[-1] != "pairs":
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
print("tried", os.environ.get("CUDA_VISIBLE_DEVICES"), file=open("tries", "a"), flush=True)
print("a copy from GPU 0 to GPU 1", flush=True)
manner = os.environ.get("MANNER", "")
tries, is_off = open("tries").read().count("tried"), os.environ["NCCL_P2P_DISABLE"] == "1"
if manner == "cold" and tries == 1:
    time.sleep(9999)
if manner == "pcie" and not is_off and "NCCL_P2P_LEVEL" not in os.environ:
    exit(1)
if manner == "full":
    exit(3 if tries > 2 else tries % 2)
if manner == "broken" or (manner in ("hangs", "corrupts") and not is_off):
    time.sleep(9999) if manner == "hangs" else exit(4)
if manner == "raises":
    raise RuntimeError("NCCL error 2\\nLast error:\\nError while creating shared memory segment")
"""


def machine(root, kind="DMA-FQ", acs=0, config_size=4096, cmdline="ro quiet", flags="fpu"):
    def write(path, data):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data if isinstance(data, bytes) else data.encode() + b"\n")

    bridge, config = "sys/devices/pci0000:00/0000:00:01.1", bytearray(4096)
    struct.pack_into("<I", config, 0x100, 0x2A0 << 20 | 0x10001)  # error reporting, then ACS
    struct.pack_into("<IHH", config, 0x2A0, 0x1000D, 0x5F, acs)
    write(f"{bridge}/config", bytes(config[:config_size]))
    write(f"{bridge}/0000:01:00.0/vendor", "0x10de")
    write(f"{bridge}/0000:01:00.0/class", "0x030000")
    (root / "sys/bus/pci/devices").mkdir(parents=True)
    (root / "sys/bus/pci/devices/0000:01:00.0").symlink_to(f"../../../../{bridge}/0000:01:00.0")
    if kind is not None:
        write(f"sys/kernel/iommu_groups/14/{'type' if kind else 'name'}", kind)
        (root / bridge / "0000:01:00.0/iommu_group").symlink_to(
            "../../../../kernel/iommu_groups/14"
        )
    write("proc/cmdline", cmdline)
    write("proc/cpuinfo", f"vendor_id\t: AuthenticAMD\nflags\t\t: {flags}")
    write("proc/sys/kernel/random/boot_id", "first boot")
    write("proc/driver/nvidia/version", "NVRM version: 535.104.05")
    return str(root)


@pytest.fixture
def with_gpus(script, tmp_path, monkeypatch):
    script(NVIDIA_SMI, "bin/nvidia-smi")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{BIN}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    return str(tmp_path / script(PAIRS, "bin/pairs"))


@pytest.mark.parametrize(
    ("fixture", "iommu", "acs"),
    [
        ({}, "warning", "ok"),
        ({"kind": "DMA", "acs": 0x1D}, "warning", "warning"),
        ({"kind": "identity", "config_size": 64}, "ok", "not applicable"),
        ({"kind": None}, "ok", "ok"),
        ({"kind": ""}, "warning", "ok"),
        ({"kind": "", "cmdline": "amd_iommu=on iommu=pt"}, "ok", "ok"),
        ({"flags": "fpu hypervisor sse"}, "not applicable", "not applicable"),
    ],
)
def test_iommu_and_acs(tmp_path, fixture, iommu, acs):
    cpu, *rest = hardware.check(True, machine(tmp_path, **fixture))
    assert cpu.saw.startswith("AuthenticAMD") and [finding.status for finding in rest] == [
        iommu,
        acs,
    ]


def test_nvidia_smi(with_gpus):
    assert hardware.links(TOPOLOGY) == {(0, 1): "NV4", (0, 2): "SYS", (1, 2): "PHB"}
    assert (hardware.some_lack_nvlink(["0", "1"]), hardware.some_lack_nvlink(["1", "2"])) == (
        False,
        True,
    )
    saw = [finding.saw for finding in hardware.check_driver()]
    assert (
        saw[0] == "2 GPUs: NVIDIA RTX A6000, driver 535.104.05" and "pid 4242 (30100 MiB)" in saw[2]
    )


def test_an_nvidia_smi_that_hangs(with_gpus, script, timings):
    script("#!/bin/sh\nexec sleep 9999", "bin/nvidia-smi")
    timings.NVIDIA_SMI_ANSWERS = 0.5
    assert [finding.status for finding in hardware.check_driver()] == ["failed"]


@pytest.mark.parametrize(
    ("installed", "wrong"),
    [
        (
            "torch-2.0.0 torchvision-0.14.1 lightning-2.0.1 pytorch_lightning-1.9.3",
            ["torchvision", "lightning"],
        ),
        ("torch-1.13.1 torchvision-0.14.1 torchaudio-0.13.1", []),
        (
            "torch-2.4.1+cu121 torchvision-0.19.1+cu118 torchaudio-2.3.0",
            ["torchvision", "torchaudio"],
        ),
        ("torch-2.13.0+cpu", ["torch"]),
        ("numpy-2.0", ["torch"]),
    ],
)
def test_packages(tmp_path, installed, wrong):
    for name in installed.split():
        (tmp_path / f"{name}.dist-info").mkdir()
    found = environment.check(environment.in_folders([str(tmp_path), "/absent"]), gpus=2)
    assert [finding.check for finding in found if finding.is_wrong] == wrong


@pytest.mark.parametrize(
    ("setting", "names", "chosen"),
    [
        ("", "lo eth0 ib0", "ib0"),
        ("", "lo docker0 br-1 eth0", "br-1 eth0"),
        ("", "lo docker0", "docker0"),
        ("eth", "eth0 eth10 en0", "eth0 eth10"),
        ("=eth1", "eth1 eth10", "eth1"),
        ("^=eth1,lo", "lo eth1 eth10", "eth10"),
    ],
)
def test_nccls_choice_of_interface(setting, names, chosen):
    assert connections.nccl_choice(setting, names.split()) == chosen.split()


@pytest.mark.parametrize(
    ("manner", "status", "says"),
    [
        ("", "ok", "copies correctly"),
        ("hangs", "warning", "GPU 0 to GPU 1 hung, and it works with peer-to-peer off"),
        ("corrupts", "warning", "gave wrong data, and it works"),
        ("broken", "failed", "also with peer-to-peer off"),
        ("cold", "ok", "at the second try"),
        ("pcie", "warning", "it works with peer-to-peer only over NVLink"),
        ("full", "not applicable", ""),
    ],
)
def test_peer_to_peer_is_tried_and_then_tried_again(with_gpus, timings, manner, status, says):
    timings.TRIAL_STEPS = 3
    finding = trials.peer_to_peer(with_gpus, {"MANNER": manner}, stop=lambda: False)
    assert finding.status == status and says in finding.saw
    cure = "NCCL_P2P_LEVEL=NVL" if manner == "pcie" else "NCCL_P2P_DISABLE=1"
    assert finding.cure == (cure if status == "warning" else "")


def test_an_error_in_the_trial_is_shown_blames_no_host_and_is_not_repeated(with_gpus, tmp_path):
    root = machine(tmp_path / "root")
    finding = assessed(with_gpus, "--devices 1,2", root, "raises")
    assert "NCCL error 2 Error while creating shared memory segment" in finding.saw
    assert not finding.hosts and "faulty" not in finding.fix
    tries = (tmp_path / "tries").read_text()
    assert assessed(with_gpus, "--devices 1,2", root, "raises") == finding
    assert (tmp_path / "tries").read_text() == tries


def test_a_torchvision_whose_version_fits_must_still_import(script, tmp_path):
    script("raise RuntimeError('operator torchvision::nms does not exist')", "torchvision.py")
    fits = Finding("torchvision", "ok", "0.28.0")
    finding = environment.check_import(fits, sys.executable, {"PYTHONPATH": str(tmp_path)}, bool)
    assert finding.status == "warning" and "torchvision::nms does not exist" in finding.saw
    script("", "torchvision.py")
    assert (
        environment.check_import(fits, sys.executable, {"PYTHONPATH": str(tmp_path)}, bool) == fits
    )


def assessed(python, words, root, manner="corrupts"):
    variables = f"MANNER={manner} XDG_CACHE_HOME={root}"
    return risk.assess(
        planned(variables, words, Command((), python), gpus=tuple("012")), bool, root
    )


@pytest.mark.parametrize(
    ("words", "in_use", "used"), [("--devices 0,2", "", "0,2"), ("", "GPU-a", "1,2")]
)
def test_a_trial_uses_no_neighbours_gpu(with_gpus, tmp_path, monkeypatch, words, in_use, used):
    monkeypatch.setenv("IN_USE", in_use)
    assessed(with_gpus, words, machine(tmp_path / "root"))
    assert set((tmp_path / "tries").read_text().splitlines()) == {f"tried {used}"}


def test_the_result_is_kept_until_a_reboot_or_a_new_driver(with_gpus, tmp_path):
    root = machine(tmp_path / "root")

    def tries():
        assert assessed(with_gpus, "--devices 1,2", root).status == "warning"
        return (tmp_path / "tries").read_text().count("tried")

    assert assessed(with_gpus, "--devices 0,1", root).status == "ok"  # NVLink
    assert [tries(), tries()] == [4, 4]
    for count, changed in ((8, "sys/kernel/random/boot_id"), (12, "driver/nvidia/version")):
        (tmp_path / "root/proc" / changed).write_text("new")
        assert tries() == count


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("env", "options", "exported"),
    [
        ({"MANNER": "corrupts"}, [], "1"),
        ({"MANNER": ""}, [], "None"),
        ({"MANNER": "broken"}, [], "None"),
        ({"MANNER": "corrupts", "NCCL_P2P_DISABLE": "0"}, [], "0"),
        ({"MANNER": "corrupts"}, ["--preflight", "off"], "None"),
    ],
)
def test_a_launch_on_a_host_at_risk(with_gpus, launch, script, tmp_path, env, options, exported):
    if os.geteuid():
        pytest.skip("needs root")
    mount = f'mount --bind {machine(tmp_path / "root")}/sys /sys && exec "$@"'
    script("import os\nos.write(1, f\"{os.environ.get('NCCL_P2P_DISABLE')} \".encode())")
    words = ["--python", with_gpus, "--devices", 2, *options, "train.py"]
    env = {**env, "CUDA_VISIBLE_DEVICES": "1,2", "PATH": os.environ["PATH"]}
    job = launch(*words, env=env, before=["unshare", "--mount", "sh", "-c", mount, "sh"]).ends_with(
        0
    )
    assert job.out.split() == [exported] * 2
    assert all(word in job.err for word in ("exporting", "iommu=pt", "DataParallel")) == (
        exported == "1"
    )


def test_passive_checks_print_only_what_is_wrong(launch, script):
    job = launch(script(""), env={"CUDA_LAUNCH_BLOCKING": 1}).ends_with(0)
    assert job.err.count("\n") == 2 and "CUDA_LAUNCH_BLOCKING=1 is set" in job.err


@pytest.mark.torch
def test_doctor_runs_a_real_all_reduce_and_tells_no_secret(launch):
    env = {
        "https_proxy": "http://me:hunter2@127.0.0.1:9",
        "HF_TOKEN": "hunter2",
        "NCCL_BLOCKING_WAIT": 1,
    }
    job = launch("doctor", "--json", env=env).ends_with(0)
    checks = {check["check"]: check for check in json.loads(job.out)["checks"]}
    assert checks["gloo all-reduce"]["saw"].startswith("the sum is right on 2 ranks")
    assert checks["variables"]["fix"] == "set TORCH_NCCL_BLOCKING_WAIT instead"
    assert checks["nccl all-reduce"]["status"] == "not applicable"
    assert "hunter2" not in job.out + job.err and "testing an all-reduce" in job.err


@pytest.mark.torch
@pytest.mark.full
def test_a_failure_fails_doctor_and_a_full_preflight(launch, script):
    env = {"GLOO_SOCKET_IFNAME": "absent0"}
    assert "\n2 failed" in launch("doctor", env=env).ends_with(1).out
    job = launch("--preflight", "full", script("print('ran')"), env=env).ends_with(125)
    assert "the preflight failed (gloo interface, gloo all-reduce)" in job.err and not job.out


def test_a_bad_settings_file_is_an_error_and_no_checks_are_promised(launch, script):
    script("zebra = 1", "safelaunch.toml")
    job = launch("doctor").ends_with(125)
    assert "zebra" in job.err and "checks below" not in job.out

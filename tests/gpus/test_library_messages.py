"""The messages that advice.toml looks for are still in the libraries that the lab installs."""

import mmap
import re

import pytest
from gpu_lab import VENV

from safelaunch.report import advice

# For each entry that matches an error: its messages, and the file that holds each.
MESSAGES = {
    "too-few-gpus": {
        "your machine only has": "lightning/fabric/utilities/device_parser.py",
        "invalid device ordinal": "nvidia/*/lib/libcudart.so*",
    },
    "error-in-a-kernel": {
        "device-side assert triggered": "nvidia/*/lib/libcudart.so*",
        "an illegal memory access was encountered": "nvidia/*/lib/libcudart.so*",
    },
    "port-in-use": {"EADDRINUSE": "torch/lib/libtorch_cpu.so"},
    "unused-parameters": {
        "Expected to have finished reduction": "torch/lib/libtorch_cpu.so",
        "not used in producing the loss": "lightning/pytorch/strategies/ddp.py",
    },
    "marked-ready-twice": {"mark a variable ready": "torch/lib/libtorch_cpu.so"},
    "different-models": {
        "DDP expects same model": "torch/lib/libtorch_cpu.so",
        "appears not to match sizes": "torch/lib/libtorch_cpu.so",
        "appears not to match strides": "torch/lib/libtorch_cpu.so",
    },
    "anothers-data": {
        "Invalid mt19937 state": "torch/lib/libtorch_cpu.so",
        "allocate more than 1EB": "torch/lib/libc10_cuda.so",
    },
    "shared-gpu": {"Multiple Ranks are using the same GPU": "nvidia/nccl/lib/libnccl.so*"},
}
MESSAGES["too-few-gpus-in-slurm"] = MESSAGES["too-few-gpus"]
ABOUT_THE_SCRIPT = {"parser-refuses-devices", "script-refuses-devices"}


def holds(pattern, message):
    for path in VENV.glob(f"lib/*/site-packages/{pattern}"):
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            if data.find(message.encode()) >= 0:
                return True
    return False


@pytest.mark.gpu_lab
@pytest.mark.parametrize(
    "entry", [e for e in advice.RULES if "error" in e.when], ids=lambda e: e.name
)
def test_an_entry_matches_messages_that_its_library_still_has(entry):
    assert entry.name in MESSAGES.keys() | ABOUT_THE_SCRIPT
    for message, pattern in MESSAGES.get(entry.name, {}).items():
        assert re.search(entry.when["error"], message)
        assert holds(pattern, message), f"{message!r} is not in {pattern}"

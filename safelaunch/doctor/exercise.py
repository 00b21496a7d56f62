"""A script that moves data with torch and checks the result. `trials.py` runs it as a child.

It runs under the job's own Python, so it must import nothing from safelaunch. safelaunch imports
it only for its constants, so it must not import torch at the top either.

    exercise.py gloo|nccl    as one rank of a job: an all-reduce
    exercise.py pairs        alone: a copy between each pair of GPUs, then NCCL across them all
"""

import importlib
import itertools
import os
import sys
from typing import Any

CANNOT_TEST = 3  # the exit code if there are too few GPUs, or one has no free memory
WRONG_DATA = 4  # the exit code if a copy or a sum is wrong
# `pairs` prints a line that matches this before each step, so that a hang's step is known.
STEP = "(?:a copy from|an NCCL all-reduce) .*"
_SIZE = 1 << 20  # elements in each tensor


def all_reduce(torch: Any, backend: str) -> None:
    """Join the job's process group, and raise an error unless an all-reduce gives the right sum."""
    dist = torch.distributed
    device = "cpu"
    if backend == "nccl":
        device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    world = dist.get_world_size()
    pattern = torch.arange(_SIZE, device=device)
    data = pattern + dist.get_rank()
    dist.all_reduce(data)
    if not torch.equal(data, pattern * world + world * (world - 1) // 2):
        raise ValueError("the all-reduce gave a wrong sum")
    dist.barrier()
    dist.destroy_process_group()


def pairs(torch: Any) -> None:
    """Test a copy between each pair of GPUs, and then NCCL. Exit with a code if that fails."""
    gpus = range(torch.cuda.device_count())
    pattern = torch.arange(_SIZE)
    if len(gpus) < 2:
        print("torch sees fewer than two GPUs", flush=True)
        sys.exit(CANNOT_TEST)
    # These variables affect only NCCL. If they restrict peer-to-peer, our own copies go through
    # host memory too, as NCCL's would.
    via_host = os.environ.get("NCCL_P2P_DISABLE") == "1" or "NCCL_P2P_LEVEL" in os.environ
    # CUDA starts slowly, so start it now: the time limit is much shorter after our first line.
    for gpu in gpus:
        pattern.to(f"cuda:{gpu}")
    for source, target in itertools.permutations(gpus, 2):
        print(f"a copy from GPU {source} to GPU {target}", flush=True)
        data = (pattern + source).to(f"cuda:{source}")
        copy = (data.cpu() if via_host else data).to(f"cuda:{target}")
        if not torch.equal(copy.cpu(), pattern + source):
            sys.exit(WRONG_DATA)
    print("an NCCL all-reduce across the GPUs", flush=True)
    parts = [pattern.to(f"cuda:{gpu}") for gpu in gpus]
    importlib.import_module("torch.cuda.nccl").all_reduce(parts)
    if not all(torch.equal(part.cpu(), pattern * len(gpus)) for part in parts):
        sys.exit(WRONG_DATA)


if __name__ == "__main__":
    del sys.path[0]  # This is our own folder, whose modules could shadow ones that torch imports.
    library = importlib.import_module("torch")
    if sys.argv[1] != "pairs":
        all_reduce(library, sys.argv[1])
        sys.exit()
    try:
        pairs(library)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        print("a GPU has no free memory", flush=True)
        sys.exit(CANNOT_TEST)

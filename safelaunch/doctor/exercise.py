"""Run by the job's own Python, never imported by the launcher: move data, and check it.

exercise.py gloo|nccl    as a rank: an all-reduce
exercise.py pairs        alone: a copy between each pair of GPUs, then NCCL across them all
"""

import importlib
import itertools
import os
import sys
from typing import Any

CANNOT_TEST = 3  # These two are exit codes.
WRONG_DATA = 4
STEP = "(?:a copy from|an NCCL all-reduce) .*"  # matches the line that announces each step
_SIZE = 1 << 20


def all_reduce(torch: Any, backend: str) -> None:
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
    gpus = range(torch.cuda.device_count())
    pattern = torch.arange(_SIZE)
    if len(gpus) < 2:
        print("torch sees fewer than two GPUs", flush=True)
        sys.exit(CANNOT_TEST)
    # The variables are NCCL's alone, so for our own copies we do what it does: go by the host.
    by_host = os.environ.get("NCCL_P2P_DISABLE") == "1" or "NCCL_P2P_LEVEL" in os.environ
    for gpu in gpus:  # CUDA starts slowly, and before our first line there is time for that.
        pattern.to(f"cuda:{gpu}")
    for source, target in itertools.permutations(gpus, 2):
        print(f"a copy from GPU {source} to GPU {target}", flush=True)
        data = (pattern + source).to(f"cuda:{source}")
        copy = (data.cpu() if by_host else data).to(f"cuda:{target}")
        if not torch.equal(copy.cpu(), pattern + source):
            sys.exit(WRONG_DATA)
    print("an NCCL all-reduce across the GPUs", flush=True)
    parts = [pattern.to(f"cuda:{gpu}") for gpu in gpus]
    importlib.import_module("torch.cuda.nccl").all_reduce(parts)
    if not all(torch.equal(part.cpu(), pattern * len(gpus)) for part in parts):
        sys.exit(WRONG_DATA)


if __name__ == "__main__":
    del sys.path[0]  # It is this folder, whose modules are not for torch to find.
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

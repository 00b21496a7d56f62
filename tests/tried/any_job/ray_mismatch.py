"""Ray Train workers deadlock: the report should give both lines, and --stall-timeout end it."""

import os
import sys
import tempfile
import time

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray
import torch
import torch.distributed as dist
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, prepare_model


def train(config):
    rank = ray.train.get_context().get_world_rank()
    model = prepare_model(torch.nn.Linear(4, 1))
    print(f"ready {rank} {os.getpid()}", flush=True)
    for step in range(6):
        loss = model(torch.randn(2, 4)).sum()
        loss.backward()
        if rank == 1 and step == 3:
            if config["healthy"]:
                time.sleep(15)
            else:
                dist.barrier()
    ray.train.report({"loss": loss.item()})


if __name__ == "__main__":
    ray.init(
        address="local",
        num_cpus=3,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=100_000_000,
    )
    with tempfile.TemporaryDirectory() as results:
        TorchTrainer(
            train,
            train_loop_config={"healthy": "--healthy" in sys.argv},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=results),
        ).fit()
    ray.shutdown()
    print("finished")

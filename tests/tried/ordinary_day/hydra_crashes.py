"""Run: safelaunch --devices 2 hydra_crashes.py +case={key,target}."""

import logging

import hydra
import torch.distributed as dist


@hydra.main(version_base=None)
def main(config):
    dist.init_process_group("gloo")
    logging.getLogger("train").info("rank %d has started", dist.get_rank())
    if config.case == "key" and dist.get_rank() == 1:
        print(config.learning_rate)
    if config.case == "target":
        hydra.utils.instantiate({"_target_": "torch.nn.Linear", "width": 3})
    dist.barrier()


main()

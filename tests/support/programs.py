"""Scripts that several tests run."""

import ast

LIGHTNING = """
import os, torch
import {package} as L

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.batches = torch.nn.Linear(4, 1), 0
    def training_step(self, batch, index):
        self.batches += 1
        return self.net(batch).square().mean()
    def test_step(self, batch, index):
        pass
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

def main():
    {before}
    model = Model()
    data = torch.utils.data.DataLoader(torch.randn(24, 4), num_workers={workers})
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = L.Trainer({arguments}max_epochs=1, **quiet)
    trainer.fit(model, data)
    {after}
    seen = type(trainer.strategy.cluster_environment).__name__ if trainer.world_size > 1 else ""
    share = f"{{model.batches}} batches as one of {{trainer.world_size}}"
    os.write(1, f"trained {{share}} {{seen}}\\n".encode())

if __name__ == "__main__":
    main()
"""


def lightning(arguments="", package="pytorch_lightning", workers=0, before="", after=""):
    arguments += ", " * bool(arguments)
    return LIGHTNING.format_map(locals())


def trained_on(ranks, output, environment=""):
    """Every rank was in one group, and had its share of the data."""
    return output.count(f"trained {24 // ranks} batches as one of {ranks} {environment}") == ranks


ALL_REDUCE = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
os.write(1, f"sum {int(total)} at {os.environ['MASTER_ADDR']}\\n".encode())
dist.barrier()
dist.destroy_process_group()
"""

LAST_RANK_STRAYS = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank() == dist.get_world_size() - 1:
    dist.barrier()
dist.all_reduce(torch.ones(1))
"""

UNTIL_STOPPED = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
os.write(1, b"training\\n")
stop = torch.zeros(1)
while not stop:
    time.sleep(0.05)
    stop += os.path.exists("stop")
    dist.all_reduce(stop)
dist.destroy_process_group()
"""

PLACE = """
import os
names = "RANK LOCAL_RANK NODE_RANK WORLD_SIZE MASTER_ADDR MASTER_PORT SAFELAUNCH_RUN_ID".split()
names += "SLURM_PROCID SLURM_NTASKS SLURM_NTASKS_PER_NODE SLURM_CPUS_PER_TASK SLURM_JOB_ID".split()
names += "CUDA_VISIBLE_DEVICES TORCHELASTIC_RUN_ID SAFELAUNCH_LEADER EXTRA".split()
seen = {name: os.environ.get(name) for name in names}
os.write(1, f"\\nplace {dict(seen, host=os.uname().nodename)!r}\\n".encode())
"""


def places(output):
    found = [
        ast.literal_eval(line[6:]) for line in output.splitlines() if line.startswith("place ")
    ]
    return sorted(found, key=lambda place: int(place["RANK"] or 0))

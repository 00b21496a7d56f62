"""FSDP2, with gradient accumulation, periodic evaluation and a full checkpoint."""

from dataclasses import dataclass

import helpers
import torch
import torch.distributed as dist
from helpers import Meter, log
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


@dataclass
class Config:
    epochs: int = 2
    accumulation: int = 2
    evaluate_every: int = 4
    log_every: int = 2
    profile: bool = False
    output: str = "output"


class Engine:
    def __init__(self, config):
        self.config, self.step = config, 0
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        self.model = helpers.Classifier(width=24)
        for block in self.model.blocks:
            fully_shard(block, mesh=mesh)
        fully_shard(self.model, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.train_loader = helpers.make_loader(240, 1)
        self.val_loader = helpers.make_loader(72, 2)
        self.losses = Meter()

    def forward_backward(self, batch):
        logits = self.model(batch["points"])
        loss = torch.nn.functional.cross_entropy(logits, batch["labels"])
        (loss / self.config.accumulation).backward()
        self.losses.update(loss.item())

    def optimizer_step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        if self.step % self.config.log_every == 0:
            self.report()

    def report(self):
        self.losses.synchronize()
        log(f"step {self.step}: loss {self.losses.mean:.3f}")
        helpers.append_record(f"{self.config.output}/metrics.jsonl", {"step": self.step})
        self.losses = Meter()

    def evaluate(self):
        correct = Meter()
        self.model.eval()
        with torch.no_grad():
            for batch in self.val_loader:
                guesses = self.model(batch["points"]).argmax(1)
                correct.update((guesses == batch["labels"]).float().mean())
        self.model.reshard()
        correct.synchronize()
        self.model.train()
        if dist.get_rank() == 0:
            print(f"step {self.step}: accuracy {correct.mean:.3f}")

    def save(self):
        state = {}
        for name, parameter in self.model.state_dict().items():
            whole = parameter.full_tensor()
            if dist.get_rank() == 0:
                state[name] = whole.cpu()
        if state:
            torch.save(state, f"{self.config.output}/step{self.step}.pt")
        helpers.synchronize()

    def train(self):
        for epoch in range(self.config.epochs):
            self.train_loader.sampler.set_epoch(epoch)
            for index, batch in enumerate(self.train_loader):
                if self.config.profile:
                    log("profiling")
                self.forward_backward(batch)
                if (index + 1) % self.config.accumulation:
                    continue
                self.optimizer_step()
                if self.step % self.config.evaluate_every == 0:
                    self.evaluate()
            self.save()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    config = Config()
    helpers.prepare_folder(config.output)
    Engine(config).train()
    log("done")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

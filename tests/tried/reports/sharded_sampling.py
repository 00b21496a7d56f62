"""Under FSDP, the rank with the longest prompt ends generate() while the others still decode."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

FIXED = os.environ.get("FIXED") == "1"
# False was the default under FSDP when this was reported.
OPTIONS = {"max_length": 16, "do_sample": False, "synced_gpus": FIXED}  # <- here


def main():
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=64, n_embd=24, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=None
    )
    model = GPT2LMHeadModel(config).eval()
    mesh = init_device_mesh("cpu", (size,))
    for module in *model.transformer.h, model:
        fully_shard(module, mesh=mesh)
    prompt = torch.randint(1, 64, (1, 10 if rank == 1 else 5))
    answer = model.generate(prompt, attention_mask=torch.ones_like(prompt), **OPTIONS)  # <- here
    answers = [None] * size
    dist.all_gather_object(answers, answer.tolist())  # <- here
    print("finished")
    dist.destroy_process_group()


main()

"""Both pipeline stages receive before they send."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
peer = 1 - dist.get_rank()
dist.irecv(torch.zeros(1), peer).wait()  # <- here
dist.send(torch.ones(1), peer)

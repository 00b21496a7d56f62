"""Training ends, but the thread that reduced the gradients loops on and keeps each rank alive."""

import os
import queue
import threading

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"


class Reducer:
    def __init__(self, model):
        self.pending = queue.Queue()
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)
            parameter.register_post_accumulate_grad_hook(self.pending.put)
        threading.Thread(target=self.serve, daemon=FIXED).start()  # <- here

    def serve(self):
        while True:  # <- here
            gradient = self.pending.get().grad  # <- here
            dist.all_reduce(gradient)
            gradient /= dist.get_world_size()
            self.pending.task_done()


def main():
    dist.init_process_group("gloo")
    model = torch.nn.Linear(8, 1)
    reducer = Reducer(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(6):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        reducer.pending.join()
        optimizer.step()
    dist.destroy_process_group()
    print("finished")


main()

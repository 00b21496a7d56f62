"""Healthy: the learner waits on a condition until a collector has filled the buffer."""

import os
import socket
import sys
import threading
import time

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))
PORT = int(os.environ.get("PORT", "29752"))


def serve(answer):
    listener = socket.create_server(("127.0.0.1", PORT))
    while True:
        threading.Thread(target=answer, args=listener.accept()[:1]).start()


def answer(line):
    while True:
        time.sleep(1)
        line.sendall(b"step\n")


class Replay:
    def __init__(self):
        self.steps, self.changed = [], threading.Condition()

    def add(self, step):
        with self.changed:
            self.steps.append(step)
            if len(self.steps) >= LULL:
                self.changed.notify_all()

    def wait_until_warm(self):
        with self.changed:
            self.changed.wait_for(lambda: len(self.steps) >= LULL)


def collect(sink):
    for step in socket.create_connection(("127.0.0.1", PORT)).makefile():
        sink(step)


if sys.argv[1:] == ["serve"]:
    serve(answer)
dist.init_process_group("gloo")
replay = Replay()
threading.Thread(target=collect, args=(replay.add,), daemon=True).start()
replay.wait_until_warm()
dist.barrier()
print("finished")
dist.destroy_process_group()

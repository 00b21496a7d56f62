"""A rank for soak.py. Its argument lists [rank, moment, what happens, for how long]."""

import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

RANK = int(os.environ["RANK"])


def python(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        sorted(range(1000))


def native(seconds):
    began = time.monotonic()
    sum(range(5_000_000))
    sum(range(int(5_000_000 * seconds / max(time.monotonic() - began, 0.3))))


def trickle(seconds, write=None):
    with open(f"part{RANK}", "wb", buffering=0) as file:
        for _ in range(int(seconds * 2)):
            (write or file.write)(bytes(64))
            time.sleep(0.5)


def download(seconds):
    server = socket.create_server(("127.0.0.1", 0))
    ours, theirs = socket.create_connection(server.getsockname()), server.accept()[0]
    threading.Thread(target=lambda: (trickle(seconds, theirs.sendall), theirs.close())).start()
    while ours.recv(4096):
        pass


def thread(seconds):
    worker = threading.Thread(target=python, args=(seconds,))
    worker.start()
    worker.join()


def wait(_):
    print("waiting", flush=True)
    trickle(600)


HAPPENINGS = {
    **{
        happening.__name__: happening
        for happening in (python, native, trickle, download, thread, wait)
    },
    "subprocess": lambda seconds: subprocess.run(
        ["timeout", str(seconds + 0.1), "sha1sum", "/dev/zero"]
    ),
    "kill": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda _: os.kill(os.getpid(), signal.SIGSTOP),
    "exit": lambda _: sys.exit(7),
    "leave": lambda _: sys.exit(0),
    "exception": lambda _: 1 / 0,
    "mismatch": lambda _: dist.barrier(),
}


def reach(moment):
    for rank, when, what, seconds in json.loads(sys.argv[1]):
        if (rank, when) == (RANK, moment):
            HAPPENINGS[what](seconds)


reach("start")
torch, dist = map(importlib.import_module, ("torch", "torch.distributed"))
reach("imported")
dist.init_process_group("gloo")
for step in range(6):
    reach(f"step {step}")
    dist.all_reduce(torch.ones(64))
dist.barrier()
dist.destroy_process_group()
reach("end")

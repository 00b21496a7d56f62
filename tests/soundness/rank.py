"""One real rank of a program, or the world outside it: rank.py PROGRAM PORT [outside]."""

import contextlib
import json
import os
import queue
import socket
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

GROUPS, RANKS = json.loads(sys.argv[1])
PORT = int(sys.argv[2])


def lasts(seconds):
    """Long enough for a proof, and for the shortened default timeout to run out."""
    return 1e6 if seconds is None else min(seconds, 9)


def group_with_the_outside(name, rank):
    store = dist.FileStore(f"store-{name}", 2)
    how = {"group_name": name, "timeout": timedelta(minutes=30)}
    group, _ = c10d._new_process_group_helper(2, rank, [], dist.Backend("gloo"), store, **how)
    c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    return group


def ask(request):
    line = socket.create_connection(("127.0.0.1", PORT))
    line.sendall(json.dumps(request).encode())
    return line


def answer(line):
    seconds, name = json.loads(line.recv(999))
    group = name and group_with_the_outside(name, 1)
    time.sleep(lasts(seconds))
    dist.all_reduce(torch.ones(1), group=group) if name else line.sendall(b".")


def serve():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with socket.create_server(("127.0.0.1", PORT)) as server:
        print("ready", flush=True)
        while True:
            threading.Thread(target=answer, args=(server.accept()[0],)).start()


def compute(seconds):
    end = time.monotonic() + lasts(seconds)
    while time.monotonic() < end:
        sum(range(300_000))
        time.sleep(0.01)


def attempt(group):
    with contextlib.suppress(RuntimeError):
        dist.all_reduce(torch.ones(1), group=group)


def sync(seconds):
    name = f"sync{os.urandom(4).hex()}"
    with ask([seconds, name]):
        dist.all_reduce(torch.ones(1), group=group_with_the_outside(name, 0))


def beat_plainly():
    with open(os.devnull, "w", buffering=1) as log:
        while not time.sleep(0.5):
            print("alive", file=log)


def beat_over(group):
    while not time.sleep(0.5):
        attempt(group)


def prepare(step, groups, queues, threads):
    """The step as a function, which holds only what it uses, as a real thread's code would."""
    kind, value, *more = step
    if kind == "call":
        group = groups[value]
        if more == ["barrier"]:
            return lambda: dist.barrier(group)
        return lambda: dist.all_reduce(torch.ones(1), group=group)
    if kind in ("send", "recv"):
        call = getattr(dist, kind)
        return lambda: call(torch.ones(1), value, tag=more[0])
    if kind in ("put", "get"):
        items = queues[value]
        return items.get if kind == "get" else lambda: items.put(1)
    if kind in ("start", "join"):
        return lambda: getattr(threads[value], kind)()
    if kind == "beat" and value is None:
        return beat_plainly
    if kind in ("beat", "try"):
        group, function = groups[value], beat_over if kind == "beat" else attempt
        return lambda: function(group)
    if kind == "ask":
        return lambda: ask([value, None]).recv(1)
    if kind == "pause":
        return lambda: time.sleep(lasts(value))
    return (lambda: compute(value)) if kind == "compute" else lambda: sync(value)


def run(name, steps):
    for at, step in enumerate(steps):
        os.write(1, f"step {name} {at}\n".encode())
        step()
    os.write(1, f"step {name} {len(steps)}\n".encode())


def main():
    dist.init_process_group("gloo")
    groups, rank = [None], dist.get_rank()
    for members, timeout in GROUPS[1:]:
        dist.barrier()  # A group's timeout is also the time in which its members must meet.
        groups.append(dist.new_group(members, timeout and timedelta(seconds=lasts(timeout))))
    queues, threads = [queue.Queue() for _ in range(3)], []
    every = [[prepare(step, groups, queues, threads) for step in steps] for steps in RANKS[rank]]
    for number, steps in enumerate(every):
        threads.append(threading.Thread(target=run, args=(f"{rank} {number}", steps), daemon=True))
    run(f"{rank} 0", every[0])
    os._exit(0)  # A heartbeat in a collective would abort a normal exit.


serve() if sys.argv[3:] else main()

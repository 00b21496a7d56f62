"""Small programs that answer what reading the source cannot. run.py starts each and compares.

    questions.py NAME

Each is one rank of a group of one, so it needs one GPU. It prints its answer after `ANSWER `.
"""

import ctypes
import hashlib
import os
import statistics
import sys
import threading
import time

import torch
import torch.distributed as dist


def answer(text):
    print(f"ANSWER {text}", flush=True)


def context_after_a_dump():
    """Dump the recorder from a new thread, as the probe does, while a collective is pending.

    If the dump gives that thread a context, it is GPU 0's, since the thread has chosen no device.
    """
    c10d = torch._C._distributed_c10d

    def has_a_current_context():
        context = ctypes.c_void_p()
        if code := ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)):
            raise OSError(f"cuCtxGetCurrent gave error {code}")
        return bool(context.value)

    def dump():
        c10d._dump_nccl_trace_json(includeCollectives=True, onlyActive=False)
        if chosen:
            has_one = torch._C._cuda_hasPrimaryContext(0)
            answer(f"a rank on GPU {chosen} has {'a' if has_one else 'no'} context on GPU 0")
        if has_a_current_context():
            answer("yes: the dump has given its thread the context of GPU 0")
        else:
            answer("no: the dump has needed no context")

    chosen = torch.cuda.current_device()
    torch.cuda._sleep(2_000_000_000)
    dist.all_reduce(torch.ones(1, device="cuda"))
    thread = threading.Thread(target=dump)
    thread.start()
    thread.join()


def cost_of_a_collective():
    """Give the host's time for one all_reduce, in microseconds."""
    data = torch.ones(1, device="cuda")
    rounds = []
    for _ in range(21):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(200):
            dist.all_reduce(data)
        rounds.append((time.perf_counter() - began) / 200)
    answer(f"{statistics.median(rounds) * 1e6:.1f} µs")


def new_training():
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    return model, optimizer, torch.randn(32, 64, device="cuda")


def digest_of(model):
    weights = [parameter.detach().cpu().flatten().tolist() for parameter in model.parameters()]
    state = weights, torch.cuda.get_rng_state().tolist()
    return hashlib.sha256(repr(state).encode()).hexdigest()[:12]


def cuda_graph():
    """Capture a whole step, with its all_reduce. The capture lasts over several of our samples."""
    model, optimizer, batch = new_training()

    def step():
        model(batch).square().mean().backward()
        dist.all_reduce(model[0].weight.grad)
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            optimizer.zero_grad()
            step()
    torch.cuda.synchronize()
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
        time.sleep(3)
    for _ in range(20):
        graph.replay()
    answer(f"weights {digest_of(model)}")


def compiled():
    from torch._dynamo.utils import counters

    model, optimizer, batch = new_training()
    forward = torch.compile(torch.nn.parallel.DistributedDataParallel(model))
    for _ in range(20):
        optimizer.zero_grad()
        forward(batch).square().mean().backward()
        optimizer.step()
    if not (graphs := counters["stats"]["unique_graphs"]):
        raise RuntimeError("torch.compile has made no graph")
    answer(f"weights {digest_of(model)}, {graphs} graphs, {len(counters['graph_break'])} breaks")


def weight_checks():
    """Train into NaN, and give the weights' digest from before that, with the time of a step."""
    model, optimizer, batch = new_training()
    wrapped = torch.nn.parallel.DistributedDataParallel(model)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            wrapped(batch).square().mean().backward()
            optimizer.step()
        torch.cuda.synchronize()

    train(10)
    began = time.perf_counter()
    train(500)
    answer(f"weights {digest_of(model)}, {(time.perf_counter() - began) * 2:.2f} ms a step")
    with torch.no_grad():
        model[0].weight.fill_(torch.nan)
    train(5)


def device_side_assert():
    table = torch.nn.Embedding(10, 4).cuda()
    rows = table(torch.tensor([10], device="cuda"))
    dist.all_reduce(rows.detach())
    rows.sum().item()


def out_of_memory():
    torch.empty(1 << 46, dtype=torch.uint8, device="cuda")


if __name__ == "__main__":
    torch.cuda.set_device(torch.cuda.device_count() - 1)
    os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())  # torch 2.15 goes by this.
    store = f"file://{os.path.abspath('store')}"
    dist.init_process_group("nccl", store, rank=0, world_size=1)
    dist.all_reduce(torch.ones(1, device="cuda"))
    globals()[sys.argv[1]]()
    torch.cuda.synchronize()
    sys.stdout.flush()
    os._exit(0)  # A captured graph can keep the group from being destroyed.

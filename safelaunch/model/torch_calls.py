"""Which of torch's calls a thread is in, by its stack. Only these names bear on an ending."""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import islice, takewhile

from .frames import Stack

RENDEZVOUS = "init_process_group"
AGENT = "torchrun's rendezvous"
RPC = "an RPC call"
BACKWARD, WAIT, POLLING_LOOP, DDP = (
    "backward",
    "Work.wait",
    "a polling loop",
    "DDP's own collective",
)
LATER_CALL = "a call that needs the GPU"  # NCCL makes the host wait at whichever comes next.
FUNCTIONAL = "a functional collective"  # as DTensor issues
GPU_SYNC = "synchronize"  # for all of a GPU's streams
POINT_TO_POINT = frozenset(("send", "recv", WAIT))

_CALLS = (
    r"_?(all_|broadcast|gather|scatter|reduce|i?send|i?recv)\w*|(monitored_)?barrier"
    r"|batch_isend_irecv|(new|split|init_process|destroy_process)_group"
)
_LOCAL_WORK = r"/distributed_c10d\.py:(_object_to_tensor|_tensor_to_object)$"
_DDP_CALLS = (
    ":(_verify_param_shape_across_processes|_sync_params_and_buffers"
    "|_distributed_broadcast_coalesced)$"
)
# The places where torch waits in native code for a collective, if one is pending.
_POSSIBLE_WAITS = {
    r"/torch/(cuda|accelerator)/__init__\.py:synchronize$": GPU_SYNC,
    r"/torch/cuda/streams\.py:": LATER_CALL,  # An event may be set to block, and so not spin.
    r"/torch/autograd/": BACKWARD,
    r"/torch/(nn/parallel|distributed/(fsdp|algorithms))/": DDP,
    r"/torch/(_ops|_library/autograd|futures/__init__)\.py:": WAIT,  # as in a compiled graph
    r"/torch/distributed/_functional_collectives\.py:": WAIT,
}
# Where a launcher stands while it only waits for its ranks: a file, and a function in it.
_LAUNCHERS = (
    r"/torch/distributed/elastic/agent/"
    r"|/torch/multiprocessing/spawn\.py:start_processes$"
    r"|lightning\w*/(\w+/)?strategies/launchers/"
    r"|/accelerate/commands/launch\.py:"
    r"|/deepspeed/launcher/(runner|launch)\.py:"
)


@lru_cache(maxsize=256)
def has_frame_matching(stack: Stack, place: str) -> bool:
    """`place` is a regular expression for a frame's label."""
    return any(re.search(place, frame.label) for frame in stack)


@lru_cache(maxsize=64)
def distributed_call(stack: Stack) -> str:
    """The call that certainly waits for peers, whatever CPU it burns."""
    if has_frame_matching(stack[:8], "torch/distributed/elastic/.*rendezvous.*:"):
        return AGENT
    if has_frame_matching(stack[:1], _DDP_CALLS):
        return DDP
    if has_frame_matching(stack, "torch/distributed/rpc/api.py:"):
        return RPC
    names = [frame.function for frame in stack if frame.file.endswith("/distributed_c10d.py")]
    if has_frame_matching(stack, _LOCAL_WORK):
        return ""
    return next((name for name in reversed(names) if re.fullmatch(_CALLS, name)), "")


def is_in_a_functional_collective(stack: Stack) -> bool:
    """Not in an operation on its result, which passes through the same file."""
    torchs = takewhile(lambda frame: "/torch/" in frame.file, stack)
    ours = (frame for frame in torchs if frame.file.endswith("/_functional_collectives.py"))
    return any(not frame.function.startswith("__") for frame in islice(ours, 1))


@lru_cache(maxsize=64)
def possible_wait(stack: Stack) -> str:
    if is_in_a_functional_collective(stack):
        return WAIT
    return next(
        (call for place, call in _POSSIBLE_WAITS.items() if has_frame_matching(stack[:1], place)),
        "",
    )


def is_launcher_stack(stack: Stack) -> bool:
    return has_frame_matching(stack, _LAUNCHERS)


def waits_for_loader(stack: Stack) -> bool:
    return has_frame_matching(stack, ":_try_get_data$")


def is_loader_worker(stack: Stack) -> bool:
    return has_frame_matching(stack, ":_worker_loop$")


def awaits_an_index(stack: Stack) -> bool:
    """A DataLoader worker that has nothing to do."""
    calls = zip(stack, stack[1:])
    return any(a.file.endswith("/queues.py") and b.function == "_worker_loop" for a, b in calls)

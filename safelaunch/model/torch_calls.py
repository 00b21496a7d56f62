"""Recognise from a thread's stack which of torch's calls it is in.

These are the only names of torch's files and functions that can affect whether a job is ended.
observe/activity.py uses them to tell that a rank is waiting for other ranks, and the name of the
call then becomes `Condition.inside`. A stack lists its innermost frame first.
"""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import takewhile

from .frames import Stack

# Values of `Condition.inside`, worded for a report. Any other value is the name of a function of
# torch.distributed, such as "all_reduce".
RENDEZVOUS = "init_process_group"
AGENT = "torchrun's rendezvous"
RPC = "an RPC call"
BACKWARD = "backward"
WAIT = "Work.wait"
POLLING_LOOP = "a polling loop"  # a loop around Work.is_completed()
DDP = "DDP's own collective"
# An NCCL collective returns at once, and the host then blocks in the next call that needs the GPU.
LATER_CALL = "a call that needs the GPU"
FUNCTIONAL = "a functional collective"  # such as DTensor issues
GPU_SYNC = "synchronize"  # a wait for all of a GPU's streams
POINT_TO_POINT = frozenset(("send", "recv", WAIT))  # the calls that may wait for a send or receive

# The functions of distributed_c10d.py that communicate.
_C10D_CALLS = (
    r"_?(all_|broadcast|gather|scatter|reduce|i?send|i?recv)\w*|(monitored_)?barrier"
    r"|batch_isend_irecv|(new|split|init_process|destroy_process)_group"
)

# The patterns below are matched against `Frame.label`, which is "file:function".
_TORCHRUN_RENDEZVOUS = "torch/distributed/elastic/.*rendezvous.*:"
_TORCHRUN_RENDEZVOUS_DEPTH = 8  # how many of the innermost frames are searched for that
# Pickling and unpickling inside a call such as all_gather_object is work, and not a wait.
_PICKLING = r"/distributed_c10d\.py:(_object_to_tensor|_tensor_to_object)$"
_DDP_CALLS = (
    ":(_verify_param_shape_across_processes|_sync_params_and_buffers"
    "|_distributed_broadcast_coalesced)$"
)
# The places where torch waits in native code for a collective, if one is pending.
_POSSIBLE_WAITS = {
    r"/torch/(cuda|accelerator)/__init__\.py:synchronize$": GPU_SYNC,
    r"/torch/cuda/streams\.py:": LATER_CALL,  # A wait for a CUDA event may block, and not spin.
    r"/torch/autograd/": BACKWARD,
    r"/torch/(nn/parallel|distributed/(fsdp|algorithms))/": DDP,
    r"/torch/(_ops|_library/autograd|futures/__init__)\.py:": WAIT,  # as in a compiled graph
    r"/torch/distributed/_functional_collectives\.py:": WAIT,
}
# The places where a launcher is while it only waits for its ranks.
_LAUNCHERS = (
    r"/torch/distributed/elastic/agent/"
    r"|/torch/multiprocessing/spawn\.py:start_processes$"
    r"|lightning\w*/(\w+/)?strategies/launchers/"
    r"|/accelerate/commands/launch\.py:"
    r"|/deepspeed/launcher/(runner|launch)\.py:"
)


@lru_cache(maxsize=256)
def has_frame_matching(stack: Stack, place: str) -> bool:
    """Return whether the regular expression `place` is found in any frame's "file:function"."""
    return any(re.search(place, frame.label) for frame in stack)


@lru_cache(maxsize=64)
def distributed_call(stack: Stack) -> str:
    """Return the call in which the thread certainly waits for other ranks, or "" if there is none.

    A thread in such a call is waiting, however much CPU time it uses.
    """
    if has_frame_matching(stack[:_TORCHRUN_RENDEZVOUS_DEPTH], _TORCHRUN_RENDEZVOUS):
        return AGENT
    if has_frame_matching(stack[:1], _DDP_CALLS):
        return DDP
    if has_frame_matching(stack, "torch/distributed/rpc/api.py:"):
        return RPC
    if has_frame_matching(stack, _PICKLING):
        return ""
    for frame in reversed(stack):  # The outermost call is the one that the script has made.
        if frame.file.endswith("/distributed_c10d.py"):
            if re.fullmatch(_C10D_CALLS, frame.function):
                return frame.function
    return ""


def is_in_a_functional_collective(stack: Stack) -> bool:
    """Return whether the thread is in one of torch's functional collectives.

    An operation on such a collective's result passes through the same file, but by way of a
    method such as `__torch_dispatch__`. That does not count.
    """
    for frame in takewhile(lambda frame: "/torch/" in frame.file, stack):
        if frame.file.endswith("/_functional_collectives.py"):
            return not frame.function.startswith("__")
    return False


@lru_cache(maxsize=64)
def possible_wait(stack: Stack) -> str:
    """Return the call in which the thread may be waiting for a collective, or "" if there is none.

    The thread may just as well be computing there, so the caller needs further evidence.
    """
    if is_in_a_functional_collective(stack):
        return WAIT
    for place, call in _POSSIBLE_WAITS.items():
        if has_frame_matching(stack[:1], place):
            return call
    return ""


def is_launcher_stack(stack: Stack) -> bool:
    """Return whether the thread is in a known launcher, which only waits for its ranks.

    Any other process above the ranks may replace them, as a sweep does, so a deadlock among the
    present ranks need not be the end of the job.
    """
    return has_frame_matching(stack, _LAUNCHERS)


def waits_for_loader(stack: Stack) -> bool:
    """Return whether the thread waits for a batch from a DataLoader's workers.

    The cause of such a wait lies in the workers, so they are then asked for their stacks too.
    """
    return has_frame_matching(stack, ":_try_get_data$")


def is_loader_worker(stack: Stack) -> bool:
    """Return whether this is the stack of a DataLoader worker.

    This picks out the workers among the processes below a rank that waits for a batch.
    """
    return has_frame_matching(stack, ":_worker_loop$")


def awaits_an_index(stack: Stack) -> bool:
    """Return whether a DataLoader worker has nothing to do, and waits on its queue of indices.

    Such a worker is not holding its rank up, so a report shows the stack of another.
    """
    return any(
        callee.file.endswith("/queues.py") and caller.function == "_worker_loop"
        for callee, caller in zip(stack, stack[1:])
    )

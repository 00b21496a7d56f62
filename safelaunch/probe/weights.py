"""The weight checks: have the weights become NaN, and do DDP's replicas still agree?

This is the only place where the probe reads a tensor. It reads a few values, rarely, and in the
thread that trains. The supervisor compares the ranks' samples, so no collective is needed.
"""

from __future__ import annotations

import sys
from _functools import partial  # type: ignore[import-not-found]
from _weakref import ref
from time import monotonic

from . import connection, frames, streams
from .hints import Any, Function, Json
from .unpatched import get_ident

_SECONDS_BETWEEN_CHECKS = 20  # for NaN. The probe cannot import base/timings.py.
_FIRST_COMPARISON = 4  # Replicas are compared before this step, and before each power of two on.
_MOST_TENSORS = 64
_MOST_LATE_TENSORS = 8
_VALUES_PER_TENSOR = 16
_SENDERS_AT_EACH_END = 8  # of a large group
_PLAIN_TENSORS = ("Tensor", "Parameter", "FlatParameter")  # Reading a subclass may run its code.

_failed: set[Function] = set()  # the checks that have raised an error, and so are switched off
_replicas: dict[int, Replica] = {}  # by the id of the module that DDP has wrapped
_checked_at = 0.0
_has_found_nan = False


class OptimizerState:
    """What is known of one optimizer."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer  # a weak reference
        self.thread = get_ident()
        self.steps = 0
        self.is_stepping = False
        self.finite_at: int | None = None  # the job's step at the last check for NaN
        self.never_finite: set[int] = set()  # ids of parameters that began so, as a mask may
        # The replicas that it trains, each with its counts of passes at the last step.
        self.passes: dict[Replica, tuple[int, int]] = {}
        self.last_passes: dict[Replica, tuple[int, int]] = {}  # and within that step


class Replica:
    """A module that DDP has wrapped. The wrapper may be freed, as by accelerate's unwrap_model."""

    def __init__(self, wrapper: Any, registered: list[Any]) -> None:
        module = wrapper.module
        self.module = ref(module, partial(_replicas.pop, id(module)))
        self.group = ref(wrapper.process_group)
        self.registered = set(map(id, registered))  # DDP averages only these gradients.
        self.ignored = set(wrapper.parameters_to_ignore)
        self.synced_passes = 0
        self.unsynced_passes = 0
        self.last_pass_was_synced = True
        self.first_optimizer: OptimizerState | None = None
        self.may_differ = False  # The script lets the replicas differ on purpose.


def note_wrapper(original: Any, wrapper: Any, parameters: Any, /, *args: Any, **kwargs: Any) -> Any:
    run(_add_replica, wrapper, parameters)
    return original(wrapper, parameters, *args, **kwargs)


def _add_replica(wrapper: Any, parameters: Any) -> None:
    _replicas[id(wrapper.module)] = Replica(wrapper, parameters)


def count_pass(wrapper: Any) -> None:
    """Count a forward pass through the wrapper, by whether its gradients will be averaged."""
    replica = _replicas.get(id(wrapper._modules.get("module")))
    if replica is None or not sys.modules["torch"].is_grad_enabled():
        return
    replica.last_pass_was_synced = bool(wrapper.require_backward_grad_sync)
    if replica.last_pass_was_synced:
        replica.synced_passes += 1
    else:
        replica.unsynced_passes += 1
    # A hook may average seldom or never, and under join() some ranks stop before the others.
    if vars(wrapper).get("_comm_hooks") or wrapper._join_config.enable:
        replica.may_differ = True


def is_due(state: OptimizerState) -> bool:
    """Note the passes of the step that is about to end, and return whether to check the weights."""
    for replica, (synced_before, unsynced_before) in state.passes.items():
        synced = replica.synced_passes - synced_before
        unsynced = replica.unsynced_passes - unsynced_before
        state.passes[replica] = replica.synced_passes, replica.unsynced_passes
        state.last_passes[replica] = synced, unsynced
        is_local_sgd = unsynced and not synced
        is_later_tuning = not (synced or unsynced) and replica.first_optimizer is not state
        if is_local_sgd or is_later_tuning:
            replica.may_differ = True
    step = state.steps + 1
    is_a_power_of_two = step & (step - 1) == 0
    return is_a_power_of_two or monotonic() - _checked_at > _SECONDS_BETWEEN_CHECKS


def run(check: Function, *arguments: Any) -> None:
    """Run a check with Dynamo switched off. An error switches that check off for good."""
    if check in _failed:
        return
    dynamo = getattr(sys.modules["torch"]._C, "_dynamo", None)
    callback = dynamo and dynamo.eval_frame.set_eval_frame(None)
    try:
        check(*arguments)
    except Exception:
        _failed.add(check)
    finally:
        if dynamo:
            dynamo.eval_frame.set_eval_frame(callback)


def check_before_a_step(state: OptimizerState, job_step: int) -> None:
    global _checked_at
    _checked_at = monotonic()
    step = state.steps + 1
    if step & (step - 1) == 0:
        run(_find_replicas, state)
    if not _may_read():
        return
    run(_check_for_nan, state, job_step)
    if step >= _FIRST_COMPARISON and step & (step - 1) == 0:
        run(_send_samples, state, job_step)


def check_after_the_last_step(states: list[OptimizerState], job_step: int) -> None:
    """Check for NaN, unless reading would wait for a GPU, whose work may never finish."""
    cuda = sys.modules["torch"].cuda
    unchecked = [s for s in states if s.thread == get_ident() and s.finite_at != job_step]
    if not unchecked or not _may_read():
        return
    if not cuda.is_initialized() or _gpus_are_idle(unchecked):
        for state in unchecked[:_MOST_LATE_TENSORS]:
            run(_check_for_nan, state, job_step)


def _gpus_are_idle(states: list[OptimizerState]) -> bool:
    cuda = sys.modules["torch"].cuda
    devices = {each.device for state in states for each in _parameters_of(state)}
    return all(cuda.current_stream(each).query() for each in devices if each.type == "cuda")


def _may_read() -> bool:
    """Return False while torch records what runs, or has been told to report each GPU wait."""
    torch = sys.modules["torch"]
    if torch._C._len_torch_dispatch_stack() or torch.jit.is_tracing():
        return False
    if not torch.cuda.is_initialized():
        return True
    return not (torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode())


def _parameters_of(state: OptimizerState) -> list[Any]:
    optimizer = state.optimizer()
    groups = optimizer.param_groups if optimizer is not None else ()
    return [each for group in groups for each in group["params"] if each.requires_grad]


def _check_for_nan(state: OptimizerState, job_step: int) -> None:
    global _has_found_nan
    if _has_found_nan or _is_in_a_learning_rate_finder():
        return
    parameters = _spread(_parameters_of(state), _MOST_TENSORS)
    samples = _read(parameters)
    bad = {key for key, values in samples.items() if not _are_finite(values)}
    is_mostly_bad = len(bad) > len(samples) / 2
    if state.finite_at is None and not is_mostly_bad:
        state.never_finite = bad
    if bad - state.never_finite:
        _has_found_nan = True
        found = {"rank": _own_rank(), "step": job_step, "finite_at": state.finite_at}
        connection.tell({"kind": "not_finite", **found, "bad": len(bad), "read": len(samples)})
    state.finite_at = job_step


def _is_in_a_learning_rate_finder() -> bool:
    """Return whether this is a search that lets training diverge, and then restores the weights."""
    functions = (function for _, _, function in frames.stack_here())
    return any(name.strip("_") in ("lr_find", "range_test") for name in functions)


def _are_finite(values: list[float]) -> bool:
    return all(value - value == 0 for value in values)


def _own_rank() -> int:
    dist = sys.modules.get("torch.distributed")
    has_a_group = dist and dist.is_available() and dist.is_initialized()
    return int(dist.get_rank()) if dist and has_a_group else streams.rank or 0


def _find_replicas(state: OptimizerState) -> None:
    """Find the wrapped modules whose parameters this optimizer trains."""
    trained = set(map(id, _parameters_of(state)))
    for replica in list(_replicas.values()):
        module = replica.module()
        if module is not None and not trained.isdisjoint(map(id, module.parameters())):
            state.passes.setdefault(replica, (replica.synced_passes, replica.unsynced_passes))
            replica.first_optimizer = replica.first_optimizer or state


def _send_samples(state: OptimizerState, job_step: int) -> None:
    dist = sys.modules["torch.distributed"]
    for replica in state.passes:
        group = replica.group()
        if replica.may_differ or group is None or not dist.is_initialized():
            continue
        members = dist.get_process_group_ranks(group)
        senders = sorted({*members[:_SENDERS_AT_EACH_END], *members[-_SENDERS_AT_EACH_END:]})
        if len(senders) > 1 and dist.get_rank() in senders and (tensors := _sample(state, replica)):
            rates = (each.get("lr") for each in state.optimizer().param_groups)
            message = {
                "kind": "weights",
                "rank": dist.get_rank(),
                "senders": senders,
                "step": job_step,
                "optimizer_step": state.steps,
                "collectives": group._get_sequence_number_for_group(),
                "tensors": tensors,
                "passes": sum(state.last_passes.get(replica, ())),
                "last_pass_was_synced": replica.last_pass_was_synced,
                "rates": [rate for rate in rates if type(rate) is float][:_MOST_TENSORS],
            }
            connection.tell(message)


def _sample(state: OptimizerState, replica: Replica) -> list[Json]:
    """Return values of the replica's trained parameters, as model.TensorSample has them."""
    module = replica.module()
    trained = set(map(id, _parameters_of(state)))
    named = [
        (name, parameter)
        for name, parameter in (module.named_parameters() if module is not None else ())
        if id(parameter) in trained and name not in replica.ignored and _is_plain(parameter)
    ]
    usual = [each for each in named if id(each[1]) in replica.registered]
    late = [each for each in named if id(each[1]) not in replica.registered]
    chosen = _spread(usual, _MOST_TENSORS) + _spread(late, _MOST_LATE_TENSORS)
    samples = _read([parameter for _, parameter in chosen])
    if not all(map(_are_finite, samples.values())):
        return []
    return [
        {
            "name": name,
            "values": samples[id(parameter)],
            "is_late": id(parameter) not in replica.registered,
            "precision": sys.modules["torch"].finfo(parameter.dtype).eps,
        }
        for name, parameter in chosen
    ]


def _spread(items: list[Any], most: int) -> list[Any]:
    """Return at most that many items, evenly spaced."""
    return items[:: (len(items) + most - 1) // most or 1]


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor).__name__ in _PLAIN_TENSORS
        and tensor.device.type in ("cpu", "cuda")
        and tensor.layout == sys.modules["torch"].strided
        and tensor.is_floating_point()
        and 0 not in tensor.stride()
        and tensor.numel() > 0
    )


def _read(parameters: list[Any]) -> dict[int, list[float]]:
    """Return a few values of each parameter that can be read, by its id. Of a shard, its own."""
    torch = sys.modules["torch"]
    views: dict[object, dict[int, Any]] = {}
    for parameter in parameters:
        tensor = parameter._local_tensor if type(parameter).__name__ == "DTensor" else parameter
        if _is_plain(tensor):
            length = min(tensor.numel(), _VALUES_PER_TENSOR)
            stride = (tensor.numel() - 1) // max(length - 1, 1) or 1
            view = tensor.detach().as_strided((length,), (stride,))
            views.setdefault((view.device, view.dtype), {})[id(parameter)] = view
    samples = {}
    for alike in views.values():  # Each copy to the host waits for the GPU, so we make few.
        values = iter(torch.cat(list(alike.values())).tolist())
        samples.update(
            {key: [next(values) for _ in range(len(view))] for key, view in alike.items()}
        )
    return samples

"""The weight checks: have the weights become NaN, and do DDP's replicas still agree?

This is the only place where the probe (the part of safelaunch inside the job's processes) reads a
tensor's values. It reads a few, rarely, and in the thread that trains: the hooks in `steps.py` call
this module. Each rank sends its sample to the supervisor, the safelaunch process that watches the
ranks. The samples are compared there, so no collective is needed.

A "replica" is this rank's copy of a module that DDP has wrapped. A forward pass is "synced" if DDP
will average its gradients, and "unsynced" under `no_sync()`. `job_step` is the count in `steps.py`,
which may be lower than the sum of the optimizers' own counts.
"""

from __future__ import annotations

import sys
from _functools import partial  # type: ignore[import-not-found]
from _weakref import ref
from time import monotonic

from . import connection, frames, streams
from .hints import Any, Function, Json
from .unpatched import get_ident

# The NaN check runs before each step whose number is a power of two, and also at this interval.
_SECONDS_BETWEEN_CHECKS = 20
_FIRST_COMPARISON = 4  # Replicas are compared before this step, and before each later power of two.
_MAX_TENSORS = 64  # that one check reads
_MAX_LATE_TENSORS = 8  # that a comparison reads in addition, of those that DDP does not average
_MAX_OPTIMIZERS_IN_LAST_CHECK = 8
_MAX_LEARNING_RATES = 64
_VALUES_PER_TENSOR = 16
_SENDERS_AT_EACH_END = 8  # In a large group, only this many first and last ranks send samples.
_PLAIN_TENSORS = ("Tensor", "Parameter", "FlatParameter")  # Reading a subclass may run its code.

_disabled_checks: set[Function] = set()  # the checks that have raised an error
_replicas: dict[int, Replica] = {}  # by the id of the module that DDP has wrapped
_checked_at = 0.0  # when a check was last due, by the monotonic clock
_has_found_nan = False  # NaN is reported only once.


class OptimizerState:
    """What the probe has recorded about one optimizer."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer  # a weak reference
        self.thread = get_ident()  # the thread that made its first step
        self.steps = 0  # that it has finished
        self.is_stepping = False
        self.finite_at: int | None = None  # the job's step at the last NaN check; None before it
        # The ids of the parameters that were not finite at the first check. A mask, for example,
        # may hold infinities on purpose.
        self.never_finite: set[int] = set()
        # For each replica that this optimizer trains, the numbers of (synced, unsynced) passes:
        self.total_passes: dict[Replica, tuple[int, int]] = {}  # up to the latest step
        self.passes_in_step: dict[Replica, tuple[int, int]] = {}  # between the last two steps


class Replica:
    """A module that DDP has wrapped.

    This follows the module and not DDP's wrapper, because the wrapper may be freed while training
    goes on, as after accelerate's `unwrap_model`.
    """

    def __init__(self, wrapper: Any, registered: list[Any]) -> None:
        module = wrapper.module
        self.module = ref(module, partial(_replicas.pop, id(module)))
        self.group = ref(wrapper.process_group)
        # The ids of the parameters that DDP was constructed with. It averages only their gradients.
        self.registered = set(map(id, registered))
        self.ignored = set(wrapper.parameters_to_ignore)  # names that DDP was asked to leave alone
        self.synced_passes = 0
        self.unsynced_passes = 0
        self.last_pass_was_synced = True
        self.first_optimizer: OptimizerState | None = None  # the first that was seen to train it
        self.may_differ = False  # True if the script lets the replicas differ on purpose


def register_replica(
    original: Any, wrapper: Any, parameters: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Wrap `DistributedDataParallel._ddp_init_helper`, to start tracking the wrapped module.

    Only the weights of tracked modules are compared between ranks.
    """
    run_check(_add_replica, wrapper, parameters)
    return original(wrapper, parameters, *args, **kwargs)


def _add_replica(wrapper: Any, parameters: Any) -> None:
    _replicas[id(wrapper.module)] = Replica(wrapper, parameters)


def count_pass(wrapper: Any) -> None:
    """Count a forward pass through a DDP wrapper as synced or unsynced, if it needs gradients.

    The counts show whether the script lets the replicas differ on purpose, as local SGD does.
    """
    replica = _replicas.get(id(wrapper._modules.get("module")))
    if replica is None or not sys.modules["torch"].is_grad_enabled():
        return
    replica.last_pass_was_synced = bool(wrapper.require_backward_grad_sync)
    if replica.last_pass_was_synced:
        replica.synced_passes += 1
    else:
        replica.unsynced_passes += 1
    # A communication hook may average seldom or never. Under join(), some ranks stop early.
    if vars(wrapper).get("_comm_hooks") or wrapper._join_config.enable:
        replica.may_differ = True


def begin_step(state: OptimizerState) -> bool:
    """Record the passes since an optimizer's last step, and return whether a check is due.

    This runs before every step, with Dynamo still on. So it calls no other function of the probe.
    """
    for replica, (synced_before, unsynced_before) in state.total_passes.items():
        synced = replica.synced_passes - synced_before
        unsynced = replica.unsynced_passes - unsynced_before
        state.total_passes[replica] = replica.synced_passes, replica.unsynced_passes
        state.passes_in_step[replica] = synced, unsynced
        # Replicas differ on purpose if a step follows only unsynced passes, or if a later optimizer
        # tunes the module without going through DDP.
        is_local_sgd = unsynced and not synced
        is_later_tuning = not (synced or unsynced) and replica.first_optimizer is not state
        if is_local_sgd or is_later_tuning:
            replica.may_differ = True
    step = state.steps + 1
    is_a_power_of_two = step & (step - 1) == 0
    return is_a_power_of_two or monotonic() - _checked_at > _SECONDS_BETWEEN_CHECKS


def run_check(check: Function, *arguments: Any) -> None:
    """Call a function with Dynamo off. If it raises, hide the error and never call it again."""
    if check in _disabled_checks:
        return
    dynamo = getattr(sys.modules["torch"]._C, "_dynamo", None)
    saved_callback = dynamo.eval_frame.set_eval_frame(None) if dynamo else None
    try:
        check(*arguments)
    except Exception:
        _disabled_checks.add(check)
    finally:
        if dynamo:
            dynamo.eval_frame.set_eval_frame(saved_callback)


def check_before_a_step(state: OptimizerState, job_step: int) -> None:
    """Check an optimizer's weights for NaN. At a power of two, also send samples to compare."""
    global _checked_at
    _checked_at = monotonic()
    step = state.steps + 1
    is_a_power_of_two = step & (step - 1) == 0
    if is_a_power_of_two:
        run_check(_find_replicas, state)
    if not _may_read_tensors():
        return
    run_check(_check_for_nan, state, job_step)
    if is_a_power_of_two and step >= _FIRST_COMPARISON:
        run_check(_send_samples, state, job_step)


def check_after_the_last_step(states: list[OptimizerState], job_step: int) -> None:
    """Check the calling thread's optimizers for NaN, before a save or at the end of training.

    The check is skipped if it would have to wait for a GPU, whose work may never finish.
    """
    cuda = sys.modules["torch"].cuda
    unchecked = [
        state for state in states if state.thread == get_ident() and state.finite_at != job_step
    ]
    if not unchecked or not _may_read_tensors():
        return
    if not cuda.is_initialized() or _gpus_are_idle(unchecked):
        for state in unchecked[:_MAX_OPTIMIZERS_IN_LAST_CHECK]:
            run_check(_check_for_nan, state, job_step)


def _gpus_are_idle(states: list[OptimizerState]) -> bool:
    """Return whether the current stream has finished on each GPU that these optimizers use."""
    cuda = sys.modules["torch"].cuda
    devices = {parameter.device for state in states for parameter in _parameters_of(state)}
    return all(cuda.current_stream(device).query() for device in devices if device.type == "cuda")


def _may_read_tensors() -> bool:
    """Return whether tensors can be read without the script noticing.

    They cannot while torch records the operations that run (a dispatch mode, a JIT trace or a CUDA
    graph capture), or while it is set to warn or fail on each wait for the GPU.
    """
    torch = sys.modules["torch"]
    if torch._C._len_torch_dispatch_stack() or torch.jit.is_tracing():
        return False
    if not torch.cuda.is_initialized():
        return True
    return not (torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode())


def _parameters_of(state: OptimizerState) -> list[Any]:
    """Return the parameters that an optimizer trains, or none if the optimizer has been freed."""
    optimizer = state.optimizer()
    groups = optimizer.param_groups if optimizer is not None else ()
    return [each for group in groups for each in group["params"] if each.requires_grad]


def _check_for_nan(state: OptimizerState, job_step: int) -> None:
    """Read a few of an optimizer's weights, and report if any have become NaN or infinite."""
    global _has_found_nan
    if _has_found_nan or _is_in_a_learning_rate_finder():
        return
    parameters = _evenly_spaced(_parameters_of(state), _MAX_TENSORS)
    samples = _read_values(parameters)
    bad_ids = {key for key, values in samples.items() if not _are_finite(values)}
    # If only a few tensors are not finite at the first check, they are taken to be so on purpose.
    is_mostly_bad = len(bad_ids) > len(samples) / 2
    if state.finite_at is None and not is_mostly_bad:
        state.never_finite = bad_ids
    if bad_ids - state.never_finite:
        _has_found_nan = True
        message = {
            "kind": "not_finite",
            "rank": _own_rank(),
            "step": job_step,
            "finite_at": state.finite_at,
            "bad": len(bad_ids),
            "read": len(samples),
        }
        connection.send_message(message)
    state.finite_at = job_step


def _is_in_a_learning_rate_finder() -> bool:
    """Return whether this is a search that lets training diverge, and then restores the weights."""
    functions = (function for _, _, function in frames.stack_here())
    return any(name.strip("_") in ("lr_find", "range_test") for name in functions)


def _are_finite(values: list[float]) -> bool:
    """Return whether no value is NaN or infinite."""
    # `x - x` is NaN for both. This saves the probe from importing `math`.
    return all(value - value == 0 for value in values)


def _own_rank() -> int:
    """Return this process's rank: from torch if it has a process group, else as known, else 0."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return int(dist.get_rank())
    return streams.rank or 0


def _find_replicas(state: OptimizerState) -> None:
    """Add the replicas whose parameters this optimizer trains to `state.total_passes`."""
    trained_ids = set(map(id, _parameters_of(state)))
    for replica in list(_replicas.values()):
        module = replica.module()
        if module is not None and not trained_ids.isdisjoint(map(id, module.parameters())):
            state.total_passes.setdefault(replica, (replica.synced_passes, replica.unsynced_passes))
            if replica.first_optimizer is None:
                replica.first_optimizer = state


def _send_samples(state: OptimizerState, job_step: int) -> None:
    """Send a sample of each replica that this optimizer trains and that should match its peers.

    The message's keys are the fields of `WeightSample` in model/.
    """
    dist = sys.modules["torch.distributed"]
    for replica in state.total_passes:
        group = replica.group()
        if replica.may_differ or group is None or not dist.is_initialized():
            continue
        members = dist.get_process_group_ranks(group)
        senders = sorted({*members[:_SENDERS_AT_EACH_END], *members[-_SENDERS_AT_EACH_END:]})
        if len(senders) < 2 or dist.get_rank() not in senders:
            continue
        tensors = _sample_replica(state, replica)
        if not tensors:
            continue
        rates = [each.get("lr") for each in state.optimizer().param_groups]
        message = {
            "kind": "weights",
            "rank": dist.get_rank(),
            "senders": senders,
            "step": job_step,
            "optimizer_step": state.steps,
            "collectives": group._get_sequence_number_for_group(),
            "tensors": tensors,
            "passes": sum(state.passes_in_step.get(replica, ())),
            "last_pass_was_synced": replica.last_pass_was_synced,
            "rates": [rate for rate in rates if type(rate) is float][:_MAX_LEARNING_RATES],
        }
        connection.send_message(message)


def _sample_replica(state: OptimizerState, replica: Replica) -> list[Json]:
    """Return values of the replica's trained parameters, with the fields of `TensorSample`.

    A parameter is "late" if DDP did not register it, as when it was added or unfrozen afterwards.
    The result is empty if any value is not finite, since such values cannot be compared.
    """
    module = replica.module()
    if module is None:
        return []
    trained_ids = set(map(id, _parameters_of(state)))
    registered = []
    late = []
    for name, parameter in module.named_parameters():
        if id(parameter) in trained_ids and name not in replica.ignored and _is_plain(parameter):
            if id(parameter) in replica.registered:
                registered.append((name, parameter))
            else:
                late.append((name, parameter))
    chosen = _evenly_spaced(registered, _MAX_TENSORS) + _evenly_spaced(late, _MAX_LATE_TENSORS)
    samples = _read_values([parameter for _, parameter in chosen])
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


def _evenly_spaced(items: list[Any], limit: int) -> list[Any]:
    """Return at most `limit` of the items, evenly spaced."""
    stride = (len(items) + limit - 1) // limit  # rounded up
    return items[:: max(stride, 1)]


def _is_plain(tensor: Any) -> bool:
    """Return whether this is an ordinary dense float tensor, which `_read_values` can sample."""
    return (
        type(tensor).__name__ in _PLAIN_TENSORS
        and tensor.device.type in ("cpu", "cuda")
        and tensor.layout == sys.modules["torch"].strided
        and tensor.is_floating_point()
        and 0 not in tensor.stride()  # An expanded tensor stores fewer values than it has.
        and tensor.numel() > 0
    )


def _read_values(parameters: list[Any]) -> dict[int, list[float]]:
    """Return a few values of each parameter that can be read, by the parameter's id.

    For a DTensor, the values come from this rank's own shard.
    """
    torch = sys.modules["torch"]
    # Each copy to the host waits for the GPU. So the views are grouped by device and dtype, and
    # each group is copied in one go.
    view_groups: dict[object, dict[int, Any]] = {}
    for parameter in parameters:
        tensor = parameter._local_tensor if type(parameter).__name__ == "DTensor" else parameter
        if _is_plain(tensor):
            view = _evenly_spaced_view(tensor)
            view_groups.setdefault((view.device, view.dtype), {})[id(parameter)] = view
    samples = {}
    for views in view_groups.values():
        values = torch.cat(list(views.values())).tolist()
        start = 0
        for parameter_id, view in views.items():
            samples[parameter_id] = values[start : start + len(view)]
            start += len(view)
    return samples


def _evenly_spaced_view(tensor: Any) -> Any:
    """Return a one-dimensional view of a few values, spread over a tensor's storage."""
    length = min(tensor.numel(), _VALUES_PER_TENSOR)
    stride = (tensor.numel() - 1) // (length - 1) if length > 1 else 1
    return tensor.detach().as_strided((length,), (stride,))

"""Count optimizer steps, and run the weight checks of weights.py when they are due.

The count is sent to the supervisor (the safelaunch process that watches the ranks) with each
sample. This module uses torch's global optimizer hooks, so it sees every subclass of
`torch.optim.Optimizer`. The hooks do nothing while Dynamo traces them, and a replayed CUDA graph
does not run them.

The hooks run in every training step, so they must stay cheap. Any function that they call, other
than through `weights.run_check`, must be listed in `_hide_from_dynamo`.
"""

from __future__ import annotations

import sys
from _functools import partial  # type: ignore[import-not-found]
from _weakref import ref

from . import imports, weights
from .hints import Any, Function
from .weights import OptimizerState

_HOOK_ID = -1  # torch numbers the script's own hooks from 0 upwards.

count: int | None = None  # the steps so far; None until the first step has ended

_checks_weights = False
_states: dict[int, OptimizerState] = {}  # by the id of the optimizer
_stepped_in_this_round: set[int] = set()  # ids of optimizers; see `_after_step`
# `bool` is only a placeholder. These two become torch's own functions once it is imported.
_is_compiling: Function = bool
_original_pre_forward: Function = bool


def install(config: dict[str, str]) -> None:
    """Add the optimizer hooks when torch is imported, and the patches for the weight checks."""
    global _checks_weights
    _checks_weights = "weight_checks" in config
    imports.after("torch", _add_optimizer_hooks)
    imports.after("torch._dynamo.eval_frame", _hide_from_dynamo)
    if _checks_weights:
        imports.after("torch.nn.parallel.distributed", _patch_ddp)
        imports.patch("torch.serialization", "_open_zipfile_writer", _check_before_saving)


def reset_after_fork() -> None:
    """Start afresh in a forked child, which must not read its parent's tensors."""
    global count
    count = None
    _states.clear()
    _stepped_in_this_round.clear()


def check_weights_now() -> None:
    """Look for NaN in weights that are about to be saved, or whose training has ended."""
    if _checks_weights and count:
        weights.run_check(weights.check_after_the_last_step, list(_states.values()), count)


def _add_optimizer_hooks(torch: Any) -> None:
    """Make torch call `_before_step` and `_after_step` around every optimizer's step."""
    global _is_compiling
    compiler = getattr(torch, "compiler", None)
    _is_compiling = getattr(compiler, "is_compiling", None) or torch._utils.is_compiling
    # Write to the tables directly. torch's functions for registering a hook would take ids from
    # the counter that the script's own hooks use, and so change the ids that those get.
    optimizer_module = sys.modules["torch.optim.optimizer"]
    optimizer_module._global_optimizer_pre_hooks[_HOOK_ID] = _before_step
    optimizer_module._global_optimizer_post_hooks[_HOOK_ID] = _after_step


def _hide_from_dynamo(eval_frame: Any) -> None:
    """Keep Dynamo from compiling our hooks as frames of their own, after a graph break."""
    called = weights.run_check, weights.count_pass, weights.begin_step, OptimizerState.__init__
    for function in (_before_step, _after_step, _pre_forward, *called):
        eval_frame.skip_code(function.__code__)


def _before_step(optimizer: Any, *_: object) -> None:
    """Record that an optimizer has begun a step, and check its weights if that is due."""
    if _is_compiling():
        return
    state = _states.get(id(optimizer))
    if state is None:
        drop_state = partial(_states.pop, id(optimizer))  # called when the optimizer is freed
        state = _states[id(optimizer)] = OptimizerState(ref(optimizer, drop_state))
    if state.is_stepping:  # A subclass is calling its parent's step(), or the last step raised.
        return
    state.is_stepping = True
    if _checks_weights:
        is_check_due = weights.begin_step(state)
        if is_check_due:
            weights.run_check(weights.check_before_a_step, state, count or 0)


def _after_step(optimizer: Any, *_: object) -> None:
    """Count the step.

    Optimizers that take turns, as in a GAN, count as one step for each round. A new round begins
    when an optimizer that has already stepped in this round steps again.
    """
    global count
    if _is_compiling():
        return
    state = _states.get(id(optimizer))
    if state is None or not state.is_stepping:
        return
    state.is_stepping = False
    state.steps += 1
    if count is None or id(optimizer) in _stepped_in_this_round:
        count = (count or 0) + 1
        _stepped_in_this_round.clear()
    _stepped_in_this_round.add(id(optimizer))


def _patch_ddp(module: Any) -> None:
    """Patch DDP, so that the weight checks learn of each wrapped module and each forward pass.

    The class is patched, because a hook on an instance would be pickled into checkpoints.
    """
    global _original_pre_forward
    _original_pre_forward = module.DistributedDataParallel._pre_forward
    module.DistributedDataParallel._pre_forward = _pre_forward
    imports.wrap(module.DistributedDataParallel, "_ddp_init_helper", weights.register_replica)


def _pre_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Count a forward pass. This replaces `DistributedDataParallel._pre_forward`."""
    if not _is_compiling():
        weights.count_pass(self)
    return _original_pre_forward(self, *args, **kwargs)


def _check_before_saving(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap the function by which `torch.save` opens its file, to check the weights first."""
    check_weights_now()
    return original(*args, **kwargs)

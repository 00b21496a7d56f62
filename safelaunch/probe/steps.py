"""Count optimizer steps, and run the weight checks when they are due.

This uses torch's global optimizer hooks, so it sees every subclass of `torch.optim.Optimizer`.
The hooks do nothing while Dynamo traces them, and a replayed CUDA graph does not run them.
"""

from __future__ import annotations

import sys
from _functools import partial  # type: ignore[import-not-found]
from _weakref import ref

from . import imports, weights
from .hints import Any, Function
from .weights import OptimizerState

count: int | None = None  # None until the first step has ended

_checks_weights = False
_states: dict[int, OptimizerState] = {}  # by the id of the optimizer
_stepped_in_this_round: set[int] = set()
_is_compiling: Function = bool  # These two become torch's own once that is imported.
_original_pre_forward: Function = bool


def install(config: dict[str, str]) -> None:
    global _checks_weights
    _checks_weights = "weight_checks" in config
    imports.after("torch", _add_hooks)
    imports.after("torch._dynamo.eval_frame", _hide_from_dynamo)
    if _checks_weights:
        imports.after("torch.nn.parallel.distributed", _patch_ddp)
        imports.patch("torch.serialization", "_open_zipfile_writer", _before_saving)


def forget() -> None:
    """Start afresh in a forked child, which must not read its parent's tensors."""
    global count
    count = None
    _states.clear()
    _stepped_in_this_round.clear()


def check_once_more() -> None:
    """Look for NaN in weights that are about to be saved, or whose training has ended."""
    if _checks_weights and count:
        weights.run(weights.check_after_the_last_step, list(_states.values()), count)


def _add_hooks(torch: Any) -> None:
    global _is_compiling
    compiler = getattr(torch, "compiler", None)
    _is_compiling = getattr(compiler, "is_compiling", None) or torch._utils.is_compiling
    # torch's function for this would take ids from the counter that the script's own hooks use.
    optimizers = sys.modules["torch.optim.optimizer"]
    optimizers._global_optimizer_pre_hooks[-1] = _before_step
    optimizers._global_optimizer_post_hooks[-1] = _after_step


def _hide_from_dynamo(eval_frame: Any) -> None:
    """Keep Dynamo from compiling our hooks as frames of their own, after a graph break."""
    called = weights.run, weights.count_pass, weights.is_due, OptimizerState.__init__
    for function in (_before_step, _after_step, _pre_forward, *called):
        eval_frame.skip_code(function.__code__)


def _before_step(optimizer: Any, *_: object) -> None:
    if _is_compiling():
        return
    state = _states.get(id(optimizer))
    if state is None:
        drop_state = partial(_states.pop, id(optimizer))
        state = _states[id(optimizer)] = OptimizerState(ref(optimizer, drop_state))
    if state.is_stepping:  # A subclass is calling its parent's step(), or the last step raised.
        return
    state.is_stepping = True
    if _checks_weights and weights.is_due(state):
        weights.run(weights.check_before_a_step, state, count or 0)


def _after_step(optimizer: Any, *_: object) -> None:
    """Count the step. Optimizers that take turns, as in a GAN, count once for each round."""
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
    """Patch the class, since a hook on an instance would be pickled into checkpoints."""
    global _original_pre_forward
    _original_pre_forward = module.DistributedDataParallel._pre_forward
    module.DistributedDataParallel._pre_forward = _pre_forward
    imports.wrap(module.DistributedDataParallel, "_ddp_init_helper", weights.note_wrapper)


def _pre_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_compiling():
        weights.count_pass(self)
    return _original_pre_forward(self, *args, **kwargs)


def _before_saving(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    check_once_more()
    return original(*args, **kwargs)

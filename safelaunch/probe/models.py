"""Find out what a rank's model has done in this step: which modules ran, which gradients it lacks.

`values.py` calls this from the probe's thread, for the report about a rank that is stuck. Ranks
that use different parameters (under DDP) or different modules (under FSDP) issue different
collectives, and so hang.
"""

from __future__ import annotations

from _weakref import ref

from . import frames, threads
from .hints import Any
from .objects import attribute_at, attributes

_ddp_wrappers: list[Any] = []  # weak references to the live DistributedDataParallel objects


def register_ddp_wrapper(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap `DistributedDataParallel._ddp_init_helper`, to remember the new wrapper.

    `parameters_without_gradient` later asks each wrapper which gradients it is waiting for.
    """
    # DDP issues its collectives from native code, so the wrappers in calls.py never see which
    # thread uses it.
    threads.consider_as_main()
    _ddp_wrappers.append(ref(wrapper, _ddp_wrappers.remove))
    return original(wrapper, *args, **kwargs)


def parameters_without_gradient() -> list[str]:
    """Return the names of the parameters that DDP still waits for after the backward pass.

    A report names them, since a parameter that one rank has not used can be why the job hangs.
    """
    # DDP's reducer holds its lock while it waits for the other ranks. If any thread may be inside
    # the reducer, the check below could block on that lock.
    files = (code.co_filename for code, _ in frames.locations_in_all_threads())
    if any("/torch/autograd/" in file or "/torch/nn/parallel/" in file for file in files):
        return []
    wrappers = [reference() for reference in _ddp_wrappers]
    for wrapper in filter(None, wrappers):  # A dead reference gives None.
        try:
            wrapper.reducer._check_reducer_finalized()
        except RuntimeError as error:
            indices = _parameter_indices_in(str(error))
            names = _names_in_ddp_order(wrapper)
            return [name for index, name in enumerate(names) if str(index) in indices]
    return []


def _parameter_indices_in(error_text: str) -> list[str]:
    """Return the indices from the line "... did not receive grad for rank 0: 2 3" of DDP's error.

    The error has the parameters' names only under TORCH_DISTRIBUTED_DEBUG, so we use the indices.
    """
    _, _, rest = error_text.rpartition("did not receive grad for rank")
    line, _, _ = rest.partition("\n")
    return line.split()[1:]  # The first word is the rank.


def _names_in_ddp_order(wrapper: Any) -> list[str]:
    """Return the names of the parameters that DDP reduces, in the order of DDP's indices."""
    # The dictionary makes a parameter that several modules share count only once.
    names_by_parameter = dict(_trainable_parameters(wrapper.module))
    return [
        name for name in names_by_parameter.values() if name not in wrapper.parameters_to_ignore
    ]


def _trainable_parameters(module: Any, prefix: str = "") -> list[tuple[Any, str]]:
    """Return each parameter that needs a gradient, with its name. No code of the module's runs.

    A module's own parameters come before those of its submodules, which is DDP's order too.
    """
    fields = attributes(module)
    found = [
        (parameter, prefix + name)
        for name, parameter in fields.get("_parameters", {}).items()
        if getattr(parameter, "requires_grad", False)
    ]
    for name, submodule in fields.get("_modules", {}).items():
        found += _trainable_parameters(submodule, f"{prefix}{name}.")
    return found


def fsdp_modules_run(selves: list[Any]) -> list[str]:
    """Return the names of the modules that FSDP has run in this step, and of the one it now runs.

    `selves` has the `self` of each frame of the main thread. One of them may be an FSDP parameter
    group, through which FSDP's list of the groups that have finished their forward pass is reached.
    """
    for current in selves:
        finished = attribute_at(current, "comm_ctx.post_forward_order")
        if type(finished) is list:
            is_listed = any(group is current for group in finished)
            groups = finished if is_listed else [*finished, current]
            return [attribute_at(group, "_module_fqn") or "the root" for group in groups]
    return []

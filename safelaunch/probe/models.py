"""What a rank's model has done in this step: which modules ran, and which gradients it lacks."""

from __future__ import annotations

from _weakref import ref

from . import frames, threads
from .hints import Any
from .objects import attributes, follow

_wrappers: list[Any] = []  # weak references to DistributedDataParallel's


def note_wrapper(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    threads.take_over()  # DDP's own calls are native, and never pass through our wrappers.
    _wrappers.append(ref(wrapper, _wrappers.remove))
    return original(wrapper, *args, **kwargs)


def without_gradient() -> list[str]:
    """The parameters for which DDP still waits, although the backward pass is over."""
    # A reducer holds its lock while it waits for its peers.
    files = (code.co_filename for code, _ in frames.places_of_every_thread())
    if any("/torch/autograd/" in file or "/torch/nn/parallel/" in file for file in files):
        return []
    for wrapper in filter(None, [each() for each in _wrappers]):
        try:
            wrapper.reducer._check_reducer_finalized()
        except RuntimeError as error:
            # torch names them under TORCH_DISTRIBUTED_DEBUG, and else only numbers them.
            told = (
                str(error).rpartition("did not receive grad for rank")[2].split("\n")[0].split()[1:]
            )
            names = dict(_trained(wrapper.module)).values()  # A shared one counts once.
            kept = (name for name in names if name not in wrapper.parameters_to_ignore)
            return [name for at, name in enumerate(kept) if str(at) in told]
    return []


def _trained(module: Any, path: str = "") -> list[tuple[Any, str]]:
    """With their names, in the order in which DDP numbers them."""
    fields = attributes(module)
    own = fields.get("_parameters", {}).items()
    found = [(each, path + name) for name, each in own if getattr(each, "requires_grad", False)]
    for name, each in fields.get("_modules", {}).items():
        found += _trained(each, f"{path}{name}.")
    return found


def sharded_modules(owners: list[Any]) -> list[str]:
    """Those that FSDP has run in this step, or now runs. `owners` are each frame's `self`."""
    for owner in owners:
        if type(order := follow(owner, "comm_ctx post_forward_order")) is list:
            groups = order if any(each is owner for each in order) else [*order, owner]
            return [follow(each, "_module_fqn") or "the root" for each in groups]
    return []

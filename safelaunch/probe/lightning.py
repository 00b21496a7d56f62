"""Give a Trainer or Fabric the launched shape, and tell the supervisor which shape it took.

Lightning's own variables cannot do this: PL_TRAINER_DEVICES misses subclasses and LightningCLI,
and LT_DEVICES overrides what the script asked for.
"""

from __future__ import annotations

import os
from time import monotonic

from . import connection, imports
from .frames import stack_here
from .hints import Any, Json, Stack
from .safely import quietly

_PACKAGES = (("lightning.pytorch", "lightning.fabric"), ("pytorch_lightning", "lightning_fabric"))
_OLDER_NAMES = ("gpus", "num_processes")  # Lightning 1's, for devices
_OWN_ENVIRONMENTS = ("TorchElasticEnvironment", "SLURMEnvironment", "LightningEnvironment")
_imported_at = 0.0
_launched: dict[str, int] = {}
_shapes: dict[int, Json] = {}  # by the id of each Trainer or Fabric that has been made
_first_used: Json = {}  # the shape of the first one that is used
_distributed_at: Stack | None = None  # where the first one that has used several ranks was made


def install(config: dict[str, str]) -> None:
    _launched.update({key: int(config[key]) for key in ("devices", "num_nodes") if key in config})
    if "elastic" in config and "GROUP_WORLD_SIZE" in os.environ:  # Not all nodes may have come.
        _launched["num_nodes"] = int(os.environ["GROUP_WORLD_SIZE"])
    for trainers, fabrics in _PACKAGES:
        imports.after(f"{trainers}.trainer.trainer", _patch_trainer)
        imports.after(f"{fabrics}.fabric", _patch_fabric)
        if "slurm_lone" in config:
            imports.after(f"{trainers}.trainer.connectors.accelerator_connector", _patch_connector)
            imports.after(f"{fabrics}.connector", _patch_connector)


def _patch(cls: Any, *methods: str) -> None:
    global _imported_at
    _imported_at = monotonic()

    def construct(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> None:
        if not args:  # Only Lightning 1 takes positional arguments, and we leave those alone.
            kwargs.update(quietly(_defaults, cls.__name__, kwargs) or {})
        try:
            original(self, *args, **kwargs)
        finally:
            quietly(_note_shape, cls.__name__, self, kwargs)

    imports.wrap(cls, "__init__", construct)
    for method in methods:
        imports.wrap(cls, method, _used)


def _patch_trainer(module: Any) -> None:
    _patch(module.Trainer, "fit", "validate", "test", "predict")


def _patch_fabric(module: Any) -> None:
    def validate(original: Any, self: Any) -> Any:
        # A script written for `fabric run` never calls launch(), which that command does for it.
        if _launched and not self._launched and self.world_size > 1:
            self.launch()
        return original(self)

    _patch(module.Fabric, "setup", "setup_module", "setup_optimizers", "launch")
    imports.wrap(module.Fabric, "_validate_launched", validate)


def _defaults(kind: str, given: Json) -> dict[str, int]:
    """Return the launched `devices` and `num_nodes`, as far as the script has left them out.

    Once one Trainer has used all the ranks, a later one may be meant for one rank alone, to test.
    So a later one gets nothing, unless the same line makes it, as in a loop over folds.
    """
    if _distributed_at not in (None, stack_here()):
        return {}
    # LightningCLI passes every argument, also those that the user did not name.
    from_cli = any(frame[2] == "_instantiate_trainer" for frame in stack_here()[:3])
    unnamed = {
        "devices": given.get("devices") in (None, "auto") and not any(map(given.get, _OLDER_NAMES)),
        "num_nodes": "num_nodes" not in given or (from_cli and given["num_nodes"] == 1),
    }
    if given.get("devices") == 1 and _launched.get("devices") != 1:
        return {}  # It asks for one device, so it is meant to run by itself on each rank.
    prefix = "PL_TRAINER_" if kind == "Trainer" else "LT_"
    return {
        key: value
        for key, value in _launched.items()
        if unnamed[key] and prefix + key.upper() not in os.environ
    }


def _note_shape(kind: str, self: Any, given: Json) -> None:
    connector = getattr(self, "_accelerator_connector", None) or getattr(self, "_connector", None)
    if connector:
        parallel = getattr(connector.strategy, "parallel_devices", None)
        devices = len(parallel or [0])
        nodes = connector._num_nodes_flag
        environment = type(connector.cluster_environment).__name__
    else:  # the constructor failed, perhaps because it wants more GPUs than there are
        parallel, devices, nodes = True, given["devices"], given.get("num_nodes", 1)
        environment = "unknown"
    shape = {
        "kind": "shape",
        "maker": kind,
        "devices": int(devices),
        "nodes": int(nodes),
        "distributed": bool(parallel),
        "environment": environment,
        "stack": stack_here(),
    }
    _shapes[id(self)] = shape
    if not _first_used:
        _tell(shape)


def _tell(shape: Json) -> None:
    if shape["environment"] in (*_OWN_ENVIRONMENTS, "unknown"):  # A custom one has its own rules.
        connection.tell(shape, standing=True)


def _use(self: Any, trains: bool) -> None:
    """Tell the supervisor the shape of the first Trainer that is used, or that trains alone."""
    global _distributed_at, _first_used
    if any(file.endswith("/tuner/tuning.py") for file, _, _ in stack_here()):
        return  # lr_find and scale_batch_size only try the model out, and cannot use DDP.
    shape = _shapes[id(self)]
    _first_used = _first_used or shape
    trains_alone = trains and not shape["distributed"]
    if trains_alone:
        shape.update(trains_alone=True, follows_ddp=_distributed_at is not None)
    if shape is _first_used or trains_alone:
        _tell({**shape, "is_used": True, "prepared_for": monotonic() - _imported_at})
    if shape["distributed"] and _distributed_at is None:
        _distributed_at = shape["stack"]


def _used(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A Fabric that gets no optimizer may only be for inference.
    name = original.__name__
    trains = name in ("fit", "setup_optimizers") or (name == "setup" and len(args) > 1)
    quietly(_use, self, trains)
    return original(self, *args, **kwargs)


def _patch_connector(module: Any) -> None:
    def choose(original: Any, connector: Any) -> Any:
        # Seeing Slurm's one task, Lightning would train on one device with a share of the data.
        # With one device it may go on seeing Slurm, and so keeps its auto-requeue.
        if len(getattr(connector, "_parallel_devices", ())) > 1:
            os.environ.pop("SLURM_NTASKS", None)
        return original(connector)

    for name in ("_AcceleratorConnector", "AcceleratorConnector", "_Connector"):
        if hasattr(module, name):
            imports.wrap(getattr(module, name), "_choose_and_init_cluster_environment", choose)

"""Give a Lightning Trainer or Fabric the launched shape, and report which shape it took.

A "shape" is a number of devices per node and a number of nodes. The launched shape is the one that
safelaunch has started ranks for. If the script names no `devices` or `num_nodes`, the constructor
gets the launched values. The shape that results is sent to the supervisor (the safelaunch process
that watches the ranks), which compares the two.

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

# The packages of Trainer and of Fabric, under each of the names by which Lightning is installed.
_PACKAGES = (("lightning.pytorch", "lightning.fabric"), ("pytorch_lightning", "lightning_fabric"))
_OLD_NAMES_FOR_DEVICES = ("gpus", "num_processes")  # in Lightning 1
_STANDARD_ENVIRONMENTS = ("TorchElasticEnvironment", "SLURMEnvironment", "LightningEnvironment")
_CLI_SEARCH_DEPTH = 3  # how many calling frames are searched for LightningCLI

_imported_at = 0.0  # when Lightning was imported, by the monotonic clock
_launched_shape: dict[str, int] = {}  # "devices" and "num_nodes"; empty if there is none
_shapes: dict[int, Json] = {}  # the shape message of each Trainer or Fabric, by the object's id
_first_used_shape: Json = {}  # of the first Trainer or Fabric that was used; empty until then
# The stack that constructed the first Trainer or Fabric that was used with a distributed strategy.
_first_distributed_stack: Stack | None = None


def install(config: dict[str, str]) -> None:
    """Read the launched shape from the probe's settings, and patch Lightning on its import."""
    for key in ("devices", "num_nodes"):
        if key in config:
            _launched_shape[key] = int(config[key])
    # An elastic torchrun may start with fewer nodes than were asked for, so use its own count.
    if "elastic" in config and "GROUP_WORLD_SIZE" in os.environ:
        _launched_shape["num_nodes"] = int(os.environ["GROUP_WORLD_SIZE"])
    for pytorch, fabric in _PACKAGES:
        imports.after(f"{pytorch}.trainer.trainer", _patch_trainer)
        imports.after(f"{fabric}.fabric", _patch_fabric)
        if "slurm_lone" in config:  # safelaunch has started a single process inside a Slurm job.
            imports.after(f"{pytorch}.trainer.connectors.accelerator_connector", _patch_connector)
            imports.after(f"{fabric}.connector", _patch_connector)


def _patch_class(cls: Any, *methods_that_use_it: str) -> None:
    """Wrap the constructor of Trainer or Fabric, and the methods that count as using the object."""
    global _imported_at
    _imported_at = monotonic()

    def construct(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> None:
        if not args:  # Only Lightning 1 takes positional arguments, and we leave such calls alone.
            kwargs.update(quietly(_default_arguments, cls.__name__, kwargs) or {})
        try:
            original(self, *args, **kwargs)
        finally:
            quietly(_record_shape, cls.__name__, self, kwargs)

    imports.wrap(cls, "__init__", construct)
    for method in methods_that_use_it:
        imports.wrap(cls, method, _on_use)


def _patch_trainer(module: Any) -> None:
    _patch_class(module.Trainer, "fit", "validate", "test", "predict")


def _patch_fabric(module: Any) -> None:
    """Patch Fabric like Trainer, and also call `launch()` for a script that leaves it out."""

    def validate_launched(original: Any, self: Any) -> Any:
        # A script written for `fabric run` never calls launch(), which that command does for it.
        if _launched_shape and not self._launched and self.world_size > 1:
            self.launch()
        return original(self)

    _patch_class(module.Fabric, "setup", "setup_module", "setup_optimizers", "launch")
    imports.wrap(module.Fabric, "_validate_launched", validate_launched)


def _default_arguments(class_name: str, given: Json) -> dict[str, int]:
    """Return the launched `devices` and `num_nodes`, as far as the script has left them out.

    `given` holds the constructor's keyword arguments.

    Once one Trainer has used all the ranks, a later one may be meant for one rank alone, to test.
    So a later one gets nothing, unless the same line makes it, as in a loop over folds.
    """
    stack = stack_here()
    if _first_distributed_stack is not None and _first_distributed_stack != stack:
        return {}
    if given.get("devices") == 1 and _launched_shape.get("devices") != 1:
        return {}  # A Trainer that asks for one device is meant to run by itself on each rank.
    # LightningCLI passes every argument, including the defaults that the user did not name.
    callers = [function for _, _, function in stack[:_CLI_SEARCH_DEPTH]]
    is_from_cli = "_instantiate_trainer" in callers
    uses_old_name = any(given.get(name) for name in _OLD_NAMES_FOR_DEVICES)
    is_left_out = {
        "devices": given.get("devices") in (None, "auto") and not uses_old_name,
        "num_nodes": "num_nodes" not in given or (is_from_cli and given["num_nodes"] == 1),
    }
    # A value that the user has set in one of Lightning's own variables is left alone too.
    variable_prefix = "PL_TRAINER_" if class_name == "Trainer" else "LT_"
    return {
        key: value
        for key, value in _launched_shape.items()
        if is_left_out[key] and variable_prefix + key.upper() not in os.environ
    }


def _record_shape(class_name: str, instance: Any, given: Json) -> None:
    """Record the shape of a new Trainer or Fabric, and report it if none has been used yet."""
    connector = getattr(instance, "_accelerator_connector", None)  # a Trainer's
    if not connector:
        connector = getattr(instance, "_connector", None)  # a Fabric's
    if connector:
        parallel_devices = getattr(connector.strategy, "parallel_devices", None)
        is_distributed = bool(parallel_devices)
        devices = len(parallel_devices) if parallel_devices else 1
        nodes = connector._num_nodes_flag
        environment = type(connector.cluster_environment).__name__
    else:
        # The constructor has failed, perhaps because it wants more GPUs than there are. Report the
        # shape that it was asked for.
        is_distributed = True
        devices = given["devices"]
        nodes = given.get("num_nodes", 1)
        environment = "unknown"
    shape = {
        "kind": "shape",
        "maker": class_name,
        "devices": int(devices),
        "nodes": int(nodes),
        "distributed": is_distributed,
        "environment": environment,
        "stack": stack_here(),
    }
    _shapes[id(instance)] = shape
    if not _first_used_shape:
        _report_shape(shape)


def _report_shape(shape: Json) -> None:
    """Send a shape, unless it comes from a custom ClusterEnvironment, which has its own rules."""
    if shape["environment"] in (*_STANDARD_ENVIRONMENTS, "unknown"):
        connection.send_message(shape, resend=True)


def _record_use(instance: Any, trains: bool) -> None:
    """Report the shape of the first Trainer or Fabric in use, and of any that trains alone."""
    global _first_distributed_stack, _first_used_shape
    if any(file.endswith("/tuner/tuning.py") for file, _, _ in stack_here()):
        return  # lr_find and scale_batch_size only try the model out, and cannot use DDP.
    shape = _shapes[id(instance)]
    if not _first_used_shape:
        _first_used_shape = shape
    trains_alone = trains and not shape["distributed"]
    if trains_alone:
        shape.update(trains_alone=True, follows_ddp=_first_distributed_stack is not None)
    if shape is _first_used_shape or trains_alone:
        _report_shape({**shape, "is_used": True, "prepared_for": monotonic() - _imported_at})
    if shape["distributed"] and _first_distributed_stack is None:
        _first_distributed_stack = shape["stack"]


def _on_use(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap a method such as `Trainer.fit` or `Fabric.setup`, to record that the object is used."""
    name = original.__name__
    # `Fabric.setup(model)` without an optimizer may only be for inference.
    trains = name in ("fit", "setup_optimizers") or (name == "setup" and len(args) > 1)
    quietly(_record_use, self, trains)
    return original(self, *args, **kwargs)


def _patch_connector(module: Any) -> None:
    """Hide Slurm from a single process that wants several devices, so that it starts its own ranks.

    If Lightning saw Slurm's one task, it would train on one device with only a share of the data.
    A script that wants one device still sees Slurm, and so keeps Lightning's auto-requeue.
    """

    def choose_environment(original: Any, connector: Any) -> Any:
        if len(getattr(connector, "_parallel_devices", ())) > 1:
            os.environ.pop("SLURM_NTASKS", None)
        return original(connector)

    for class_name in ("_AcceleratorConnector", "AcceleratorConnector", "_Connector"):
        if hasattr(module, class_name):
            cls = getattr(module, class_name)
            imports.wrap(cls, "_choose_and_init_cluster_environment", choose_environment)

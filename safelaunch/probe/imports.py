"""Patch a module when the script imports it, without ever importing it ourselves.

The probe (the part of safelaunch inside the job's processes) installs its patches through this
module. A patch that fails, as on an unknown version of a library, is skipped silently.
"""

from __future__ import annotations

import sys

from .hints import Any, Function
from .safely import quietly

_callbacks: dict[str, list[Function]] = {}  # by the name of the module that they wait for


def after(module_name: str, callback: Function) -> None:
    """Call `callback(module)` after a module is imported, or now if it is in `sys.modules`."""
    if module_name in sys.modules:
        quietly(callback, sys.modules[module_name])
        return
    if not _callbacks:
        sys.meta_path.insert(0, _Finder())
    _callbacks.setdefault(module_name, []).append(callback)


def patch(module_name: str, attribute: str, around: Function) -> None:
    """Wrap a module's `function` or `Class.method` once the module is imported. See `wrap`."""
    class_name, _, function_name = attribute.rpartition(".")

    def apply(module: Any) -> None:
        owner = vars(module)[class_name] if class_name else module
        wrap(owner, function_name, around)

    after(module_name, apply)


class _Finder:
    """An entry of `sys.meta_path` that makes a module's callbacks run after it is loaded."""

    def __init__(self) -> None:
        # The modules that we are now looking for. We ask every finder, including this one, and
        # another hook of this kind may ask us in turn. This set prevents endless recursion.
        self.in_progress: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Return the spec that the other finders give, with the callbacks added to its loader."""
        if name not in _callbacks or name in self.in_progress:
            return None
        self.in_progress.add(name)
        try:
            spec = _ask_all_finders(name, path, target)
        finally:
            self.in_progress.discard(name)
        loader = spec.loader if spec else None
        # A loader that is a class, as for built-in modules, is shared and must not be changed.
        if hasattr(loader, "exec_module") and not isinstance(loader, type):
            _add_callbacks_to_loader(loader, name)
        return spec


def _ask_all_finders(name: str, path: Any, target: Any) -> Any:
    """Return the first spec that an entry of `sys.meta_path` gives for a module, or None."""
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    for finder in finders:
        if spec := finder.find_spec(name, path, target):
            return spec
    return None


def _add_callbacks_to_loader(loader: Any, name: str) -> None:
    """Make a loader run the callbacks for the named module, right after it has executed it."""
    original_exec_module = loader.exec_module

    def exec_module(module: Any) -> None:
        original_exec_module(module)
        if module.__name__ == name:  # The same loader may load other modules too.
            for callback in _callbacks[name]:
                quietly(callback, module)

    loader.exec_module = exec_module


def wrap(owner: Any, name: str, around: Function) -> None:
    """Replace a function by `around(original, *args, **kwargs)`, keeping its name and signature.

    This does the work of `functools.wraps` by hand, since the probe must not import `functools`.
    """
    original = getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    # From Python 3.14 on, to read `__annotations__` would evaluate them.
    annotations = "__annotate__" if hasattr(original, "__annotate__") else "__annotations__"
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__", annotations):
        if hasattr(original, attribute):
            setattr(wrapper, attribute, getattr(original, attribute))
    vars(wrapper).update(getattr(original, "__dict__", {}), __wrapped__=original)
    setattr(owner, name, wrapper)

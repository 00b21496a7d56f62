"""Patch a module when the script imports it, and never import it ourselves."""

from __future__ import annotations

import sys

from .hints import Any, Function
from .safely import quietly

_patches: dict[str, list[Function]] = {}


def after(name: str, patch: Function) -> None:
    if name in sys.modules:
        quietly(patch, sys.modules[name])
        return
    if not _patches:
        sys.meta_path.insert(0, _Finder())
    _patches.setdefault(name, []).append(patch)


def patch(name: str, attribute: str, around: Function) -> None:
    """Wrap a module's function, or its `Class.method`, once the module is imported."""
    owner, _, function = attribute.rpartition(".")
    after(name, lambda module: wrap(vars(module)[owner] if owner else module, function, around))


class _Finder:
    def __init__(self) -> None:
        self.finding: set[str] = set()  # Another hook like this one may ask us in turn.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _patches or name in self.finding:
            return None
        self.finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self.finding.discard(name)
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module") and not isinstance(loader, type):
            execute = loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                for patch in _patches[name] if module.__name__ == name else ():
                    quietly(patch, module)

            loader.exec_module = exec_module
        return spec


def wrap(owner: Any, name: str, around: Function) -> None:
    """Replace a function by `around(original, *args, **kwargs)`, keeping its name and signature."""
    original = getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    # From 3.14 on, to read the annotations themselves would evaluate them.
    annotations = "__annotate__" if hasattr(original, "__annotate__") else "__annotations__"
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__", annotations):
        if hasattr(original, attribute):
            setattr(wrapper, attribute, getattr(original, attribute))
    vars(wrapper).update(getattr(original, "__dict__", {}), __wrapped__=original)
    setattr(owner, name, wrapper)

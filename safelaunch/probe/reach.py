"""Which objects a thread can get at. One that cannot get at a queue will never fill it.

This follows references only, through the collector's own view, so none of the user's code runs.
"""

from __future__ import annotations

import gc
import os
import sys
from _weakref import ref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

_Function, _Module, _Code = type(lambda: 0), type(sys), type((lambda: 0).__code__)
_ATOMS = frozenset((str, bytes, int, float, bool, type(None), _Code))
_CONTAINERS = frozenset((list, tuple, set, frozenset, dict))
_STANDARD = (os.path.dirname(os.__file__) + "/", "<frozen")
_SLOTS = type(vars(_Function)["__dict__"]), type(vars(_Function)["__globals__"])
_OF_EVERY_THREAD, _TASK = ("_invoke_excepthook", "_stderr"), ("_target", "_args", "_kwargs")
_ONLY_ASK = ("get_rank", "get_world_size", "is_initialized", "is_available")
STANDARD, USERS = "<standard>", "<user's>"


def package_of(namespace: dict[str, Any]) -> str:
    """Of a module's globals: the library that it belongs to, or one of the two names above."""
    file, name = namespace.get("__file__"), namespace.get("__name__")
    if type(file) is not str or type(name) is not str:
        return USERS if name == "__main__" else STANDARD
    if "/site-packages/" in file or "/dist-packages/" in file:
        return name.partition(".")[0]
    return STANDARD if file.startswith(_STANDARD) else USERS


def is_a(value: object, module: str, name: str) -> bool:
    """isinstance would ask the object for its class, and a proxy's answer is the user's code."""
    kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
    return any(base is kind for base in vars(type)["__mro__"].__get__(type(value)))


def attributes(value: object) -> dict[str, Any]:
    """Its own dictionary. A class that has put something else in its place gives none."""
    classes = vars(type)["__mro__"].__get__(type(value))
    slots = (vars(type)["__dict__"].__get__(each).get("__dict__") for each in classes)
    slot: Any = next((each for each in slots if each is not None), None)
    found = slot.__get__(value) if type(slot) in _SLOTS else None
    return found if type(found) is dict else {}


def names_in(code: Any) -> set[str]:
    codes, names = [code], set()
    for each in codes:
        names.update(each.co_names)
        codes += [constant for constant in each.co_consts if type(constant) is _Code]
    return names


def named_by(code: Any, namespace: dict[str, Any]) -> list[Any]:
    """The globals that some code refers to, and the attributes that it takes from modules."""
    names = names_in(code)
    # An import inside a function gets at a module that is no global.
    spaces, found = [namespace, sys.modules], []
    for space in spaces:
        found += (values := [space[name] for name in names if name in space])
        inner = [vars(value) for value in values if type(value) is _Module]
        spaces += [each for each in inner if not any(each is known for known in spaces)]
    return found if "getattr" in names else [each for each in found if type(each) is not _Module]


def fields_of(thread: Any, with_its_task: bool) -> list[Any]:
    hidden = _OF_EVERY_THREAD if with_its_task else _OF_EVERY_THREAD + _TASK
    fields = dict(attributes(thread))
    return [type(thread), *(fields[name] for name in fields if name not in hidden)]


class Reach:
    """All that can be got at from some roots, by the code of some packages.

    Two methods of one object hold all of it, and seldom use all of it. So `used` is the part that
    is got at through attributes which the code on the way refers to.
    """

    def __init__(
        self, roots: Iterable[Any], packages: set[str], most: int, names: Iterable[str] = ()
    ) -> None:
        self.objects: dict[int, Any] = {}  # They are kept, so that no id is used twice.
        self.functions: set[str] = set()  # the packages of those that it meets
        self.meets_torch, self.is_whole = False, True
        self._packages, self._left, self._names = packages, most, set(names)
        self._held: dict[str, list[Any]] = {}  # by attribute
        ahead = list(roots)
        while ahead:
            self._spread(ahead)
            wanted = [name for name in self._held if name in self._names or _is_implied(name)]
            ahead = [value for name in wanted for value in self._held.pop(name)]
        self.used = set(self.objects)
        while self._held:
            self._spread(self._held.popitem()[1])

    def _spread(self, ahead: list[Any]) -> None:
        for value in ahead:  # The nearest come first, so that the limit cuts off the farthest.
            if type(value) in _ATOMS or id(value) in self.objects:
                continue
            self.objects[id(value)] = value
            if self._left < 0:
                self.is_whole = False
            else:
                ahead += (more := list(self._next(value)))
                self._left -= len(more)

    def _next(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind in _CONTAINERS:
            self.is_whole &= (fits := len(value) <= self._left)
            # Of a module's globals, only those that code refers to are within reach.
            is_globals = kind is dict and "__builtins__" in value
            return gc.get_referents(value) if fits and not is_globals else ()
        if kind is _Function:
            return self._of_function(value)
        if issubclass(kind, _Module):
            is_users = self._may_enter(attributes(value)) and package_of(attributes(value)) == USERS
            return self._hold(attributes(value)) if is_users else ()
        if issubclass(kind, type):
            if not self._may_enter(_globals_of(value)):
                return ()
            self._hold(dict(vars(type)["__dict__"].__get__(value)))
            return list(vars(type)["__mro__"].__get__(value))
        if issubclass(kind, ref):
            return [ref.__call__(value)]
        if is_a(value, "threading", "Thread"):
            # To hold a thread that runs is not to do what it does. To hold another is to start it.
            return fields_of(value, with_its_task=attributes(value).get("_ident") is None)
        referents = gc.get_referents(value)
        if package_of(_globals_of(kind)) != USERS:
            return referents
        self._hold(fields := attributes(value))
        held = {id(fields), *map(id, list(fields.values()))}
        return [each for each in referents if id(each) not in held]

    def _hold(self, fields: dict[str, Any]) -> tuple[()]:
        for name, value in list(fields.items()):
            self._held.setdefault(name if type(name) is str else "", []).append(value)
        self._left -= len(fields)
        return ()

    def _of_function(self, function: Any) -> Iterator[Any]:
        self.functions.add(package_of(function.__globals__))
        yield from function.__closure__ or ()
        if function.__name__ in _ONLY_ASK and package_of(function.__globals__) == "torch":
            return
        if self._may_enter(function.__globals__):
            self._names |= names_in(function.__code__)
            yield from (function.__defaults__, function.__kwdefaults__, vars(function))
            yield from named_by(function.__code__, function.__globals__)

    def _may_enter(self, namespace: dict[str, Any]) -> bool:
        self.meets_torch |= _may_call_collectives(namespace)
        return package_of(namespace) in self._packages


def _may_call_collectives(namespace: dict[str, Any]) -> bool:
    """Of a library's module. We do not follow its code, so to have imported torch is enough."""
    name, package = namespace.get("__name__"), package_of(namespace)
    if type(name) is str and name.partition(".")[0] == "torch":
        return "distributed" in name or "dist" in namespace
    return package not in (STANDARD, USERS) and ("torch" in namespace or "dist" in namespace)


def _is_implied(name: str) -> bool:
    """Python calls such a method with no mention of it. A constructor has run already."""
    return name.startswith("__") and name != "__init__"


def _globals_of(kind: Any) -> dict[str, Any]:
    name = vars(type)["__module__"].__get__(kind)
    return attributes(sys.modules.get(name)) if type(name) is str else {}

"""Looking at the script's objects in ways that run none of its code."""

from __future__ import annotations

import os

from .hints import Any, Json

_Function = type(lambda: 0)
_SLOTS = type(vars(_Function)["__dict__"]), type(vars(_Function)["__globals__"])
_STANDARD = (os.path.dirname(os.__file__) + "/", "<frozen")
STANDARD = "<standard>"
USERS = "<user's>"


def package_of(namespace: Json) -> str:
    """Of a module's globals: the library that it belongs to, or one of the two names above."""
    file = namespace.get("__file__")
    name = namespace.get("__name__")
    if type(file) is not str or type(name) is not str:
        return USERS if name == "__main__" else STANDARD
    if "/site-packages/" in file or "/dist-packages/" in file:
        return name.partition(".")[0]
    return STANDARD if file.startswith(_STANDARD) else USERS


def class_of(value: object) -> str:
    return str(vars(type)["__name__"].__get__(type(value)))


def attributes(value: object) -> Json:
    """An object's own dictionary. A class that has put something else in its place gives none."""
    classes = vars(type)["__mro__"].__get__(type(value))
    slots = (vars(type)["__dict__"].__get__(each).get("__dict__") for each in classes)
    slot: Any = next((each for each in slots if each is not None), None)
    found = slot.__get__(value) if type(slot) in _SLOTS else None
    return found if type(found) is dict else {}


def follow(value: Any, path: str) -> Any:
    """Through the attributes that `path` names. Ellipsis stands for one that is not there."""
    for name in path.split():
        value = attributes(value).get(name, ...)
    return value

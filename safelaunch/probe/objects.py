"""Read the script's objects in ways that run none of the script's code.

The probe (the part of safelaunch inside the job's processes) reads objects from its own thread.
There, an ordinary `value.name` could run a property, a `__getattribute__` or a metaclass of the
user's, with any side effect. So these functions call Python's built-in descriptors directly.
"""

from __future__ import annotations

import os

from .hints import Any, Json

_FunctionType = type(lambda: 0)
# The two types of descriptor that are implemented in C. The `types` module, which the probe must
# not import, calls them GetSetDescriptorType and MemberDescriptorType.
_NATIVE_DESCRIPTOR_TYPES = (
    type(vars(_FunctionType)["__dict__"]),
    type(vars(_FunctionType)["__globals__"]),
)
_STANDARD_LIBRARY_PREFIXES = (os.path.dirname(os.__file__) + "/", "<frozen")

# What `package_of` returns for a module that belongs to no installed package.
STANDARD_LIBRARY = "<standard>"
USER_CODE = "<user's>"


def package_of(module_globals: Json) -> str:
    """Return the installed package that a module is part of, or STANDARD_LIBRARY or USER_CODE."""
    file = module_globals.get("__file__")
    name = module_globals.get("__name__")
    if type(file) is not str or type(name) is not str:
        return USER_CODE if name == "__main__" else STANDARD_LIBRARY
    if "/site-packages/" in file or "/dist-packages/" in file:
        return name.partition(".")[0]
    return STANDARD_LIBRARY if file.startswith(_STANDARD_LIBRARY_PREFIXES) else USER_CODE


def _class_attribute(cls: type, name: str) -> Any:
    """Return a class's `__name__`, `__mro__` or `__dict__`, bypassing any metaclass."""
    return vars(type)[name].__get__(cls)


def class_name(value: object) -> str:
    """Return `type(value).__name__`, without running any code of the class or its metaclass."""
    return str(_class_attribute(type(value), "__name__"))


def attributes(value: object) -> Json:
    """Return an object's own `__dict__`, which the caller must not change.

    The result is empty if the object has none, or if its class has overridden `__dict__`.
    """
    for cls in _class_attribute(type(value), "__mro__"):
        descriptor = _class_attribute(cls, "__dict__").get("__dict__")
        if descriptor is None:
            continue
        if type(descriptor) not in _NATIVE_DESCRIPTOR_TYPES:
            return {}
        found = descriptor.__get__(value)
        return found if type(found) is dict else {}
    return {}


def attribute_at(value: Any, path: str) -> Any:
    """Return the instance attribute at a dotted path such as "a.b", or `...` if there is none.

    A missing attribute gives `...` because None is a value that an attribute may really have.
    """
    for name in path.split("."):
        value = attributes(value).get(name, ...)
    return value

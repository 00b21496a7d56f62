"""The standard library has tomli, as tomllib, from Python 3.11 on."""

import sys

if sys.version_info >= (3, 11):
    import tomllib as tomllib
else:
    import tomli as tomllib  # noqa: F401

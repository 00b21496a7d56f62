"""The TOML parser: the standard library's tomllib from Python 3.11 on, and tomli before that."""

import sys

if sys.version_info >= (3, 11):
    import tomllib as tomllib
else:
    import tomli as tomllib  # noqa: F401

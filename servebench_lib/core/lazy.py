"""Names that a package imports only when they are first used."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def attribute(package: str, homes: Mapping[str, Sequence[str]], name: str) -> Any:
    """For a package's `__getattr__`: `name` from the module that `homes` lists it under, or the submodule so named."""
    for home, names in homes.items():
        if name in names:
            return getattr(import_module(f"{package}.{home}"), name)
    if name.isidentifier() and not name.startswith("_") and find_spec(f"{package}.{name}"):
        return import_module(f"{package}.{name}")
    raise AttributeError(f"module {package!r} has no attribute {name!r}")

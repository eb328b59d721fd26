"""Packages that import each of their names on first use, so that `pack` needs only numpy and commands start quickly."""

import ast
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def exports(package: str) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """Return a package's `__all__`, `__getattr__` and `__dir__`, from the imports in its `if TYPE_CHECKING` block.

    That block is the one list of its public names, which type checkers and editors read too.
    """
    source = ast.parse(inspect.getsource(sys.modules[package]))
    imports = [line for block in source.body if isinstance(block, ast.If) for line in block.body]
    homes = {alias.name: line for line in imports if isinstance(line, ast.ImportFrom) for alias in line.names}

    def attribute(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = import_module("." * homes[name].level + (homes[name].module or name), package)
        return getattr(module, name) if homes[name].module else module

    names = sorted(homes)
    return names, attribute, lambda: names

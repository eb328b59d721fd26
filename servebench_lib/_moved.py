"""Module paths of earlier releases, which still import. Each gives the module that took its place."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_HOMES = {
    **{
        name: f"core.{name}"
        for name in ("bundled", "errors", "findings", "models", "source", "stats", "store", "table")
    },
    "display": "present.display",
    "figures": "present.export",
    "readers.tidy": "core.tidy",
}
MOVED = {f"{__package__}.{old}": f"{__package__}.{new}" for old, new in _HOMES.items()}


class _Finder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


def install() -> None:
    sys.meta_path.append(_Finder())

"""servebench: from a serving run's records to findings and figures.

Data flows one way: file, table, result, words and figures, report. `docs/api.md` lists the
primary functions, and `docs/architecture.md` the layers. Everything is imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import _moved

if TYPE_CHECKING:
    from . import balance, capacity, compare, explore, kv, load, overview, pipeline, wire
    from .core.bundled import sample
    from .core.errors import DataWarning, InputError
    from .core.findings import Findings
    from .core.models import ModelShape, model_shape
    from .core.source import accounting
    from .core.stats import Estimate
    from .core.store import load_table, save_table
    from .core.table import narrow, used
    from .pipeline import explain
    from .present.display import show
    from .present.figures import save_figure
    from .readers import load_requests, reading_options

__all__ = [
    "DataWarning",
    "Estimate",
    "Findings",
    "InputError",
    "ModelShape",
    "accounting",
    "balance",
    "capacity",
    "compare",
    "explain",
    "explore",
    "kv",
    "load",
    "load_requests",
    "load_table",
    "model_shape",
    "narrow",
    "overview",
    "pipeline",
    "reading_options",
    "sample",
    "save_figure",
    "save_table",
    "show",
    "used",
    "wire",
]
_HOMES = {
    "core.bundled": ["sample"],
    "core.errors": ["DataWarning", "InputError"],
    "core.findings": ["Findings"],
    "core.models": ["ModelShape", "model_shape"],
    "core.source": ["accounting"],
    "core.stats": ["Estimate"],
    "core.store": ["load_table", "save_table"],
    "core.table": ["narrow", "used"],
    "pipeline": ["explain"],
    "present.display": ["show"],
    "present.figures": ["save_figure"],
    "readers": ["load_requests", "reading_options"],
}
_moved.install()


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    if name in __all__ or f"{__name__}.{name}" in _moved.MOVED:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

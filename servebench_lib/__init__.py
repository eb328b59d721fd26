"""servebench: from a serving run's records to findings and figures.

Data flows one way: file, table, result, figure, report. Each theme (`kv`, `wire`, `balance`,
`load`) is imported on first use and does not import another.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .bundled import sample
from .display import show
from .errors import DataWarning, InputError
from .figures import save_figure
from .findings import Findings
from .models import ModelShape, model_shape
from .readers import load_requests
from .source import accounting
from .stats import Estimate
from .store import load_table, save_table
from .table import narrow, used

if TYPE_CHECKING:
    from . import balance, compare, explore, kv, load, overview, pipeline, wire
    from .pipeline import explain

__all__ = [
    "DataWarning",
    "Estimate",
    "Findings",
    "InputError",
    "ModelShape",
    "accounting",
    "balance",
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
    "sample",
    "save_figure",
    "save_table",
    "show",
    "used",
    "wire",
]


def __getattr__(name: str) -> Any:
    if name == "explain":
        return importlib.import_module(f"{__name__}.pipeline").explain
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

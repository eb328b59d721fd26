"""servebench: from a serving run's records to findings and figures.

Data flows one way: file, table, result, words and figures, report. `docs/api.md` lists the
primary functions, and `docs/architecture.md` the layers. Everything is imported on first use.
"""

from typing import TYPE_CHECKING, Any

from . import _moved
from .core import lazy

if TYPE_CHECKING:
    from . import balance, capacity, compare, explore, kv, load, overview, pipeline, summary, wire
    from .core.bundled import sample
    from .core.errors import DataWarning, InputError
    from .core.findings import Findings
    from .core.models import ModelShape, model_shape
    from .core.source import accounting
    from .core.stats import Estimate
    from .core.store import load_table, save_table
    from .core.table import narrow, used
    from .pipeline import explain, explain_request
    from .present.display import show
    from .present.export import save_figure
    from .readers import load_logs, load_requests, reading_options
    from .summary import summarise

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
    "explain_request",
    "explore",
    "kv",
    "load",
    "load_logs",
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
    "summarise",
    "summary",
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
    "pipeline": ["explain", "explain_request"],
    "present.display": ["show"],
    "present.export": ["save_figure"],
    "summary": ["summarise"],
    "readers": ["load_logs", "load_requests", "reading_options"],
}
_moved.install()


def __getattr__(name: str) -> Any:
    return lazy.attribute(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return __all__

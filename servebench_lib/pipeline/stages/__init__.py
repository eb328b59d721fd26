"""The stages, in the order in which a request meets them. A new one is a module and a line in this list."""

from importlib import import_module

from ...core.stats import alike
from ..run import Span
from ..stage import Server, Stage
from .handover import Handover
from .link import Link
from .prefill import Prefill

_NAMES = [
    "prefill.Prefill",
    "setup.EarlySetup",
    "memory.Memory",
    "link.Turn",
    "link.Link",
    "worker.InPlacePrefill",
    "worker.Step",
    "stall.Stall",
    "handover.Handover",
]
STAGES: list[type[Stage]] = [
    getattr(import_module(f"{__name__}.{module}"), name) for module, name in (line.split(".") for line in _NAMES)
]


def plain_server(span: Span) -> Server:
    """Where a search starts: the span's server with no queue."""
    size, uncached = span.rows.size[span.scored], span.rows.uncached[span.scored]
    if span.is_prefill:
        return Prefill(with_copy=span.closes == "first", one_prefix=alike(size - uncached))
    return Handover() if span.is_wait else Link(one_size=alike(size))

"""The stages, in the order in which a request meets them. A new one is a module and a line in `STAGES`."""

from ..run import Span
from ..stage import Server, Stage
from .handover import Handover
from .link import Link, Turn
from .memory import Memory
from .prefill import Prefill
from .setup import EarlySetup
from .stall import Stall
from .worker import InPlacePrefill, Step

STAGES: list[type[Stage]] = [
    Prefill,
    EarlySetup,
    Memory,
    Turn,
    Link,
    InPlacePrefill,
    Step,
    Stall,
    Handover,
]


def plain_server(span: Span) -> Server:
    """Where a search starts: the span's server with no queue."""
    if span.is_prefill:
        return Prefill(with_copy=span.closes == "first")
    return Handover() if span.is_wait else Link()

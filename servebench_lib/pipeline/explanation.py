"""From a request table to its budget, with the words for it."""

from dataclasses import replace

import pandas as pd

from ..core.source import accounting
from .budget import Budget, budget_of
from .wording import budget_findings


def explain(requests: pd.DataFrame) -> Budget:
    """Split each request's TTFT into parts: where it paid a cost of its own, and where it waited.

    Args:
        requests: A whole request table. `narrow` selects requests without hiding those that they met.

    Returns:
        The budget of the offloaded requests, or of all if none is offloaded.

    Example:
        >>> import servebench_lib as sb
        >>> sb.explain(sb.load_requests(sb.sample())).largest
        'link_wait'
    """
    budget = budget_of(requests)
    return replace(budget, findings=budget_findings(budget) | accounting(requests))

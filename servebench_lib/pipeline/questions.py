"""`explain`: from a request table to its budget."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from ..core.columns import Where, narrow
from ..readers.server_logs import Logs, Servers, load_logs
from .budget import Budget, budget_of
from .findings import with_findings
from .logged import logged_settings


def explain(
    requests: pd.DataFrame,
    *,
    where: Where = None,
    by: str | None = None,
    ran_with: Mapping[str, Any] | None = None,
    logs: Logs = (),
    utc_offset_h: float = 0.0,
) -> Budget:
    """Split each request's TTFT and TPOT into parts: its own work, and what it queued for.

    Args:
        requests: A whole request table. One that is narrowed gives a view of the whole run's fit.
        where: Select requests by any columns, as `narrow` does.
        by: A column, for a budget of each of its values as `groups`.
        ran_with: Any of the engine's `max_num_seqs`, `max_num_batched_tokens` and `kv_cache_tokens`, and its
            `scheduler`, "vllm" or "sglang". They are one engine's, and override the logs, which override what the run
            suggests.
        logs: Paths or globs of the server's logs, to take those settings from. Logs in the run's folder count too.
        utc_offset_h: How many hours the logs' clock is ahead of UTC.

    Returns:
        The budget of the offloaded requests, or of all if none is offloaded.

    Example:
        >>> import servebench_lib as sb
        >>> sb.explain(sb.load_requests(sb.sample())).largest
        'link_wait'
        >>> sb.explain(sb.load_requests(sb.sample("one_server.csv"))).limit
        'max_num_seqs'
    """
    servers = Servers()
    if logs or requests["t_prefill_done"].isna().all():
        [servers] = load_logs([requests], logs, utc_offset_h=utc_offset_h)
    settings = logged_settings(requests, servers).overridden(ran_with or {})
    settings = replace(settings, kv_value_bytes=servers.kv_value_bytes)
    budget = budget_of(narrow(requests, where=where) if where else requests, settings)
    return with_findings(replace(budget, by=by, logged=servers.occupancy), servers.warnings)

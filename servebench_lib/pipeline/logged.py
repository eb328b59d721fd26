"""The engines' settings from the servers' logs, checked against what the run itself shows."""

import warnings

import numpy as np
import pandas as pd

from ..core.errors import DataWarning
from ..readers.limits import CAP
from ..readers.server_logs import Servers
from .settings import RanWith
from .thresholds import CLEARLY_MORE


def logged_settings(requests: pd.DataFrame, servers: Servers) -> RanWith:
    """Return the logged settings. If the run had more engines than the logs show, warn and use no limit."""
    named_workers = max(requests["decode_worker"].nunique(), 1)
    logged = RanWith.from_logs(servers.limits, named_workers)
    if CAP not in logged.per_engine:
        return logged
    slots = logged.summed[CAP] * named_workers
    decoding = _usually_decoding(requests)
    if decoding <= CLEARLY_MORE * slots:
        return logged
    text = (
        f"{', '.join(servers.logs)}: the logged limits are not used, since they allow {slots:,} sequences and "
        f"the run decoded {decoding:,.0f} at once. Give the log of every replica"
    )
    servers.warnings.append(text)
    warnings.warn(text, DataWarning, stacklevel=3)
    return RanWith(scheduler=logged.scheduler, rules=logged.rules)


def _usually_decoding(requests: pd.DataFrame) -> float:
    """Return the p90 of the number of requests that are decoding when one gets its first token."""
    times = requests[["t_first_token", "t_done"]].dropna()
    first = np.sort(times["t_first_token"])
    done = np.sort(times["t_done"])
    decoding = first.searchsorted(first) - done.searchsorted(first, "right")
    return float(np.quantile(decoding, 0.9)) if len(decoding) else 0.0

"""The offload policy that a run's routes show."""

import math

import numpy as np
import pandas as pd

_MOST_MISROUTED = 0.1  # of the requests on the rarer route


def offload_threshold(requests: pd.DataFrame) -> float:
    """Return the uncached tokens above which requests were offloaded, as the roundest number that fits.

    It is infinite if none was, 0 if all were, and NaN if their length does not decide the route.
    """
    rows = requests[["uncached_tokens", "offloaded"]].dropna().sort_values("uncached_tokens")
    tokens = rows["uncached_tokens"].to_numpy()
    offloaded = rows["offloaded"].to_numpy()
    if not requests["offloaded"].any():
        return math.inf
    if requests["offloaded"].all():
        return 0.0
    if not 0 < offloaded.sum() < len(rows):
        return math.nan
    offloaded_below = offloaded.cumsum()[:-1]
    colocated_above = (~offloaded).sum() - (~offloaded).cumsum()[:-1]
    misrouted = np.where(np.diff(tokens) > 0, offloaded_below + colocated_above, len(rows))
    cut = misrouted.argmin()
    if misrouted[cut] > _MOST_MISROUTED * min(offloaded.sum(), (~offloaded).sum()):
        return math.nan
    return _roundest(tokens[cut], tokens[cut + 1])


def _roundest(low: float, high: float) -> float:
    """Return the number from `low` to `high` with the fewest significant digits."""
    candidates = (math.ceil(low / 10**power) * 10**power for power in range(9, -1, -1))
    return float(next((each for each in candidates if each <= high), low))

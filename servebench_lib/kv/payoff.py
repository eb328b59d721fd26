"""Lines of TTFT on uncached tokens, for offloaded and for colocated requests, and where they cross."""

import math
from typing import Any

import pandas as pd

from ..core.stats import Estimate, jackknife, line
from ..core.table import IDENTITY, identified, in_time_order

_MIN_REQUESTS = 8
_MIN_SIZES = 3


def ttft_points(requests: pd.DataFrame) -> pd.DataFrame:
    """Return the successful requests that have a size and a TTFT, in time order."""
    rows = in_time_order(identified(requests), "offloaded", "outcome", "input_length", "cache_hit", "ttft_s", *IDENTITY)
    rows["uncached_tokens"] = rows["input_length"] - rows["cache_hit"]
    return rows[(rows["input_length"] > 0) & (rows["outcome"] == "ok")].dropna(subset="ttft_s")


def payoff(points: pd.DataFrame) -> dict[str, Any] | None:
    """Return both lines and their crossing. `gap_s` is the TTFT that offloading adds at the median offloaded size."""
    sizes = points.groupby("offloaded")["uncached_tokens"]
    if sizes.ngroups < 2 or sizes.size().min() < _MIN_REQUESTS or sizes.nunique().min() < _MIN_SIZES:
        return None
    typical = sizes.median()[True]
    offloaded_s, offloaded_slope, _ = _line_from(typical, points[points["offloaded"]])
    colocated_s, colocated_slope, _ = _line_from(typical, points[~points["offloaded"]])
    gap_s = offloaded_s.minus(colocated_s)
    slope = offloaded_slope.minus(colocated_slope)
    crossing = typical - gap_s.value / (slope.value or math.nan)
    low = sizes.quantile(0.01).max()
    high = sizes.quantile(0.99).min()
    return {
        "offloaded_line": (offloaded_s.value - offloaded_slope.value * typical, offloaded_slope.value),
        "in_place_line": (colocated_s.value - colocated_slope.value * typical, colocated_slope.value),
        "typical_tokens": typical,
        "gap_s": gap_s,
        "gap_is_extrapolated": not low <= typical <= high,
        "break_even_tokens": crossing if crossing > 0 else math.nan,
        "break_even_is_extrapolated": not low <= crossing <= high,
        "offload_wins_above": slope.value < 0,
        "slopes_differ": slope.low > 0 or slope.high < 0,
    }


def _line_from(origin: float, points: pd.DataFrame) -> list[Estimate]:
    """Return the fitted TTFT at `origin` tokens, the slope and R²."""
    return jackknife(line, points["uncached_tokens"].to_numpy() - origin, points["ttft_s"].to_numpy())

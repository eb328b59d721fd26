"""The one percentile table. Every theme's percentiles of a run come from here."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from .derived import first_chunk_tokens
from .source import Source
from .stats import Array, Estimate, quantile_interval
from .table import in_time_order
from .words import METRIC_NAMES

COLUMNS = ["metric", "stat", "n", "successes_s", "low_s", "high_s", "with_failures_s", "too_few"]


def metric_name(metric: str) -> str:
    return METRIC_NAMES.get(metric, metric)


def latencies(requests: pd.DataFrame, metric: str) -> tuple[Array, Array]:
    """Return in time order the successes' values, and all values with failures as infinity.

    `metric` is a phase without its `_s`, or "tpot". Calls that our own interrupt cancelled are in
    neither, since the server did not fail them.
    """
    rows = latency_rows(requests, metric)
    return rows.loc[rows["ok"], "time_s"].to_numpy(), rows["time_s"].to_numpy()


def latency_rows(requests: pd.DataFrame, metric: str, *columns: str) -> pd.DataFrame:
    """Return the rows behind `latencies`: these columns, whether each is `ok`, and its `time_s`."""
    rows = in_time_order(requests, "outcome", f"{metric}_s", *columns)
    if Source.of(requests).interrupted:
        rows = rows[rows["outcome"] != "cancelled"]
    ok = (rows["outcome"] == "ok").to_numpy()
    values = rows[f"{metric}_s"].to_numpy()
    known = ~np.isnan(values)
    timed = (ok & known).any() or (metric == "e2e" and not ok.any())
    return rows[list(columns)].assign(ok=ok, time_s=np.where(ok, values, np.inf))[(known | ~ok) & timed]


def percentile_table(samples: Iterable[tuple[str, tuple[Array, Array]]], quantiles: Sequence[float]) -> pd.DataFrame:
    """Return a row for each metric's `latencies` and each quantile.

    `too_few` marks one with under three samples expected beyond it, such as a p99 from under 300.
    """
    rows = [
        (
            metric,
            f"p{q * 100:g}",
            len(ok),
            *quantile_interval(ok if len(ok) else everything, q),
            quantile_interval(everything, q).value,
            round(len(ok) * (1 - q), 6) < 3,
        )
        for metric, (ok, everything) in samples
        if len(everything)
        for q in quantiles
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def percentiles_of(requests: pd.DataFrame, metrics: Iterable[str], quantiles: Sequence[float]) -> pd.DataFrame:
    return percentile_table(((metric, latencies(requests, metric)) for metric in metrics), quantiles)


def estimates(table: pd.DataFrame, metric: str) -> dict[str, Estimate]:
    """Return one metric's rows of a percentile table, by `stat`. Empty if it has no success."""
    rows = table[(table["metric"] == metric) & (table["n"] > 0)].to_dict("records")
    return {row["stat"]: Estimate(row["successes_s"], row["low_s"], row["high_s"]) for row in rows}


def token_gaps(requests: pd.DataFrame) -> tuple[Array, Array]:
    """Return each request's median gap between tokens, and its longest gap. NaN where `gaps_s` does not show them."""
    if "gaps_s" not in requests:
        unknown = np.broadcast_to(np.nan, len(requests))
        return unknown, unknown
    found = np.full((2, len(requests)), np.nan)
    later = (requests["output_length"] - first_chunk_tokens(requests)).to_numpy()
    for row, gaps in enumerate(requests["gaps_s"]):
        if isinstance(gaps, list | np.ndarray) and len(gaps):
            found[:, row] = np.median(gaps), np.max(gaps)
            if len(gaps) < 0.9 * later[row]:  # they are gaps between chunks
                found[0, row] = np.nan
    return found[0], found[1]


def all_gaps(requests: pd.DataFrame) -> Array:
    """Between the chunks of all streams, in time order."""
    if "gaps_s" not in requests:
        return np.empty(0)
    lists = [gaps for gaps in in_time_order(requests, "gaps_s")["gaps_s"] if isinstance(gaps, list | np.ndarray)]
    return np.concatenate([np.empty(0), *lists])

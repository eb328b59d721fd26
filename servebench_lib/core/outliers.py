"""The few requests that would overturn every mean and fit: a stuck one, a mistyped record, a cold start.

They stay in the table, its counts and its percentiles. The column `outlier` says why fits and rates leave them out.
"""

import numpy as np
import pandas as pd

from .source import Source
from .stats import Array
from .table import identities, start_times
from .values import TEXT
from .words import counted, in_words, seconds

_LEAST_REQUESTS = 20
_MOST_NAMED = 3
_MOST_SHARE = 0.01
_MOST_WARM_UP = 0.25
_APART = 3.0  # times the next largest value. The tails of queues and of lengths have no such gap
_MATTERS = 0.05  # of the run's total


def mark_outliers(rows: pd.DataFrame, source: Source) -> None:
    """Add the column `outlier` if there are any, and name them in a warning."""
    ok = ((rows["outcome"] == "ok") & rows["skip_reason"].isna()).to_numpy()
    if ok.sum() < _LEAST_REQUESTS:
        return
    size = rows["input_length"].to_numpy(float)
    output = rows["output_length"].to_numpy(float)
    first_s = rows["ttft_s"].fillna(rows["kv_s"]).to_numpy()
    decode_s = rows["decode_s"].to_numpy()
    cold = _warm_up(first_s, start_times(rows), size, ok)
    ok = ok & ~cold
    # A long prompt that took long is in order. One of the two without the other is not.
    stuck = _apart(first_s, size, ok) | _apart(decode_s, output, ok)
    too_long = _apart(size, first_s, ok)
    if not (cold | stuck | too_long).any():
        return
    reasons = np.select([cold, stuck, too_long], ["warm-up", "far slower than all others", "implausible length"], "")
    rows["outlier"] = pd.Series(reasons, rows.index, TEXT).mask(reasons == "")
    ids = identities(rows)["request_id"]
    if cold.any():
        took = f"{seconds(first_s[cold].min())} to {seconds(first_s[cold].max())}"
        source.warnings.append(
            f"the first {cold.sum():,} requests are a warm-up, with first tokens after {took}; the fits leave them out"
        )
    named = [f"{ids.iloc[row][:40]} took {seconds(np.fmax(first_s, decode_s)[row])}" for row in np.flatnonzero(stuck)]
    named += [f"{ids.iloc[row][:40]} claims {size[row]:,.0f} tokens" for row in np.flatnonzero(too_long)]
    if named:
        pronoun = "it" if len(named) == 1 else "them"
        if len(named) > _MOST_NAMED:
            named[_MOST_NAMED:] = [counted(len(named) - _MOST_NAMED, "other")]
        source.warnings.append(f"request {in_words(named)}, unlike all others; the fits leave {pronoun} out")


def _apart(values: Array, scale: Array, among: Array) -> Array:
    """Return the largest few, if a gap parts them from the rest, and their `scale` does not stand out too."""
    rows = np.flatnonzero(among & (values > 0))
    found = np.zeros(len(values), bool)
    if len(rows) < _LEAST_REQUESTS:
        return found
    most = max(int(_MOST_SHARE * len(rows)), 2)
    top = rows[np.argpartition(-values[rows], most)[: most + 1]]
    top = top[np.argsort(-values[top])]
    gaps = np.flatnonzero(values[top][:-1] > _APART * values[top][1:])
    if len(gaps):
        apart = top[: gaps[-1] + 1]
        next_row = top[gaps[-1] + 1]
        larger = scale[apart] / pd.Series(scale[rows]).quantile(0.9)
        explained = larger > np.maximum(np.sqrt(values[apart] / values[next_row]), 2)
        matters = values[apart].sum() > _MATTERS * values[rows].sum()
        found[apart[~explained]] = np.isfinite(scale[apart]).all() or matters
    return found


def _warm_up(first_s: Array, start: Array, size: Array, among: Array) -> Array:
    """Return a slow stretch at the very start. In a mere burst, the first request would have been served at once."""
    rows = np.flatnonzero(among & (first_s > 0))
    found = np.zeros(len(first_s), bool)
    rows = rows[start[rows].argsort(kind="stable")]
    later = rows[int(_MOST_WARM_UP * len(rows)) :]
    if len(later) < _LEAST_REQUESTS / 2:
        return found
    usual_s, high_s = np.quantile(first_s[later], [0.5, 0.9])
    cold = rows[: np.argmin(first_s[rows] > 2 * high_s)]
    if not 1 < len(cold) <= len(rows) - len(later):
        return found
    longer = np.fmax(size[cold].mean() / size[later].mean(), 1) if size[later].any() else 1
    opening_s = first_s[cold[0]]
    arrived_meanwhile = np.sum(start[cold] < start[cold[0]] + opening_s)
    work_s = longer * max(5 * high_s, 2 * usual_s * arrived_meanwhile)
    found[cold] = opening_s > work_s and first_s[cold].sum() > _MATTERS * first_s[rows].sum()
    return found

"""The columns of the request table that follow from its lengths, phases and routes."""

import numpy as np
import pandas as pd

from .table import all_cached
from .values import to_numbers, to_text

_SESSION_NAMES = ("conversation_id", "trajectory_id")


def add_derived(rows: pd.DataFrame) -> None:
    """Add `uncached_tokens` and `tpot_s`, and leave `prefill_s` to the offloaded requests."""
    cached = 0 if all_cached(rows) else rows["cache_hit"]
    _put(rows, "uncached_tokens", rows["input_length"] - cached)
    later_tokens = rows["output_length"] - first_chunk_tokens(rows)
    _put(rows, "tpot_s", rows["decode_s"] / later_tokens.where((later_tokens > 0) & (rows["decode_s"] > 0)))
    _put(rows, "colocated_prefill_s", rows["prefill_s"].mask(rows["offloaded"]))
    rows["prefill_s"] = rows["prefill_s"].where(rows["offloaded"])


def add_session_ids(rows: pd.DataFrame) -> None:
    """Fill an empty `session_id` from a column that other tools use for it."""
    for name in _SESSION_NAMES:
        if name in rows and rows["session_id"].isna().all():
            rows["session_id"] = to_text(rows[name])


def first_chunk_tokens(requests: pd.DataFrame) -> "pd.Series[float] | float":
    """Return the tokens that came with each request's first chunk."""
    return requests["first_chunk_tokens"].astype(float).fillna(1) if "first_chunk_tokens" in requests else 1


def _put(rows: pd.DataFrame, name: str, values: "pd.Series[float]") -> None:
    """Set a column. The file's own of that name stands where nothing can be computed, and is kept if it differs."""
    if name in rows:
        given, unreadable = to_numbers(rows[name])
        if values.isna().all():
            values = pd.Series(given, rows.index)
        if unreadable.any() or not np.allclose(given, values, rtol=1e-3, equal_nan=True):
            rows[f"{name}_original"] = rows[name]
    rows[name] = values

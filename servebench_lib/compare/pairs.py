"""The requests that two runs share, if both replay one workload."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ..core.stats import Array

KEYS = {"conversation and turn": ["conversation_id", "turn_index"], "request id": ["request_id"], "order": []}
MIN_PAIRS = 20
MIN_COVERAGE = 0.8  # of the shorter run, by the pairs
MIN_AGREEMENT = 0.9  # of the pairs, in input length


class Pairs(NamedTuple):
    """The key that matched the requests, and each pair's row in the baseline and in the candidate."""

    by: str
    baseline: Array
    candidate: Array


def find_pairs(baseline: pd.DataFrame, candidate: pd.DataFrame) -> Pairs | None:
    """Return the successes of two runs, matched by the first key under which their input lengths agree."""
    successes = min(baseline["ok"].sum(), candidate["ok"].sum())
    for name, key in KEYS.items():
        if any(rows.reindex(columns=key).isna().all().any() for rows in (baseline, candidate)):
            continue
        joined = _keyed(baseline, key).merge(_keyed(candidate, key), on=["key", "occurrence"]).query("ok_x and ok_y")
        pairs = joined[_same_length(joined["input_length_x"], joined["input_length_y"])]
        if len(pairs) < max(MIN_PAIRS, MIN_COVERAGE * successes, MIN_AGREEMENT * len(joined)):
            continue
        if "turn_index" in key or _beyond_coincidence(pairs):
            rows = pairs[["row_x", "row_y"]].to_numpy()
            order = np.lexsort([rows.min(axis=1), rows.sum(axis=1)])  # the same whichever run is the baseline
            return Pairs(name, *rows[order].T)
    return None


def _keyed(rows: pd.DataFrame, key: list[str]) -> pd.DataFrame:
    """Return the rows with their `key` as text and its `occurrence`. With an empty key, that is their order."""
    table = rows[["ok", "input_length", "start_s"]].assign(row=rows.index, key="")
    for column in key:
        table["key"] += "/" + rows[column].astype(str).str.removesuffix(".0")
    return table.assign(occurrence=table.groupby("key", dropna=False).cumcount())


def _same_length(first: "pd.Series[float]", second: "pd.Series[float] | float") -> Array:
    return np.isclose(first, second, rtol=0.01, atol=1)


def _beyond_coincidence(pairs: pd.DataFrame) -> bool:
    """Return whether the lengths vary, or else the arrivals agree. Prompts of one length agree in any order."""
    lengths = pairs["input_length_x"]
    baseline_s = pairs["start_s_x"].diff()
    same_arrivals = (pairs["start_s_y"].diff() - baseline_s).abs().mean() < 0.1 * baseline_s.mean()
    return bool(same_arrivals or _same_length(lengths, lengths.median()).mean() < 0.5)

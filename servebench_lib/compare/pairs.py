"""The requests that two runs share if both replay one workload, and the error that their other requests add."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..core.stats import BLOCKS, Array, Estimate, mean_interval, t_critical
from .intervals import Samples, log_error, ratio_of

KEYS = {
    "conversation and turn": ["conversation_id", "turn_index"],
    "session and turn": ["session_id"],
    "request id": ["request_id"],
    "order": [],
}
MIN_PAIRS = 20
MIN_UNPAIRED = 8  # for their own level to be measured
MIN_COVERAGE = 0.8  # of the shorter run, by the pairs
MIN_AGREEMENT = 0.9  # of the pairs, in input length


class Pairs(NamedTuple):
    """The key that matched the requests, and each pair's index in the baseline and in the candidate."""

    by: str
    baseline: "pd.Index[int]"
    candidate: "pd.Index[int]"
    share_bursts: bool  # they have the same arrivals, or each follows the turn before it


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
        baseline_s = pairs["start_s_x"].diff()
        same_arrivals = (pairs["start_s_y"].diff() - baseline_s).abs().mean() < 0.1 * baseline_s.mean()
        share_bursts = same_arrivals or bool({"turn_index", "session_id"} & set(key))
        lengths = pairs["input_length_x"]
        if share_bursts or _same_length(lengths, lengths.median()).mean() < 0.5:  # like lengths agree in any order
            rows = pairs[["row_x", "row_y"]].to_numpy()
            rows = rows[np.lexsort([rows.min(axis=1), rows.sum(axis=1)])]  # the same whichever run is the baseline
            return Pairs(name, baseline.index[rows[:, 0]], candidate.index[rows[:, 1]], share_bursts)
    return None


def _keyed(rows: pd.DataFrame, key: list[str]) -> pd.DataFrame:
    """Return the rows with their `key` as text and its `occurrence`. With an empty key, that is their order."""
    table = rows[["ok", "input_length", "start_s"]].assign(row=range(len(rows)), key="")
    for column in key:
        table["key"] += "/" + rows[column].astype(str).str.removesuffix(".0")
    return table.assign(occurrence=table.groupby("key", dropna=False).cumcount())


def _same_length(first: "pd.Series[float]", second: "pd.Series[float] | float") -> Array:
    return np.isclose(first, second, rtol=0.01, atol=1)


def with_unpaired(of_pairs: Estimate, pairs: list[Array], others: list[Array], q: float, confidence: float) -> Estimate:
    """Return a percentile's ratio in whole runs of which only some requests are paired, as in a stratified sample.

    The pairs give their own error. That of the `others` is how far the ratio moves if their level is off by its error,
    and the number of them below the percentile by its binomial error.
    """
    level_error = _level_error(pairs, others, confidence) / max(sum(len(rest) > 0 for rest in others), 1)

    def percentile(side: int, direction: int) -> float:
        values = np.r_[pairs[side], others[side] * math.exp(direction * level_error)]
        rank_error = t_critical(len(values), confidence) * math.sqrt(q * (1 - q) * len(others[side])) / len(values)
        return float(np.quantile(values, np.clip(q + direction * rank_error, 0, 1)))

    low, value, high = (ratio_of(percentile(0, -direction), percentile(1, direction)) for direction in (-1, 0, 1))
    down, up = np.exp(np.hypot(log_error(of_pairs), np.log([low / value, high / value])))
    return Estimate(value, value / down, value * up)


def _level_error(pairs: list[Array], others: list[Array], confidence: float) -> float:
    """Return the error of the log ratio of the two sides' unpaired requests.

    If only one side has those, the pairs are a stretch of its run, and may differ from the rest as any stretch does.
    """
    shorter, longer = sorted(others, key=len)
    if len(shorter) < MIN_UNPAIRED <= len(longer):
        stretches = np.array_split(longer, max(len(longer) // len(pairs[0]), BLOCKS))
        level = mean_interval([math.log(np.median(stretch) + 1e-9) for stretch in stretches], confidence)
        return (level.high - level.value) * math.sqrt(len(stretches) + 1)
    runs = others if len(shorter) >= MIN_UNPAIRED else map(np.append, pairs, others)
    return log_error(Samples([[run] for run in runs]).ratio(np.median, confidence))

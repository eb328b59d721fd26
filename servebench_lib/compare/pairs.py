"""Finding the same requests in two runs that replay one workload."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ..core.stats import Array

_TURN = ["conversation_id", "turn_index"]
KEYS = {"conversation and turn": _TURN, "request id": ["request_id"], "order": []}
_LEAST_PAIRS, _OF_SMALLER, _OF_LARGER = 20, 0.8, 0.5
_AGREEING, _LENGTH_TOLERANCE = 0.9, 0.01


class Pairs(NamedTuple):
    """`rows` are the pairs' places in each run's table, in the baseline's order."""

    rows: tuple[Array, Array]
    by: str
    same_arrivals: bool
    in_turns: bool  # each follows the answer before it in its conversation


def find_pairs(baseline: pd.DataFrame, candidate: pd.DataFrame) -> Pairs | None:
    """Successes of two tables in time order, by the first key under which the pairs' input lengths agree."""
    for by, key in KEYS.items():
        if not all(name in run and run[name].notna().any() for run in (baseline, candidate) for name in key):
            continue
        both = _keyed(baseline, key).merge(_keyed(candidate, key), on=[*key, "repeat"]).query("ok_x and ok_y")
        lengths = both["input_length_x"]
        agree = np.isclose(lengths, both["input_length_y"], rtol=_LENGTH_TOLERANCE, atol=1)
        successes = sorted((run["outcome"] == "ok").sum() for run in (baseline, candidate))
        enough = max(_LEAST_PAIRS, _OF_SMALLER * successes[0], _OF_LARGER * successes[1], _AGREEING * len(both))
        if agree.sum() < enough:
            continue
        both = both[agree]
        gaps_s = both[["start_s_x", "start_s_y"]].diff()
        same_arrivals = bool(
            (gaps_s["start_s_x"] - gaps_s["start_s_y"]).abs().mean() < 0.1 * gaps_s["start_s_x"].mean()
        )
        by_chance = np.isclose(lengths, np.roll(lengths, len(lengths) // 3), rtol=_LENGTH_TOLERANCE, atol=1).mean()
        if by_chance < 0.5 or same_arrivals or key is _TURN:  # like lengths agree in any order
            return Pairs((both["row_x"].to_numpy(), both["row_y"].to_numpy()), by, same_arrivals, key is _TURN)
    return None


def _keyed(run: pd.DataFrame, key: list[str]) -> pd.DataFrame:
    """A key that comes again, as when a workload wraps around, is told apart by `repeat`."""
    rows = run[["input_length", "start_s"]].assign(row=np.arange(len(run)), ok=run["outcome"] == "ok")
    if not key:
        return rows.assign(repeat=rows["row"])
    rows = rows.assign(**{name: run[name].astype(str).str.removesuffix(".0") for name in key})
    return rows.assign(repeat=rows.groupby(key, dropna=False).cumcount())

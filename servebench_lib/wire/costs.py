"""Model the cost of a token, a rollout and a dump from a sweep's measured times."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.stats import t_critical
from ..core.table import used
from .codecs import BUFFER, ORJSON, PACKED, SHIPPED, TODAY
from .comparison import with_totals
from .measurement import USUAL_TOKENS, Measurement

WHOLE_PREFIX = "whole prefix"
NEW_ROWS = "new rows"
FIXES = pd.DataFrame(
    [
        ("today", TODAY, WHOLE_PREFIX),
        ("orjson", ORJSON, WHOLE_PREFIX),
        ("new rows only", TODAY, NEW_ROWS),
        ("frame", SHIPPED, WHOLE_PREFIX),
        ("frame, new rows", SHIPPED, NEW_ROWS),
        ("frame in a buffer", BUFFER, WHOLE_PREFIX),
        ("frame in bits", PACKED, WHOLE_PREFIX),
        ("frame in a buffer, new rows", BUFFER, NEW_ROWS),
        ("frame in bits, new rows", PACKED, NEW_ROWS),
    ],
    columns=["fix", "name", "sends"],
)


def rates(sweep: pd.DataFrame) -> pd.DataFrame:
    """Return each codec's cost per 1k tokens, with a 95% interval.

    It is the least-squares line through zero and the mean at each length. Short lengths get more runs than long ones,
    so each length counts once, however many runs it has.
    """
    per_token = _per_token(sweep, "mean")
    total_ms = per_token["total_s"] * 1e6
    margin = with_totals(sweep).groupby("name")[["tokens", "total_s"]].apply(_relative_margin)
    table = pd.DataFrame(
        {
            "encode_ms_per_1k": per_token["encode_s"] * 1e6,
            "decode_ms_per_1k": per_token["decode_s"] * 1e6,
            "ms_per_1k": total_ms,
            "ms_per_1k_low": total_ms * (1 - margin).clip(0),
            "ms_per_1k_high": total_ms * (1 + margin),
            "mb_per_1k": per_token["bytes"] / 1e3,
        }
    )
    return table.sort_values("ms_per_1k", ascending=False).reset_index()


def _per_token(sweep: pd.DataFrame, statistic: str) -> pd.DataFrame:
    """Return each codec's times and bytes per token, fitted through zero and this statistic at each length."""
    runs = with_totals(sweep).groupby(["name", "tokens"])[["encode_s", "decode_s", "total_s", "bytes"]]
    points = runs.agg(statistic).reset_index("tokens")
    tokens = points.pop("tokens")
    weights = tokens / (tokens**2).groupby("name").transform("sum")
    return points.mul(weights, axis=0).groupby("name").sum()


def _relative_margin(runs: pd.DataFrame) -> float:
    """Return half the width of Student's interval for one codec's rate, as a share of the rate.

    The longest lengths weigh most and often have one run. All lengths are therefore taken to have the relative noise
    of the longest one that was repeated.
    """
    lengths = runs.groupby("tokens")["total_s"].agg(["mean", "std", "count"])
    repeated = lengths[lengths["count"] > 1]
    if repeated.empty:
        return math.nan
    longest = repeated.iloc[-1]
    relative_noise = float(longest["std"] / longest["mean"])
    terms = lengths["mean"] * lengths.index
    shares = terms / terms.sum()  # These are the lengths' shares of the rate.
    return t_critical(longest["count"] - 1) * relative_noise * math.sqrt((shares**2 / lengths["count"]).sum())


def trajectory(sweep: pd.DataFrame, tokens: int, turns: int) -> pd.DataFrame:
    """Return the cost so far of a rollout that grows evenly, for each codec, way of sending and turn."""
    require_positive(tokens=tokens, turns=turns)
    steps_s = _steps_s(sweep, "mean")
    per_token = pd.DataFrame(
        {
            "gb": _per_token(sweep, "mean")["bytes"] / 1e9,
            "cpu_s": steps_s.sum(axis=1),
            "cpu_min_s": _steps_s(sweep, "min").sum(axis=1),
            "cpu_max_s": _steps_s(sweep, "max").sum(axis=1),
            "stall_s": steps_s.max(axis=1),
        }
    )
    turn = np.arange(1, turns + 1)
    bodies = pd.DataFrame({"turn": turn, WHOLE_PREFIX: turn, NEW_ROWS: 1})
    bodies = bodies.melt("turn", var_name="sends", value_name="turns_held")
    table = per_token.reset_index().merge(bodies, how="cross").set_index(["name", "sends", "turn"])
    body_tokens = table.pop("turns_held") * tokens / turns
    per_body = table.mul(body_tokens, axis=0)
    totals = per_body.groupby(["name", "sends"]).cumsum()
    return totals.assign(longest_stall_s=per_body["stall_s"], trajectories_per_s=1 / totals["stall_s"]).reset_index()


def _steps_s(sweep: pd.DataFrame, statistic: str) -> pd.DataFrame:
    """Return each codec's time per token to encode a body and to parse it twice. Today, orjson parses first."""
    steps_s = _per_token(sweep, statistic)[["encode_s", "decode_s"]]
    first_parse_s = steps_s["decode_s"].copy()
    if {TODAY, ORJSON} <= set(steps_s.index):
        first_parse_s[TODAY] = first_parse_s[ORJSON]
    return steps_s.assign(first_parse_s=first_parse_s)


def rollout_bill(
    sweeps: pd.DataFrame | Sequence[pd.DataFrame], *, tokens: int = USUAL_TOKENS, turns: int = 30
) -> pd.DataFrame:
    """Model the cost of one rollout that grows evenly over its turns, from measured rates.

    Args:
        sweeps: What `time_codecs` gave, one for each model.
        tokens: The rollout's final length.
        turns: How many bodies are sent. Each is encoded once and parsed twice.

    Returns:
        A row for each model and fix: `gb` sent; `cpu_s`, with its range over the timed runs; `stall_s`, for which the
        busiest event loop is blocked in all; and `longest_stall_s`, by one body.

    Example:
        >>> import servebench_lib as sb
        >>> sweep = sb.wire.time_codecs([50], repeats=1, progress=False)
        >>> sb.wire.rollout_bill(sweep, turns=3)["fix"][0]
        'today'
    """
    if isinstance(sweeps, pd.DataFrame):
        sweeps = [sweeps]
    rows = []
    seen = Counter[str]()
    for sweep in sweeps:
        model = Measurement.of(sweep).model
        seen[model] += 1
        if seen[model] > 1:  # Two configs can have one name, and their rows must stay apart.
            model = f"{model} #{seen[model]}"
        totals = trajectory(sweep, tokens, turns).query("turn == @turns")
        rows += FIXES.merge(totals).assign(model=model).to_dict("records")
    if not rows:
        raise InputError("a bill needs a sweep of the default codecs")
    return pd.DataFrame(rows)[["model", "fix", "gb", "cpu_s", "cpu_min_s", "cpu_max_s", "stall_s", "longest_stall_s"]]


def request_lengths(requests: pd.DataFrame) -> "pd.Series[float]":
    """Return the prompt plus output tokens of the used requests that have a length."""
    rows = used(requests)
    return (rows["input_length"] + rows["output_length"].fillna(0)).dropna()

"""What a sweep's measurements add up to. All but `summarise` are models built on them."""

import math

import numpy as np
import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.stats import Array, mean_interval
from ..core.table import used
from .codecs import COMPRESSED, SHIPPED, TODAY
from .records import Measurement


def summarise(sweep: pd.DataFrame, tokens: int | None = None) -> pd.DataFrame:
    """Medians for each codec, at one of the sweep's token counts (the largest by default)."""
    rows = sweep[sweep["tokens"] == (tokens or sweep["tokens"].max())]
    if rows.empty:
        raise InputError(f"tokens={tokens}: the sweep has {sorted(set(sweep['tokens']))}")
    table = (
        rows.assign(total_s=rows["encode_s"] + rows["decode_s"])
        .groupby("name")
        .agg(
            bytes=("bytes", "first"),
            encode_s=("encode_s", "median"),
            decode_s=("decode_s", "median"),
            total_s=("total_s", "median"),
            total_min_s=("total_s", "min"),
            total_max_s=("total_s", "max"),
            peak_bytes=("peak_bytes", "first"),
            fails_on=("fails_on", "first"),
        )
    )
    return table.sort_values("total_s", ascending=False).reset_index()


def rates(sweep: pd.DataFrame) -> pd.DataFrame:
    """Each codec's cost per 1k tokens: lines through zero, with an interval over the runs."""
    thousands = sweep["tokens"] / 1e3
    keys = [sweep["name"], sweep["run"]]
    products = sweep[["encode_s", "decode_s", "bytes"]].mul(thousands, axis=0).groupby(keys).sum()
    slopes = products.div((thousands**2).groupby(keys).sum(), axis=0)
    rows = [
        (
            name,
            runs["encode_s"].mean() * 1e3,
            runs["decode_s"].mean() * 1e3,
            *mean_interval(runs["encode_s"] + runs["decode_s"]).scaled(1e3).clipped(0),
            runs["bytes"].mean() / 1e6,
        )
        for name, runs in slopes.groupby(level="name")
    ]
    names = [
        "name",
        "encode_ms_per_1k",
        "decode_ms_per_1k",
        "ms_per_1k",
        "ms_per_1k_low",
        "ms_per_1k_high",
        "mb_per_1k",
    ]
    return pd.DataFrame(rows, columns=names).sort_values("ms_per_1k", ascending=False, ignore_index=True)


def trajectory(sweep: pd.DataFrame, *, tokens: int = 58_000, turns: int = 30) -> pd.DataFrame:
    """Cumulative cost, turn by turn, of a trajectory that grows evenly to `tokens`.

    Each turn's body is encoded once and parsed twice. Today, the two parses are orjson's and the
    stdlib's. The busiest loop is the one that encodes, or else the slower of the two that parse.
    """
    require_positive(tokens=tokens, turns=turns)
    per_1k, turn, frames = rates(sweep).set_index("name"), np.arange(1, turns + 1), []
    rows_sent = {"whole prefix": turn.cumsum() * tokens / turns, "new rows": turn * tokens / turns}
    for name in per_1k.index:
        first_parse = "orjson" if name == TODAY and "orjson" in per_1k.index else name
        parses = per_1k["decode_ms_per_1k"][[first_parse, name]].tolist()
        steps_ms = [per_1k["encode_ms_per_1k"][name], *parses]
        for sends, sent in rows_sent.items():
            columns = {"name": name, "sends": sends, "turn": turn, "cpu_s": sum(steps_ms) * sent / 1e6}
            columns |= {"busiest_loop_s": max(steps_ms) * sent / 1e6, "mb": per_1k["mb_per_1k"][name] * sent / 1e3}
            frames.append(pd.DataFrame(columns))
    table = pd.concat(frames, ignore_index=True)
    table["trajectories_per_s"] = 1 / table["busiest_loop_s"]
    return Measurement.of(sweep).attach(table)


def compression_break_even_gbps(sweep: pd.DataFrame, tokens: int | None = None) -> float:
    """The link speed below which zstd's time is repaid by the bytes that it saves; 0 if none is."""
    table = summarise(sweep, tokens).set_index("name").reindex([SHIPPED, COMPRESSED])
    saved_bytes, extra_s = -table["bytes"].diff().iloc[1], table["total_s"].diff().iloc[1]
    if saved_bytes <= 0:
        return 0.0
    return math.inf if extra_s <= 0 else float(saved_bytes * 8 / extra_s / 1e9)


def request_lengths(requests: pd.DataFrame | None) -> Array:
    """Prompt plus output tokens of the used requests that have a length."""
    if requests is None:
        return np.empty(0)
    rows = used(requests)
    return (rows["input_length"] + rows["output_length"].fillna(0)).dropna().to_numpy()

"""Compare a sweep's codecs at one length, and choose one."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..core.errors import InputError
from .codecs import COMPRESSED, SHIPPED, TODAY
from .measurement import Measurement, compared_at

_ROUND_NUMBERS = np.array([10, 12, 15, 20, 25, 30, 40, 50, 60, 80, 100])


class Comparison(NamedTuple):
    """The codecs at one length. The headline, the table and the figure titles all read from this.

    Attributes:
        tokens: The length.
        codecs: What `summarise` gives, indexed by name. Its `speed_up` is today's fastest round trip over the codec's,
            since noise only adds time. That is rounded, and is NaN if today's codec was not timed.
        chosen: The recommended codec.
    """

    tokens: int
    codecs: pd.DataFrame
    chosen: str


def with_totals(sweep: pd.DataFrame) -> pd.DataFrame:
    """Return the sweep with each run's round trip as `total_s`."""
    return sweep.assign(total_s=sweep["encode_s"] + sweep["decode_s"])


def _length(sweep: pd.DataFrame, tokens: int | None) -> int:
    return tokens or compared_at(sweep["tokens"], Measurement.of(sweep).tokens)


def summarise(sweep: pd.DataFrame, tokens: int | None = None) -> pd.DataFrame:
    """Return each codec's medians at one of the sweep's lengths, by default that at which it compares codecs."""
    runs = with_totals(sweep)[sweep["tokens"] == _length(sweep, tokens)]
    if runs.empty:
        raise InputError(f"tokens={tokens}: the sweep has {sorted(set(sweep['tokens']))}")
    runs = pd.DataFrame({"peak_bytes": math.nan, "fails_on": "", **runs})  # A table of times alone lacks these two.
    table = runs.groupby("name").agg(
        bytes=("bytes", "first"),
        encode_s=("encode_s", "median"),
        decode_s=("decode_s", "median"),
        total_s=("total_s", "median"),
        total_min_s=("total_s", "min"),
        total_max_s=("total_s", "max"),
        peak_bytes=("peak_bytes", "first"),
        fails_on=("fails_on", "first"),
    )
    return table.sort_values("total_s", ascending=False).reset_index()


def compare(sweep: pd.DataFrame, tokens: int | None = None) -> Comparison:
    """Return the comparison at one length, with the slowest codec first."""
    codecs = summarise(sweep, tokens).set_index("name").sort_values("total_min_s", ascending=False)
    fastest_s = codecs["total_min_s"]
    codecs["speed_up"] = (fastest_s.get(TODAY, math.nan) / fastest_s).map(_rounded_ratio)
    return Comparison(_length(sweep, tokens), codecs, _recommended(codecs))


def _rounded_ratio(ratio: float) -> float:
    """Return a ratio in steps of about a quarter if it is large, since it moves by a tenth between sweeps."""
    if not ratio > 10:
        return float(f"{ratio:.2g}")
    steps = _ROUND_NUMBERS * 10.0 ** (math.floor(math.log10(ratio)) - 1)
    return float(min(steps, key=lambda step: abs(math.log(step / ratio))))


def _recommended(codecs: pd.DataFrame) -> str:
    """Return the frame, which this library ships, unless it was not timed or a rival beats it in every run."""
    if SHIPPED in codecs.index:
        codecs = rivals(codecs, "total_max_s")
    return SHIPPED if codecs.empty else str(codecs["total_s"].idxmin())


def rivals(codecs: pd.DataFrame, time: str) -> pd.DataFrame:
    """Return the lossless codecs of other formats whose `time` is below the frame's fastest run."""
    others = codecs[~codecs.index.str.startswith(SHIPPED) & (codecs["fails_on"] == "")]
    return others[others[time].lt(codecs["total_min_s"][SHIPPED])]


def break_even_gbps(codecs: pd.DataFrame) -> float:
    """Return the link speed below which zstd repays its time: 0 if it saves no bytes, and NaN if it was not timed."""
    change = codecs[["bytes", "total_s"]].reindex([SHIPPED, COMPRESSED]).diff().iloc[1]
    if change["bytes"] >= 0:
        return 0.0
    if change["total_s"] <= 0:
        return math.inf
    return float(-change["bytes"] * 8 / change["total_s"] / 1e9)

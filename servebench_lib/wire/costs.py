"""What a sweep's measurements add up to, for a token, a trajectory and a rollout. All but `summarise` are models."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.stats import Array, Estimate
from ..core.table import used
from .codecs import BUFFER, COMPRESSED, PACKED, SHIPPED, TODAY
from .timing import USUAL_TOKENS, Measurement, compared_at

_ROUND_NUMBERS = (10, 12, 15, 20, 25, 30, 40, 50, 60, 80, 100)
_MEASURED = ["encode_s", "decode_s", "bytes"]
FIXES = {
    "today": (TODAY, "whole prefix"),
    "orjson": ("orjson", "whole prefix"),
    "new rows only": (TODAY, "new rows"),
    "frame": (SHIPPED, "whole prefix"),
    "frame, new rows": (SHIPPED, "new rows"),
    "frame in a buffer": (BUFFER, "whole prefix"),
    "frame in bits": (PACKED, "whole prefix"),
    "frame in a buffer, new rows": (BUFFER, "new rows"),
    "frame in bits, new rows": (PACKED, "new rows"),
}


def compared_length(sweep: pd.DataFrame, tokens: int | None = None) -> int:
    """Return `tokens`, or else the length at which the sweep was set to compare codecs."""
    return tokens or compared_at(sweep["tokens"], Measurement.of(sweep).tokens)


def summarise(sweep: pd.DataFrame, tokens: int | None = None) -> pd.DataFrame:
    """Medians for each codec, at one of the sweep's token counts (by default that at which it compares codecs)."""
    rows = sweep[sweep["tokens"] == compared_length(sweep, tokens)]
    if rows.empty:
        raise InputError(f"tokens={tokens}: the sweep has {sorted(set(sweep['tokens']))}")
    # A table of times alone lacks these columns.
    unchecked: dict[str, float | str] = {"peak_bytes": math.nan, "fails_on": ""}
    rows = rows.assign(**{name: value for name, value in unchecked.items() if name not in rows})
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


@dataclass(frozen=True)
class Comparison:
    """The codecs at one length. Every sentence, title and label that compares them reads from this.

    Attributes:
        tokens: The length.
        codecs: What `summarise` gives.
        chosen: The recommended codec.
        time_s: Each codec's fastest round trip, since noise only adds time.
        speed_ups: Today's time over each codec's, rounded. It is NaN if today's codec was not timed.
    """

    tokens: int
    codecs: pd.DataFrame
    chosen: str
    time_s: dict[str, float]
    speed_ups: dict[str, float]


def compare(sweep: pd.DataFrame, tokens: int | None = None) -> Comparison:
    """Compare a sweep's codecs at one length."""
    tokens = compared_length(sweep, tokens)
    codecs = summarise(sweep, tokens)
    time_s = dict(zip(codecs["name"], codecs["total_min_s"], strict=True))
    today_s = time_s.get(TODAY, math.nan)
    speed_ups = {name: _rounded_ratio(today_s / own_s) for name, own_s in time_s.items()}
    return Comparison(tokens, codecs, recommended(codecs), time_s, speed_ups)


def _rounded_ratio(ratio: float) -> float:
    """A ratio moves by a tenth from one sweep to the next, so a large one is rounded in steps of about a quarter."""
    if not ratio > 10:
        return float(f"{ratio:.2g}")
    steps = np.array(_ROUND_NUMBERS) * 10.0 ** (math.floor(math.log10(ratio)) - 1)
    return float(steps[np.abs(np.log(steps / ratio)).argmin()])


def recommended(codecs: pd.DataFrame) -> str:
    """The frame, which this library ships, unless it was not timed or another codec clearly beats it."""
    if SHIPPED not in (table := codecs.set_index("name")).index:
        return str(table["total_s"].idxmin())
    others = table[~table.index.str.startswith(SHIPPED) & (table["fails_on"] == "")]
    better = others[others["total_max_s"] < table["total_min_s"][SHIPPED]]
    return str(better["total_s"].idxmin()) if len(better) else SHIPPED


def rates(sweep: pd.DataFrame) -> pd.DataFrame:
    """Return each codec's cost per 1k tokens, with a 95% interval.

    It is the least-squares line through zero and the mean at each length. Short lengths get more runs than long ones,
    so each length counts once, however many runs it has.
    """
    rows = []
    for name, runs in sweep.groupby("name"):
        means = runs.groupby("tokens")[_MEASURED].mean()
        thousands = means.index.to_series() / 1e3
        slopes = means.mul(thousands, axis=0).sum() / (thousands**2).sum()
        total_ms = _with_interval(slopes["encode_s"] + slopes["decode_s"], runs).scaled(1e3).clipped(0)
        rows.append(
            {
                "name": name,
                "encode_ms_per_1k": slopes["encode_s"] * 1e3,
                "decode_ms_per_1k": slopes["decode_s"] * 1e3,
                "ms_per_1k": total_ms.value,
                "ms_per_1k_low": total_ms.low,
                "ms_per_1k_high": total_ms.high,
                "mb_per_1k": slopes["bytes"] / 1e6,
            }
        )
    return pd.DataFrame(rows).sort_values("ms_per_1k", ascending=False, ignore_index=True)


def _with_interval(rate: float, runs: pd.DataFrame) -> Estimate:
    """Return the rate that was fitted to these runs, with Student's interval.

    The longest lengths weigh most and often have one run. All lengths are therefore taken to have the relative noise
    of the longest one that was repeated.
    """
    from scipy import stats

    lengths = (runs["encode_s"] + runs["decode_s"]).groupby(runs["tokens"]).agg(["mean", "std", "count"])
    repeated = lengths[lengths["count"] > 1]
    if repeated.empty:
        return Estimate(rate)
    longest = repeated.iloc[-1]
    relative_noise = longest["std"] / longest["mean"]
    terms = lengths["mean"] * lengths.index
    shares = terms / terms.sum()  # Each length's share of the rate.
    standard_error = rate * relative_noise * math.sqrt((shares**2 / lengths["count"]).sum())
    margin = float(stats.t.ppf(0.975, longest["count"] - 1) * standard_error)
    return Estimate(rate, rate - margin, rate + margin)


def featured(sweep: pd.DataFrame) -> list[str]:
    """Return the codecs whose modelled totals are shown: today's, the frame and that of the bill's cheapest fix."""
    cpu_s = trajectory(sweep, turns=1).groupby("name")["cpu_s"].min()
    fixes = cpu_s[cpu_s.index.isin([name for name, _ in FIXES.values()])]
    if fixes.empty:
        return list(cpu_s.index)
    return [name for name in cpu_s.index if name in (TODAY, SHIPPED, fixes.idxmin())]


def trajectory(sweep: pd.DataFrame, *, tokens: int = USUAL_TOKENS, turns: int = 30) -> pd.DataFrame:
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
    require_positive(tokens=tokens, turns=turns)
    rows = []
    seen: Counter[str] = Counter()
    for sweep in [sweeps] if isinstance(sweeps, pd.DataFrame) else sweeps:
        model = Measurement.of(sweep).model
        seen[model] += 1
        if seen[model] > 1:  # Two configs can have one name, and their rows must stay apart.
            model = f"{model} #{seen[model]}"
        ways = dict(list(trajectory(sweep, tokens=tokens, turns=turns).groupby(["name", "sends"])))
        lengths = sweep.groupby(["name", "tokens"], as_index=False)[_MEASURED]
        runs = pd.concat(trajectory(extreme, tokens=tokens, turns=turns) for extreme in (lengths.min(), lengths.max()))
        cpu_s = runs[runs["turn"] == turns].groupby(["name", "sends"])["cpu_s"]
        for fix, key in FIXES.items():
            if key in ways:
                stalls_s, last = ways[key]["busiest_loop_s"], ways[key].iloc[-1]
                spent = last["cpu_s"], cpu_s.min()[key], cpu_s.max()[key]
                stalled = stalls_s.iloc[-1], stalls_s.diff().fillna(stalls_s).max()
                rows.append((model, fix, last["mb"] / 1e3, *spent, *stalled))
    if not rows:
        raise InputError("a bill needs a sweep of the default codecs")
    return pd.DataFrame(
        rows, columns=["model", "fix", "gb", "cpu_s", "cpu_min_s", "cpu_max_s", "stall_s", "longest_stall_s"]
    )

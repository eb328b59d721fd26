"""The entry point `analyse`, which computes every number about one run's KV transfers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..core.columns import Where, named_columns, narrow
from ..core.errors import require_positive
from ..core.models import ModelLike, token_bytes
from ..core.stats import Array, Estimate, alike, line, share_interval
from ..core.table import IDENTITY, KV_PARTS, TOKENS, Unit, all_cached
from ..pipeline.budget import Budget, budget_from
from ..readers.server_logs import Logs, kv_value_bytes_of
from . import regression
from .diagnosis import diagnose
from .result import Analysis

_MIN_FOR_MODES = 30


def analyse(
    requests: pd.DataFrame | Budget,
    *,
    where: Where = None,
    by: str | None = None,
    split_s: float = 1.5,
    bin_edges: Sequence[float] | None = None,
    extremes: int = 5,
    model: ModelLike | None = None,
    kv_value_bytes: float | None = None,
    link_gbps: float | None = None,
    kv_bytes_per_token: float | None = None,
    logs: Logs = (),
    utc_offset_h: float = 0.0,
) -> Analysis:
    """Return the diagnosis, the regression, the bins and the other tables of the offloaded requests' KV time.

    Args:
        requests: A whole request table, a selection from `narrow`, or what `explain` returned, which is not fitted
            again.
        where: Select requests by any columns, as `narrow` does.
        by: A column, for a line, bins and a colour for each of its values.
        split_s: The KV time that separates the low group from the high one.
        bin_edges: The edges of the input-length bins; see `cv_bins`.
        extremes: How many of the slowest and the fastest transfers to list.
        model: A preset or a config.json, which gives KV bytes per token and so GB/s.
        kv_value_bytes: Bytes per KV value. By default, what the servers' logs say, or else 2.
        link_gbps: The link's rate in Gb/s, to compare the measured rate with.
        kv_bytes_per_token: KV bytes per token, if you know them. It overrides `model`.
        logs: The servers' logs, as for `load_logs`. Logs in the run's folder count too.
        utc_offset_h: How many hours the logs' clock is ahead of UTC.

    Returns:
        The analysis, which displays itself.

    Example:
        >>> import servebench_lib as sb
        >>> requests = sb.load_requests(sb.sample())
        >>> sb.kv.analyse(requests).split["group"].tolist()
        ['low', 'high']
    """
    require_positive(split_s=split_s, extremes=extremes, link_gbps=link_gbps)
    diagnosis = diagnose(_selected(requests, where) if where else requests)
    requests = diagnosis.pipeline.requests
    transfers, unit = regression.transfers_of(requests, None, by)

    kv_value_bytes = kv_value_bytes_of(requests, kv_value_bytes, logs, utc_offset_h)
    per_token, shape = token_bytes(model, kv_value_bytes, kv_bytes_per_token)
    if transfers["kv_bytes"].notna().any():  # the engine's own count wins
        shape = kv_bytes_per_token = None
    else:
        transfers["kv_bytes"] = transfers["input_length"] * per_token
    gb_per_s = _uncontended_rate(transfers, unit, diagnosis.slope)

    fit = regression.by_group(regression.least_squares, transfers, unit, by)
    listed = transfers.filter([unit.column, "kv_s", "prefill_s", unit.per_key, *IDENTITY, *named_columns(requests, by)])
    listed = listed.astype({unit.column: int})
    return Analysis(
        records=diagnosis.findings.numbers.records,
        transfers=transfers,
        line=fit,
        split=_split(transfers, unit, split_s),
        bins=regression.by_group(partial(regression.bins, edges=bin_edges), transfers, unit, by),
        slowest=listed.nlargest(extremes, "kv_s"),
        fastest=listed.nsmallest(extremes, "kv_s"),
        gb_per_s=gb_per_s,
        shape=shape,
        diagnosis=diagnosis,
        facts={
            "split_s": split_s,
            "kv_value_bytes": kv_value_bytes,
            "link_gbps": link_gbps,
            "kv_bytes_per_token": kv_bytes_per_token,
            **_time_facts(transfers, unit, fit["value"].iloc[0]),
            **_failure_facts(requests, unit),
            **_rate_facts(transfers, gb_per_s.value, link_gbps),
        },
    )


def _selected(run: pd.DataFrame | Budget, where: Where) -> pd.DataFrame | Budget:
    if isinstance(run, Budget):
        return budget_from(run.pipeline.view(narrow(run.pipeline.requests, where=where)))
    return narrow(run, where=where)


def _split(transfers: pd.DataFrame, unit: Unit, split_s: float) -> pd.DataFrame:
    high = transfers["kv_s"] >= split_s
    size = transfers[unit.column]
    rows = [("low", (~high).sum(), size[~high].mean()), ("high", high.sum(), size[high].mean())]
    return pd.DataFrame(rows, columns=["group", "n", "mean_input" if unit is TOKENS else "mean_bytes"])


def _uncontended_rate(transfers: pd.DataFrame, unit: Unit, slope: Estimate) -> Estimate:
    """Return the GB/s of a transfer that costs `slope` seconds per unit of size."""
    if not slope.value > 0:
        return Estimate()
    # A hybrid model also sends a fixed state, so bytes per token are a slope, not a ratio.
    sized = transfers.dropna(subset="kv_bytes")
    size = sized[unit.column]
    fits = [line(x.to_numpy(), sized["kv_bytes"].to_numpy()) for x in (size, size - sized["cache_hit"].fillna(0))]
    _, per_token, _ = max(fits, key=lambda fit: np.nan_to_num(fit[2]))
    if not per_token > 0:
        per_token = (sized["kv_bytes"] / size).max()
    gigabytes = per_token * unit.per / 1e9
    fastest = gigabytes / slope.low if slope.low > 0 else math.inf
    return Estimate(gigabytes / slope.value, gigabytes / slope.high, fastest)


def _time_facts(transfers: pd.DataFrame, unit: Unit, intercept_s: float) -> dict[str, Any]:
    kv_s = transfers["kv_s"]
    median_s = kv_s.quantile(0.5)
    size = transfers[unit.column].to_numpy()
    cached = transfers["cache_hit"].to_numpy()
    shares = {part: _share(transfers, part, "kv_s") for part in KV_PARTS}
    return {
        "median_kv_s": median_s,
        "one_size": alike(size),
        "setup_share": intercept_s / (median_s or math.nan),
        "modes_s": _modes(kv_s.to_numpy()),
        "uncached_r2": line(size - cached, kv_s.to_numpy())[2] if (cached > 0).any() else math.nan,
        "cache_looks_wrong": all_cached(transfers),
        "kv_parts": {part: share for part, share in shares.items() if share.value >= 0},
        "memory_wait_share": _share(transfers, "decode_alloc_wait_s", "ttft_s"),
    }


def _share(transfers: pd.DataFrame, part: str, whole: str) -> Estimate:
    return share_interval(*transfers[[part, whole]].dropna().to_numpy().T) if part in transfers else Estimate()


def _modes(kv_s: Array) -> tuple[float, float] | None:
    """Return two modes, if the best cut of log time leaves a tenth on each side and a clear valley between them."""
    logs = np.sort(np.log(kv_s[kv_s > 0]))
    n = len(logs)
    if n < _MIN_FOR_MODES:
        return None
    below = np.arange(1, n)
    variance_between = (logs - logs.mean()).cumsum()[:-1] ** 2 / (below * (n - below))
    cut = below[variance_between.argmax()]
    low, high = map(np.median, np.split(logs, [cut]))
    if min(cut, n - cut) < n / 10 or high - low < math.log(2):
        return None
    near_low, valley, near_high = (
        np.sum(abs(logs - centre) < (high - low) / 6) for centre in np.linspace(low, high, 3)
    )
    peak = min(near_low, near_high)
    clear = valley < peak / 3 and peak - valley > 3 * math.sqrt(peak + valley)
    return (math.exp(low), math.exp(high)) if clear else None


def _failure_facts(requests: pd.DataFrame, unit: Unit) -> dict[str, Any]:
    offloaded = requests["offloaded"] & requests["skip_reason"].isna()
    size = requests[unit.column][offloaded]
    failed = requests["outcome"][offloaded] != "ok"
    return {
        "unfinished": int(failed.sum()),
        "unfinished_share": failed.mean(),
        "unfinished_median_size": size[failed].quantile(0.5),
        "finished_median_size": size[~failed].quantile(0.5),
    }


def _rate_facts(transfers: pd.DataFrame, uncontended: float, link_gbps: float | None) -> dict[str, Any]:
    copy_s = transfers.get("kv_copy_s", transfers["kv_s"]).fillna(transfers["kv_s"])
    rates = transfers["kv_bytes"] / 1e9 / copy_s.where(copy_s > 0)
    median = rates.quantile(0.5)
    link_rate = (link_gbps or math.nan) / 8
    return {
        "median_gb_per_s": median,
        "link_share": (median if math.isnan(uncontended) else uncontended) / link_rate,
        "faster_than_link": int((rates > link_rate).sum()),
    }

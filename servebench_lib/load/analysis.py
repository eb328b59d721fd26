"""Throughput, percentiles and goodput of any request table: measured calls or a benchmark's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..core import percentiles as core_percentiles
from ..core.errors import InputError, require_positive
from ..core.pieces import completion_rates
from ..core.source import Source
from ..core.stats import BLOCKS, Array, Estimate, binomial_interval, mean_interval, share_interval
from ..core.table import in_time_order, used
from .measurement import LoadRun

_LEAST_IN_QUARTER = 10
METRICS = {"e2e": "latency", "ttft": "time to the first item", "tpot": "time per output token"}


def known_metric(metric: str) -> str:
    if metric not in METRICS:
        raise InputError(f"metric={metric!r}: expected one of {', '.join(METRICS)}")
    return metric


def latencies(calls: pd.DataFrame, metric: str = "e2e") -> tuple[Array, Array]:
    return core_percentiles.latencies(calls, known_metric(metric))


def percentiles(calls: pd.DataFrame, quantiles: Sequence[float] = (0.5, 0.9, 0.99)) -> pd.DataFrame:
    """Percentiles of latency, of the time to the first item and of the time per token.

    Args:
        calls: Measured calls, or any request table.
        quantiles: Numbers from 0 to 1.

    Returns:
        A row for each metric and percentile: that of the successes with its interval, and that with failures as
        infinitely slow. `too_few` marks one with under three samples expected beyond it, such as a p99 from under
        300.

    Example:
        >>> import servebench_lib as sb
        >>> requests = sb.load_requests(sb.sample())
        >>> sb.load.percentiles(requests, [0.5])["metric"].tolist()
        ['e2e', 'ttft', 'tpot']
    """
    samples = {metric: latencies(calls, metric) for metric in METRICS}
    if "gaps_s" in calls:
        samples["gap"] = (gaps := core_percentiles.all_gaps(calls), gaps)
    return core_percentiles.percentile_table(samples.items(), quantiles)


def throughput(calls: pd.DataFrame) -> Estimate:
    """Successful calls a second, of all clients together, from the first due to the last done.

    Of calls that were measured at a `rate`, it is that of the steady part, without the wait for the last answers.

    Args:
        calls: Measured calls, or any request table.

    Returns:
        The rate with its 95% interval.

    Example:
        >>> import servebench_lib as sb
        >>> requests = sb.load_requests(sb.sample())
        >>> rate = sb.load.throughput(requests)
        >>> rate.low < rate.value < rate.high
        True
    """
    rates = _rates(calls)
    return (
        mean_interval(rates).clipped(0)
        if len(rates)
        else Estimate(Source.of(calls).summary.get("request_throughput", math.nan))
    )


def backlog_growth(calls: pd.DataFrame) -> float:
    """The seconds that an open loop's latency gains each second: the offered rate over the served one, less one.

    It is taken from the quickest calls of the first and the last quarter, which a passing queue leaves alone.
    """
    rows = in_time_order(calls, "t_proxy_recv", "e2e_s", "outcome").dropna().query("outcome == 'ok'")
    if (quarter := len(rows) // 4) < _LEAST_IN_QUARTER:
        return 0.0
    (began, before_s), (ended, after_s) = (part.iloc[:, :2].quantile(0.1) for part in (rows[:quarter], rows[-quarter:]))
    return float((after_s - before_s) / (ended - began)) if ended > began and after_s > 1.2 * before_s else 0.0


def _rates(calls: pd.DataFrame, counted: "pd.Series[bool] | bool" = True) -> Array:
    """Successes a second, in blocks of the run."""
    if not (rate := LoadRun.of(calls).rate) or not len(rows := used(calls)):
        return completion_rates(calls, counted)
    good = in_time_order(calls.assign(good=(calls["outcome"] == "ok") & counted), "good")["good"].to_numpy()
    served: Array = np.array([block.mean() for block in np.array_split(good, min(BLOCKS, len(rows)))]) * rate
    return served / (1 + backlog_growth(calls))


def attainment(calls: pd.DataFrame, slo_s: float, *, metric: str = "e2e") -> Estimate:
    """The share of calls that succeed within `slo_s`."""
    require_positive(slo_s=slo_s)
    values = latencies(calls, metric)[1]
    if not len(values):
        return Estimate()
    share = share_interval(values <= slo_s, np.ones(len(values)))
    exact = binomial_interval(int((values <= slo_s).sum()), len(values))
    return Estimate(share.value, float(np.fmin(share.low, exact[0])), float(np.fmax(share.high, exact[1])))


def goodput(calls: pd.DataFrame, slo_s: float, *, metric: str = "e2e") -> Estimate:
    """Calls a second that succeed within `slo_s`."""
    require_positive(slo_s=slo_s)
    successes = latencies(calls, metric)[0]
    if not len(successes):
        return Estimate(0.0 if len(latencies(calls, metric)[1]) else math.nan)
    if metric != "tpot" and len(rates := _rates(calls, calls[f"{metric}_s"] <= slo_s)):
        return mean_interval(rates).clipped(0)
    return Estimate(throughput(calls).value * float(np.mean(successes <= slo_s)))


def performance(calls: pd.DataFrame, slo_s: float | None, metric: str) -> dict[str, Any]:
    """The numbers behind `findings`. `own_summary` has a benchmark's percentiles of the metrics that its rows lack."""
    run, table, outcomes = LoadRun.of(calls), percentiles(calls), in_time_order(calls, "outcome")["outcome"]
    summary, measured = Source.of(calls).summary, set(table["metric"])
    return {
        "clients": run.clients,
        "offered_per_s": run.rate,
        "calls": len(outcomes),
        "failures": {str(name): count for name, count in outcomes[outcomes != "ok"].value_counts().items()},
        "throughput": throughput(calls),
        "percentiles": table,
        "own_summary": {
            key: value for key, value in summary.items() if "_p" in key and key.split("_")[0] not in measured
        },
        "slo_s": slo_s,
        "attainment": attainment(calls, slo_s, metric=metric) if slo_s else Estimate(),
        "goodput": goodput(calls, slo_s, metric=metric) if slo_s else Estimate(),
    }

"""Throughput, percentiles and goodput of any request table: measured calls or a benchmark's."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..core import percentiles as core_percentiles
from ..core.errors import InputError, require_positive
from ..core.source import Source
from ..core.stats import Array, Estimate, binomial_interval, mean_interval, share_interval
from ..core.steady import Output, Timeline, steady_output
from ..core.table import in_time_order, used
from ..pipeline.traffic import closed_loop_of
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
    """Successful calls a second, of all clients together, in the steady state.

    The wait for the first answers and the drain after the last call are left out.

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
    rates = output_of(calls).rates()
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


def output_of(calls: pd.DataFrame) -> Output:
    """The successes of the run's steady state."""
    timeline = Timeline.of(calls, closed=_is_closed_loop(calls))
    return steady_output(replace(timeline, stopped=LoadRun.of(calls).duration_s or math.inf))


def _is_closed_loop(calls: pd.DataFrame) -> bool:
    run = LoadRun.of(calls)
    if run.clients or run.max_in_flight:
        return bool(run.clients)
    arrived, done = in_time_order(calls, "t_proxy_recv", "t_done").dropna().to_numpy().T
    stated = Source.of(calls).summary.get("max_concurrency")
    return len(arrived) > 1 and closed_loop_of(arrived, done, stated)[0] > 0


def failures(calls: pd.DataFrame) -> dict[str, Any]:
    """Count the calls, and their failures by outcome and by type of error.

    Calls that our own interrupt cancelled are left out. Only measured calls have error types, since the text in a
    recorded file may be secret.
    """
    rows = used(calls)
    if Source.of(calls).interrupted:
        rows = rows[rows["outcome"] != "cancelled"]
    failed = rows[rows["outcome"] != "ok"]
    measured = LoadRun.key in calls.attrs and "error_type" in calls
    return {
        "calls": len(rows),
        "failures": failed["outcome"].value_counts().to_dict(),
        "error_types": failed["error_type"].value_counts().to_dict() if measured else {},
    }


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
    times = core_percentiles.time_per_token(calls) if metric == "tpot" else calls[f"{metric}_s"]
    if len(rates := output_of(calls).rates(times <= slo_s)):
        return mean_interval(rates).clipped(0)
    return Estimate(throughput(calls).value * float(np.mean(successes <= slo_s)))


def performance(calls: pd.DataFrame, slo_s: float | None, metric: str) -> dict[str, Any]:
    """The numbers behind `findings`. `own_summary` has a benchmark's percentiles of the metrics that its rows lack."""
    run = LoadRun.of(calls)
    table = percentiles(calls)
    summary, measured = Source.of(calls).summary, set(table["metric"])
    return {
        "clients": run.clients,
        "offered_per_s": run.rate,
        **failures(calls),
        "throughput": throughput(calls),
        "steady": output_of(calls).steady,
        "percentiles": table,
        "own_summary": {
            key: value for key, value in summary.items() if "_p" in key and key.split("_")[0] not in measured
        },
        "slo_s": slo_s,
        "attainment": attainment(calls, slo_s, metric=metric) if slo_s else Estimate(),
        "goodput": goodput(calls, slo_s, metric=metric) if slo_s else Estimate(),
    }

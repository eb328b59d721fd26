"""Throughput, percentiles and goodput of any request table: measured calls or a benchmark's."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.percentiles import all_gaps, latencies, percentile_table
from ..core.source import Source
from ..core.stats import Estimate, binomial_interval, mean_interval, share_interval
from ..core.steady import Timeline, collapsed, steady_output, whole_run_rate
from ..core.table import failed_share, in_time_order, used
from ..core.words import METRIC_NAMES
from ..pipeline.traffic import closed_loop_of
from .table import LoadRun

_METRICS = ("e2e", "ttft", "tpot")


def metric_name(metric: str) -> str:
    """Return a metric's display name, and refuse one that cannot have an SLO."""
    if metric not in _METRICS:
        raise InputError(f"metric={metric!r}: expected one of {', '.join(_METRICS)}")
    return METRIC_NAMES[metric]


def percentiles(calls: pd.DataFrame, quantiles: Sequence[float] = (0.5, 0.9, 0.99)) -> pd.DataFrame:
    """Return percentiles of E2E latency, TTFT, TPOT and ITL, whose `metric` is "gap".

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
    samples = {metric: latencies(calls, metric) for metric in _METRICS}
    gaps = all_gaps(calls)
    samples["gap"] = gaps, gaps
    return percentile_table(samples.items(), quantiles)


def throughput(calls: pd.DataFrame) -> Estimate:
    """Return the successful req/s of all clients together, in the steady state.

    The wait for the first answers and the drain after the last call are left out. If only the first calls succeed, it
    is near zero; `findings` then says so, and gives the whole run's rate too.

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
    return _steady_rate(calls)


def goodput(calls: pd.DataFrame, slo_s: float, *, metric: str = "e2e") -> Estimate:
    """Return the steady-state req/s of the calls that succeed within `slo_s`, with its 95% interval."""
    require_positive(slo_s=slo_s)
    metric_name(metric)
    successes, every_call = latencies(calls, metric)
    if not len(successes):
        return Estimate(0.0 if len(every_call) else math.nan)
    times_s = calls[f"{metric}_s"]
    return _steady_rate(calls, times_s <= slo_s, float(np.mean(successes <= slo_s)))


def _steady_rate(calls: pd.DataFrame, counted: Any = 1, share: float = 1) -> Estimate:
    """Return the rate of the `counted` successes. A file with no times gives their `share` of its own stated rate."""
    rates = steady_output(_timeline(calls)).rates(counted)
    if len(rates):
        return mean_interval(rates).clipped(0)
    return Estimate(share * Source.of(calls).summary.get("request_throughput", math.nan))


def attainment(calls: pd.DataFrame, slo_s: float, metric: str) -> Estimate:
    """Return the share of calls that succeed within `slo_s`, with the wider of its block and binomial intervals."""
    within = latencies(calls, metric)[1] <= slo_s
    if not len(within):
        return Estimate()
    share = share_interval(within, np.ones(len(within)))
    low, high = binomial_interval(within.sum(), len(within))
    return Estimate(share.value, min(low, share.low), max(high, share.high))


def performance(calls: pd.DataFrame, slo_s: float | None, metric: str) -> dict[str, Any]:
    """Return a run's counts and rates. Calls that our own interrupt cancelled are not counted.

    Only measured calls have error types, since the text in a recorded file may be secret.
    """
    rows = used(calls)
    if Source.of(calls).interrupted:
        rows = rows[rows["outcome"] != "cancelled"]
    failed = rows[rows["outcome"] != "ok"]
    measured = LoadRun.key in calls.attrs and "error_type" in calls
    timeline = _timeline(calls)
    whole_run = whole_run_rate(timeline)
    has_collapsed = collapsed(timeline)
    return {
        "calls": len(rows),
        "failed": len(failed),
        "failed_share": failed_share(rows),
        "failures": failed["outcome"].value_counts().to_dict(),
        "error_types": failed["error_type"].value_counts().to_dict() if measured else {},
        "throughput": throughput(calls),
        "whole_run_throughput": whole_run,
        "goodput": goodput(calls, slo_s, metric=metric) if slo_s else Estimate(),
        "steady": steady_output(timeline).steady and not (has_collapsed or math.isnan(whole_run)),
        "collapsed": has_collapsed,
    }


def _timeline(calls: pd.DataFrame) -> Timeline:
    """Return the run's timeline. A file that we did not measure shows by its arrivals whether its loop was closed."""
    run = LoadRun.of(calls)
    clients = run.clients
    if not (clients or run.max_in_flight):
        arrived, done = in_time_order(calls, "t_proxy_recv", "t_done").dropna().to_numpy().T
        if len(arrived) > 1:
            clients, _ = closed_loop_of(arrived, done, Source.of(calls).summary.get("max_concurrency"))
    return replace(Timeline.of(calls, closed=bool(clients)), stopped=run.duration_s or math.inf)

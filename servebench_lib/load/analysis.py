"""Throughput, percentiles and goodput of any request table: measured calls or a benchmark's."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..errors import InputError, require_positive
from ..findings import Findings, number, percent, seconds, with_interval
from ..source import accounting, source_of
from ..stats import Array, Estimate, binomial_interval, mean_interval, quantile_interval, share_interval
from ..table import completion_rates, in_time_order

METRICS = {"e2e": "latency", "ttft": "time to the first item", "tpot": "time per output token"}


def latencies(calls: pd.DataFrame, metric: str = "e2e") -> tuple[Array, Array]:
    """In time order: the successes' values, and all values with failures as infinity.

    Calls that an interrupt cancelled are in neither, since the server did not fail them.
    """
    if metric not in METRICS:
        raise InputError(f"metric={metric!r}: expected one of {', '.join(METRICS)}")
    rows = in_time_order(calls, "outcome", "e2e_s", "ttft_s", "decode_s", "output_length")
    rows = rows[rows["outcome"] != "cancelled"]
    # Gaps between chunks are not gaps between tokens, so this divides by the token count.
    rows["tpot_s"] = rows["decode_s"] / (rows["output_length"] - 1).where(rows["output_length"] > 1)
    ok, values = (rows["outcome"] == "ok").to_numpy(), rows[f"{metric}_s"].to_numpy()
    known = ~np.isnan(values)
    if not (ok & known).any() and (ok.any() or metric != "e2e"):
        return np.empty(0), np.empty(0)
    return values[ok & known], np.where(ok, values, np.inf)[known | ~ok]


def percentiles(calls: pd.DataFrame, quantiles: Sequence[float] = (0.5, 0.9, 0.99)) -> pd.DataFrame:
    """A row for each metric and percentile, of the successes and with failures as infinitely slow.

    `too_few` marks one with under three samples expected beyond it, such as a p99 from under 300.
    """
    samples = {metric: latencies(calls, metric) for metric in METRICS}
    if "gaps_s" in calls:
        samples["gap"] = (gaps := _gaps(calls), gaps)
    rows = [
        (
            metric,
            f"p{q * 100:g}",
            len(ok),
            *quantile_interval(ok if len(ok) else everything, q),
            quantile_interval(everything, q).value,
            round(len(ok) * (1 - q), 6) < 3,
        )
        for metric, (ok, everything) in samples.items()
        if len(everything)
        for q in quantiles
    ]
    return pd.DataFrame(
        rows, columns=["metric", "stat", "n", "successes_s", "low_s", "high_s", "with_failures_s", "too_few"]
    )


def _gaps(calls: pd.DataFrame) -> Array:
    lists = [gaps for gaps in in_time_order(calls, "gaps_s")["gaps_s"] if isinstance(gaps, list | np.ndarray)]
    return np.concatenate([np.empty(0), *lists])


def throughput(calls: pd.DataFrame) -> Estimate:
    """Successful calls a second, of all clients together, from the first due to the last done."""
    rates = completion_rates(calls)
    return (
        mean_interval(rates).clipped(0)
        if len(rates)
        else Estimate(source_of(calls).summary.get("request_throughput", math.nan))
    )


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
    if metric != "tpot" and len(rates := completion_rates(calls, calls[f"{metric}_s"] <= slo_s)):
        return mean_interval(rates).clipped(0)
    return Estimate(throughput(calls).value * float(np.mean(successes <= slo_s)))


def findings(calls: pd.DataFrame, *, slo_s: float | None = None, metric: str = "e2e") -> Findings:
    """The accounting, throughput, failures, percentiles and, given an SLO, goodput."""
    found, table, rate = accounting(calls), percentiles(calls), throughput(calls)
    if about := calls.attrs.get("load"):
        offered = f"{number(about['rate'])} calls a second" if about.get("rate") else "the given times"
        kind = f"a closed loop of {about['clients']} clients" if "clients" in about else f"an open loop at {offered}"
        found["load"] = f"The load was {kind}."
    outcomes = in_time_order(calls, "outcome")["outcome"].value_counts()
    failures = ", ".join(f"{n:,} {name}" for name, n in outcomes.drop("ok", errors="ignore").items())
    if not math.isnan(rate.value):
        found["throughput"] = f"Total throughput is {with_interval(rate)} successful calls a second."
    if len(outcomes):
        found["failures"] = f"Failures among the {outcomes.sum():,} calls: {failures or 'none'}."
    for name, rows in table[table["stat"] != "p90"].groupby("metric", sort=False):
        parts = [
            f"{row['stat']} {with_interval(Estimate(row['successes_s'], row['low_s'], row['high_s']), seconds)}"
            + f", from only {row['n']:,} samples" * row["too_few"]
            + f", or {seconds(row['with_failures_s'])} with failures counted" * bool(failures and name != "gap")
            for row in rows.to_dict("records")
        ]
        found[str(name)] = f"The {METRICS.get(str(name), 'gap between items')} has {'; '.join(parts)}."
    if summary := {
        k: v for k, v in source_of(calls).summary.items() if "_p" in k and k.split("_")[0] not in set(table["metric"])
    }:
        values = ", ".join(f"{key.replace('_', ' ')} {seconds(value)}" for key, value in summary.items())
        found["summary"] = f"From the benchmark's own summary, with no intervals: {values}."
    if slo_s and not math.isnan((share := attainment(calls, slo_s, metric=metric)).value):
        found["goodput"] = (
            f"{with_interval(share, percent)} of calls succeed with a {METRICS[metric]} within {seconds(slo_s)}, "
            f"a goodput of {with_interval(goodput(calls, slo_s, metric=metric), number)} a second."
        )
    if "clients" in calls.attrs.get("load", {}):
        found["closed"] = "A closed loop sends nothing while it waits, so these percentiles understate stalls."
    return found

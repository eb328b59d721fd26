"""The highest open-loop rate that meets an SLO."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.source import Source, Stored
from ..core.stats import quantile_interval
from ..core.table import succeeded
from . import analysis, measurement
from .measurement import LoadRun, keep

_OVERLOAD = 0.02  # of the rate: a backlog that grows this fast will miss any SLO
_STEADY_AFTER, _LASTS = 3, 20  # a call's times: before a run shows anything, and that a run takes by default
_LEAST_S, _MOST_S = 10.0, 600.0


@dataclass
class Slo(Stored):
    slo_s: float
    quantile: float
    metric: str
    label: str


def slo_table(
    runs: Sequence[pd.DataFrame], *, slo_s: float, quantile: float = 0.99, metric: str = "e2e"
) -> pd.DataFrame:
    """A row a run, by offered rate, with its verdict on the SLO: `meets`, `misses` or `unsure`.

    The runs may be measured calls or benchmark results. Failures count as infinitely slow, and a
    backlog that keeps growing misses the SLO even if the run ended before it showed.
    """
    if not 0 < quantile < 1:
        raise InputError(f"quantile={quantile}: must be between 0 and 1")
    rows = []
    for calls in runs:
        values, about = analysis.latencies(calls, metric)[1], LoadRun.of(calls)
        tail, rate = quantile_interval(values, quantile), analysis.throughput(calls).value
        growth, span_s = analysis.backlog_growth(calls), calls["t_proxy_recv"].max() - calls["t_proxy_recv"].min()
        unsteady = growth > _OVERLOAD / 4 or span_s < _STEADY_AFTER * calls["e2e_s"].quantile(0.5) * bool(about.rate)
        verdict = "meets" if tail.high <= slo_s and not unsteady else "unsure"
        verdict = "misses" if tail.low > slo_s or growth > _OVERLOAD else verdict
        rows.append(
            (
                about.rate or rate,
                len(values),
                rate,
                analysis.goodput(calls, slo_s, metric=metric).value,
                quantile_interval(values, 0.5).value,
                *tail,
                verdict,
                about.client_bound,
            )
        )
    names = [
        "rate",
        "n",
        "throughput",
        "goodput",
        "p50_s",
        "tail_s",
        "tail_low_s",
        "tail_high_s",
        "verdict",
        "client_bound",
    ]
    table = pd.DataFrame(rows, columns=names).sort_values("rate", ignore_index=True)
    label = Source.of(runs[0]).label if len(runs) else ""
    return Slo(slo_s, quantile, metric, label).attach(table)


async def sweep(
    async_fn: Callable[[Any], Any],
    args: Any = None,
    *,
    rates: Sequence[float],
    slo_s: float,
    quantile: float = 0.99,
    metric: str = "e2e",
    duration_s: float | None = None,
    refine: int = 2,
    timeout_s: float | None = None,
    max_in_flight: int = 10_000,
    check: Callable[[Any], Any] | None = None,
    arrivals: str = "poisson",
    warmup_s: float = 1.0,
    seed: int = 0,
    name: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Find the highest open-loop rate that meets an SLO.

    It measures at each rate, rising, and stops after two misses in a row. Then it bisects.

    Args:
        async_fn: An async function of one argument.
        args: That argument.
        rates: Calls a second to try.
        slo_s: The SLO.
        quantile: The percentile that must meet it, from 0 to 1.
        metric: "e2e", "ttft" or "tpot".
        duration_s: How long to run at each rate. By default, 10 s or 20 times a call's latency if that is longer.
        refine: How many times to bisect.
        timeout_s: A call that has not ended this long after it was due has timed out.
        max_in_flight: In an open loop, further calls wait for a slot, which counts as latency.
        check: A predicate on the answer.
        arrivals: "poisson" or "constant".
        warmup_s: How long to call before recording.
        seed: For the arrival times.
        name: For figures and sentences.
        progress: Show a progress bar.

    Returns:
        A row a rate, with its verdict: `meets`, `misses` or `unsure`.

    Example:
        >>> import servebench_lib as sb
        >>> import asyncio
        >>> quick = {"duration_s": 0.2, "warmup_s": 0, "progress": False}
        >>> asyncio.run(sb.load.sweep(asyncio.sleep, 0.05, rates=[100], slo_s=0.01, **quick))["verdict"].tolist()
        ['misses']
    """
    require_positive(slo_s=slo_s, **{f"rates[{i}]": rate for i, rate in enumerate(rates)})
    runs: list[pd.DataFrame] = []
    lasts_s = _LEAST_S if duration_s is None else duration_s

    def table() -> pd.DataFrame:
        return slo_table(runs, slo_s=slo_s, quantile=quantile, metric=metric)

    async def run(rate: float) -> None:
        runs.append(
            await measurement.measure(
                async_fn,
                args,
                rate=rate,
                arrivals=arrivals,
                duration_s=lasts_s,
                timeout_s=timeout_s,
                max_in_flight=max_in_flight,
                check=check,
                warmup_s=warmup_s,
                seed=seed + len(runs),
                name=name,
                progress=progress,
            )
        )

    try:
        for rate in sorted(rates):
            if table()["verdict"].tolist()[-2:] != ["misses"] * 2:
                await run(rate)
            if duration_s is None and len(runs) == 1:  # the lightest load shows how long a call takes
                needed_s = min(_LASTS * float(succeeded(runs[0])["e2e_s"].quantile(0.25)), _MOST_S)
                if needed_s > lasts_s:
                    lasts_s = needed_s
                    runs.clear()
                    await run(rate)
        for _ in range(refine):
            so_far = table()
            best = highest_rate(so_far)
            if len(above := so_far.loc[so_far["rate"] > best, "rate"]):
                await run((best + above.min()) / 2)
    except (asyncio.CancelledError, KeyboardInterrupt):
        keep(table())
        raise
    return table()


def highest_rate(table: pd.DataFrame) -> float:
    """The highest rate shown to meet the SLO with no miss below it; NaN if there is none."""
    before_a_miss = table[~(table["verdict"] == "misses").cummax().astype(bool)]
    return float(before_a_miss.loc[before_a_miss["verdict"] == "meets", "rate"].max())

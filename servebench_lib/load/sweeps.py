"""The highest open-loop rate that meets an SLO."""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, require_positive
from ..findings import Findings, number, seconds
from ..source import source_of
from ..stats import quantile_interval
from . import analysis, measurement


def slo_table(
    runs: Sequence[pd.DataFrame], *, slo_s: float, quantile: float = 0.99, metric: str = "e2e"
) -> pd.DataFrame:
    """A row a run, by offered rate, with its verdict on the SLO: `meets`, `misses` or `unsure`.

    The runs may be measured calls or benchmark results. Failures count as infinitely slow.
    """
    if not 0 < quantile < 1:
        raise InputError(f"quantile={quantile}: must be between 0 and 1")
    rows = []
    for calls in runs:
        values, about = analysis.latencies(calls, metric)[1], calls.attrs.get("load", {})
        tail, rate = quantile_interval(values, quantile), analysis.throughput(calls).value
        first, *_, last = np.array_split(values, 4)
        # Latency that keeps climbing is a backlog, even while it is still under the SLO.
        climbing = len(last) >= 10 and np.sort(last)[len(last) // 10] > max(3 * np.median(first), slo_s / 4)
        verdict = "misses" if tail.low > slo_s else "meets" if tail.high <= slo_s and not climbing else "unsure"
        rows.append(
            (
                about.get("rate") or rate,
                len(values),
                rate,
                analysis.goodput(calls, slo_s, metric=metric).value,
                quantile_interval(values, 0.5).value,
                *tail,
                verdict,
                about.get("client_bound", False),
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
    label = source_of(runs[0]).label if len(runs) else ""
    table.attrs = {"slo_s": slo_s, "quantile": quantile, "metric": metric, "label": label}
    return table


async def sweep(
    async_fn: Callable[[Any], Any],
    args: Any = None,
    *,
    rates: Sequence[float],
    slo_s: float,
    quantile: float = 0.99,
    metric: str = "e2e",
    duration_s: float = 10.0,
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
    """Measure at each rate, rising, then bisect `refine` times; return the `slo_table`.

    It stops rising after two misses in a row. The other arguments are those of `measure`.
    """
    require_positive(slo_s=slo_s, **{f"rates[{i}]": rate for i, rate in enumerate(rates)})
    runs: list[pd.DataFrame] = []

    def table() -> pd.DataFrame:
        return slo_table(runs, slo_s=slo_s, quantile=quantile, metric=metric)

    async def run(rate: float) -> None:
        runs.append(
            await measurement.measure(
                async_fn,
                args,
                rate=rate,
                arrivals=arrivals,
                duration_s=duration_s,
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
        for _ in range(refine):
            so_far = table()
            best = highest_rate(so_far)
            if len(above := so_far.loc[so_far["rate"] > best, "rate"]):
                await run((best + above.min()) / 2)
    except (asyncio.CancelledError, KeyboardInterrupt):
        measurement.kept[:] = [table()]
        raise
    return table()


def highest_rate(table: pd.DataFrame) -> float:
    """The highest rate shown to meet the SLO with no miss below it; NaN if there is none."""
    before_a_miss = table[~(table["verdict"] == "misses").cummax().astype(bool)]
    return float(before_a_miss.loc[before_a_miss["verdict"] == "meets", "rate"].max())


def slo_words(table: pd.DataFrame) -> str:
    about = table.attrs
    return f"p{about['quantile'] * 100:g} {analysis.METRICS[about['metric']]} within {seconds(about['slo_s'])}"


def sweep_findings(table: pd.DataFrame) -> Findings:
    best, missed = highest_rate(table), table.loc[table["verdict"] == "misses", "rate"]
    text = f"No rate tried is shown to keep {slo_words(table)}."
    if not math.isnan(best):
        text = f"The highest rate shown to keep {slo_words(table)} is {number(best)} calls a second."
    text += (
        f" The lowest that misses it is {number(missed.min())}." if len(missed) else " No rate tried clearly misses it."
    )
    if len(unsure := table.loc[table["verdict"] == "unsure", "rate"]):
        text += f" The data cannot tell at {', '.join(map(number, unsure))}; run for longer."
    if len(bound := table.loc[table["client_bound"].astype(bool), "rate"]):
        text += f" At {', '.join(map(number, bound))} the client itself was lagging, so the server may do better."
    return Findings(sweep=f"{text} Near saturation, a longer run can build a backlog that these did not.")

"""Runs at rising rates or numbers of clients, and the highest load that meets an SLO."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.source import Source, Stored
from ..core.stats import Estimate, quantile_interval
from ..core.table import succeeded, used
from . import analysis, interrupts, measurement
from .measurement import UNSET, LoadRun

_OVERLOAD = 0.02  # of the rate: a backlog that grows this fast will miss any SLO
_STEADY_AFTER, _LASTS = 3, 20  # a call's times: before a run shows anything, and that a run takes by default
_LEAST_S, _MOST_S = 10.0, 600.0
_NEAR_PEAK = 0.9
_FAILURES = {"error": "errors", "timeout": "timeouts", "wrong": "wrong"}
_COLUMNS = [
    *("rate", "n", "throughput", "goodput", "p50_s", "tail_s", "tail_low_s", "tail_high_s", "verdict", "client_bound"),
    *("steady", "failed", "failed_share", *_FAILURES.values(), "error_type"),
]


@dataclass
class Slo(Stored):
    """What a sweep's table was judged by. `load` names the column that was swept: "rate" or "clients"."""

    slo_s: float | None = None
    quantile: float = 0.99
    metric: str = "e2e"
    label: str = ""
    load: str = "rate"


def slo_table(
    runs: Sequence[pd.DataFrame], *, slo_s: float | None = None, quantile: float = 0.99, metric: str = "e2e"
) -> pd.DataFrame:
    """A row a run, by load, with its failures and its verdict on the SLO: `meets`, `misses` or `unsure`.

    The runs may be measured calls or benchmark results. If all were measured in closed loops, the load is `clients`,
    and otherwise it is `rate`. Failures count as infinitely slow, and a backlog that keeps growing misses the SLO even
    if the run ended before it showed. With no SLO, the verdict is empty.
    """
    closed = len(runs) > 0 and all(LoadRun.of(calls).clients for calls in runs)
    return _table(runs, Slo(slo_s, quantile, metric, load="clients" if closed else "rate"))


def _table(runs: Sequence[pd.DataFrame], slo: Slo) -> pd.DataFrame:
    require_positive(slo_s=slo.slo_s)
    analysis.known_metric(slo.metric)
    if not 0 < slo.quantile < 1:
        raise InputError(f"quantile={slo.quantile}: must be between 0 and 1")
    table = pd.DataFrame([_row(calls, slo) for calls in runs], columns=[slo.load, *_COLUMNS[1:]])
    slo.label = Source.of(runs[0]).label if len(runs) else ""
    return slo.attach(table.sort_values(slo.load, ignore_index=True))


def _row(calls: pd.DataFrame, slo: Slo) -> dict[str, Any]:
    about = LoadRun.of(calls)
    values = analysis.latencies(calls, slo.metric)[1]
    tail = quantile_interval(values, slo.quantile)
    throughput = analysis.throughput(calls).value
    counts = analysis.failures(calls)
    failed = sum(counts["failures"].values())
    return {
        "rate": about.rate or throughput,
        "clients": about.clients,
        "n": counts["calls"],
        "throughput": throughput,
        "goodput": analysis.goodput(calls, slo.slo_s, metric=slo.metric).value if slo.slo_s else math.nan,
        "p50_s": quantile_interval(values, 0.5).value,
        "tail_s": tail.value,
        "tail_low_s": tail.low,
        "tail_high_s": tail.high,
        "verdict": _verdict(calls, tail, slo.slo_s) if slo.slo_s else "",
        "client_bound": about.client_bound,
        "steady": analysis.output_of(calls).steady,
        "failed": failed,
        "failed_share": failed / counts["calls"] if counts["calls"] else math.nan,
        **{column: counts["failures"].get(outcome, 0) for outcome, column in _FAILURES.items()},
        "error_type": next(iter(counts["error_types"]), ""),
    }


def _verdict(calls: pd.DataFrame, tail: Estimate, slo_s: float) -> str:
    about = LoadRun.of(calls)
    growth = 0.0 if about.clients else analysis.backlog_growth(calls)  # clients that wait build no backlog
    if tail.low > slo_s or growth > _OVERLOAD or _all_failed(calls):
        return "misses"
    span_s = calls["t_proxy_recv"].max() - calls["t_proxy_recv"].min()
    too_short = bool(about.rate) and span_s < _STEADY_AFTER * calls["e2e_s"].quantile(0.5)
    if tail.high <= slo_s and growth <= _OVERLOAD / 4 and not too_short:
        return "meets"
    return "unsure"


def _all_failed(calls: pd.DataFrame) -> bool:
    return len(used(calls)) > 0 and succeeded(calls).empty


async def sweep(
    async_fn: Callable[[Any], Any],
    args: Any = None,
    *,
    rates: Sequence[float] | None = None,
    clients: Sequence[int] | None = None,
    slo_s: float | None = None,
    quantile: float = 0.99,
    metric: str = "e2e",
    duration_s: float | None = None,
    refine: int = 2,
    timeout_s: float | None = None,
    max_in_flight: int = 10_000,
    expected: Any = UNSET,
    check: Callable[[Any], Any] | None = None,
    arrivals: str = "poisson",
    warmup_s: float = 1.0,
    seed: int = 0,
    name: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Measure at rising rates or numbers of clients, and find the highest load that meets an SLO.

    With an SLO, it stops after two misses in a row, and then bisects. If it is interrupted, `interrupted_result()` has
    the loads that were finished.

    Args:
        async_fn: An async function of one argument.
        args: That argument.
        rates: Calls a second to try, each in an open loop.
        clients: Numbers of clients to try instead, each in a closed loop.
        slo_s: The SLO. Without one, every load is measured and none is judged.
        quantile: The percentile that must meet it, from 0 to 1.
        metric: "e2e", "ttft" or "tpot".
        duration_s: How long to run at each load. By default, 10 s or 20 times a call's latency if that is longer.
        refine: How many times to bisect.
        timeout_s: A call that has not ended this long after it was due has timed out.
        max_in_flight: In an open loop, further calls wait for a slot, which counts as latency.
        expected: The right answer, or a stream's right list of items.
        check: A predicate on the answer, instead of `expected`.
        arrivals: "poisson" or "constant".
        warmup_s: How long to call before recording.
        seed: For the arrival times.
        name: For figures and sentences.
        progress: Show a progress bar.

    Returns:
        A row a load, with its throughput, latency, failures and verdict: `meets`, `misses` or `unsure`.

    Example:
        >>> import servebench_lib as sb
        >>> import asyncio
        >>> quick = {"duration_s": 0.2, "warmup_s": 0, "progress": False}
        >>> asyncio.run(sb.load.sweep(asyncio.sleep, 0.05, rates=[100], slo_s=0.01, **quick))["verdict"].tolist()
        ['misses']
    """
    loads = _checked_loads(rates, clients)
    slo = Slo(slo_s, quantile, metric, load="rate" if clients is None else "clients")
    runs: list[pd.DataFrame] = []
    lasts_s = _LEAST_S if duration_s is None else duration_s

    async def run(load: float) -> pd.DataFrame:
        return await measurement.measure(
            async_fn,
            args,
            rate=load if clients is None else None,
            clients=None if clients is None else int(load),
            arrivals=arrivals,
            duration_s=lasts_s,
            timeout_s=timeout_s,
            max_in_flight=max_in_flight,
            expected=expected,
            check=check,
            warmup_s=warmup_s,
            seed=seed + len(runs),
            name=name,
            progress=progress,
        )

    with interrupts.keeping_sweep(runs, lambda: _table(runs, slo), slo.load):
        for load in loads:
            if _table(runs, slo)["verdict"].tolist()[-2:] == ["misses"] * 2:
                break
            runs.append(await run(load))
            if duration_s is None and len(runs) == 1:  # the lightest load shows how long a call takes
                needed_s = min(_LASTS * float(succeeded(runs[0])["e2e_s"].quantile(0.25)), _MOST_S)
                if needed_s > lasts_s:
                    lasts_s = needed_s
                    runs[0] = await run(load)
        for _ in range(refine):
            between = _next_to_try(_table(runs, slo))
            if between is None:
                break
            runs.append(await run(between))
    return _table(runs, slo)


def _checked_loads(rates: Sequence[float] | None, clients: Sequence[int] | None) -> list[float]:
    if (rates is None) == (clients is None):
        raise InputError("choose one load to sweep: rates or clients")
    name, loads = ("rates", rates) if clients is None else ("clients", clients)
    if loads is None or not np.ndim(loads) or not len(loads):
        raise InputError(f"{name}={loads!r}: expected a list of numbers, such as [1, 4, 16]")
    require_positive(**{f"{name}[{index}]": load for index, load in enumerate(loads)})
    if clients is not None and any(count % 1 for count in clients):
        raise InputError(f"clients={clients!r}: expected whole numbers")
    return sorted(loads)


def _next_to_try(table: pd.DataFrame) -> float | None:
    """The load halfway between the highest that meets the SLO and the next one measured, if there is any between."""
    column = Slo.of(table).load
    best = highest_load(table)
    above = table.loc[table[column] > best, column]
    if above.empty:
        return None
    middle = float(best + above.min()) / 2
    middle = math.floor(middle) if column == "clients" else middle
    return middle if middle > best else None


def highest_load(table: pd.DataFrame) -> float:
    """The highest rate or number of clients shown to meet the SLO with no miss below it; NaN if there is none."""
    before_a_miss = table[~(table["verdict"] == "misses").cummax().astype(bool)]
    return float(before_a_miss.loc[before_a_miss["verdict"] == "meets", Slo.of(table).load].max())


def saturating_load(table: pd.DataFrame) -> float:
    """The lowest load whose throughput is within 10% of the highest; NaN if no call succeeded."""
    throughput = table["throughput"]
    near_peak = (throughput >= _NEAR_PEAK * throughput.max()) & (throughput > 0)
    return float(table.loc[near_peak, Slo.of(table).load].min())

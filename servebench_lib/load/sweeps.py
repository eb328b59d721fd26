"""Measurements at rising rates or numbers of clients, with a search for the highest load that meets an SLO."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.table import succeeded
from .calls import Function
from .interrupts import INTERRUPTS, keep
from .measurement import UNSET, measure
from .slo import Slo, Verdict, highest_load

_LATENCIES_PER_RUN = 20
_LEAST_DURATION_S = 10.0
_MOST_DURATION_S = 600.0


async def sweep(
    async_fn: Function,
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
    check: Function | None = None,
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
        rates: The req/s to try, each in an open loop.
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
        name: The label in figures and findings.
        progress: Show a progress bar.

    Returns:
        A row for each load, with its throughput, latency, failures and verdict: `meets`, `misses` or `unsure`.

    Example:
        >>> import servebench_lib as sb
        >>> import asyncio
        >>> quick = {"duration_s": 0.2, "warmup_s": 0, "progress": False}
        >>> asyncio.run(sb.load.sweep(asyncio.sleep, 0.05, rates=[100], slo_s=0.01, **quick))["verdict"].tolist()
        ['misses']
    """
    loads = _checked_loads(rates, clients)
    slo = Slo(slo_s, quantile, metric, load="clients" if rates is None else "rate")
    runs: list[pd.DataFrame] = []
    each_s = _LEAST_DURATION_S if duration_s is None else duration_s

    async def run_at(load: Any) -> pd.DataFrame:
        return await measure(
            async_fn,
            args,
            arrivals=arrivals,
            duration_s=each_s,
            timeout_s=timeout_s,
            max_in_flight=max_in_flight,
            expected=expected,
            check=check,
            warmup_s=warmup_s,
            seed=seed + len(runs),
            name=name,
            progress=progress,
            **{slo.load: load},
        )

    try:
        for load in loads:
            if slo.table(runs)["verdict"].tolist()[-2:] == [Verdict.MISSES] * 2:
                break
            runs.append(await run_at(load))
            if duration_s is None and len(runs) == 1:  # the lightest load shows how long a call takes
                needed_s = _LATENCIES_PER_RUN * float(succeeded(runs[0])["e2e_s"].quantile(0.25))
                if needed_s > each_s:
                    each_s = min(needed_s, _MOST_DURATION_S)
                    runs[0] = await run_at(load)
        for _ in range(refine):
            middle = _bisect(slo.table(runs), slo)
            if middle is None:
                break
            runs.append(await run_at(middle))
    except INTERRUPTS as interrupt:
        begun = [*runs, interrupt.calls] if hasattr(interrupt, "calls") else runs
        calls = [run.assign(**{slo.load: run.attrs["load"][slo.load]}) for run in begun]
        keep(interrupt, slo.table(runs), pd.concat(calls or [pd.DataFrame()], ignore_index=True))
        raise
    return slo.table(runs)


def _checked_loads(rates: Any, clients: Any) -> list[float]:
    """Return the rates or the numbers of clients in rising order, and refuse anything but one list of them."""
    if (rates is None) == (clients is None):
        raise InputError("choose one load to sweep: rates or clients")
    name, loads = ("rates", rates) if clients is None else ("clients", clients)
    if not np.ndim(loads) or not len(loads):
        raise InputError(f"{name}={loads!r}: expected a list of numbers, such as [1, 4, 16]")
    require_positive(**{f"{name}[{index}]": load for index, load in enumerate(loads)})
    if clients is None:
        return sorted(rates)
    if any(count % 1 for count in clients):
        raise InputError(f"clients={clients!r}: expected whole numbers")
    return sorted(map(int, clients))


def _bisect(table: pd.DataFrame, slo: Slo) -> float | None:
    """Return the load halfway from the highest that meets the SLO to the next one measured, if there is any between."""
    best = highest_load(table)
    above = table.loc[table[slo.load] > best, slo.load]
    if above.empty:
        return None
    middle = float(best + above.min()) / 2
    if slo.load == "clients":
        middle = int(middle)
    return middle if middle > best else None

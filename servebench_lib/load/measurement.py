"""The one measurement: a load, a warm-up, and a row for each call."""

import asyncio
import math
import time
import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..core.errors import DataWarning, InputError, require_positive
from ..core.source import Source
from ..core.stats import Array
from ..core.store import provenance
from ..core.watch import LoopWatch, progress_bar
from .calls import Function, Row, make_caller, same
from .interrupts import INTERRUPTS, keep, kept
from .loops import closed_loop, open_loop, stop
from .table import LoadRun, call_table

UNSET: Any = object()
_MAX_CALLS = 20_000_000


async def measure(
    async_fn: Function,
    args: Any = None,
    *,
    clients: int | None = None,
    rate: float | None = None,
    arrivals: str = "poisson",
    times: ArrayLike | None = None,
    duration_s: float = 10.0,
    calls_per_client: int | None = None,
    timeout_s: float | None = None,
    max_in_flight: int = 10_000,
    expected: Any = UNSET,
    check: Function | None = None,
    warmup_s: float = 1.0,
    seed: int = 0,
    name: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Call `async_fn(args)` under load, and time each call from when it was due.

    Choose one load: `clients`, `rate` or `times`. Failures are rows, not exceptions. If the run is interrupted,
    `interrupted_result()` has the rows so far.

    Args:
        async_fn: An async function of one argument. It may return an async iterator.
        args: That argument.
        clients: A closed loop of this many clients; one by default.
        rate: An open loop at this many req/s.
        arrivals: "poisson" or "constant", for `rate`.
        times: An open loop at these seconds from the start.
        duration_s: How long to run.
        calls_per_client: Run a closed loop for this many calls instead.
        timeout_s: A call that has not ended this long after it was due has timed out.
        max_in_flight: In an open loop, further calls wait for a slot, which counts as latency.
        expected: The right answer, or a stream's right list of items.
        check: A predicate on the answer, instead of `expected`.
        warmup_s: How long to call before recording.
        seed: For the arrival times.
        name: The label in figures and findings.
        progress: Show a progress bar.

    Returns:
        A request table with a row for each call.

    Example:
        >>> import servebench_lib as sb
        >>> import asyncio
        >>> calls = asyncio.run(sb.load.measure(asyncio.sleep, 0.01, calls_per_client=5, warmup_s=0, progress=False))
        >>> calls["outcome"].tolist() == ["ok"] * 5
        True
    """
    require_positive(
        clients=clients,
        rate=rate,
        duration_s=duration_s,
        calls_per_client=calls_per_client,
        timeout_s=timeout_s,
        max_in_flight=max_in_flight,
    )
    if sum(load is not None for load in (clients or calls_per_client, rate, times)) > 1:
        raise InputError("choose one load: clients (with calls_per_client), rate, or times")
    if check is None and expected is not UNSET:
        check = partial(same, expected)
    clients = clients or 1
    schedule = _schedule(rate, arrivals, times, duration_s, seed)
    if schedule is not None:
        run = LoadRun(rate=rate, max_in_flight=max_in_flight, **provenance())
        planned = len(schedule)
    else:
        run = LoadRun(clients=clients, duration_s=None if calls_per_client else duration_s, **provenance())
        planned = (calls_per_client or 0) * clients

    clock = asyncio.get_running_loop().time
    caller = partial(make_caller, async_fn, args, check, timeout_s, strict=False)
    try:
        await closed_loop([caller([])] * clients, until=clock() + warmup_s)
    except INTERRUPTS:
        kept.clear()  # an earlier run's rows must not pass for this one's
        raise

    rows: list[Row] = []
    source = Source(name or getattr(async_fn, "__name__", "calls"), "measured calls")
    reporter = asyncio.create_task(_show_progress(rows, planned, duration_s, progress))
    await asyncio.sleep(0)  # the first bar imports its library, which must not be timed
    watch = LoopWatch(0.01)
    cpu_start = time.thread_time()
    start = clock()

    def table() -> pd.DataFrame:
        run.cpu_share = (time.thread_time() - cpu_start) / max(clock() - start, 1e-9)
        return call_table(rows, start, source, run, watch.stop())

    try:
        if schedule is not None:
            await open_loop(caller(rows), (start + schedule).tolist(), max_in_flight)
        elif calls_per_client:
            await closed_loop([caller(rows)] * clients, calls_each=math.ceil(calls_per_client))
        else:
            await closed_loop([caller(rows)] * clients, until=start + duration_s)
    except INTERRUPTS as interrupt:
        source.warnings.append("the run was interrupted, so these are the calls made until then")
        source.interrupted = True
        calls = table()
        keep(interrupt, calls, calls)
        raise
    finally:
        watch.stop()
        await stop(reporter)
    calls = table()
    for warning in source.warnings:
        warnings.warn(warning, DataWarning, stacklevel=2)
    return calls


def _schedule(rate: float | None, arrivals: str, times: ArrayLike | None, duration_s: float, seed: int) -> Array | None:
    """Return the seconds from the start at which an open loop's calls are due, or None for a closed loop."""
    if times is not None:
        schedule = np.sort(np.asarray(times, float).ravel())
        if not (len(schedule) and schedule[0] >= 0 and schedule[-1] < 1e8):
            raise InputError("times: expected seconds from the start of the run, none missing or negative")
        return schedule
    if rate is None:
        return None
    count = math.ceil(rate * duration_s)
    if count > _MAX_CALLS:
        raise InputError(f"rate={rate}, duration_s={duration_s}: more than {_MAX_CALLS:,} calls")
    if arrivals == "constant":
        return np.arange(count) / rate
    if arrivals == "poisson":  # given its count, so that a short run offers the rate that was asked for
        return np.sort(np.random.default_rng(seed).uniform(0, duration_s, count))
    raise InputError(f"arrivals={arrivals!r}: expected 'poisson' or 'constant'")


async def _show_progress(rows: list[Row], planned: int, duration_s: float, enabled: bool) -> None:
    """Until cancelled, show the share of the `planned` calls that have ended, or with none the share of the time."""
    with progress_bar(planned or duration_s, "Calls", enabled) as bar:
        start = time.monotonic()
        while enabled:
            try:
                await asyncio.sleep(0.5)
            finally:
                bar.n = len(rows) if planned else min(time.monotonic() - start, duration_s)
                bar.set_postfix_str(f"{len(rows):,} done")

"""The one measurement: a row for each call, as a request table."""

import asyncio
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..core.errors import DataWarning, InputError, require_positive
from ..core.source import Source
from ..core.stats import Array
from ..core.store import Provenance, provenance
from ..core.tidy import tidy
from ..core.values import TEXT
from ..core.watch import LoopWatch, progress_bar
from ..core.words import seconds
from . import interrupts
from .calls import Check, Details, Row, closed_loop, make_caller, open_loop, same, stop

MAX_CALLS = 20_000_000
UNSET: Any = object()
_BUSY_CPU_SHARE, _LEAST_LAG_S, _LEAST_STALL_S = 0.85, 0.005, 0.1


@dataclass
class LoadRun(Provenance):
    """How calls were made. A closed loop has `clients`, and an open one `max_in_flight`."""

    key = "load"
    clients: int | None = None
    rate: float | None = None
    max_in_flight: int | None = None
    cpu_share: float = 0.0
    loop_lag_p99_s: float = 0.0
    loop_lag_max_s: float = 0.0
    send_lag_p99_s: float = 0.0
    client_bound: bool = False
    duration_s: float | None = None  # of a closed loop that runs for a set time


async def measure(
    async_fn: Callable[[Any], Any],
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
    check: Check | None = None,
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
        rate: An open loop at this many calls a second.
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
        name: For figures and sentences.
        progress: Show a progress bar.

    Returns:
        A request table with a row a call.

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
    offsets = _schedule(rate, arrivals, times, duration_s, seed)
    if check is None and expected is not UNSET:
        check = partial(same, expected=expected)
    loop, clients, rows = asyncio.get_running_loop(), clients or 1, list[Row]()
    caller = partial(make_caller, async_fn, args, check, timeout_s, strict=False)
    try:
        await closed_loop([caller(rows=[])] * clients, until=loop.time() + warmup_s)
    except (asyncio.CancelledError, KeyboardInterrupt):
        interrupts.forget()  # an earlier run's rows must not pass for this one's
        raise
    planned = len(offsets) if offsets is not None else (calls_per_client or 0) * clients
    about = LoadRun(clients=clients) if offsets is None else LoadRun(rate=rate, max_in_flight=max_in_flight)
    if offsets is None and not calls_per_client:
        about.duration_s = duration_s
    source = Source(name or getattr(async_fn, "__name__", "calls"), "measured calls")

    def so_far() -> float:
        return len(rows) if planned else min(loop.time() - start, duration_s)

    async def show_progress() -> None:
        with progress_bar(planned or duration_s, "Calls", progress) as bar:
            try:
                while progress:
                    await asyncio.sleep(0.5)
                    bar.set_postfix_str(f"{len(rows):,} done", refresh=False)
                    bar.update(so_far() - bar.n)
            finally:
                bar.n = so_far()

    start = loop.time()
    reporter = asyncio.create_task(show_progress())
    await asyncio.sleep(0)  # the first bar imports its library, which must not be timed
    watch, cpu_s, start = LoopWatch(0.01), time.thread_time(), loop.time()

    def table() -> pd.DataFrame:
        cpu_share = (time.thread_time() - cpu_s) / max(loop.time() - start, 1e-9)
        return _table(rows, start, source, replace(about, cpu_share=cpu_share, **provenance()), watch.stop())

    try:
        if offsets is not None:
            await open_loop(caller(rows=rows), (start + offsets).tolist(), max_in_flight)
        elif calls_per_client:
            await closed_loop([caller(rows=rows)] * clients, calls_each=calls_per_client)
        else:
            await closed_loop([caller(rows=rows)] * clients, until=start + duration_s)
    except (asyncio.CancelledError, KeyboardInterrupt):
        source.warnings.append("the run was interrupted, so these are the calls made until then")
        source.interrupted = True
        interrupts.keep_calls(table())
        raise
    finally:
        watch.stop()
        await stop([reporter])
    calls = table()
    for warning in source.warnings:
        warnings.warn(warning, DataWarning, stacklevel=2)
    return calls


def _schedule(rate: float | None, arrivals: str, times: ArrayLike | None, duration_s: float, seed: int) -> Array | None:
    if times is not None:
        offsets = np.sort(np.asarray(times, float).ravel())
        if not len(offsets) or not (offsets[0] >= 0 and offsets[-1] < 1e8):
            raise InputError("times: expected seconds from the start of the run, none missing or negative")
        return offsets
    if rate is None:
        return None
    if rate * duration_s > MAX_CALLS:
        raise InputError(f"rate={rate}, duration_s={duration_s}: more than {MAX_CALLS:,} calls")
    if arrivals == "constant":
        return np.arange(math.ceil(rate * duration_s)) / rate
    if arrivals != "poisson":
        raise InputError(f"arrivals={arrivals!r}: expected 'poisson' or 'constant'")
    # A Poisson process given its count, so that a short run offers the rate that was asked for.
    return np.sort(np.random.default_rng(seed).uniform(0, duration_s, math.ceil(rate * duration_s)))


def _table(rows: list[Row], start: float, source: Source, about: LoadRun, lags_s: list[float]) -> pd.DataFrame:
    rows, plain = sorted(rows, key=lambda row: row[0]), Details()
    due, sent, done = (np.array([row[i] for row in rows], float) - start for i in range(3))
    details = [row[3] or plain for row in rows]
    raw = pd.DataFrame(
        {
            "t_proxy_recv": due,
            "t_sent": sent,
            "t_done": done,
            "outcome": [d.outcome for d in details],
            "error": [d.error for d in details],
            "error_type": [d.error_type for d in details],
            "slot_wait_s": [d.slot_wait_s for d in details],
        }
    ).astype({"error": TEXT, "error_type": TEXT, "outcome": TEXT})
    if any(d.item_times is not None for d in details):
        raw["t_first_token"] = [d.item_times[0] - start if d.item_times else np.nan for d in details]
        raw["items"] = [len(d.item_times or ()) for d in details]
        raw["gaps_s"] = [np.diff(d.item_times or ()).tolist() for d in details]
        raw[["input_length", "output_length"]] = np.array([d.usage or (np.nan, np.nan) for d in details], float)
    # A timer may fire a clock tick early; a call is never sent before it is due.
    raw["t_proxy_recv"] = np.minimum(due, sent)
    lag_s, typical_s = (float(np.quantile(lags_s, 0.99)), float(np.median(done - sent)) if rows else 0.0)
    late_s = float(np.quantile(sent - due - raw["slot_wait_s"], 0.99)) if rows else 0.0
    about.loop_lag_p99_s, about.send_lag_p99_s = lag_s, late_s
    about.client_bound = about.cpu_share > _BUSY_CPU_SHARE or max(lag_s, late_s) > max(_LEAST_LAG_S, typical_s / 4)
    about.loop_lag_max_s = max(lags_s)
    about.client_bound |= about.loop_lag_max_s > max(_LEAST_STALL_S, typical_s / 2)
    about.client_bound &= bool((raw["outcome"] == "ok").any())  # calls that fail at once keep any loop busy
    if about.client_bound:
        source.warnings.append(
            f"the client, not the server, may be the bottleneck: its event loop used {about.cpu_share:.0%} "
            f"of a core, and at p99 ran {max(lag_s, late_s) * 1e3:.3g} ms late; its longest stall was "
            f"{seconds(about.loop_lag_max_s)}"
        )
    if waited := int((raw["slot_wait_s"] > 0).sum()):
        source.warnings.append(
            f"{waited:,} calls waited for one of the {about.max_in_flight:,} slots, for up to "
            f"{raw['slot_wait_s'].max():.3g} s, which counts as latency"
        )
    return about.attach(tidy(raw, source, trusted=True))

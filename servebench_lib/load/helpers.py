"""The four familiar helpers. Each warms up, uses a monotonic clock and raises on a failure.

`check` replaces the comparison with the expected answer: a predicate, or False for no check.
"""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..core.errors import require_positive
from .calls import Check, Row, closed_loop, make_caller, same

AsyncFn = Callable[[Any], Any]


async def measure_latency_ms(
    async_fn: AsyncFn,
    args: Any,
    expected_output: Any,
    num_requests: int = 10,
    *,
    warmup_s: float = 1.0,
    check: Check | bool = True,
) -> list[float]:
    """The latency in ms of each of `num_requests` calls of `async_fn(args)`, one after another."""
    return await _latencies_ms(async_fn, args, _checker(check, expected_output), warmup_s, num_requests, 1)


async def measure_throughput_tps(
    async_fn: AsyncFn,
    args: Any,
    expected_output: Any,
    duration_secs: int = 10,
    *,
    warmup_s: float = 1.0,
    check: Check | bool = True,
) -> list[int]:
    """The calls that one client completes in each second."""
    return await _counts(async_fn, args, _checker(check, expected_output), warmup_s, duration_secs, 1)


async def benchmark_latency_ms(
    async_fn: AsyncFn,
    expected: Any,
    num_requests: int = 100,
    num_clients: int = 1,
    *,
    warmup_s: float = 1.0,
    check: Check | bool = True,
) -> tuple[float, float]:
    """Mean and population std of latency, over `num_requests` calls of `async_fn(0)` a client."""
    return _mean_std(await _latencies_ms(async_fn, 0, _checker(check, expected), warmup_s, num_requests, num_clients))


async def benchmark_throughput_tps(
    async_fn: AsyncFn,
    expected: Any,
    duration_secs: int = 10,
    num_clients: int = 1,
    *,
    warmup_s: float = 1.0,
    check: Check | bool = True,
) -> tuple[float, float]:
    """Mean and population std of calls of `async_fn(0)` a second **per client**, not in total.

    The total is the mean times `num_clients`.
    """
    return _mean_std(await _counts(async_fn, 0, _checker(check, expected), warmup_s, duration_secs, num_clients))


def _checker(check: Check | bool, expected: Any) -> Check | None:
    return check if callable(check) else partial(same, expected=expected) if check else None


def _mean_std(samples: list[float] | list[int]) -> tuple[float, float]:
    return round(float(np.mean(samples)), 2), round(float(np.std(samples)), 2)


async def _run(
    async_fn: AsyncFn,
    args: Any,
    check: Check | None,
    warmup_s: float,
    clients: int,
    *,
    seconds: float = math.inf,
    calls_each: float = math.inf,
) -> tuple[float, list[list[Row]]]:
    """The start time, and each client's rows."""
    require_positive(num_clients=clients)
    clock = asyncio.get_running_loop().time
    caller = partial(make_caller, async_fn, args, check, None, strict=True)
    await closed_loop([caller([])] * clients, until=clock() + warmup_s)
    start, rows = clock(), [list[Row]() for _ in range(clients)]
    await closed_loop([caller(own) for own in rows], until=start + seconds, calls_each=calls_each)
    return start, rows


async def _latencies_ms(
    async_fn: AsyncFn, args: Any, check: Check | None, warmup_s: float, calls: int, clients: int
) -> list[float]:
    require_positive(num_requests=calls)
    _, rows = await _run(async_fn, args, check, warmup_s, clients, calls_each=calls)
    return [(done - sent) * 1e3 for own in rows for _, sent, done, _ in own]


async def _counts(
    async_fn: AsyncFn, args: Any, check: Check | None, warmup_s: float, seconds: int, clients: int
) -> list[int]:
    require_positive(duration_secs=seconds)
    seconds = math.ceil(seconds)
    start, rows = await _run(async_fn, args, check, warmup_s, clients, seconds=seconds)
    ends = ([row[2] - start for row in own] for own in rows)
    return [int(n) for own in ends for n in np.histogram(own, np.arange(seconds + 1) + 1e-9)[0]]

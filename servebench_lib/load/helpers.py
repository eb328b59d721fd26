"""The four familiar helpers. Each warms up, uses a monotonic clock and raises on a failure.

`check` replaces the comparison with the expected answer: a predicate, or False for no check.
"""

import asyncio
import math
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..core.errors import require_positive
from .calls import Function, Row, make_caller, same
from .loops import closed_loop


async def measure_latency_ms(
    async_fn: Function,
    args: Any,
    expected_output: Any,
    num_requests: int = 10,
    *,
    warmup_s: float = 1.0,
    check: Function | bool = True,
) -> list[float]:
    """Return the latency in ms of each of `num_requests` calls of `async_fn(args)`, made one after another."""
    return await _Clients(async_fn, args, expected_output, check, warmup_s).latencies_ms(num_requests)


async def measure_throughput_tps(
    async_fn: Function,
    args: Any,
    expected_output: Any,
    duration_secs: int = 10,
    *,
    warmup_s: float = 1.0,
    check: Function | bool = True,
) -> list[int]:
    """Return the number of calls that one client completes in each second."""
    return await _Clients(async_fn, args, expected_output, check, warmup_s).counts(duration_secs)


async def benchmark_latency_ms(
    async_fn: Function,
    expected: Any,
    num_requests: int = 100,
    num_clients: int = 1,
    *,
    warmup_s: float = 1.0,
    check: Function | bool = True,
) -> tuple[float, float]:
    """Return the mean and population std of latency, over `num_requests` calls of `async_fn(0)` by each client."""
    return _mean_std(await _Clients(async_fn, 0, expected, check, warmup_s, num_clients).latencies_ms(num_requests))


async def benchmark_throughput_tps(
    async_fn: Function,
    expected: Any,
    duration_secs: int = 10,
    num_clients: int = 1,
    *,
    warmup_s: float = 1.0,
    check: Function | bool = True,
) -> tuple[float, float]:
    """Return the mean and population std of the req/s of `async_fn(0)` **per client**, not in total."""
    return _mean_std(await _Clients(async_fn, 0, expected, check, warmup_s, num_clients).counts(duration_secs))


def _mean_std(samples: Any) -> tuple[float, float]:
    return round(float(np.mean(samples)), 2), round(float(np.std(samples)), 2)


@dataclass
class _Clients:
    """The clients of a closed loop, each with its own record of calls."""

    async_fn: Function
    args: Any
    expected: Any
    check: Any
    warmup_s: float
    count: int = 1

    async def latencies_ms(self, num_requests: int) -> list[float]:
        require_positive(num_requests=num_requests)
        _, records = await self._run(calls_each=math.ceil(num_requests))
        return [(done - sent) * 1e3 for rows in records for _, sent, done, _ in rows]

    async def counts(self, duration_secs: int) -> list[int]:
        require_positive(duration_secs=duration_secs)
        seconds = math.ceil(duration_secs)
        start, records = await self._run(seconds)
        edges = np.arange(seconds + 1) + 1e-9  # a call that ends on the second belongs to the one before
        return [int(n) for rows in records for n in np.histogram([done - start for _, _, done, _ in rows], edges)[0]]

    async def _run(self, seconds: float = math.inf, calls_each: int = sys.maxsize) -> tuple[float, list[list[Row]]]:
        """Warm up and run, and return the start time and each client's rows."""
        require_positive(num_clients=self.count)
        clock = asyncio.get_running_loop().time
        check = self.check
        if check and not callable(check):
            check = partial(same, self.expected)
        caller = partial(make_caller, self.async_fn, self.args, check, None, strict=True)
        await closed_loop([caller([])] * self.count, until=clock() + self.warmup_s)
        start = clock()
        records: list[list[Row]] = [[] for _ in range(self.count)]
        await closed_loop([caller(rows) for rows in records], until=start + seconds, calls_each=calls_each)
        return start, records

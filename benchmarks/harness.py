"""The load harness's own cost on a call that only yields to the loop, beside bare asyncio."""

import asyncio
import statistics
import time
import warnings

import servebench_lib as sb

SECONDS = 2
ROUNDS = 5


async def noop(_: object) -> None:
    await asyncio.sleep(0)


async def bare_closed() -> float:
    latencies = []
    end = time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end:
        await noop(0)
        latencies.append(time.perf_counter() - start)
    return len(latencies) / SECONDS


async def bare_spawn(batch: int = 100) -> float:
    """Small batches are the fastest way to spawn and finish tasks."""
    count = 0
    end = time.perf_counter() + SECONDS
    while time.perf_counter() < end:
        for task in [asyncio.create_task(noop(0)) for _ in range(batch)]:
            await task
        count += batch
    return count / SECONDS


async def rate_of(**load: float | str) -> float:
    calls = await sb.load.measure(noop, 0, duration_s=SECONDS, warmup_s=0.2, progress=False, **load)
    return len(calls) / calls["t_done"].max()


async def main() -> None:
    rounds = []
    for _ in range(ROUNDS):
        bare = await bare_closed()
        closed = await rate_of(clients=1) / bare
        spawn = await bare_spawn()
        held = await rate_of(rate=spawn / 2, arrivals="constant") / (spawn / 2)
        rounds.append((bare, closed, spawn, held))
    bare, closed, spawn, held = map(statistics.median, zip(*rounds, strict=True))
    print(f"Closed loop: {closed:.0%} of a bare timed loop's {bare:,.0f} calls a second")
    print(f"Open loop: {held:.2%} of the rate asked for, at half of bare asyncio's {spawn:,.0f} tasks a second")


if __name__ == "__main__":
    warnings.simplefilter("ignore", sb.DataWarning)  # here the client is the bottleneck by design
    asyncio.run(main())

"""Many calls, in a closed loop or an open one. No task is left behind."""

import asyncio
import math
import sys
from collections.abc import Sequence

from .calls import Caller

_YIELD_EVERY_S = 0.005
_BURST = 128  # overdue calls that are sent before the event loop gets a turn


async def closed_loop(clients: Sequence[Caller], *, until: float = math.inf, calls_each: int = sys.maxsize) -> None:
    """Let each client call again as soon as its last call returns, until the event loop's time `until`."""
    clock = asyncio.get_running_loop().time

    async def client(call: Caller) -> None:
        now = clock()
        pause_at = now + _YIELD_EVERY_S
        for _ in range(calls_each):
            if now >= until:
                break
            now = await call()
            if now > pause_at:  # a call that never suspends would starve the event loop
                await asyncio.sleep(0)
                now = clock()
                pause_at = now + _YIELD_EVERY_S

    tasks = [asyncio.create_task(client(call)) for call in clients]
    try:
        await asyncio.gather(*tasks)
    finally:
        await stop(*tasks)


async def open_loop(call: Caller, due_times: Sequence[float], max_in_flight: int) -> None:
    """Send each call when it is due, or as soon after as there is a slot for it."""
    loop = asyncio.get_running_loop()
    in_flight: dict[int, asyncio.Task[None]] = {}
    slot_freed = asyncio.Event()
    blocked_until = -math.inf

    async def run(index: int, due: float, slot_wait_s: float) -> None:
        try:
            await call(due, slot_wait_s)
        finally:
            del in_flight[index]
            slot_freed.set()

    try:
        for index, due in enumerate(due_times):
            early_s = due - loop.time()
            if early_s > 0 or index % _BURST == 0:
                await asyncio.sleep(early_s)
            while len(in_flight) >= max_in_flight:
                slot_freed.clear()
                await slot_freed.wait()
                blocked_until = loop.time()
            in_flight[index] = loop.create_task(run(index, due, blocked_until - due))
        await asyncio.gather(*in_flight.values())
    finally:
        await stop(*in_flight.values())


async def stop(*tasks: asyncio.Task[None]) -> None:
    """Cancel the tasks and wait until they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)

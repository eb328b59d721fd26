"""Making calls: one, timed and judged, and many in a closed loop or an open one. No task is left behind."""

import asyncio
import math
from collections.abc import AsyncIterable, Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass
from types import CoroutineType
from typing import Any, NamedTuple

import numpy as np

Check = Callable[[Any], Any]
Caller = Callable[..., Coroutine[Any, Any, float]]
Row = tuple[float, float, float, "Details | None"]  # due, sent, done; no details if plain and ok
_YIELD_EVERY_S = 0.005
_BURST = 128


class WrongAnswerError(AssertionError):
    """A call returned something other than what was expected."""


class Usage(NamedTuple):
    """Yield this from a stream to report its token counts. It is not counted as an item."""

    input_length: float
    output_length: float


class NoItems(Usage):
    """Yielded last by a stream that came to a proper end with no item, which is then no failure."""


@dataclass(slots=True)
class Details:
    outcome: str = "ok"
    error: str | None = None
    error_type: str | None = None
    item_times: list[float] | None = None
    usage: Usage | None = None
    slot_wait_s: float = 0.0


def same(answer: Any, expected: Any) -> bool:
    """Equality by value, also for arrays and for containers that hold them."""
    if type(answer) in (int, str, bytes, float) and type(answer) is type(expected):
        return bool(answer == expected)
    if hasattr(answer, "__array__") or hasattr(expected, "__array__"):
        a, b = np.asarray(answer), np.asarray(expected)
        return bool(np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f"))
    if isinstance(answer, dict) and isinstance(expected, dict):
        return answer.keys() == expected.keys() and all(same(v, expected[k]) for k, v in answer.items())
    if isinstance(answer, list | tuple) and type(answer) is type(expected):
        return len(answer) == len(expected) and all(map(same, answer, expected))
    return bool(answer == expected)


def make_caller(
    async_fn: Callable[[Any], Any],
    args: Any,
    check: Check | None,
    timeout_s: float | None,
    rows: list[Row],
    strict: bool,
) -> Caller:
    """A coroutine function that makes one call, appends its row and returns when it ended.

    With `strict`, a failure is raised as well as recorded.
    """
    clock, record = asyncio.get_running_loop().time, rows.append

    async def drain(stream: AsyncIterable[Any], details: Details) -> list[Any]:
        items = []
        times = details.item_times = []
        async for item in stream:
            if isinstance(item, Usage):
                details.usage = item
                continue
            times.append(clock())
            if check:
                items.append(item)
        if not times and not isinstance(details.usage, NoItems):
            raise EOFError("the stream ended before its first item")
        return items

    async def call(due: float | None = None, slot_wait_s: float = 0.0) -> float:
        sent = clock()
        due = sent if due is None else due
        details = Details(slot_wait_s=slot_wait_s) if slot_wait_s else None
        try:
            if timeout_s is None:  # entering a timeout costs as much as all the rest
                answer = await _start(async_fn, args)
                if hasattr(answer, "__aiter__"):
                    answer = await drain(answer, details := details or Details())
            elif sent >= due + timeout_s:
                raise TimeoutError("its time ran out before it could be sent")
            else:
                async with asyncio.timeout_at(due + timeout_s):
                    answer = await _start(async_fn, args)
                    if hasattr(answer, "__aiter__"):
                        answer = await drain(answer, details := details or Details())
            done = clock()
            if timeout_s is not None and done > due + timeout_s:  # a call that blocks cannot be cancelled in time
                raise TimeoutError("it answered after its time had run out")
            if check and not check(answer):
                raise WrongAnswerError(f"unexpected answer {repr(answer)[:200]}")
        except (Exception, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            stopping = isinstance(error, asyncio.CancelledError) and bool(task and task.cancelling())
            details = details or Details()
            details.outcome = "cancelled" if stopping else _outcome(error)
            details.error = f"{type(error).__name__}: {error}"[:300]
            details.error_type = _error_type(error)
            record((due, sent, done := clock(), details))
            if strict or stopping:
                raise
            return done
        record((due, sent, done, details))
        return done

    return call


def _start(async_fn: Callable[[Any], Any], args: Any) -> Any:
    """Something to await for the answer, or for the stream if the call streams."""
    started = async_fn(args)
    if type(started) is CoroutineType:
        return started
    # A Ray response has both __await__ and __aiter__; only a streaming one has __anext__.
    streams = hasattr(started, "__anext__" if hasattr(started, "__await__") else "__aiter__")
    return _ready(started) if streams else started


async def _ready(stream: Any) -> Any:
    return stream


def _outcome(error: BaseException) -> str:
    return "timeout" if isinstance(error, TimeoutError) else "wrong" if isinstance(error, WrongAnswerError) else "error"


def _error_type(error: BaseException) -> str:
    """Name an error without its text, which may hold a URL, a key or a prompt."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return f"HTTP {status}" if isinstance(status, int) else type(error).__name__


async def closed_loop(clients: Sequence[Caller], *, until: float = math.inf, calls_each: float = math.inf) -> None:
    """Each client calls again as soon as its last call returns, until the loop's time `until`."""
    clock = asyncio.get_running_loop().time

    async def client(call: Caller) -> None:
        made, now = 0, clock()
        pause_at = now + _YIELD_EVERY_S
        while made < calls_each and now < until:
            now = await call()
            made += 1
            if now > pause_at:  # a call that never suspends would starve the loop
                await asyncio.sleep(0)
                pause_at = (now := clock()) + _YIELD_EVERY_S

    tasks = [asyncio.create_task(client(call)) for call in clients]
    try:
        await asyncio.gather(*tasks)
    finally:
        await stop(tasks)


async def open_loop(call: Caller, due_times: Sequence[float], max_in_flight: int) -> None:
    """Each call is sent when it is due, or as soon after as there is a slot for it."""
    loop = asyncio.get_running_loop()
    in_flight: dict[int, asyncio.Task[None]] = {}
    slot_freed, blocked_until = asyncio.Event(), -math.inf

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
            in_flight[index] = loop.create_task(run(index, due, max(0.0, blocked_until - due)))
        await asyncio.gather(*in_flight.values())
    finally:
        await stop(list(in_flight.values()))


async def stop(tasks: Collection[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)

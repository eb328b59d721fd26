"""One call of the measured function: timed, checked and recorded."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable
from types import CoroutineType
from typing import Any, NamedTuple

import numpy as np

Function = Callable[[Any], Any]
Caller = Callable[..., Awaitable[float]]
Details = dict[str, Any]  # what a failure, a stream or a wait for a slot adds to its row, by column
Row = tuple[float, float, float, Details | None]  # when the call was due, was sent and ended


class WrongAnswerError(AssertionError):
    """A call returned something other than what was expected."""


class Usage(NamedTuple):
    """Yield this from a stream to report its token counts. It is not counted as an item."""

    input_length: float
    output_length: float


class NoItems(Usage):
    """A stream yields this last if it came to a proper end with no item, which is then no failure."""


def same(expected: Any, answer: Any) -> Any:
    """Return whether the two are equal by value, also for arrays and for containers that hold them."""
    if hasattr(answer, "__array__") or hasattr(expected, "__array__"):
        floats = np.asarray(answer).dtype.kind == np.asarray(expected).dtype.kind == "f"
        return np.array_equal(answer, expected, equal_nan=floats)
    if isinstance(answer, dict) and isinstance(expected, dict):
        return answer.keys() == expected.keys() and all(same(expected[key], answer[key]) for key in answer)
    if type(answer) is type(expected) and isinstance(answer, (list, tuple)):
        return len(answer) == len(expected) and all(map(same, expected, answer))
    return answer == expected


def make_caller(
    async_fn: Function, args: Any, check: Function | None, timeout_s: float | None, rows: list[Row], *, strict: bool
) -> Caller:
    """Return a coroutine function that makes one call, appends its row and returns the time at which it ended.

    With `strict`, a failure is raised as well as recorded. A stream's answer is the list of its items.
    """
    clock = asyncio.get_running_loop().time

    async def read(stream: AsyncIterable[Any], details: Details) -> list[Any]:
        items = []
        times = details["item_times"] = []
        usage = None
        async for item in stream:
            if isinstance(item, Usage):
                usage = item
                details |= usage._asdict()
                continue
            times.append(clock())
            if check:
                items.append(item)
        if not times and not isinstance(usage, NoItems):
            raise EOFError("the stream ended before its first item")
        return items

    async def call(due: float | None = None, slot_wait_s: float = 0.0) -> float:
        sent = clock()
        if due is None:
            due = sent
        details: Details = {"slot_wait_s": slot_wait_s} if slot_wait_s > 0.0 else {}
        try:
            if timeout_s and sent >= due + timeout_s:
                raise TimeoutError("its time ran out before it could be sent")
            pending = async_fn(args)
            if type(pending) is not CoroutineType and _is_stream(pending):
                pending = _ready(pending)
            if timeout_s is None:  # entering a timeout, or even another coroutine, would add to every latency
                answer = await pending
                if hasattr(answer, "__aiter__"):
                    answer = await read(answer, details)
            else:
                async with asyncio.timeout_at(due + timeout_s):
                    answer = await pending
                    if hasattr(answer, "__aiter__"):
                        answer = await read(answer, details)
            done = clock()
            if timeout_s and done > due + timeout_s:  # a call that blocks cannot be cancelled in time
                raise TimeoutError("it answered after its time had run out")
            if check and not check(answer):
                raise WrongAnswerError(f"unexpected answer {repr(answer)[:200]}")
        except (Exception, asyncio.CancelledError) as error:
            done = clock()
            details |= _failure(error)
            if strict or details["outcome"] == "cancelled":
                rows.append((due, sent, done, details))
                raise
        rows.append((due, sent, done, details or None))
        return done

    return call


def _is_stream(pending: Any) -> bool:
    """Return whether to iterate. Any Ray response can be awaited and iterated, but only a stream has `__anext__`."""
    return hasattr(pending, "__anext__" if hasattr(pending, "__await__") else "__aiter__")


async def _ready(stream: Any) -> Any:
    return stream


def _failure(error: BaseException) -> Details:
    """Return a failed call's columns. `error_type` has none of the error's text, which may hold a key or a prompt."""
    task = asyncio.current_task() if isinstance(error, asyncio.CancelledError) else None
    if task and task.cancelling():
        outcome = "cancelled"
    elif isinstance(error, TimeoutError):
        outcome = "timeout"
    else:
        outcome = "wrong" if isinstance(error, WrongAnswerError) else "error"
    status = getattr(getattr(error, "response", None), "status_code", None)
    return {
        "outcome": outcome,
        "error": f"{type(error).__name__}: {error}"[:300],
        "error_type": f"HTTP {status}" if isinstance(status, int) else type(error).__name__,
    }

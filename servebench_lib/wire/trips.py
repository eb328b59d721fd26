"""One round trip through a codec: its time, its memory and whether it is lossless."""

import ctypes
import time
import tracemalloc
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import InputError
from .codecs import Codec
from .payload import Payload, Sample

SLOW_S = 0.3  # A round trip that takes longer needs no warm-up.
_RETRY_BUDGET_S = 0.1
_MAX_TRIES = 5


class Trip(NamedTuple):
    """The times of one round trip."""

    encode_s: float
    decode_s: float


def timed(call: Callable[[Any], Any], argument: Any) -> tuple[float, Any]:
    """Return the seconds that a call takes, and its result."""
    start = time.perf_counter()
    result = call(argument)
    return time.perf_counter() - start, result


def _round_trip(codec: Codec, sample: Sample) -> tuple[Trip, int, Sample]:
    """Return the times, the bytes sent and the sample that arrived."""
    encode_s, data = timed(codec.encode, sample)
    decode_s, received = timed(codec.decode, data)
    return Trip(encode_s, decode_s), len(data), received


def best_trip(codec: Codec, sample: Sample) -> Trip:
    """Return one run. A fast codec's is the best of several trips, since the first pays for fresh memory."""
    trips = [_round_trip(codec, sample)[0]]
    while sum(trips[0]) < SLOW_S and len(trips) < _MAX_TRIES and np.sum(trips[1:]) < _RETRY_BUDGET_S:
        trips.append(_round_trip(codec, sample)[0])
    return min(trips, key=sum)


def check_lossless(codec: Codec, sample: Sample) -> tuple[Trip, dict[str, int]]:
    """Return one trip's times, and its `bytes` and `peak_bytes`. Raise `InputError` if the sample changes."""
    try:
        with ExitStack() as cleanup:
            peak_bytes = _watch_memory(cleanup)
            trip, size, back = _round_trip(codec, sample)
            sizes = {"bytes": size, "peak_bytes": peak_bytes()}
        received = back.arrays()
    except Exception as error:
        raise InputError(f"codec {codec.name!r} fails on this sample: {error!r}") from error
    sent = sample.arrays()
    if codec.ignored_layers:
        for arrays in (sent, received):
            arrays["routing"] = np.delete(arrays["routing"], codec.ignored_layers, axis=1)
    changed = [name for name in sent if not np.array_equal(sent[name], received[name], equal_nan=name == "log_probs")]
    changed += [name for name in ("session_id", "metadata") if getattr(sample, name) != getattr(back, name)]
    if changed:
        raise InputError(f"codec {codec.name!r} is not lossless: it changes {', '.join(changed)}")
    return trip, sizes


def hazards(codec: Codec, payload: Payload) -> str:
    """Return the names of the values that a real run can hold and the codec would lose or refuse."""
    sample = payload.sample(2)
    padded = sample.routing.copy()
    layer = max(payload.shape.routed_layers, default=-1)
    padded[0, layer, -1] = -1
    padded[0, layer, 0] = payload.shape.experts - 1
    cases = {
        "padding id -1": replace(sample, routing=padded),
        "-inf log-prob": replace(sample, log_probs=np.array([-np.inf])),
    }
    failed = []
    for name, case in cases.items():
        try:
            check_lossless(codec, case)
        except InputError:
            failed.append(name)
    return ", ".join(failed)


def _watch_memory(cleanup: ExitStack) -> Callable[[], int]:
    """Return a function that gives the peak bytes from now on, above what is in use already.

    On Linux with glibc this is resident memory. Elsewhere it is what Python allocated, which overstates orjson: that
    reserves many times its input and touches little of it.
    """
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Otherwise, memory that was freed earlier is reused unseen.
        Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
        before = _high_water_bytes()
        return lambda: _high_water_bytes() - before
    except OSError:
        tracemalloc.start()
        cleanup.callback(tracemalloc.stop)
        return lambda: tracemalloc.get_traced_memory()[1]


def _high_water_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

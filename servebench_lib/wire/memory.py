"""Memory: how much a codec takes, and whether a sweep would fit."""

import ctypes
import tracemalloc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from ..core.errors import InputError
from ..core.models import ModelShape
from .payload import field_sizes

_BODIES_IN_MEMORY = 8  # the sample, and the copies that the hungriest codec holds at once


def require_memory(tokens: int, shape: ModelShape, bodies: int = _BODIES_IN_MEMORY) -> None:
    needed = bodies * int(field_sizes(tokens, shape)["bytes"].sum())
    if needed > (free := psutil.virtual_memory().available):
        raise InputError(
            f"tokens={tokens:,}: measuring needs about {needed / 1e9:,.1f} GB and {free / 1e9:.1f} GB "
            "is free; use fewer tokens, or field_sizes() for the sizes alone"
        )


@contextmanager
def peak_memory() -> Iterator[list[int]]:
    """Yield a list that afterwards holds the block's peak bytes above what was in use before.

    On Linux with glibc this is resident memory. Elsewhere it is what Python allocated, which
    overstates orjson: that reserves many times its input and touches little of it.
    """
    peak: list[int] = []
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or memory freed earlier is reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _high_water_bytes()
    except OSError:
        before = None
        tracemalloc.start()
    try:
        yield peak
        peak.append(tracemalloc.get_traced_memory()[1] if before is None else _high_water_bytes() - before)
    finally:
        if before is None:
            tracemalloc.stop()


def _high_water_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

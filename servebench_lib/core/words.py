"""Numbers and lists as they stand in sentences."""

import math
from collections.abc import Callable

from .stats import Estimate


def in_words(items: list[str]) -> str:
    """For example "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def counted(count: int, noun: str) -> str:
    """For example "1 client" or "8 clients"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float) -> str:
    """Three significant digits, with thousands separators and no exponent above 1."""
    if not math.isfinite(value):
        return "unknown" if math.isnan(value) else "unbounded"
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def seconds(value: float) -> str:
    if not math.isfinite(value):
        return number(value)
    return f"{value * 1e3:.3g} ms" if 0 < abs(value) < 0.9995 else f"{number(value)} s"


def percent(share: float) -> str:
    if not math.isfinite(share):
        return "unknown"
    near_an_end = 0 < abs(share) < 0.01 or 0.99 < share < 0.9995
    return f"{share:.1%}" if near_an_end else f"{share:.0%}"


def times(ratio: float) -> str:
    return f"{number(ratio)}×" if math.isfinite(ratio) else number(ratio)


def with_interval(estimate: Estimate, word: Callable[[float], str] = number) -> str:
    """For example "21 ms (20 ms to 22 ms)"."""
    if math.isnan(estimate.value):
        return "unknown"
    if math.isnan(estimate.low):
        return f"{word(estimate.value)} (no interval)"
    return f"{word(estimate.value)} ({word(estimate.low)} to {word(estimate.high)})"


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, it leaves "KV" and "TTFT" as they are."""
    return text[:1].upper() + text[1:]

"""Numbers, units and lists as text."""

import math
import re
import textwrap
from collections.abc import Callable

from .stats import Estimate

METRIC_NAMES = {
    "kv": "KV time",
    "ttft": "TTFT",
    "e2e": "E2E latency",
    "tpot": "TPOT",
    "colocated_prefill": "colocated prefill",
    "unsplit": "not split by timestamps",
}
_ABBREVIATIONS = {"cv": "CV", "r2": "R²", "gb": "GB", "mb": "MB", "cpu": "CPU", "gpus": "GPUs", "slo": "SLO"}
_UNITS = {
    "_per_s": "/s",
    "_s_per_1k": " (s per 1k tokens)",
    "_ms_per_1k": " (ms per 1k tokens)",
    "_s_per_gb": " (s per GB)",
    "_mb_per_1k": " (MB per 1k tokens)",
    "_s": " (s)",
}


def in_words(items: list[str]) -> str:
    """Return a list such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def counted(count: int, noun: str) -> str:
    """Return a count such as "1 client" or "8 clients"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float) -> str:
    """Return three significant digits, with thousands separators and never an exponent."""
    if not math.isfinite(value):
        return "unknown" if math.isnan(value) else "unbounded"
    if abs(value) >= 999.5:
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) >= 1e-4 else "0"


def seconds(value: float) -> str:
    """Return a time in s, ms or µs. One below half a microsecond is the rounding of a timestamp, and reads as 0."""
    if not math.isfinite(value):
        return number(value)
    if abs(value) >= 0.9995:
        return f"{number(value)} s"
    if abs(value) >= 1e-4:
        return f"{number(value * 1e3)} ms"
    return f"{number(value * 1e6)} µs" if abs(value) >= 5e-7 else "0 ms"


def percent(share: float) -> str:
    """Return a share in whole percent, with a decimal only where that would read as 0% or 100%."""
    if not math.isfinite(share):
        return "unknown"
    near_an_end = 0.0005 <= abs(share) < 0.0095 or 0.99 < share < 0.9995
    return f"{share:z.1%}" if near_an_end else f"{share:z,.0%}"


def times(ratio: float) -> str:
    """Return a ratio such as "2.5×"."""
    return f"{number(ratio)}×" if math.isfinite(ratio) else number(ratio)


def with_interval(estimate: Estimate, word: Callable[[float], str] = number) -> str:
    """Return a value and its interval, such as "21 ms (20 to 22)". The ends keep a unit that is not the value's."""
    value, low, high = map(word, estimate)
    if math.isnan(estimate.value) or math.isnan(estimate.low) or low == high:
        return value
    if estimate.low <= 0 and math.isinf(estimate.high):
        return f"{value} (no interval)"
    units = {text.lstrip("+-0123456789.,") for text in (value, low, high)}
    shared_unit = units.pop() if len(units) == 1 else ""
    return f"{value} ({low.removesuffix(shared_unit)} to {high.removesuffix(shared_unit)})"


def capitalised(text: str) -> str:
    """Return the text with a capital first letter. Unlike `str.capitalize`, it keeps "KV", "TTFT" and "p90"."""
    return text if re.match(r"p\d", text) else text[:1].upper() + text[1:]


def heading(column: object) -> str:
    """Return a column's display name: `ttft_p50_s` is "TTFT p50 (s)". One that is no such identifier is kept."""
    if not re.fullmatch(r"[a-z0-9_]+", str(column)):
        return str(column)
    ending = next((each for each in _UNITS if f"_{column}".endswith(each)), "")
    words = f"_{column}".removesuffix(ending).split("_")
    named = [(METRIC_NAMES | _ABBREVIATIONS).get(word, word) for word in words]
    return (" ".join(named) + _UNITS.get(ending, "")).strip()


def wrapped(text: str, width: int) -> str:
    """Return the text in lines. None ends between a number and its unit, or within "n = 12"."""
    joined = re.sub(r"(?<=\d) (?=([mµ]?s|GB|req/s)\b)|(?<=\bn) (?==)|(?<=\bn =) ", "\u00a0", text)
    return textwrap.fill(joined, width, break_on_hyphens=False).replace("\u00a0", " ")

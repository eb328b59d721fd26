"""Numbers and lists as they stand in sentences."""

import math
import re
import textwrap
from collections.abc import Callable

from .stats import Estimate

METRIC_NAMES = {
    "kv": "KV time",
    "ttft": "TTFT",
    "e2e": "end to end",
    "tpot": "time per token",
    "unsplit": "not split by timestamps",
}
_WORDS = METRIC_NAMES | {"p50": "median", "cv": "CV", "r2": "R²", "gb": "GB", "mb": "MB", "cpu": "CPU", "gpus": "GPUs"}
_WORDS |= {"n": "count", "slo": "SLO", "copy": "KV transfer", "min": "least", "max": "most"}
_UNITS = {"_per_s": " a second", "_s_per_1k": " (s per 1k tokens)", "_ms_per_1k": " (ms per 1k tokens)"}
_UNITS |= {"_s_per_gb": " (s per GB)", "_mb_per_1k": " (MB per 1k tokens)", "_s": " (s)"}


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
    """Unlike `str.capitalize`, it leaves "KV", "TTFT" and "p90" as they are."""
    return text if re.match(r"p\d", text) else text[:1].upper() + text[1:]


def heading(column: object) -> str:
    """A column's name in words: `ttft_p50_low_s` is "median TTFT, low (s)"."""
    ending = next((each for each in _UNITS if f"_{column}".endswith(each)), "")
    name = f"_{column}".removesuffix(ending)
    name = re.sub(r"_(ttft|tpot|kv|e2e)_(p\d+)", r"_\2_\1", name)  # the statistic comes first
    name = re.sub(r"(?<=\w)_(low|high|min|max)$", r",_\1", name)
    words = [_WORDS.get(word.rstrip(","), word.rstrip(",")) + "," * word.endswith(",") for word in name.split("_")]
    return (" ".join(words) + _UNITS.get(ending, "")).strip()


def wrapped(text: str, width: int) -> str:
    """No line ends between a number and its unit, or within "n = 12"."""
    joined = re.sub(r"(?<=\d) (?=(m?s|GB)\b)|(?<=\bn) (?==)|(?<=\bn =) ", "\u00a0", text)
    return textwrap.fill(joined, width, break_on_hyphens=False).replace("\u00a0", " ")

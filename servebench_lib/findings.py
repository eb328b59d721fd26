"""Computed sentences, and the wording of the numbers in them."""

import html
import math
import re
from collections.abc import Callable
from typing import Any

from .stats import Estimate

MIME_TYPE = "application/vnd.servebench.findings+json"
NO_MATH = "tex2jax_ignore mathjax_ignore"


class Findings(dict[str, str]):
    """Plain-text sentences by topic. Shows as a list in a notebook."""

    def on(self, *topics: str) -> "Findings":
        """The findings on these topics, leaving out those that the data did not give."""
        return Findings({topic: self[topic] for topic in topics if topic in self})

    def without(self, *topics: str) -> "Findings":
        return self.on(*(topic for topic in self if topic not in topics))

    def __str__(self) -> str:
        return "\n".join(f"- {sentence}" for sentence in self.values())

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        sentences = list(self.values())
        return {"text/plain": str(self), "text/html": html_list(sentences), MIME_TYPE: sentences}


def html_list(sentences: list[str]) -> str:
    items = "".join(f"<li>{html.escape(sentence)}</li>" for sentence in sentences)
    return f'<ul class="findings {NO_MATH}">{items}</ul>'


def markdown_text(text: str) -> str:
    """Escape text so that Markdown shows it as typed, on one line."""
    return re.sub(r"([\\`*\[\]<>|$~&#]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


def in_words(items: list[str]) -> str:
    """For example "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def number(value: float) -> str:
    """Three significant digits, with thousands separators and no exponent above 1."""
    if math.isnan(value):
        return "unknown"
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def seconds(value: float) -> str:
    if not math.isfinite(value):
        return "unknown" if math.isnan(value) else "unbounded"
    return f"{value * 1e3:.3g} ms" if 0 < abs(value) < 0.9995 else f"{number(value)} s"


def percent(share: float) -> str:
    if math.isnan(share):
        return "unknown"
    near_an_end = 0 < abs(share) < 0.01 or 0.99 < share < 0.9995
    return f"{share:.1%}" if near_an_end else f"{share:.0%}"


def times(ratio: float) -> str:
    return f"{number(ratio)}×" if math.isfinite(ratio) else "unbounded"


def with_interval(estimate: Estimate, word: Callable[[float], str] = number) -> str:
    """For example "21 ms (20 ms to 22 ms)"."""
    if math.isnan(estimate.low):
        return f"{word(estimate.value)} (no interval)"
    return f"{word(estimate.value)} ({word(estimate.low)} to {word(estimate.high)})"

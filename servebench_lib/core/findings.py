"""Computed sentences and tables, as text and as HTML."""

import html
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Self

import pandas as pd

from .words import METRIC_NAMES, heading, number

MIME_TYPE = "application/vnd.servebench.findings+json"
FIGURE_TYPE = "application/vnd.servebench.figure+json"  # where a review saved it; nowhere if the data gave none
NO_MATH = "tex2jax_ignore mathjax_ignore"


class Findings(dict[str, str]):
    """Plain-text sentences by topic. Shows as a list in a notebook.

    Attributes:
        numbers: Every number in the sentences, as attributes. `--json` prints them too.
    """

    def __init__(self, *sentences: Any, **more: str) -> None:
        super().__init__(*sentences, **more)
        self.numbers = SimpleNamespace()
        self._topics: set[str] = set()  # also those on which this data gave nothing to say
        for other in sentences:
            self._take_over(other)

    @classmethod
    def of(cls, numbers: Mapping[str, Any], /, **sentences: str) -> Self:
        """The wording of `numbers`. A topic with nothing to say has an empty sentence."""
        found = cls({topic: sentence for topic, sentence in sentences.items() if sentence})
        found.numbers = SimpleNamespace(**numbers)
        found._topics = set(sentences)
        return found

    def on(self, *topics: str) -> "Findings":
        """The findings on these topics, leaving out those that the data did not give. An unknown topic warns."""
        self._check(topics)
        return self._with({topic: self[topic] for topic in topics if topic in self})

    def without(self, *topics: str) -> "Findings":
        self._check(topics)
        return self._with({topic: sentence for topic, sentence in self.items() if topic not in topics})

    def __or__(self, other: Mapping[str, str]) -> "Findings":  # type: ignore[override]
        joined = self._with({**self, **other})
        joined._take_over(other)
        return joined

    __ior__ = __or__  # type: ignore[assignment]

    def __str__(self) -> str:
        return "\n".join(f"- {sentence}" for sentence in self.values())

    def _with(self, sentences: dict[str, str]) -> "Findings":
        found = Findings(sentences)
        found._take_over(self)
        return found

    def _take_over(self, other: object) -> None:
        if isinstance(other, Findings):
            vars(self.numbers).update(vars(other.numbers))
            self._topics |= other._topics | set(other)

    def _check(self, topics: tuple[str, ...]) -> None:
        known = self._topics | set(self)
        if unknown := [topic for topic in topics if topic not in known and not re.search(r"_\d+$", topic)]:
            warnings.warn(
                f"no topic {', '.join(map(repr, unknown))}; there are {', '.join(sorted(known))}", stacklevel=3
            )

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        sentences = list(self.values())
        return {"text/plain": str(self), "text/html": html_list(sentences), MIME_TYPE: sentences}


class Result(ABC):
    """Shows in a notebook as its leading sentences and a table."""

    @abstractmethod
    def shown(self) -> tuple[Findings, pd.DataFrame]:
        """Those sentences and that table."""

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        found, table = self.shown()
        bundle = found._repr_mimebundle_()
        if len(table):
            bundle["text/plain"] += f"\n\n{table_text(table)}"
            bundle["text/html"] += table_html(table)
        return bundle


def table_text(table: pd.DataFrame) -> str:
    return _cells(table).to_string(index=False)


def table_html(table: pd.DataFrame) -> str:
    cells = _cells(table).to_html(index=False, border=0, max_rows=60)
    return f'<div class="table {NO_MATH}">{cells}</div>'


def _cells(table: pd.DataFrame) -> pd.DataFrame:
    """Without the columns of workers that the file does not name."""
    unnamed = [name for name in ("prefill_worker", "decode_worker") if name in table and table[name].isna().all()]
    named = table.drop(columns=unnamed).replace({"metric": METRIC_NAMES})
    return named.map(_cell).rename(columns=heading)


def _cell(value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "n/a"
    if isinstance(value, float):
        return number(value)
    return f"{value:,}" if type(value) is int else str(value)


def html_list(sentences: list[str]) -> str:
    items = "".join(f"<li>{html.escape(sentence)}</li>" for sentence in sentences)
    return f'<ul class="findings {NO_MATH}">{items}</ul>'


def markdown_text(text: str) -> str:
    """Escape text so that Markdown shows it as typed, on one line."""
    return re.sub(r"([\\`*\[\]<>|$~&#]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))

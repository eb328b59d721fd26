"""What every question returns: a headline, tables and coded caveats."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, Self

import pandas as pd

from . import render

Caveats = Iterable[tuple[str, str]]  # each a code and its sentence
Tables = Mapping[str, pd.DataFrame]  # by title
SENTENCES_TYPE = "application/vnd.servebench.findings+json"


class TitledTables(dict[str, pd.DataFrame]):
    """Tables by title, which display themselves."""

    def __str__(self) -> str:
        return render.Page(tables=self).text()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return render.Page(tables=self).bundle() if self else note_bundle("There are no further tables.")


def note_bundle(text: str) -> dict[str, Any]:
    """Return a remark for JupyterLab, in the form that IPython displays. A report leaves it out."""
    return render.Page(context=text).bundle() | {SENTENCES_TYPE: []}


class Findings(dict[str, str]):
    """An answer that displays itself. As a dict, it holds the `"headline"` and then each caveat under its code.

    Attributes:
        context: One line that says which data the answer is about.
        tables: The tables that support the headline, the main one first. They are formatted for reading.
        details: The other tables, which `--details` prints.
        numbers: The unrounded values, as attributes. `--json` prints them too.
    """

    def __init__(self, *args: Any, **sentences: str) -> None:
        super().__init__(*args, **sentences)
        self.context = ""
        self.tables = TitledTables()
        self.details = TitledTables()
        self.numbers = SimpleNamespace()

    @classmethod
    def of(
        cls,
        headline: str,
        *,
        context: str = "",
        tables: Tables | None = None,
        details: Tables | None = None,
        caveats: Caveats = (),
        numbers: Mapping[str, Any] | None = None,
    ) -> Self:
        """Build an answer, without its empty tables and repeated caveats. A code that recurs gets `_2`, `_3`, ..."""
        findings = cls(headline=headline)
        seen = Counter[str]()
        for code, sentence in dict.fromkeys(caveats):
            seen[code] += 1
            findings[code if seen[code] == 1 else f"{code}_{seen[code]}"] = sentence
        findings.context = context
        findings.tables = _without_empty(tables)
        findings.details = _without_empty(details)
        findings.numbers = SimpleNamespace(**(numbers or {}))
        return findings

    @property
    def headline(self) -> str:
        """The answer, in one or two sentences."""
        return self.get("headline", "")

    @property
    def caveats(self) -> pd.DataFrame:
        """A row for each caveat that applies, with its `code` and its `text`."""
        return pd.DataFrame(self.coded(), columns=["code", "text"])

    def coded(self) -> list[tuple[str, str]]:
        """Return the caveats in the form that `of` takes."""
        return [(re.sub(r"_\d+$", "", key), text) for key, text in self.items() if key != "headline"]

    def page(self, *, details: bool = False) -> render.Page:
        """Return what the renderer displays, with or without the `details`."""
        tables = self.tables | (self.details if details else {})
        return render.Page(self.context, self.headline, tables, [text for _, text in self.coded()])

    def __str__(self) -> str:
        return self.page().text()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return self.page().bundle() | {SENTENCES_TYPE: list(self.values())}


class Result:
    """The base of every result class. It displays itself as its `findings`."""

    findings: Findings

    @property
    def headline(self) -> str:
        """The answer, in one or two sentences."""
        return self.findings.headline

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables that support the headline, the main one first."""
        return self.findings.tables

    @property
    def details(self) -> dict[str, pd.DataFrame]:
        """The other tables."""
        return self.findings.details

    @property
    def caveats(self) -> pd.DataFrame:
        """A row for each caveat that applies, with its `code` and its `text`."""
        return self.findings.caveats

    def __str__(self) -> str:
        return str(self.findings)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return self.findings._repr_mimebundle_()


def _without_empty(tables: Tables | None) -> TitledTables:
    return TitledTables({title: table for title, table in (tables or {}).items() if not table.empty})

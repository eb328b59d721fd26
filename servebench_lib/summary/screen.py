"""The first screen as text, as HTML and as Markdown."""

from __future__ import annotations

import html
from dataclasses import dataclass, field
from typing import Any, Self

import pandas as pd

from ..compare.result import Comparison
from ..compare.runs import RunsAnalysis
from ..core.findings import NO_MATH, Findings, Result, markdown_text, table_html
from ..core.words import percent, wrapped
from ..pipeline.budget import Budget
from ..pipeline.wording import ranked_parts

_BAR_WIDTH, _TEXT_WIDTH = 40, 110
Subject = Budget | Comparison | RunsAnalysis


@dataclass(frozen=True)
class Summary(Result):
    """What `summarise` gave.

    Attributes:
        findings: The few sentences of the first screen.
        levers: In words, the simulation of no change and then each change, best first, with what it buys and how sure.
        details: The subject's other findings, without those that are said here.
    """

    findings: Findings
    subject: Subject = field(repr=False)
    levers: pd.DataFrame = field(default_factory=pd.DataFrame)
    details: Findings = field(default_factory=Findings, repr=False)

    @classmethod
    def of(cls, verdict: str, lead: list[str], sure: list[str], subject: Subject, **rest: Any) -> Self:
        groups = {"lead": lead, "sure": sure}
        sentences = {f"{name}_{index}": text for name, texts in groups.items() for index, text in enumerate(texts)}
        return cls(Findings(verdict=verdict, **sentences), subject, **rest)

    @property
    def verdict(self) -> str:
        """The answer, in one sentence."""
        return self.findings["verdict"]

    @property
    def lead(self) -> list[str]:
        """The main numbers, and any warning that changes the answer."""
        return [text for topic, text in self.findings.items() if topic.startswith("lead_")]

    @property
    def sure(self) -> list[str]:
        """What the verdict rests on, and what would confirm it."""
        return [text for topic, text in self.findings.items() if topic.startswith("sure_")]

    @property
    def label(self) -> str:
        return self.subject.label

    def shown(self) -> tuple[Findings, pd.DataFrame]:
        return self.findings, self.levers

    @property
    def words(self) -> int:
        return len(" ".join([self.verdict, *self.lead, *map(" ".join, self.rows), *self.sure]).split())

    @property
    def rows(self) -> list[list[str]]:
        """The table of levers with its heading, if there is one."""
        return [list(self.levers.columns), *self.levers.to_numpy().tolist()] if len(self.levers) else []

    def to_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "lead": self.lead, "levers": self.levers.to_numpy(), "sure": self.sure}

    def opening(self) -> dict[str, str]:
        """What stands above the figure, by media type."""
        lead = " ".join(self.lead)
        page = f"<strong>{html.escape(self.verdict)}</strong> {html.escape(lead)}"
        return {
            "text/plain": wrapped(f"{self.verdict} {lead}", _TEXT_WIDTH),
            "text/html": f'<p class="verdict {NO_MATH}">{page}</p>',
            "text/markdown": f"**{markdown_text(self.verdict)}** {markdown_text(lead)}",
        }

    def closing(self) -> dict[str, str]:
        """What stands below it."""
        sure, rows = " ".join(self.sure), self.rows
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        plain = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        marked = [f"| {' | '.join(map(markdown_text, row))} |" for row in rows]
        marked[1:1] = ["|---" * len(widths) + "|"] if rows else []
        table = f'<div class="levers">{table_html(self.levers)}</div>' if rows else ""
        return {
            "text/plain": "\n".join([*plain, "", wrapped(sure, _TEXT_WIDTH)]).strip(),
            "text/html": f'{table}<p class="sure {NO_MATH}">{html.escape(sure)}</p>',
            "text/markdown": "\n".join([*marked, "", markdown_text(sure)]).strip(),
        }

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [self.opening()["text/plain"], self._bars(), self.closing()["text/plain"]]))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": str(self), "text/html": self.opening()["text/html"] + self.closing()["text/html"]}

    def _bars(self) -> str:
        """The figure, for a terminal."""
        if not isinstance(budget := self.subject, Budget) or budget.requests["start_s"].isna().all():
            return ""
        shares = {budget.part_names[part]: budget.parts["share"][part] for part in ranked_parts(budget.parts)[:4]}
        width = max(map(len, shares), default=0)
        return "\n".join(
            f"  {name:<{width}} {percent(share):>5} {'█' * round(share * _BAR_WIDTH)}" for name, share in shares.items()
        )

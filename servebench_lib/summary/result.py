"""What a summary holds, as text, HTML and Markdown."""

import html
import textwrap
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ..compare.result import Comparison
from ..core.findings import NO_MATH, Findings, markdown_text, table_html
from ..core.words import percent
from ..pipeline.budget import Budget
from ..pipeline.wording import part_name, ranked_parts

_BAR_WIDTH, _TEXT_WIDTH = 40, 110


@dataclass(frozen=True)
class Summary:
    """What `summarise` gave.

    Attributes:
        verdict: The answer, in one sentence.
        lead: The main numbers, and any warning that changes the answer.
        levers: In words, the unchanged replay and then each change, best first, with what it buys and how sure.
        sure: What the verdict rests on, and what would confirm it.
        details: The subject's other findings, without those that are said here.
    """

    verdict: str
    lead: list[str]
    levers: pd.DataFrame
    sure: list[str]
    label: str
    subject: Budget | Comparison = field(repr=False)
    details: Findings = field(default_factory=Findings, repr=False)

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
            "text/plain": textwrap.fill(f"{self.verdict} {lead}", _TEXT_WIDTH),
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
            "text/plain": "\n".join([*plain, "", textwrap.fill(sure, _TEXT_WIDTH)]).strip(),
            "text/html": f'{table}<p class="sure {NO_MATH}">{html.escape(sure)}</p>',
            "text/markdown": "\n".join([*marked, "", markdown_text(sure)]).strip(),
        }

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [self.opening()["text/plain"], self._bars(), self.closing()["text/plain"]]))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": str(self), "text/html": self.opening()["text/html"] + self.closing()["text/html"]}

    def _bars(self) -> str:
        """The figure, for a terminal."""
        if not isinstance(budget := self.subject, Budget):
            return ""
        shares = {part_name(budget, part): budget.parts["share"][part] for part in ranked_parts(budget.parts)[:4]}
        width = max(map(len, shares), default=0)
        return "\n".join(
            f"  {name:<{width}} {percent(share):>5} {'█' * round(share * _BAR_WIDTH)}" for name, share in shares.items()
        )

"""The one renderer: a result as terminal text, HTML and Markdown. Users' text stays text in each."""

import html
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from .display import as_text
from .words import wrapped

NO_MATH = "tex2jax_ignore mathjax_ignore"  # the CSS classes that stop Jupyter from reading $...$ as a formula
_TEXT_WIDTH = 110
_MAX_HTML_ROWS = 60
_CELL_WITH_A_LONG_WORD = re.compile(r"<td>(?=[^<]*[^<\s]{24})")  # only such an id may be broken in print


@dataclass(frozen=True)
class Page:
    """What is displayed, in order. Any part may be empty."""

    context: str = ""
    headline: str = ""
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    caveats: Sequence[str] = ()

    def text(self) -> str:
        """Return the page for a terminal."""
        blocks = [wrapped(self.context, _TEXT_WIDTH), wrapped(self.headline, _TEXT_WIDTH)]
        blocks += [f"{title}\n{_text_table(table)}".lstrip("\n") for title, table in self.tables.items()]
        if self.caveats:
            items = [wrapped(f"- {text}", _TEXT_WIDTH).replace("\n", "\n  ") for text in self.caveats]
            blocks.append("\n".join(["Caveats", *items] if self.headline or self.tables else items))
        return "\n\n".join(filter(None, blocks))

    def html(self) -> str:
        """Return the page for Jupyter and the report."""
        blocks = []
        if self.context:
            blocks.append(f'<p class="context">{html.escape(self.context)}</p>')
        if self.headline:
            blocks.append(f'<p class="headline"><strong>{html.escape(self.headline)}</strong></p>')
        if self.tables:
            tables = "".join(_html_table(title, table) for title, table in self.tables.items())
            blocks.append(f'<div style="display: flex; flex-wrap: wrap; gap: 0 2.5em">{tables}</div>')
        if self.caveats:
            items = "".join(f"<li>{html.escape(text)}</li>" for text in self.caveats)
            blocks.append(f'<ul class="caveats">{items}</ul>')
        return f'<div class="result {NO_MATH}">{"".join(blocks)}</div>'

    def markdown(self) -> str:
        """Return the page for `findings.md`."""
        blocks = [markdown_text(self.context)]
        if self.headline:
            blocks.append(f"**{markdown_text(self.headline)}**")
        for title, table in self.tables.items():
            blocks += [f"*{markdown_text(title)}*" if title else "", _markdown_table(table)]
        blocks.append("\n".join(f"- {markdown_text(text)}" for text in self.caveats))
        return "\n\n".join(filter(None, blocks))

    def bundle(self) -> dict[str, str]:
        """Return all three forms by media type, as IPython takes them."""
        return {"text/plain": self.text(), "text/html": self.html(), "text/markdown": self.markdown()}


def markdown_text(text: str) -> str:
    """Escape text so that Markdown shows it as typed, on one line."""
    return re.sub(r"([\\`*\[\]<>|$~&#]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


def rows_of(table: pd.DataFrame) -> list[list[str]]:
    """Return the headings and then each row, as text."""
    cells = as_text(table)
    return [list(cells.columns), *cells.to_numpy().tolist()]


def _text_table(table: pd.DataFrame) -> str:
    rows = rows_of(table)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _html_table(title: str, table: pd.DataFrame) -> str:
    cells = as_text(table).to_html(index=False, border=0, max_rows=_MAX_HTML_ROWS)
    cells = _CELL_WITH_A_LONG_WORD.sub('<td class="long">', cells)
    caption = f'<p class="title"><em>{html.escape(title)}</em></p>' if title else ""
    return f'<div class="table">{caption}{cells}</div>'


def _markdown_table(table: pd.DataFrame) -> str:
    heading, *rows = (f"| {' | '.join(map(markdown_text, row))} |" for row in rows_of(table))
    return "\n".join([heading, "|---" * heading.count(" | ") + "|---|", *rows])

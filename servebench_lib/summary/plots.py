"""A summary with its figure, on screen and as a slide."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from ..compare.plots import plot_parts, plot_verdict
from ..pipeline.budget import Budget
from ..pipeline.plots import plot_budget
from ..present import display
from ..present import figures as f
from .result import Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SLIDE_INCHES, _MARGIN = (40 / 3, 7.5), 0.04


@dataclass(frozen=True)
class Passage:
    """Text on its way to the screen. A review exports the slide of the `summary` that one opens."""

    forms: dict[str, str]
    summary: Summary | None = None

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return self.forms


def _figure(summary: Summary, ax: Axes | None = None) -> Axes:
    if isinstance(subject := summary.subject, Budget):
        return plot_budget(subject, ax=ax)
    return plot_parts(subject, ax=ax) if subject.parts_show_it else plot_verdict(subject, ax=ax)


def show(summary: Summary) -> None:
    """Display the verdict, the figure, the levers and how sure all that is."""
    from IPython.display import display as put

    put(Passage(summary.opening(), summary))
    display.show(_figure(summary))
    put(Passage(summary.closing()))


@f.styled
def plot_slide(summary: Summary) -> Axes:
    """The whole summary as one 16:9 figure. Returns the axes of its chart, for `save_figure`."""
    import matplotlib.pyplot as plt

    slide = plt.figure(figsize=_SLIDE_INCHES)
    verdict, lead = f.wrapped(summary.verdict, 68), f.wrapped(" ".join(summary.lead), 118)
    sure = f.wrapped(" ".join(summary.sure), 130)
    rows = summary.rows
    table_inches = 0.33 * len(rows)
    heights = [0.2 + 0.4 * _lines(verdict), 0.1 + 0.25 * _lines(lead), 0, 0.1 + table_inches, 0.2 + 0.23 * _lines(sure)]
    heights[2] = _SLIDE_INCHES[1] - sum(heights)
    top, middle, body, table, foot = slide.subfigures(5, 1, squeeze=False, height_ratios=heights).ravel()
    top.text(_MARGIN, 0.1, verdict, size=22, weight="bold", va="bottom", color=f.INK)
    middle.text(_MARGIN, 0.95, lead, size=14, va="top", color=f.INK)
    foot.text(_MARGIN, 0.9, sure, size=12, va="top", color="#555555")
    for index, row in enumerate(rows):
        for x, cell, width in zip((_MARGIN, 0.36, 0.64), row, (42, 38, 46), strict=True):
            text, size = f.wrapped(cell, width * 3 // 2), 13 if len(cell) <= width else 9
            table.text(
                x, 1 - (index + 0.5) / len(rows), text, size=size, va="center", weight="normal" if index else "bold"
            )
    ax = _figure(summary, body.add_subplot(body.add_gridspec(1, 3, width_ratios=(1, 30, 1))[1]))
    ax.set_title("", loc="left")
    for footnote in ax.texts[-1:] if ax.axison else ():
        footnote.set_text(f.wrapped(footnote.get_text(), 135))
    for label in legend.get_texts() if (legend := ax.get_legend()) else ():  # a slide is short of height, not width
        label.set_text(f.wrapped(label.get_text(), 44))
    chart = f.chart_of(ax)
    assert chart
    data = pd.DataFrame({"verdict": [summary.verdict]}) if chart.data is None else chart.data
    return f.keep(ax, replace(chart, name="summary", title=summary.verdict, data=data, whole_page=True))


def _lines(text: str) -> int:
    return text.count("\n") + 1

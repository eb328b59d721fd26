"""Figures, findings and tables as notebook output."""

from __future__ import annotations

import base64
import html
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from ..core.findings import FIGURE_TYPE, NO_MATH, Findings, Result, table_html, table_text
from . import export, figures

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class ShownFigure:
    """A figure on its way to the screen. A review has its kernel export each of these as well."""

    ax: Axes

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        chart = figures.chart_of(self.ax)
        if chart and chart.data is None:
            close(self.ax)
            note = f'<p class="note {NO_MATH}"><em>No figure: {html.escape(chart.title)}</em></p>'
            return {"text/html": note, "text/plain": chart.title, FIGURE_TYPE: {"file": None}}
        return {"image/png": base64.b64encode(png(self.ax)).decode(), "text/plain": chart.title if chart else "Figure"}


def show(*items: Axes | Findings | Result | pd.DataFrame | None) -> None:
    """Display each item in turn. In a report, figures are exported as well.

    Args:
        *items: Figures, findings, results and tables. None and empty ones are passed over.

    Returns:
        Nothing.

    Example:
        >>> import servebench_lib as sb
        >>> sb.show(sb.Findings(note="Shown as text."))
        - Shown as text.
    """
    from IPython.display import display

    for item in items:
        if isinstance(item, pd.DataFrame):
            if len(item):
                display({"text/html": table_html(item), "text/plain": table_text(item)}, raw=True)
        elif isinstance(item, Findings | Result):
            if item:
                display(item)
        elif item is not None:
            display(ShownFigure(item))


def png(ax: Axes) -> bytes:
    """The figure's pixels. It is closed, so that the notebook does not show it a second time."""
    pixels = export.png(ax)
    close(ax)
    return pixels


def close(ax: Axes) -> None:
    import matplotlib.pyplot as plt

    plt.close(ax.get_figure(root=True))

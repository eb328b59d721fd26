"""Figures, results and tables as notebook output."""

from __future__ import annotations

import base64
import html
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import pandas as pd

from ..core.render import NO_MATH
from ..core.results import Findings, Result, TitledTables, note_bundle
from .figures import chart_of, is_empty
from .output import close, png

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FIGURE_TYPE = "application/vnd.servebench.figure+json"  # lists the files that a review saved the figure as


@dataclass(frozen=True)
class ShownFigure:
    """A figure on its way to the screen. A review exports each of these as well."""

    ax: Axes
    summary: Result | None = None  # that it is the figure of; a review exports its slide

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        chart = chart_of(self.ax)
        if chart and is_empty(self.ax):
            close(self.ax)
            note = f'<p class="note {NO_MATH}"><em>No figure: {html.escape(chart.title)}</em></p>'
            return {"text/html": note, "text/plain": chart.title, FIGURE_TYPE: {"files": []}}
        return {"image/png": base64.b64encode(png(self.ax)).decode(), "text/plain": chart.title if chart else "Figure"}


def show(*items: Axes | Findings | Result | pd.DataFrame | dict[str, pd.DataFrame] | None, otherwise: str = "") -> None:
    """Display each item in turn. In a report, figures are exported as well.

    Args:
        *items: Figures, results, tables, and dicts of tables such as `result.details`. Empty ones are skipped.
        otherwise: What to say in a notebook if there is nothing else. A report leaves it out.

    Returns:
        Nothing.

    Example:
        >>> import servebench_lib as sb
        >>> sb.show(sb.Findings.of("Shown as text."))
        Shown as text.
    """
    from IPython.display import display

    shown = [item for item in items if (len(item) if isinstance(item, pd.DataFrame | dict) else item is not None)]
    for item in shown:
        if isinstance(item, Findings | Result):
            display(item)
        elif isinstance(item, pd.DataFrame):
            display(TitledTables({"": item}))
        elif isinstance(item, dict):
            display(TitledTables(cast("dict[str, pd.DataFrame]", item)))
        elif item is not None:
            display(ShownFigure(item))
    if otherwise and not shown:
        display(note_bundle(otherwise), raw=True)

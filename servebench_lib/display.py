"""Figures, findings and tables as notebook output."""

from __future__ import annotations

import base64
import html
import io
import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from . import figures
from .findings import NO_MATH, Findings, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from tqdm import tqdm

FIGURE_DIR_VARIABLE = "SERVEBENCH_FIGURE_DIR"  # set while a report is being made


def show(*items: Axes | Findings | pd.DataFrame | None) -> None:
    """Display each item in turn. In a report, figures are exported as well."""
    from IPython.display import display

    for item in items:
        if isinstance(item, pd.DataFrame):
            if len(item):
                display({"text/html": _table_html(item), "text/plain": table_text(item)}, raw=True)
        elif isinstance(item, Findings):
            if item:
                display(item)
        elif item is not None:
            chart = figures.chart_of(item)
            if chart and chart.data is None:
                close(item)
                display({"text/html": _note_html(chart.title), "text/plain": chart.title}, raw=True)
                continue
            if chart and (folder := os.environ.get(FIGURE_DIR_VARIABLE)):
                names = (chart.name + f"-{n}" * (n > 1) for n in itertools.count(1))
                free = next(name for name in names if not Path(folder, f"{name}.png").exists())
                figures.save_figure(item, Path(folder, free))
            image = base64.b64encode(png(item)).decode()
            title = chart.title if chart else "Figure"
            display({"image/png": image, "text/plain": title}, raw=True)


@figures.styled
def png(ax: Axes) -> bytes:
    """The figure's pixels. It is closed, so that the notebook does not show it a second time."""
    figure, buffer = ax.get_figure(root=True), io.BytesIO()
    assert figure is not None
    figure.savefig(buffer, format="png", dpi=100, bbox_inches="tight")
    close(ax)
    return buffer.getvalue()


def close(ax: Axes) -> None:
    import matplotlib.pyplot as plt

    plt.close(ax.get_figure(root=True))


def table_text(table: pd.DataFrame) -> str:
    return table.map(_cell).to_string(index=False)


def progress_bar(total: float, description: str, enabled: bool = True) -> tqdm[Any]:
    """Progress as text on stderr, which works alike in a terminal, JupyterLab and a report."""
    from tqdm import tqdm

    shape = "{desc}: {percentage:3.0f}%|{bar:25}| {elapsed}<{remaining}{postfix}"
    return tqdm(total=total, desc=description, disable=not enabled, bar_format=shape, mininterval=0.5)


def _cell(value: Any) -> str:
    if pd.isna(value):
        return "n/a"
    if isinstance(value, float):
        return number(value)
    return f"{value:,}" if type(value) is int else str(value)


def _table_html(table: pd.DataFrame) -> str:
    cells = table.map(_cell).to_html(index=False, border=0, max_rows=60)
    return f'<div class="table {NO_MATH}">{cells}</div>'


def _note_html(text: str) -> str:
    return f'<p class="note {NO_MATH}"><em>No figure: {html.escape(text)}</em></p>'

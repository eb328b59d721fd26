"""Save the figures that a review's notebook shows, as it runs."""

import base64
import operator
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from IPython.display import display

from ..pipeline.budget import Budget
from ..pipeline.trace import save_trace
from ..present.figures import chart_of, is_empty
from ..present.notebook import FIGURE_TYPE, ShownFigure
from ..present.output import DPI, claim_stem, close, write_figure
from ..summary import plot_slide
from ..summary.answer import Summary

Aside = Callable[[Callable[[], None]], object]  # runs a task, now or in the background


def export_figures(shell: Any, folder: str, prefix: str, slide: str, aside: Aside = operator.call) -> None:
    """Have this IPython shell save each figure that a cell draws, and a summary's slide and trace.

    No cell waits for the last two, so they are handed to `aside`.
    """
    figures = Path(folder, "figures")
    figures.mkdir(exist_ok=True)

    def export(shown: ShownFigure) -> Any:
        if isinstance(shown.summary, Summary):
            aside(partial(export_summary, shown.summary, claim_stem(figures, slide)))
        if is_empty(shown.ax):
            return shown._repr_mimebundle_()
        chart = chart_of(shown.ax)
        stem = claim_stem(figures, prefix + (chart.name if chart else "figure"))
        files = write_figure(shown.ax, stem, overwrite=True)
        close(shown.ax)
        pixels = files[0].read_bytes()
        forms = {
            "text/plain": chart.title if chart else "Figure",
            "image/png": base64.b64encode(pixels).decode(),
            FIGURE_TYPE: {"files": [f"figures/{file.name}" for file in files]},
        }
        width = int.from_bytes(pixels[16:20]) * 100 // DPI  # from the PNG's header
        return forms, {"image/png": {"width": width}}

    def export_summary(summary: Summary, stem: Path) -> None:
        ax = plot_slide(summary)
        write_figure(ax, stem, overwrite=True)
        close(ax)
        if isinstance(summary.subject, Budget):
            save_trace(summary.subject, Path(folder, f"{prefix}trace.json"), overwrite=True)

    shell.display_formatter.mimebundle_formatter.for_type(ShownFigure, export)
    shell.events.register("post_execute", _show_open_figures)


def _show_open_figures() -> None:
    """Display the figures that a cell left open, before matplotlib's inline backend would."""
    plt = sys.modules.get("matplotlib.pyplot")
    for figure in [plt.figure(number) for number in plt.get_fignums()] if plt else []:
        if figure.axes:
            display(ShownFigure(figure.axes[0]))

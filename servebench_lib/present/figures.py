"""One look for every figure. Nothing here restyles matplotlib globally."""

from __future__ import annotations

import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from ..core.stats import Array
from ..core.words import number

if TYPE_CHECKING:
    from matplotlib.axes import Axes


# Okabe and Ito's colour-blind-safe palette, with two darker additions.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PINK, INK, GREY = "#56B4E9", "#CC79A7", "#222222", "#8C8C8C"
PALETTE = (BLUE, ORANGE, GREEN, RED, SKY, PINK, INK, GREY, "#332288", "#999933")
PHASE_COLOURS = {"queue": GREY, "prefill": BLUE, "kv": RED, "decode": GREEN, "ttft": PINK, "e2e": INK, "unsplit": SKY}
PART_COLOURS = {
    "queue": GREY,
    "prefill_wait": SKY,
    "prefill": BLUE,
    "slot_wait": "#332288",
    "memory_wait": PINK,
    "link_wait": ORANGE,
    "copy": RED,
    "worker_wait": GREEN,
    "unexplained": "#D0D0D0",
}
TPOT_COLOURS = {"alone": GREEN, "batch": ORANGE, "prefill": SKY, "preempted": PINK, "unexplained": "#D0D0D0"}
MAX_POINTS = 3000
_STYLE: dict[Any, Any] = {
    "figure.figsize": (10, 5.8),
    "figure.constrained_layout.use": True,
    "font.family": "DejaVu Sans",
    "font.size": 13,
    "axes.titlesize": 15,
    "axes.titleweight": "bold",
    "axes.titlepad": 12,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#E4E4E4",
    "xtick.major.pad": 8,
    "ytick.major.pad": 8,
    "legend.frameon": True,  # or a legend's marker passes for a point
    "legend.edgecolor": "#D0D0D0",
    "legend.fontsize": 12,
    "lines.linewidth": 2.2,
    "text.parse_math": False,  # a "$" in a worker's name is a dollar sign
    "text.usetex": False,
}


class NoFigure(Exception):
    """Raised while drawing, with what the data lacks."""


@dataclass(frozen=True)
class Chart:
    """What a plot says and shows. Without data, `title` says what is missing."""

    title: str
    x: str = ""
    y: str = ""
    note: str = ""
    data: pd.DataFrame | None = None
    name: str = ""  # of its files; a plot gives only what tells its variants apart
    below: Axes | None = None  # the lowest of its panels, which takes the x label and the footnote
    whole_page: bool = False  # it is saved at its own size, and not cropped to what is drawn


def style() -> AbstractContextManager[None]:
    import matplotlib.style

    return matplotlib.style.context(["seaborn-v0_8-whitegrid", _STYLE])


def figure(name: str) -> Callable[[Callable[..., Chart]], Callable[..., Axes]]:
    """Make a plot function of one that draws on the axes in its first argument and returns a `Chart`.

    The plot function takes the other arguments and an optional `ax`, and returns the axes. If drawing raises
    `NoFigure`, they show the reason instead.
    """

    def decorate(draw: Callable[..., Chart]) -> Callable[..., Axes]:
        @functools.wraps(draw)
        def plot(*args: Any, ax: Axes | None = None, **options: Any) -> Axes:
            import matplotlib.pyplot as plt

            with style():
                ax = ax or plt.subplots()[1]
                try:
                    _label(ax, chart := draw(ax, *args, **options))
                except NoFigure as lack:
                    chart = Chart(str(lack))
                    ax.set_axis_off()
                    ax.text(0.5, 0.5, wrapped(f"No figure: {lack}", 60), ha="center", transform=ax.transAxes)
            return keep(ax, replace(chart, name=f"{name}-{chart.name}" if chart.name else name))

        axes, *others = inspect.signature(draw).parameters.values()
        shown = [*others, axes.replace(kind=axes.KEYWORD_ONLY, default=None)]
        vars(plot)["__signature__"] = inspect.Signature(shown, return_annotation="Axes")  # for `help`
        return plot

    return decorate


def set_height(ax: Axes, inches: float) -> None:
    """Unless the axes are one part of a larger figure."""
    if (
        all(ax.get_shared_x_axes().joined(ax, each) or each is ax for each in ax.figure.axes)
        and (root := ax.get_figure(root=True)) is ax.figure
        and root
    ):
        root.set_figheight(inches)


def panel_below(ax: Axes, share: float = 0.5) -> Axes:
    """Give the lower `share` of these axes' room to a second panel with the same x axis."""
    spec = ax.get_subplotspec()
    assert spec
    halves = spec.subgridspec(2, 1, height_ratios=(1 - share, share))
    ax.set_subplotspec(halves[0])
    ax.tick_params(labelbottom=False)
    return ax.figure.add_subplot(halves[1], sharex=ax)


def colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def text_on(background: str) -> str:
    return "white" if background in (BLUE, RED, GREEN, INK, PART_COLOURS["slot_wait"]) else INK


def wrapped(text: str, width: int) -> str:
    """No line ends between a number and its unit, or within "n = 12"."""
    joined = re.sub(r"(?<=\d) (?=(m?s|GB)\b)|(?<=\bn) (?==)|(?<=\bn =) ", "\u00a0", text)
    return textwrap.fill(joined, width, break_on_hyphens=False).replace("\u00a0", " ")


def _label(ax: Axes, chart: Chart) -> None:
    """Add the finding as the title, the axis labels, a legend and a footnote."""
    ax.set_title(wrapped(chart.title, 62), loc="left")
    lowest = chart.below or ax
    ax.set(ylabel=chart.y)
    lowest.set(xlabel=chart.x)
    # Users' names come with a leading space, since matplotlib hides labels that start with "_".
    for panel in dict.fromkeys([ax, lowest]):
        handles, labels = panel.get_legend_handles_labels()
        if labels:
            labels = [textwrap.fill(label.strip(), 24, max_lines=3) for label in labels]
            legend = panel.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.01, 1), borderaxespad=0)
            for line in legend.get_lines():
                line.set_linewidth(max(line.get_linewidth(), 2.2))
    footnote = lowest.annotate(
        wrapped(chart.note, 85),
        xy=(0, 0),
        xycoords=("axes fraction", lowest.xaxis.label),
        xytext=(0, -8),
        textcoords="offset points",
        va="top",
        fontsize=10,
        color="#555555",
    )
    footnote.set_annotation_clip(False)


def keep(ax: Axes, chart: Chart) -> Axes:
    vars(ax)["servebench_chart"] = chart
    return ax


def chart_of(ax: Axes) -> Chart | None:
    return vars(ax).get("servebench_chart")


def log_axis(ax: Axes, which: Literal["x", "y"]) -> None:
    """A log scale labelled with plain numbers. Call it after the data is drawn."""
    from matplotlib import ticker

    ax.set(**{f"{which}scale": "log"})
    axis = ax.xaxis if which == "x" else ax.yaxis
    low, high = sorted(axis.get_view_interval())
    if high / low < 4:
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    else:
        subs = (1, 1.5, 2, 3, 5, 7) if high / low < 12 else (1, 2, 5) if high / low < 300 else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=subs))
    axis.set_major_formatter(lambda value, _: number(value))
    axis.set_minor_locator(ticker.NullLocator())


def label_rows(ax: Axes, labels: list[str]) -> None:
    """Name the rows 0, 1, ... of a horizontal chart, from the top down."""
    ax.set_yticks(range(len(labels)), [textwrap.fill(s, 26, max_lines=3) for s in labels])
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.grid(False, axis="y")


def thin(rows: pd.DataFrame, most: int = MAX_POINTS) -> tuple[pd.DataFrame, str]:
    """Evenly spaced rows to draw, and the footnote's words for their number."""
    if len(rows) <= most:
        return rows, f"n = {len(rows):,}"
    drawn = rows.iloc[np.linspace(0, len(rows) - 1, most).astype(int)]
    return drawn, f"n = {len(rows):,}, of which {most:,} are drawn"


def draw_tails(
    ax: Axes, samples: Mapping[str, Array | pd.DataFrame], colours: Mapping[str, str] | None = None
) -> pd.DataFrame:
    """Complementary ECDFs on log axes. Infinite values count as slow but are not drawn.

    A sample may be a table of `time_s`, whose other columns then stay with each point.
    """
    curves = []
    for index, (label, values) in enumerate(samples.items()):
        table = values if isinstance(values, pd.DataFrame) else pd.DataFrame({"time_s": values})
        ordered = table.dropna(subset="time_s").sort_values("time_s")
        n = len(ordered)
        ranks = np.arange(n)
        if n > 1000:
            ranks = np.unique(np.r_[np.linspace(0, n - 1, 300), n - np.geomspace(1, n, 300)].astype(int))
        curve = ordered.take(ranks).assign(series=label, share_as_slow=1 - ranks / max(n, 1))
        curve = curve[list(dict.fromkeys(["series", "time_s", "share_as_slow", *curve.columns]))]
        curve = curve[curve["time_s"].between(0, np.inf, inclusive="neither")]
        shade = (colours or {}).get(label, colour(index))
        ax.step(curve["time_s"], curve["share_as_slow"], where="pre", color=shade, label=f" {label}")
        curves.append(curve)
    drawn = pd.concat(curves, ignore_index=True)
    if len(drawn):
        log_axis(ax, "x")
        log_axis(ax, "y")
        ax.yaxis.set_major_formatter(lambda share, _: f"{share * 100:g}%")
    return drawn

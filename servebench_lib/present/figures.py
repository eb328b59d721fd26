"""What every plot is made of. Nothing here restyles matplotlib globally."""

from __future__ import annotations

import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..core.stats import Array
from ..core.table import IDENTITY
from ..core.words import number, wrapped as wrapped
from . import theme
from .theme import (
    BLUE as BLUE,
    GREEN as GREEN,
    GREY as GREY,
    INK as INK,
    ORANGE as ORANGE,
    PALE as PALE,
    PALETTE as PALETTE,
    PART_COLOURS as PART_COLOURS,
    PHASE_COLOURS as PHASE_COLOURS,
    PINK as PINK,
    RED as RED,
    SKY as SKY,
    TPOT_COLOURS as TPOT_COLOURS,
    WINE as WINE,
    style as style,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.container import BarContainer


MAX_POINTS = 3000
_EMPTY_INCHES = 1.0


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
    whole_page: bool = False  # it is saved at its own size, and not cropped to what is drawn


def figure(name: str) -> Callable[[Callable[..., Chart]], Callable[..., Axes]]:
    """Make a plot function of one that draws on the axes in its first argument and returns a `Chart`.

    The plot function takes the other arguments, an optional `ax` and a `title` in place of the finding, and returns
    the axes. If drawing raises `NoFigure`, they show the reason instead.
    """

    def decorate(draw: Callable[..., Chart]) -> Callable[..., Axes]:
        @functools.wraps(draw)
        def plot(*args: Any, ax: Axes | None = None, title: str | None = None, **options: Any) -> Axes:
            with style():
                ax, chart = _drawn(lambda on: draw(on, *args, **options), ax, title)
            return keep(ax, replace(chart, name=f"{name}-{chart.name}" if chart.name else name))

        axes, *others = inspect.signature(draw).parameters.values()
        added = (
            axes.replace(name=each, kind=axes.KEYWORD_ONLY, default=None, annotation=axes.empty)
            for each in ("ax", "title")
        )
        vars(plot)["__signature__"] = inspect.Signature([*others, *added], return_annotation="Axes")  # for `help`
        return plot

    return decorate


def _drawn(draw: Callable[[Axes], Chart], given: Axes | None, title: str | None) -> tuple[Axes, Chart]:
    import matplotlib.pyplot as plt

    from .layout import Fitting, Layout

    ax = given or plt.subplots()[1]
    page = ax.get_figure(root=True)
    layout = Layout.of(ax)
    assert page
    if not given or (len(page.axes) == 1 and page is ax.figure):
        page.set_layout_engine(Fitting())
    for text in (ax.title, ax.xaxis.label, ax.yaxis.label) if given else ():
        text.set(parse_math=False, fontfamily=plt.rcParams["font.family"], fontsize="medium")
    ax.tick_params(labelfontfamily=theme.current.font, labelsize=theme.current.font_size)
    try:
        chart = draw(ax)
    except NoFigure as lack:
        ax.set_axis_off()
        if not given:
            page.set_figheight(_EMPTY_INCHES)
        ax.text(0.5, 0.5, wrapped(f"No figure: {lack}", 60), ha="center", transform=ax.transAxes)
        return ax, Chart(str(lack))
    if not (given or theme.current.size):
        page.set_figheight(layout.height * max(theme.current.font_size / theme.Theme.font_size, 1))
    theme.recolour(artist for panel in layout.panels for artist in panel.findobj())
    chart = chart if title is None else replace(chart, title=title)
    layout.label(chart.title, chart.x, chart.y, chart.note)
    layout.hide_what_overflows()
    return ax, chart


def set_height(ax: Axes, inches: float) -> None:
    """That the chart needs. A figure whose size the user chose keeps that, and its text shrinks instead."""
    from .layout import Layout

    Layout.of(ax).height = inches


def scatter(ax: Axes, rows: pd.DataFrame, x: pd.Series[float], y: ArrayLike, **style: Any) -> None:
    """Points that are requests. `x` has the index of its `rows`."""
    ax.scatter(x, y, **style)
    name_points(ax, rows[~rows.index.duplicated()].loc[x.index], x, y)


def name_points(ax: Axes, rows: pd.DataFrame, x: ArrayLike, y: ArrayLike) -> None:
    """Note where each of these requests is drawn, so that an explorer can name it on hover."""
    if "request_id" in rows:
        points = rows.filter(list(IDENTITY)).assign(x=np.asarray(x, float), y=np.asarray(y, float))
        vars(ax).setdefault("servebench_points", []).append(points)


def points_of(ax: Axes) -> pd.DataFrame:
    points: list[pd.DataFrame] = vars(ax).get("servebench_points", [pd.DataFrame(columns=[*IDENTITY, "x", "y"])])
    return pd.concat(points)


def panel_below(ax: Axes, share: float = 0.5) -> Axes:
    """Give the lower `share` of these axes' room to a second panel with the same x axis."""
    from .layout import Layout

    spec = ax.get_subplotspec()
    assert spec
    halves = spec.subgridspec(2, 1, height_ratios=(1 - share, share))
    ax.set_subplotspec(halves[0])
    ax.tick_params(labelbottom=False)
    below = ax.figure.add_subplot(halves[1], sharex=ax)
    Layout.of(ax).panels.append(below)
    return below


def colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def keep(ax: Axes, chart: Chart) -> Axes:
    vars(ax)["servebench_chart"] = chart
    return ax


def chart_of(ax: Axes) -> Chart | None:
    return vars(ax).get("servebench_chart")


def is_empty(ax: Axes) -> bool:
    """Return whether these axes only say why the data gives no figure."""
    chart = chart_of(ax)
    return chart is not None and chart.data is None


def log_axis(ax: Axes, which: Literal["x", "y"]) -> None:
    """Give an axis a log scale that is labelled with plain numbers. Call it after the data is drawn."""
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


def label_inside(ax: Axes, bars: BarContainer, labels: list[str], background: str) -> None:
    """Write each label on its horizontal bar. One that is wider than the bar is hidden."""
    from .layout import Layout

    texts = ax.bar_label(bars, labels, label_type="center", color=theme.text_on(background), fontweight="bold")
    Layout.of(ax).inside += zip(texts, bars, strict=True)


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
        name_points(ax, curve, curve["time_s"], curve["share_as_slow"])
        curves.append(curve)
    drawn = pd.concat(curves, ignore_index=True)
    if len(drawn):
        log_axis(ax, "x")
        log_axis(ax, "y")
        ax.yaxis.set_major_formatter(lambda share, _: f"{share * 100:g}%")
    return drawn

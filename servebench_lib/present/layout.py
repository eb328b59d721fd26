"""A figure's title, legend and footnote, with all text at a size that fits its room."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.transforms import Bbox

from ..core.words import wrapped
from . import theme

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.legend import Legend
    from matplotlib.text import Text

_SMALLEST = 0.5
_CHARACTER_EMS = 0.6
_BOLD_EMS = 0.68


@dataclass
class Layout:
    """Of one chart. It follows its figure's size, also if that is changed later.

    Attributes:
        panels: From the top down.
        height: The inches that it needs with text at full size.
        inside: Labels, each with the bar that it must fit in.
    """

    panels: list[Axes]
    height: float = theme.INCHES[1]
    footnote: Text | None = None
    inside: list[tuple[Text, Artist]] = field(default_factory=list)
    _legends: dict[Axes, Legend] = field(default_factory=dict)
    _font_size: float = field(default_factory=lambda: theme.current.font_size)
    _scale: float = 1.0
    _room: tuple[float, float] | None = None

    @classmethod
    def of(cls, ax: Axes) -> Layout:
        layout: Layout = vars(ax).setdefault("servebench_layout", cls([ax]))
        return layout

    def label(self, title: str, x: str, y: str, note: str) -> None:
        top = self.panels[0]
        lowest = self.panels[-1]
        top.set(title=title, ylabel=y)
        lowest.set(xlabel=x)
        place: dict[str, Any] = {"xycoords": ("axes fraction", lowest.xaxis.label), "textcoords": "offset points"}
        colour = theme.text_colour(theme.FOOTNOTE)
        self.footnote = lowest.annotate(note, (0, 0), (0, -6), va="top", color=colour, annotation_clip=False, **place)
        self.footnote.set_fontsize(0.77 * self._font_size)
        for panel in self.panels:
            self._add_legend(panel, 24)
        self.fit()

    def fit(self) -> None:
        """Shrink the text as far as the room is smaller than usual, and wrap it to that room."""
        top = self.panels[0]
        spec = self.panels[0].get_subplotspec()
        box = top.get_position() if spec is None else _share_of_figure(spec.get_topmost_subplotspec())
        width, height = (np.multiply(top.figure.bbox.size, box.size) / top.figure.dpi).tolist()
        if (width, height) == self._room or self.footnote is None:
            return
        least = float(np.clip(width / 16, _SMALLEST, 0.83))  # on a wide slide, small text would look lost
        scale = max(min(width / theme.INCHES[0], height / self.height, 1), least)
        factor = scale / self._scale
        self._scale = scale
        self._room = (width, height)
        bars = [each.colorbar.ax for each in top.collections if each.colorbar]
        for panel in (*self.panels, *bars):
            for text in (panel.title, panel.xaxis.label, panel.yaxis.label, *panel.texts):
                text.set_fontsize(float(text.get_fontsize()) * factor)
            for axis in (panel.xaxis, panel.yaxis):
                size = float(axis.get_major_ticks(1)[0].label1.get_fontsize())
                axis.set_tick_params(labelsize=size * factor, pad=6 * scale)
            for line in panel.lines:
                line.set(linewidth=line.get_linewidth() * factor, markersize=line.get_markersize() * factor)
            if panel.get_legend() is self._legends.get(panel):  # and not one of the user's
                self._add_legend(panel, 24 if width < 12 else 44)
        for text, ems, share in ((top.title, _BOLD_EMS, 0.8), (self.footnote, _CHARACTER_EMS, 0.68)):
            characters = share * width * 72 / (ems * float(text.get_fontsize()))
            text.set_text(_in_even_lines(text.get_text(), max(round(characters), 20)))

    def hide_what_overflows(self) -> None:
        """Show only the labels that fit in their bars."""
        for text, bar in self.inside:
            text.set_visible(True)  # hidden text has no extent
            text.set_visible(text.get_window_extent().width < bar.get_window_extent().width)

    def _add_legend(self, panel: Axes, characters: int) -> None:
        """Users' names come with a leading space, since matplotlib hides labels that start with "_"."""
        handles, labels = panel.get_legend_handles_labels()
        if labels:
            labels = [textwrap.fill(label.strip(), characters, max_lines=3) for label in labels]
            font = {"family": panel.yaxis.label.get_fontfamily(), "size": 0.92 * self._font_size * self._scale}
            legend = panel.legend(
                handles, labels, loc="upper left", bbox_to_anchor=(1.01, 1), borderaxespad=0, prop=font
            )
            for text in legend.get_texts():
                text.set(parse_math=False, color=panel.yaxis.label.get_color())
            self._legends[panel] = legend


def _in_even_lines(text: str, most: int) -> str:
    """So that no word stands alone on the last line."""
    widest = wrapped(text, most)
    narrower = (wrapped(text, width) for width in range(most * 2 // 3, most))
    fitting = (each for each in narrower if each.count("\n") == widest.count("\n") and each.split() == widest.split())
    return next(fitting, widest)


def _share_of_figure(spec: Any) -> Bbox:
    grid = spec.get_gridspec()
    across = grid.get_width_ratios()
    down = grid.get_height_ratios()
    shares = sum(across[at] for at in spec.colspan) / sum(across), sum(down[at] for at in spec.rowspan) / sum(down)
    return Bbox.from_bounds(0, 0, *shares)


class Fitting(ConstrainedLayoutEngine):
    """A constrained layout that first fits each chart's text to the figure's present size."""

    def execute(self, fig: Figure) -> Any:
        layouts = [vars(ax)["servebench_layout"] for ax in fig.axes if "servebench_layout" in vars(ax)]
        for layout in layouts:
            layout.fit()
        grids = super().execute(fig)
        for layout in layouts:
            layout.hide_what_overflows()
        return grids

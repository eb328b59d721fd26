"""An explorer's widgets and their layout."""

import html
import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from ..core.columns import own_columns
from ..core.render import NO_MATH
from ..core.table import start_times

_WIDE = {"layout": {"width": "95%"}, "style": {"description_width": "8em"}}
_HALF = _WIDE | {"layout": {"width": "47%"}}
_TYPED = _HALF | {"continuous_update": False}
_GROUPS = ["route_class", "prefill_worker", "decode_worker", "input_length", "output_length", "cache_hit"]
_WHERE_SYNTAX = (
    "Where takes column=value, column=a,b for either value, or column=1000..5000 for a range. "
    "Join conditions with commas, and press Enter."
)


class Controls:
    """The widgets, which `box` holds. `nearby` has the paths of the dumps to offer, by their names."""

    def __init__(self, path: str, nearby: Mapping[str, str]) -> None:
        import ipywidgets as w

        self.found = w.Dropdown(options=nearby, value=None, description="Dumps nearby", **_HALF)
        self.dump = w.Combobox(value=path, options=list(nearby.values()), description="Dump", **_TYPED)
        self.classes = w.SelectMultiple(description="Route class", rows=4, **_HALF)
        self.workers = w.SelectMultiple(description="Worker", rows=4, **_HALF)
        self.where = w.Text(placeholder="tenant=a, input_length=1000..5000", description="Where", **_TYPED)
        self.by = w.Dropdown(description="By", **_HALF)
        self.window = w.IntRangeSlider(description="Time (s)", continuous_update=False, **_WIDE)
        self.length = w.IntRangeSlider(description="Input length", continuous_update=False, **_WIDE)
        self.figure = w.Dropdown(description="Figure", **_HALF)
        self.request = w.Combobox(description="Request", placeholder="an id; the slowest are listed", **_TYPED)
        self.stem = w.Text("figures/explored", description="Export to", **_HALF)
        self.overwrite = w.Checkbox(description="Overwrite", indent=False, layout={"width": "8em"})
        self.export = w.Button(description="Export figure")
        self.reset = w.Button(description="Select all")
        self.scope = w.HTML()
        self.status = w.HTML()
        self.detail = w.HTML()
        self.text = w.HTML()
        one_cell = {"grid_area": "1 / 1", "width": "100%", "margin": "0"}
        self.image = w.Image(format="png", layout=one_cell)
        self.points = w.HTML(layout=one_cell)
        picture = w.Box([self.image, self.points], layout={"display": "grid", "max_width": "900px"})
        rows = [
            [self.found, self.dump],
            [self.classes, self.workers],
            [self.where, self.by],
            [w.HTML(as_html(_WHERE_SYNTAX, "small"))],
            [self.window],
            [self.length],
            [self.figure, self.request],
            [self.stem, self.overwrite, self.export, self.reset],
        ]
        self.box = w.VBox([self.scope, *map(w.HBox, rows), self.status, picture, self.detail, self.text])

    def offer(self, requests: pd.DataFrame) -> None:
        """Offer this table's values, with nothing chosen."""
        self.classes.value = self.workers.value = ()
        self.request.value = ""
        varied = [name for name in _GROUPS if requests[name].nunique() > 1]
        self.by.options = ["", *map(str, own_columns(requests)), *varied]
        self.by.value = ""
        self.classes.options = sorted(requests["route_class"].unique())
        workers = pd.concat([requests["prefill_worker"], requests["decode_worker"]])
        self.workers.options = sorted(workers.dropna().unique())
        start = pd.Series(start_times(requests))
        for slider, top in ((self.window, start.max() - start.min()), (self.length, requests["input_length"].max())):
            slider.disabled = not top > 0
            slider.max = math.ceil(top) if top > 0 else 1
            slider.value = (0, slider.max)

    def selection(self) -> dict[str, Any]:
        """Return what is chosen, as the options of `narrow`."""
        sliders = {"window_s": self.window, "input_length": self.length}
        ranges = {name: slider.value for name, slider in sliders.items() if slider.value != (0, slider.max)}
        return {"where": self.where.value, "route_classes": self.classes.value, "workers": self.workers.value, **ranges}

    def show_figure(self, pixels: bytes = b"", tooltips: str = "") -> None:
        """Show this PNG image, or none."""
        self.image.value = pixels
        self.image.layout.display = None if pixels else "none"
        self.points.value = tooltips


def as_html(text: str, tag: str = "span") -> str:
    """Return markup that shows the text as it is."""
    return f'<{tag} class="{NO_MATH}">{html.escape(text)}</{tag}>'

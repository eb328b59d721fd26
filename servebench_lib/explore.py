"""Pick a dump, narrow it and export the figure on screen, with widgets in JupyterLab."""

from __future__ import annotations

import html
import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from . import kv, overview, pipeline
from .core.bundled import sample
from .core.errors import DataWarning, InputError
from .core.findings import Findings, html_list
from .core.source import Source
from .core.table import narrow, start_times
from .present import display, figures
from .readers import load_requests

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["kv_explorer", "overview_explorer"]

Plots = Mapping[str, Callable[[], "Axes"]]
View = Callable[[pd.DataFrame], tuple[Findings, Plots]]


def overview_explorer(requests: pd.DataFrame, *, reading: Mapping[str, Any] | None = None) -> Any:
    """The overview's figures under widgets. Other dumps are loaded with the options `reading`."""

    def view(selected: pd.DataFrame) -> tuple[Findings, Plots]:
        budget = pipeline.explain(selected)
        return budget.findings | overview.findings(selected), {
            "budget": partial(pipeline.plot_budget, budget),
            "budget over time": partial(pipeline.plot_over_time, budget),
            "phases": partial(overview.plot_phases, selected),
            "TTFT": partial(overview.plot_ttft, selected),
            "timeline": partial(overview.plot_timeline, selected),
        }

    return Explorer(requests, view, dict(reading or {})).box


def kv_explorer(
    requests: pd.DataFrame, *, reading: Mapping[str, Any] | None = None, settings: Mapping[str, Any] | None = None
) -> Any:
    """The KV figures under widgets, analysed with the options `settings`."""

    def view(selected: pd.DataFrame) -> tuple[Findings, Plots]:
        analysis = kv.analyse(selected, **(settings or {}))
        return analysis.summary, {
            "evidence": partial(kv.plot_evidence, analysis.diagnosis),
            "causes": partial(kv.plot_causes, analysis.diagnosis),
            "fit": partial(kv.plot_fit, analysis),
            "tail": partial(kv.plot_tail, analysis),
            "bins": partial(kv.plot_bins, analysis),
            "payoff": partial(kv.plot_payoff, analysis),
        }

    return Explorer(requests, view, dict(reading or {})).box


class Explorer:
    def __init__(self, requests: pd.DataFrame, view: View, reading: dict[str, Any]) -> None:
        import ipywidgets as w

        self._view, self._reading, self._resetting = view, reading, False
        self._plots: Plots = {}
        wide = {"layout": {"width": "95%"}, "style": {"description_width": "8em"}}
        half = wide | {"layout": {"width": "47%"}}
        path = Source.of(requests).path
        nearby = [
            *Path(path).parent.glob("*.json*"),
            *Path(path).parent.glob("*.csv"),
            *sample().parent.glob("breakdown*"),
        ]
        self.dump = w.Combobox(
            value=path, options=sorted(set(map(str, nearby))), description="Dump", continuous_update=False, **wide
        )
        self.classes = w.SelectMultiple(description="Route class", rows=4, **half)
        self.workers = w.SelectMultiple(description="Worker", rows=4, **half)
        self.window = w.IntRangeSlider(description="Time (s)", continuous_update=False, **wide)
        self.length = w.IntRangeSlider(description="Input length", continuous_update=False, **wide)
        self.figure = w.Dropdown(description="Figure", **half)
        self.stem = w.Text("figures/explored", description="Export to", **half)
        self.export, self.reset = (w.Button(description="Export figure"), w.Button(description="Select all"))
        self.status, self.text = w.HTML(), w.HTML()
        self.image = w.Image(format="png", layout={"max_width": "900px", "width": "100%"})
        rows = [
            [self.classes, self.workers],
            [self.window],
            [self.length],
            [self.figure, self.stem],
            [self.reset, self.export, self.status],
        ]
        self.box = w.VBox([self.dump, *map(w.HBox, rows), self.image, self.text])
        self._open(requests)
        self.dump.observe(self._guarded(self._load), "value")
        for control in (self.classes, self.workers, self.window, self.length):
            control.observe(self._guarded(self._analyse), "value")
        self.figure.observe(self._guarded(self._draw), "value")
        self.export.on_click(self._guarded(self._save))
        self.reset.on_click(self._guarded(lambda: self._open(self._requests)))

    def _guarded(self, action: Callable[[], None]) -> Callable[[Any], None]:
        """A widget's callback has no cell to fail in, so its errors go to the status line."""

        def callback(_: Any) -> None:
            if not self._resetting:
                self.status.value = ""
                try:
                    action()
                except (InputError, OSError) as error:
                    self.status.value = f"<b>{html.escape(str(error))}</b>"

        return callback

    def _load(self) -> None:
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # shown as findings
            self._open(load_requests(self.dump.value, **self._reading))

    def _open(self, requests: pd.DataFrame) -> None:
        self._requests, self._resetting = requests, True
        self.classes.value = self.workers.value = ()
        self.classes.options = sorted(requests["route_class"].unique())
        self.workers.options = sorted(
            pd.concat([requests["prefill_worker"], requests["decode_worker"]]).dropna().unique()
        )
        start = pd.Series(start_times(requests))
        for slider, top in ((self.window, start.max() - start.min()), (self.length, requests["input_length"].max())):
            slider.disabled, slider.max = not top > 0, math.ceil(top) if top > 0 else 1
            slider.value = (0, slider.max)
        self._resetting = False
        self._analyse()

    def _analyse(self) -> None:
        window, length = (s.value if s.value != (0, s.max) else None for s in (self.window, self.length))
        selected = narrow(
            self._requests,
            route_classes=self.classes.value,
            workers=self.workers.value,
            window_s=window,
            input_length=length,
        )
        found, self._plots = self._view(selected)
        self.text.value = html_list(list(found.values()))
        if not self.figure.options:
            self.figure.options, self.figure.index = list(self._plots), 0
        self._draw()

    def _draw(self) -> None:
        self._ax = self._plots[self.figure.value]()
        self.image.value = display.png(self._ax)

    def _save(self) -> None:
        files = figures.save_figure(self._ax, self.stem.value)
        self.status.value = html.escape(f"Wrote {', '.join(map(str, files))}")

"""Pick a dump, narrow it and export the figure on screen, with widgets in JupyterLab."""

from __future__ import annotations

import html
import itertools
import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from . import kv, overview, pipeline
from .core.columns import narrow, own_columns
from .core.errors import DataWarning, ExistsError, InputError
from .core.render import NO_MATH
from .core.results import Findings
from .core.source import Source
from .core.table import identified, start_times, used
from .pipeline import Budget, explain_request, plot_request
from .pipeline.budget import budget_from
from .pipeline.findings import with_findings
from .pipeline.fitted import FittedRun
from .pipeline.worker_names import fit_run
from .present import figures
from .present.output import close, hover_layer, png, save_figure
from .readers import load_requests, opens
from .readers.folders import dumps_under

if TYPE_CHECKING:
    from matplotlib.axes import Axes


__all__ = ["kv_explorer", "overview_explorer"]

_ONE_REQUEST, _SLOWEST, _MOST_LISTED = "one request", 30, 60


def overview_explorer(requests: pd.DataFrame | Budget, *, reading: Mapping[str, Any] | None = None) -> Any:
    """The overview's figures under widgets, of a table or its budget. Other dumps are loaded with `reading`."""

    def view(budget: Budget) -> Seen:
        selected = budget.pipeline.requests
        plots = {
            "budget": partial(pipeline.plot_budget, budget),
            "budget over time": partial(pipeline.plot_over_time, budget),
            "TPOT": partial(pipeline.plot_time_per_token, budget),
            "phases": partial(overview.plot_phases, selected, by=budget.by),
            "TTFT": partial(overview.plot_ttft, selected, by=budget.by),
            "timeline": partial(overview.plot_timeline, selected),
        }
        return Seen(with_findings(budget).findings, plots)

    return Explorer(requests, view, dict(reading or {})).box


def kv_explorer(
    requests: pd.DataFrame | Budget,
    *,
    reading: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Any:
    """The KV figures under widgets, analysed with the options `settings`."""

    def view(budget: Budget) -> Seen:
        options: dict[str, Any] = {**(settings or {}), "by": budget.by}
        analysis = kv.analyse(budget, **options)
        names = ("evidence", "causes", "cost", "fit", "tail", "bins", "payoff")
        return Seen(analysis.findings, {name: partial(getattr(kv, f"plot_{name}"), analysis) for name in names})

    return Explorer(requests, view, dict(reading or {})).box


class Seen(NamedTuple):
    """What an explorer shows of a selection."""

    findings: Findings
    plots: Mapping[str, Callable[[], Axes]]


class Explorer:
    """A dump is fitted once, and each selection is a view of that fit."""

    def __init__(self, run: pd.DataFrame | Budget, view: Callable[[Budget], Seen], reading: dict[str, Any]) -> None:
        import ipywidgets as w

        self._view, self._reading, self._quiet = view, reading, False
        self._whole: FittedRun | None = None
        fitted = run.pipeline if isinstance(run, Budget) else fit_run(run)
        self._seen: Seen | None = None
        self._ax: Axes | None = None
        wide = {"layout": {"width": "95%"}, "style": {"description_width": "8em"}}
        half = wide | {"layout": {"width": "47%"}}
        self._own_path = path = Source.of(fitted.requests).path
        here = Path.cwd().parent if Path.cwd().name == "notebooks" else Path.cwd()
        nearby = {str(file.relative_to(here)): str(file) for file in dumps_under(here)}
        beside = [str(file) for file in dumps_under(Path(path).parent.absolute(), depth=0)]
        nearby |= {file: file for file in beside if file not in nearby.values()}
        readable = (item for item in nearby.items() if opens(Path(item[1]), reading.get("fields")))
        nearby = dict(itertools.islice(readable, _MOST_LISTED))
        self.found = w.Dropdown(options=nearby, value=None, description="Dumps nearby", **half)
        self.dump = w.Combobox(
            value=path, options=list(nearby.values()), description="Dump", continuous_update=False, **half
        )
        self.classes = w.SelectMultiple(description="Route class", rows=4, **half)
        self.workers = w.SelectMultiple(description="Worker", rows=4, **half)
        self.where = w.Text(
            placeholder="tenant=a, input_length=1000..5000", description="Where", continuous_update=False, **half
        )
        self.by = w.Dropdown(description="By", **half)
        self.window = w.IntRangeSlider(description="Time (s)", continuous_update=False, **wide)
        self.length = w.IntRangeSlider(description="Input length", continuous_update=False, **wide)
        self.figure = w.Dropdown(description="Figure", **half)
        self.request = w.Combobox(
            description="Request", placeholder="an id; the slowest are listed", continuous_update=False, **half
        )
        self.stem = w.Text("figures/explored", description="Export to", **half)
        self.overwrite = w.Checkbox(description="Overwrite", indent=False, layout={"width": "8em"})
        self.export, self.reset = w.Button(description="Export figure"), w.Button(description="Select all")
        self.scope, self.status, self.detail, self.text = w.HTML(), w.HTML(), w.HTML(), w.HTML()
        one_cell = {"grid_area": "1 / 1", "width": "100%", "margin": "0"}
        self.image, self.points = w.Image(format="png", layout=one_cell), w.HTML(layout=one_cell)
        picture = w.Box([self.image, self.points], layout={"display": "grid", "max_width": "900px"})
        rows = [
            [self.found, self.dump],
            [self.classes, self.workers],
            [self.where, self.by],
            [self.window],
            [self.length],
            [self.figure, self.request],
            [self.stem, self.overwrite, self.export, self.reset],
        ]
        self.box = w.VBox([self.scope, *map(w.HBox, rows), self.status, picture, self.detail, self.text])
        self._guarded(lambda: self._open(fitted))(None)
        self.found.observe(lambda change: setattr(self.dump, "value", change.new or self.dump.value), "value")
        self.dump.observe(self._guarded(self._load), "value")
        for control in (self.classes, self.workers, self.where, self.by, self.window, self.length):
            control.observe(self._guarded(self._analyse), "value")
        self.figure.observe(self._guarded(self._draw), "value")
        self.request.observe(self._guarded(self._show_request), "value")
        self.export.on_click(self._guarded(self._save))
        self.reset.on_click(self._guarded(lambda: self._open(self._whole)))

    def _guarded(self, action: Callable[[], None]) -> Callable[[Any], None]:
        """A widget's callback has no cell to fail in, so its errors go to the status line."""

        def callback(_: Any) -> None:
            if self._quiet:  # one action is setting other controls
                return
            self.status.value, self._quiet = "", True
            try:
                action()
            except ExistsError as error:
                self.status.value = _text(f"{error.path}: exists already; choose another name, or tick Overwrite", "b")
            except (InputError, OSError) as error:
                self.status.value = _text(str(error), "b")
            finally:
                self._quiet, self.export.disabled = False, self._ax is None

        return callback

    def _clear_figure(self) -> None:
        """Before anything that can fail, so that nothing older stays to be read or exported."""
        self._ax, self.image.value, self.image.layout.display, self.detail.value = None, b"", "none", ""
        self.points.value = ""

    def _list_the_dump(self) -> None:
        path = os.path.abspath(os.path.expanduser(self.dump.value))
        self.found.value = path if path in self.found.options.values() else None

    def _load(self) -> None:
        self._clear_figure()
        self._list_the_dump()
        self._whole, self._seen, self.text.value = None, None, ""
        self.scope.value = _text("No dump is open here.")
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # shown as findings
            self._open(fit_run(load_requests(self.dump.value, **self._reading)))

    def _open(self, fitted: FittedRun | None) -> None:
        if fitted is None:
            raise InputError("no dump is open")
        self._whole, requests = fitted, fitted.requests
        path = Source.of(requests).path
        self._list_the_dump()
        scope = f"Showing {Source.of(requests).label}. These controls change only this panel, not the page above."
        self.scope.value = _text(
            scope if path == self._own_path else f"{scope} For that, set dump = {path!r} and run all."
        )
        self.classes.value = self.workers.value = ()
        self.request.value = self.where.value = ""
        ours = ["route_class", "prefill_worker", "decode_worker", "input_length", "output_length", "cache_hit"]
        self.by.options = [
            "",
            *map(str, own_columns(requests)),
            *(name for name in ours if requests[name].nunique() > 1),
        ]
        self.by.value = ""
        self.classes.options = sorted(requests["route_class"].unique())
        self.workers.options = sorted(
            pd.concat([requests["prefill_worker"], requests["decode_worker"]]).dropna().unique()
        )
        start = pd.Series(start_times(requests))
        for slider, top in ((self.window, start.max() - start.min()), (self.length, requests["input_length"].max())):
            slider.disabled, slider.max = not top > 0, math.ceil(top) if top > 0 else 1
            slider.value = (0, slider.max)
        self._analyse()

    def _analyse(self) -> None:
        self._clear_figure()
        self._seen, self.text.value = None, ""
        if self._whole is None:
            raise InputError("no dump is open")
        window, length = (s.value if s.value != (0, s.max) else None for s in (self.window, self.length))
        chosen = {"route_classes": self.classes.value, "workers": self.workers.value}
        selected = narrow(self._whole.requests, where=self.where.value, **chosen, window_s=window, input_length=length)
        self._selection = Source.of(selected).selection
        if used(selected).empty and Source.of(selected).narrowed:
            raise InputError(f"No request is in this selection ({self._selection}). Widen it, or press Select all.")
        self._budget = replace(budget_from(self._whole.view(selected)), by=self.by.value or None)
        self._seen = self._view(self._budget)
        self.text.value = self._seen.findings.page().html()
        self.request.options = used(identified(selected)).nlargest(_SLOWEST, ["ttft_s", "kv_s"])["request_id"].tolist()
        if not self.figure.options:
            self.figure.options, self.figure.index = [*self._seen.plots, _ONE_REQUEST], 0
        self._draw()

    def _show_request(self) -> None:
        self.figure.value = _ONE_REQUEST
        self._draw()

    def _draw(self) -> None:
        self._clear_figure()
        if self._seen is None:
            raise InputError("there is nothing to draw; choose a dump, or widen the selection")
        if self.figure.value == _ONE_REQUEST:
            request = explain_request(self._budget, self.request.value.strip() or None)
            ax = plot_request(request)
            self.detail.value = request.findings.page().html()
        else:
            ax = self._seen.plots[self.figure.value]()
        chart = figures.chart_of(ax)
        if chart is None or chart.data is None:
            close(ax)
            raise InputError(f"No figure: {chart.title if chart else ''}")
        data = chart.data.assign(selection=self._selection) if self._selection else chart.data
        self._ax = figures.keep(ax, replace(chart, data=data))
        self.image.value, self.image.layout.display = png(ax), None
        self.points.value = hover_layer(ax)

    def _save(self) -> None:
        if self._ax is None:
            raise InputError("there is no figure to export")
        files = save_figure(self._ax, self.stem.value, overwrite=self.overwrite.value)
        self.status.value = _text(f"Wrote {', '.join(file.name for file in files)} in {files[0].absolute().parent}")


def _text(text: str, tag: str = "span") -> str:
    return f'<{tag} class="{NO_MATH}">{html.escape(text)}</{tag}>'

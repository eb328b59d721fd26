"""What an explorer does when its controls change."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from ..core.columns import Where, narrow
from ..core.errors import DataWarning, ExistsError, InputError
from ..core.results import Findings
from ..core.source import Source
from ..core.table import identified, used
from ..pipeline import Budget, explain_request, plot_request
from ..pipeline.budget import budget_from
from ..pipeline.fitted import FittedRun
from ..pipeline.worker_names import fit_run
from ..present import figures
from ..present.output import close, hover_layer, png, save_figure
from ..readers import load_requests, opens
from ..readers.folders import dumps_under
from .controls import Controls, as_html

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ONE_REQUEST = "one request"
_SLOWEST = 30
_MOST_LISTED = 60


class Seen(NamedTuple):
    """What an explorer shows of a selection."""

    findings: Findings
    plots: Mapping[str, Callable[[], Axes]]


class Explorer:
    """A dump is fitted once, and each selection is a view of that fit. The `where` of `reading` is the first."""

    def __init__(self, run: pd.DataFrame | Budget, view: Callable[[Budget], Seen], reading: dict[str, Any]) -> None:
        fitted = run.pipeline if isinstance(run, Budget) else fit_run(run)
        where = _as_typed(reading.pop("where", None))
        self._view = view
        self._reading = reading
        self._own_path = Source.of(fitted.requests).path
        self._busy = False
        self._fitted: FittedRun | None = None
        self._seen: Seen | None = None
        self._ax: Axes | None = None
        self.controls = controls = Controls(self._own_path, _dumps_near(self._own_path, reading.get("fields")))
        self._guarded(lambda: self._open(fitted.whole if where else fitted, where))(None)

        controls.found.observe(self._pick, "value")
        controls.dump.observe(self._guarded(self._load), "value")
        for each in (controls.classes, controls.workers, controls.where, controls.by, controls.window, controls.length):
            each.observe(self._guarded(self._analyse), "value")
        controls.figure.observe(self._guarded(self._draw), "value")
        controls.request.observe(self._guarded(self._show_request), "value")
        controls.export.on_click(self._guarded(self._save))
        controls.reset.on_click(self._guarded(lambda: self._open(self._opened().whole)))

    def _guarded(self, action: Callable[[], None]) -> Callable[[Any], None]:
        """Return a widget's callback. It has no cell to fail in, so its errors go to the status line."""
        status = self.controls.status

        def callback(_: Any) -> None:
            if self._busy:  # another action is setting this control
                return
            status.value = ""
            self._busy = True
            try:
                action()
            except ExistsError as error:
                status.value = as_html(f"{error.path}: exists already; choose another name, or tick Overwrite", "b")
            except (InputError, OSError) as error:
                status.value = as_html(str(error), "b")
            finally:
                self._busy = False
                self.controls.export.disabled = self._ax is None

        return callback

    def _opened(self) -> FittedRun:
        if self._fitted is None:
            raise InputError("no dump is open")
        return self._fitted

    def _clear_figure(self) -> None:
        """Call this before anything that can fail, so that nothing older stays to be read or exported."""
        self._ax = None
        self.controls.show_figure()
        self.controls.detail.value = ""

    def _clear_selection(self) -> None:
        self._clear_figure()
        self._seen = None
        self.controls.text.value = ""

    def _pick(self, change: Any) -> None:
        if change.new:
            self.controls.dump.value = change.new

    def _list_the_dump(self) -> None:
        path = os.path.abspath(os.path.expanduser(self.controls.dump.value))
        self.controls.found.value = path if path in self.controls.found.options.values() else None

    def _load(self) -> None:
        self._clear_selection()
        self._list_the_dump()
        self._fitted = None
        self.controls.scope.value = as_html("No dump is open here.")
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # the findings show them
            fitted = fit_run(load_requests(self.controls.dump.value, **self._reading))
        self._open(fitted, self.controls.where.value)

    def _open(self, fitted: FittedRun, where: str = "") -> None:
        self._fitted = fitted
        self._list_the_dump()
        source = Source.of(fitted.requests)
        scope = f"Showing {source.label}. These controls change only this panel, not the page above."
        if source.path != self._own_path:
            scope += f" For that, set dump = {source.path!r} and run all."
        self.controls.scope.value = as_html(scope)
        self.controls.offer(fitted.requests)
        self.controls.where.value = where
        self._analyse()

    def _analyse(self) -> None:
        self._clear_selection()
        controls = self.controls
        selected = narrow(self._opened().requests, **controls.selection())
        self._selection = Source.of(selected).selection
        if used(selected).empty and Source.of(selected).narrowed:
            raise InputError(f"No request is in this selection ({self._selection}). Widen it, or press Select all.")
        self._budget = replace(budget_from(self._opened().view(selected)), by=controls.by.value or None)
        self._seen = self._view(self._budget)
        controls.text.value = self._seen.findings.page().html()
        slowest = used(identified(selected)).nlargest(_SLOWEST, ["ttft_s", "kv_s"])
        controls.request.options = slowest["request_id"].tolist()
        if not controls.figure.options:
            controls.figure.options = [*self._seen.plots, _ONE_REQUEST]
            controls.figure.index = 0
        self._draw()

    def _show_request(self) -> None:
        self.controls.figure.value = _ONE_REQUEST
        self._draw()

    def _draw(self) -> None:
        self._clear_figure()
        if self._seen is None:
            raise InputError("there is nothing to draw; choose a dump, or widen the selection")
        if self.controls.figure.value == _ONE_REQUEST:
            request = explain_request(self._budget, self.controls.request.value.strip() or None)
            ax = plot_request(request)
            self.controls.detail.value = request.findings.page().html()
        else:
            ax = self._seen.plots[self.controls.figure.value]()
        chart = figures.chart_of(ax)
        assert chart
        if chart.data is None:
            close(ax)
            raise InputError(f"No figure: {chart.title}")
        data = chart.data.assign(selection=self._selection) if self._selection else chart.data
        self._ax = figures.keep(ax, replace(chart, data=data))
        self.controls.show_figure(png(ax), hover_layer(ax))

    def _save(self) -> None:
        if self._ax is None:
            raise InputError("there is no figure to export")
        files = save_figure(self._ax, self.controls.stem.value, overwrite=self.controls.overwrite.value)
        names = ", ".join(file.name for file in files)
        self.controls.status.value = as_html(f"Wrote {names} in {files[0].absolute().parent}")


def _as_typed(where: Where) -> str:
    """Return a selection as the Where box takes it."""
    if not isinstance(where, Mapping):
        return where or ""
    lists = {name: wanted if pd.api.types.is_list_like(wanted) else [wanted] for name, wanted in where.items()}
    return ", ".join(f"{name}={','.join(map(str, values))}" for name, values in lists.items())


def _dumps_near(path: str, fields: Mapping[str, str] | None) -> dict[str, str]:
    """Return the readable dumps under the working folder and beside this one, by their names."""
    here = Path.cwd().parent if Path.cwd().name == "notebooks" else Path.cwd()
    nearby = {str(file.relative_to(here)): str(file) for file in dumps_under(here)}
    beside = map(str, dumps_under(Path(path).parent.absolute(), depth=0))
    nearby |= {file: file for file in beside if file not in nearby.values()}
    readable = ((name, file) for name, file in nearby.items() if opens(Path(file), fields))
    return dict(itertools.islice(readable, _MOST_LISTED))

"""The entry to a fit. A dump may name its decode workers in a column of its own, which nobody mapped."""

from dataclasses import replace

import pandas as pd

from ..core.columns import own_columns, widened
from ..core.errors import Option
from ..core.source import Source, Stored
from ..core.values import TEXT, to_text
from .attribution import effects_of
from .fitted import FittedRun, Shows
from .settings import RanWith
from .thresholds import MIN_REQUESTS

_MOST_TRIED = 6
_WORTH_TRYING = 0.05  # of KV time
_WORDS = ("decode", "worker", "inst", "host", "node", "pod", "rank", "route", "engine", "server")


def fit_run(requests: pd.DataFrame, ran_with: RanWith | None = None) -> FittedRun:
    """Return the whole run's fit, as a view of the selection if the table is narrowed."""
    whole = widened(requests)
    fit = _with_names_tried(FittedRun(whole, ran_with or RanWith()))
    if whole is requests:
        return fit
    selection = fit.requests.assign(skip_reason=requests["skip_reason"])
    source = replace(Source.of(requests), warnings=Source.of(fit.requests).warnings)
    return fit.view(Stored.attach(source, selection))


def _with_names_tried(plain: FittedRun) -> FittedRun:
    """Return the fit with a column as `decode_worker`, if queues on its values explain most of the unmodelled waits."""
    requests = plain.requests
    if requests["decode_worker"].notna().any() or plain.shows is not Shows.STAGES:
        return plain
    columns = _labels(requests)
    unexplained = _unmodelled(plain) if columns else 0
    if unexplained < _WORTH_TRYING:
        return plain
    for name, labels in columns.items():
        tried = replace(plain, requests=_with_workers(requests, name, labels))
        effects = effects_of(tried.kv_regimes, requests["kv_s"].to_numpy() * tried.covered)
        waits = sum(effect.share for effect in effects if not effect.stage.last_resort)
        if _unmodelled(tried) < unexplained / 3 and waits > unexplained / 2:
            return tried
    return plain


def _labels(requests: pd.DataFrame) -> dict[str, "pd.Series[str]"]:
    """Return the user's columns that could be workers, with those that are named like one first."""
    found: dict[str, pd.Series[str]] = {}
    rows = requests["offloaded"]
    for name in sorted(own_columns(requests), key=lambda name: not any(word in str(name).lower() for word in _WORDS)):
        column = requests[name]
        if column[rows].notna().mean() > 0.9 and len(found) < _MOST_TRIED:
            labels = to_text(column.map(str, na_action="ignore") if column.dtype == object else column)
            if 1 < labels[rows].nunique() <= rows.sum() / (MIN_REQUESTS / 4):
                found[str(name)] = labels
    return found


def _unmodelled(fit: FittedRun) -> float:
    """Return the share of KV time that no queue of the fitted model holds."""
    total_s = 0.0
    for regime in fit.kv_regimes:
        rough_s = sum(seconds for stage, seconds in regime.seconds.waits.items() if stage.last_resort)
        total_s += (regime.seconds.rest_s + rough_s)[regime.covers].sum()
    return float(total_s / (fit.requests["kv_s"][fit.covered].sum() or 1))


def _with_workers(requests: pd.DataFrame, name: str, labels: "pd.Series[str]") -> pd.DataFrame:
    source = Source.of(requests)
    taken = f"the column {name!r} was taken as decode_worker, since it explains the waits"
    source.warnings = [*source.warnings, f"{taken}; {Option.FIELDS} shows the workers' names"]
    # The user did not name this column, so its values are replaced by their ranks.
    numbered = f"{name} " + labels.rank(method="dense").astype("Int64").astype(TEXT)
    return Stored.attach(source, requests.assign(decode_worker=numbered))

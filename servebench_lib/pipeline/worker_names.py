"""A dump that names its decode workers in a column of its own, which nobody mapped."""

from dataclasses import replace

import pandas as pd

from ..core.columns import own_columns, widened
from ..core.errors import Option
from ..core.source import Source, Stored
from ..core.values import TEXT, to_text
from .attribution import Pipeline, effects_of
from .settings import RanWith
from .thresholds import MIN_REQUESTS

_MOST_TRIED, _WORTH_TRYING = 6, 0.05
_WORDS = ("decode", "worker", "inst", "host", "node", "pod", "rank", "route", "engine", "server")


def pipeline_of(requests: pd.DataFrame, ran_with: RanWith | None = None) -> Pipeline:
    """The whole run's fit, as a view of the selection if the table is narrowed."""
    whole = widened(requests)
    fitted = _with_names_tried(whole, ran_with)
    if whole is requests:
        return fitted
    selection = fitted.requests.assign(skip_reason=requests["skip_reason"])
    source = replace(Source.of(requests), warnings=Source.of(fitted.requests).warnings)
    return fitted.view(Stored.attach(source, selection))


def _with_names_tried(requests: pd.DataFrame, ran_with: RanWith | None) -> Pipeline:
    """If waits stay unexplained without names, each column of labels is tried as `decode_worker`.

    One is taken if queues on each of its values explain most of those waits, which no other grouping would.
    """
    plain = Pipeline(requests, ran_with)
    if requests["decode_worker"].notna().any() or plain.client_only or not (columns := _labels(requests)):
        return plain
    if (unexplained := _unmodelled(plain)) < _WORTH_TRYING:
        return plain
    for name, labels in columns.items():
        tried = Pipeline(_with_workers(requests, name, labels), ran_with)
        kv_s = requests["kv_s"].to_numpy() * tried.covered
        waits = sum(effect.share for effect in effects_of(tried.kv_regimes, kv_s) if not effect.stage.last_resort)
        if _unmodelled(tried) < unexplained / 3 and waits > unexplained / 2:
            return tried
    return plain


def _labels(requests: pd.DataFrame) -> dict[str, "pd.Series[str]"]:
    """The user's columns that could be workers, those named like one first."""
    found, rows = dict[str, "pd.Series[str]"](), requests["offloaded"]
    for name in sorted(own_columns(requests), key=lambda name: not any(word in str(name).lower() for word in _WORDS)):
        if requests[name][rows].notna().mean() > 0.9 and len(found) < _MOST_TRIED:
            labels = to_text(
                requests[name].map(str, na_action="ignore") if requests[name].dtype == object else requests[name]
            )
            if 1 < labels[rows].nunique() <= rows.sum() / (MIN_REQUESTS / 4):
                found[str(name)] = labels
    return found


def _unmodelled(pipeline: Pipeline) -> float:
    """The share of KV time that no queue of the fitted model holds."""
    rest_s = sum(
        (regime.seconds.rest_s + sum(s for stage, s in regime.seconds.waits.items() if stage.last_resort))[
            regime.covers
        ].sum()
        for regime in pipeline.kv_regimes
    )
    return float(rest_s / (pipeline.requests["kv_s"][pipeline.covered].sum() or 1))


def _with_workers(requests: pd.DataFrame, name: str, labels: "pd.Series[str]") -> pd.DataFrame:
    source = Source.of(requests)
    taken = f"the column {name!r} was taken as decode_worker, since queues on its values explain the waits"
    source.warnings = [*source.warnings, f"{taken}; {Option.FIELDS} shows the workers' names"]
    # The user did not name this column, so its values are replaced by their ranks.
    numbered = f"{name} " + labels.rank(method="dense").astype("Int64").astype(TEXT)
    return Stored.attach(source, requests.assign(decode_worker=numbered))

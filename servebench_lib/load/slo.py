"""Runs at several loads as one table, each with its verdict on an SLO."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.percentiles import latencies
from ..core.source import Source, Stored
from ..core.stats import Estimate, quantile_interval
from ..core.table import in_time_order
from .analysis import metric_name, performance
from .table import LoadRun

_OVERLOAD = 0.02  # of the rate: a backlog that grows this fast will miss any SLO
_LEAST_LATENCIES = 3  # an open loop that lasts fewer median latencies cannot show a backlog
_LEAST_IN_QUARTER = 10
_LEAST_RISE = 1.2
_FAILURES = {"errors": "error", "timeouts": "timeout", "wrong": "wrong"}
_COLUMNS = [
    *("n", "throughput", "goodput", "p50_s", "tail_s", "tail_low_s", "tail_high_s", "verdict", "client_bound"),
    *("steady", "failed", "failed_share", *_FAILURES, "error_type", "whole_run_throughput", "collapsed"),
]


class Verdict(StrEnum):
    """What a run shows about the SLO."""

    MEETS = "meets"
    UNSURE = "unsure"
    MISSES = "misses"


@dataclass
class Slo(Stored):
    """What a sweep's table was judged by. `load` names the column that was swept: "rate" or "clients"."""

    slo_s: float | None = None
    quantile: float = 0.99
    metric: str = "e2e"
    label: str = ""
    load: str = "rate"

    @property
    def stat(self) -> str:
        """The percentile's name, such as "p99"."""
        return f"p{self.quantile * 100:g}"

    def table(self, runs: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """Return a row for each run, in order of load."""
        require_positive(slo_s=self.slo_s)
        metric_name(self.metric)
        if not 0 < self.quantile < 1:
            raise InputError(f"quantile={self.quantile}: must be between 0 and 1")
        self.label = Source.of(runs[0]).label if runs else ""
        table = pd.DataFrame([_row(calls, self) for calls in runs], columns=[self.load, *_COLUMNS])
        return self.attach(table.sort_values(self.load, ignore_index=True))


def slo_table(
    runs: Sequence[pd.DataFrame], *, slo_s: float | None = None, quantile: float = 0.99, metric: str = "e2e"
) -> pd.DataFrame:
    """Return a row for each run, with its failures and its verdict on the SLO: `meets`, `misses` or `unsure`.

    The runs may be measured calls or benchmark results. If all were measured in closed loops, the load is `clients`,
    and otherwise it is `rate`. Failures count as infinitely slow, and a backlog that keeps growing misses the SLO even
    if the run ended before it showed. With no SLO, the verdict is empty.
    """
    closed = runs and all(LoadRun.of(calls).clients for calls in runs)
    return Slo(slo_s, quantile, metric, load="clients" if closed else "rate").table(runs)


def with_every_column(table: pd.DataFrame) -> pd.DataFrame:
    """Return a sweep's table with NaN in any column that it was saved without."""
    return table.reindex(columns=table.columns.union(_COLUMNS, sort=False))


def highest_load(table: pd.DataFrame) -> float:
    """Return the highest load shown to meet the SLO with no miss below it, or NaN if there is none."""
    verdicts = table["verdict"]
    misses_so_far = (verdicts == Verdict.MISSES).cumsum()
    return float(table.loc[(verdicts == Verdict.MEETS) & (misses_so_far == 0), Slo.of(table).load].max())


def _row(calls: pd.DataFrame, slo: Slo) -> dict[str, Any]:
    run = LoadRun.of(calls)
    row = performance(calls, slo.slo_s, slo.metric)
    _, times_s = latencies(calls, slo.metric)
    tail = quantile_interval(times_s, slo.quantile)
    return row | {
        "rate": run.rate or row["throughput"].value,
        "clients": run.clients,
        "n": row["calls"],
        "throughput": row["throughput"].value,
        "goodput": row["goodput"].value,
        "p50_s": quantile_interval(times_s, 0.5).value,
        "tail_s": tail.value,
        "tail_low_s": tail.low,
        "tail_high_s": tail.high,
        "verdict": _verdict(calls, tail, slo.slo_s, row).value if slo.slo_s else "",
        "client_bound": run.client_bound,
        "error_type": next(iter(row["error_types"]), ""),
        **{column: row["failures"].get(outcome, 0) for column, outcome in _FAILURES.items()},
    }


def _verdict(calls: pd.DataFrame, tail: Estimate, slo_s: float, row: dict[str, Any]) -> Verdict:
    run = LoadRun.of(calls)
    growth = 0 if run.clients else _backlog_growth(calls)  # clients that wait build no backlog
    if tail.low > slo_s or growth > _OVERLOAD or row["failed_share"] == 1:
        return Verdict.MISSES
    span_s = calls["t_proxy_recv"].max() - calls["t_proxy_recv"].min()
    too_short = run.rate and span_s < _LEAST_LATENCIES * calls["e2e_s"].median()
    if tail.high <= slo_s and growth <= _OVERLOAD / 4 and not (too_short or row["collapsed"]):
        return Verdict.MEETS
    return Verdict.UNSURE


def _backlog_growth(calls: pd.DataFrame) -> float:
    """Return the seconds that an open loop's latency gains each second: the offered rate over the served one, less one.

    It is taken from the quickest calls of the first and the last quarter, which a passing queue leaves alone.
    """
    rows = in_time_order(calls, "t_proxy_recv", "e2e_s", "outcome").dropna().query("outcome == 'ok'")
    quarter = len(rows) // 4
    if quarter < _LEAST_IN_QUARTER:
        return 0
    began, before_s = rows.head(quarter).quantile(0.1, numeric_only=True)
    ended, after_s = rows.tail(quarter).quantile(0.1, numeric_only=True)
    if ended > began and after_s > _LEAST_RISE * before_s:
        return float((after_s - before_s) / (ended - began))
    return 0

"""The residual check against the user's own columns, for any time that a fit leaves over."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..core.columns import MISSING, label_columns, labels_of
from ..core.stats import Array, jackknife, rank_correlation
from ..core.table import PHASES, STAMPS
from .selection import Regime
from .thresholds import MIN_REQUESTS

_LEAST_CORRELATION = 0.3
_STANDARD_ERRORS = 4
_MOST_LEVELS = 64
_MOST_ROWS = 20_000
_TIGHT_SCATTER = 0.08  # a stage that fits this well, with few outliers, leaves nothing to explain
_FEW_OUTLIERS = 0.03


class Residuals(NamedTuple):
    """What a fit leaves over, for these `rows` of the table, in order of time. Only the ranks of the `values` count."""

    rows: Array
    values: Array


def residuals_of(regimes: list[Regime]) -> list[Residuals]:
    """Return the service times over their fitted costs, for the stages that leave anything to explain."""
    fits = (regime.search.best for regime in regimes)
    return [
        Residuals(fit.interval.rows.position[fit.observed], fit.ratio[fit.observed])
        for fit in fits
        if fit.scatter >= _TIGHT_SCATTER or fit.late[fit.observed].mean() >= _FEW_OUTLIERS
    ]


def columns_followed(requests: pd.DataFrame, residuals: Iterable[Residuals]) -> pd.DataFrame:
    """Return a row for each of the user's columns that correlates with the residuals, the strongest first."""
    names = label_columns(requests)
    found = []
    for rows, values in residuals if names else ():
        every = slice(None, None, len(rows) // _MOST_ROWS + 1)
        residual = values[every]
        for name, numbers, slowest in _as_numbers(requests.iloc[rows[every]], names, residual):
            known = np.isfinite(numbers)
            rho = jackknife(rank_correlation, numbers[known], residual[known], blocks=8)[0].clipped(-1, 1)
            beyond_chance = abs(rho.value) * np.sqrt(known.sum()) > _STANDARD_ERRORS and rho.low * rho.high > 0
            strength = abs(rho.value) if slowest is None else rho.value
            if beyond_chance and strength >= _LEAST_CORRELATION:
                found.append((str(name), *rho, slowest))
    table = pd.DataFrame(found, columns=["column", "rank_correlation", "low", "high", "slowest_value"])
    table = table.sort_values("rank_correlation", key=abs, ascending=False)
    return table.drop_duplicates("column", ignore_index=True)


def without_unnamed_values(followed: pd.DataFrame, named: list[Any]) -> pd.DataFrame:
    """Return a table of `columns_followed` for export, with `slowest_value` only for the `named` columns."""
    if followed.empty:
        return followed
    return followed.assign(slowest_value=followed["slowest_value"].where(followed["column"].isin(named)))


def slower_rows(requests: pd.DataFrame, followed: Any) -> Array:
    """Return the requests that a row of `columns_followed` finds slower: one label's, or half of a number's range."""
    [name] = [name for name in requests.columns if str(name) == followed["column"]]
    labels = labels_of(requests[name])
    if pd.notna(followed["slowest_value"]):
        return np.asarray(labels == followed["slowest_value"])
    numbers = pd.to_numeric(labels, errors="coerce").astype(float) * followed["rank_correlation"]
    return np.asarray(numbers.rank(pct=True) > 0.5)


def _as_numbers(rows: pd.DataFrame, names: list[Any], residual: Array) -> Iterator[tuple[Any, Array, str | None]]:
    """Yield each column as numbers, with its slowest label. A column that restates one of our times is left out.

    A label stands for the mean rank of its residuals in the other half of the rows.
    """
    ranks = pd.Series(residual).rank()
    half = np.arange(len(rows)) % 2
    for name in names:
        text = labels_of(rows[name])
        text = text.mask(text == MISSING)
        numbers = pd.to_numeric(text, errors="coerce").astype(float)
        if text.count() < MIN_REQUESTS or text.nunique() < 2:
            continue
        if numbers.count() == text.count():
            values = numbers.to_numpy()
            if not any(abs(rank_correlation(values, rows[time].to_numpy())) > 0.999 for time in (*PHASES, *STAMPS)):
                yield name, values, None
        elif text.nunique() <= min(_MOST_LEVELS, text.count() / 5):
            labels = text.to_numpy()
            means = ranks.groupby([labels, half]).mean()
            others = means.reindex(pd.MultiIndex.from_arrays([labels, 1 - half])).to_numpy(float)
            yield name, others, str(ranks.groupby(labels).mean().idxmax())

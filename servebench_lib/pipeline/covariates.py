"""The user's own columns, as they go with slowness or with the time that no stage explains."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from ..core.columns import MISSING, groups_of, label_columns, labels_of
from ..core.stats import Array, jackknife, rank_correlation
from ..core.table import PHASES, STAMPS
from .selection import Regime
from .thresholds import MIN_REQUESTS

_LEAST_CORRELATION = 0.3
_MOST_LEVELS, _FEW_LEVELS, _SLOWER = 64, 8, 1.4


def columns_followed(requests: pd.DataFrame, regimes: list[Regime]) -> pd.DataFrame:
    """A row for each of the user's columns that goes with the time that a model leaves over, strongest first."""
    names = label_columns(requests)
    found = []
    for regime in regimes if names else ():
        fit = regime.search.best
        if fit.scatter < 0.08 and fit.late[fit.observed].mean() < 0.03:
            continue
        rows = requests.iloc[fit.interval.rows.position[fit.observed]]
        residual = fit.ratio[fit.observed]
        for name, values, worst in _as_numbers(rows, names, residual):
            known = np.isfinite(values)
            rho = jackknife(rank_correlation, values[known], residual[known], blocks=8)[0].clipped(-1, 1)
            beyond_chance = abs(rho.value) * np.sqrt(known.sum()) > 4 and rho.low * rho.high > 0
            if beyond_chance and (abs(rho.value) if worst is None else rho.value) >= _LEAST_CORRELATION:
                found.append((str(name), *rho, worst))
    table = pd.DataFrame(found, columns=["column", "rank_correlation", "low", "high", "slowest_value"])
    table = table.sort_values("rank_correlation", key=abs, ascending=False)
    return table.drop_duplicates("column", ignore_index=True)


def without_unnamed_values(followed: pd.DataFrame, named: list[Any]) -> pd.DataFrame:
    """Return a table of `columns_followed` for export, with `slowest_value` only for the `named` columns."""
    if followed.empty:
        return followed
    return followed.assign(slowest_value=followed["slowest_value"].where(followed["column"].isin(named)))


def _as_numbers(rows: pd.DataFrame, names: list[Any], residual: Array) -> Iterator[tuple[Any, Array, str | None]]:
    """Numbers as they are, unless they restate one of our times. Labels as their mean in the other half of the rows."""
    times, ranks = rows[[*PHASES, *STAMPS]], pd.Series(residual).rank().to_numpy()
    for name in names:
        text = labels_of(rows[name])
        text = text.mask(text == MISSING)
        numbers = pd.to_numeric(text, errors="coerce").astype(float)
        if text.count() < 20 or text.nunique() < 2:
            continue
        if numbers.count() == text.count():
            values = numbers.to_numpy()
            if not any(abs(rank_correlation(values, time.to_numpy())) > 0.999 for _, time in times.items()):
                yield name, values, None
        elif text.nunique() <= min(_MOST_LEVELS, text.count() / 5):
            half, labels = np.arange(len(text)) % 2, text.to_numpy()
            means = pd.Series(ranks).groupby([labels, half]).mean()
            others = means.reindex(pd.MultiIndex.from_arrays([labels, 1 - half])).to_numpy(float)
            yield name, others, str(pd.Series(ranks).groupby(labels).mean().idxmax())


def slowest_group(requests: pd.DataFrame, rows: Array, time_s: Array) -> tuple[str, str] | None:
    """The column and the label of the user's whose requests are most clearly slower than the rest of these `rows`."""
    found = []
    for name in label_columns(requests):
        column = requests[name].take(rows)
        if len(rows) < MIN_REQUESTS or not 1 < column.nunique() <= (
            _FEW_LEVELS if is_numeric_dtype(column) else _MOST_LEVELS
        ):
            continue
        labels = groups_of(requests, name).take(rows)
        for label in labels.unique():
            if min((own := (labels == label).to_numpy()).sum(), (~own).sum()) >= MIN_REQUESTS / 2:
                rho = jackknife(rank_correlation, own.astype(float), time_s, blocks=8)[0]
                clear = rho.low > 0 and rho.value * np.sqrt(len(rows)) > 3.5
                if clear and np.median(time_s[own]) > _SLOWER * np.median(time_s[~own]):
                    found.append((rho.value, str(name), str(label)))
    return max(found)[1:] if found else None

"""The regression of KV time on size, and the CV bins. They take any DataFrame and need no fitted model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from ..core.columns import Where, groups_of, narrow, own_columns, with_columns
from ..core.errors import InputError
from ..core.source import Source, Stored
from ..core.stats import jackknife, line
from ..core.table import BYTES, IDENTITY, TOKENS, Unit, listing, transfer_skip_reasons, transfer_table, unit_of, used

ALL = "(all)"
_USUAL_EDGES = (20_000, 35_000, 50_000, 75_000, 120_000)
_MIN_IN_BIN = 3
_MAX_POINTS = 3000


class _Shared(dict[Any, list[Any]]):
    """Columns that are never changed. pandas would copy each of their values whenever it makes a table from another."""

    def __deepcopy__(self, _: object) -> Self:
        return self


@dataclass
class Points(Stored):
    """The transfers behind a table, or an even sample of them, so that its figure needs nothing else."""

    key = "points"
    columns: dict[Any, list[Any]] = field(default_factory=dict)
    count: int = 0
    label: str = ""
    by: str = ""


@dataclass
class BinCounts(Stored):
    """The transfers that a table of bins leaves out, and the edges of each bin by its label."""

    outside: int = 0  # in no bin
    sparse: int = 0  # in a bin that is too small to list
    from_data: bool = False
    edges: dict[str, list[float]] = field(default_factory=dict)


def regress(
    requests: pd.DataFrame, *, uncached: bool = False, where: Where = None, by: str | None = None
) -> pd.DataFrame:
    """Return the least-squares fit of KV time on input length.

    Args:
        requests: A request table, or any DataFrame with `input_length` and `kv_s` in time order.
        uncached: Regress on the tokens that were not cached, to see whether cached prefixes are sent.
        where: Select transfers by any columns, as `narrow` does.
        by: A column. The rows of each of its values follow those of all transfers, under `group`.

    Returns:
        The rows `setup_s`, `s_per_1k` and `r2`, each with its `value` and a 95% interval from `low` to `high`.

    Example:
        >>> import pandas as pd
        >>> import servebench_lib as sb
        >>> transfers = pd.DataFrame({"input_length": [1000, 2000, 3000], "kv_s": [0.3, 0.5, 0.7]})
        >>> sb.kv.regress(transfers)["value"].round(3).to_dict()
        {'setup_s': 0.1, 's_per_1k': 0.2, 'r2': 1.0}
    """
    transfers, unit = transfers_of(requests, where, by)
    if uncached:
        transfers["input_length"] -= transfers.get("cache_hit", 0)
    return by_group(least_squares, transfers, unit, by)


def cv_bins(
    requests: pd.DataFrame, *, edges: Sequence[float] | None = None, where: Where = None, by: str | None = None
) -> pd.DataFrame:
    """Return how much KV time per 1,000 tokens varies among transfers of similar length.

    Args:
        requests: A request table, or any DataFrame with `input_length` and `kv_s`.
        edges: The bins' edges in tokens. By default 20k, 35k, 50k, 75k and 120k, or the data's
            quartiles if most transfers fall outside those.
        where: Select transfers by any columns, as `narrow` does.
        by: A column. The rows of each of its values follow those of all transfers, under `group`.

    Returns:
        A row for each bin of three transfers or more: `label`, `n`, `mean_s_per_1k`, and `cv`, the
        sample standard deviation over the mean.

    Example:
        >>> import pandas as pd
        >>> import servebench_lib as sb
        >>> transfers = pd.DataFrame({"input_length": [25_000] * 3, "kv_s": [0.5, 1.0, 1.5]})
        >>> sb.kv.cv_bins(transfers).round(3).to_dict("records")
        [{'label': '20-35k', 'n': 3, 'mean_s_per_1k': 0.04, 'cv': 0.5}]
    """
    transfers, unit = transfers_of(requests, where, by)
    return by_group(partial(bins, edges=edges), transfers, unit, by)


def transfers_of(requests: pd.DataFrame, where: Where, by: str | None) -> tuple[pd.DataFrame, Unit]:
    """Return the selected transfers, with the user's own columns and `by`, and the unit of their size."""
    if "skip_reason" not in requests:
        return _plain_transfers(requests, where), TOKENS
    if where:
        requests = narrow(requests, where=where)
    table = transfer_table(requests.reset_index(drop=True), transfer_skip_reasons(requests))
    names = own_columns(requests)
    if by in requests and by not in [*table, *names]:
        names.append(by)
    rows = table.index.to_numpy()
    return with_columns(table.set_axis(requests.index[rows]), requests, rows, names), unit_of(requests)


def _plain_transfers(table: pd.DataFrame, where: Where) -> pd.DataFrame:
    if "input_length" not in table or "kv_s" not in table:
        raise InputError(f"requests: needs the columns input_length and kv_s; found {listing(table.columns)}")
    rows = used(narrow(table.assign(skip_reason=None), where=where))
    rows = rows[rows["input_length"] > 0].dropna(subset="kv_s")
    return rows.assign(s_per_1k=rows["kv_s"] / rows["input_length"] * TOKENS.per)


def by_group(
    summarise: Callable[[pd.DataFrame, Unit], pd.DataFrame], transfers: pd.DataFrame, unit: Unit, by: str | None
) -> pd.DataFrame:
    """Return the summary of all transfers, followed by that of each group, with its `Points` attached."""
    table = whole = summarise(transfers, unit)
    points = transfers.filter([unit.column, "kv_s", *IDENTITY]).assign(group="transfer")
    if by:
        groups = groups_of(transfers, by)
        parts = [summarise(rows, unit).assign(group=name) for name, rows in transfers.groupby(groups, observed=True)]
        table = pd.concat([whole.assign(group=ALL), *parts])
        table.attrs = whole.attrs
        points["group"] = f"{by}=" + groups.astype(str)
    sample = points.iloc[:: math.ceil(len(points) / _MAX_POINTS) or 1].astype(object)
    columns = sample.where(sample.notna(), None).to_dict("list")
    return Points(_Shared(columns), len(transfers), Source.of(transfers).label, by or "").attach(table)


def ungrouped(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of a `by_group` table that are about all transfers."""
    return table[table["group"] == ALL].drop(columns="group") if "group" in table else table


def least_squares(transfers: pd.DataFrame, unit: Unit) -> pd.DataFrame:
    """Return the intercept, slope and R² of KV time on size, a row each."""
    intercept, slope, r2 = jackknife(line, transfers[unit.column].to_numpy() / unit.per, transfers["kv_s"].to_numpy())
    return pd.DataFrame([intercept, slope, r2.clipped(0, 1)], index=["setup_s", unit.per_key, "r2"])


def bins(transfers: pd.DataFrame, unit: Unit, edges: Sequence[float] | None) -> pd.DataFrame:
    """Return the mean and CV of the cost per unit of size in each bin `low <= size < high`."""
    size = transfers[unit.column]
    usual = size.between(_USUAL_EDGES[0], _USUAL_EDGES[-1], inclusive="left")
    from_data = edges is None and bool(unit is BYTES or usual.mean() < 0.5)
    if edges is None:
        edges = _quartile_edges(size) if from_data and len(size) else _USUAL_EDGES
    if len(edges) < 2 or not all(np.diff(edges) > 0):
        raise InputError(f"bin_edges={list(edges)}: needs two or more rising numbers")
    ranges = {_label(low, high, unit): [float(low), float(high)] for low, high in pairwise(edges)}
    rows = []
    for label, (low, high) in ranges.items():
        costs = transfers[unit.per_key][size.between(low, high, inclusive="left")]
        rows.append((label, len(costs), costs.mean(), costs.std() / (costs.mean() or math.nan)))
    table = pd.DataFrame(rows, columns=["label", "n", f"mean_{unit.per_key}", "cv"])
    sparse = table["n"] < _MIN_IN_BIN
    counts = BinCounts(len(size) - int(table["n"].sum()), int(table["n"][sparse].sum()), from_data, ranges)
    return counts.attach(table[~sparse].reset_index(drop=True))


def _quartile_edges(size: "pd.Series[float]") -> list[float]:
    """Return the quartiles rounded down to two digits, and a last edge that is above the largest size."""
    quartiles = np.quantile(size, [0, 0.25, 0.5, 0.75, 1])
    step = 10 ** np.maximum(np.floor(np.log10(quartiles)) - 1, 0)
    return sorted(set((quartiles // step + [0, 0, 0, 0, 1]) * step))


def _label(low: float, high: float, unit: Unit) -> str:
    if unit is BYTES:
        return f"{low / 1e6:g}-{high / 1e6:g} MB"
    return f"{low / 1e3:g}-{high / 1e3:g}k" if high >= 5e3 else f"{low:g}-{high:g}"

"""The classic tables of KV time against size, as plain functions of a DataFrame. They need no fitted model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from ..core.columns import Where, groups_of, kept_by, narrow, own_columns, with_columns
from ..core.errors import InputError
from ..core.source import Source, Stored
from ..core.stats import Array, Estimate, jackknife, line
from ..core.table import (
    BYTES,
    IDENTITY,
    TOKENS,
    Unit,
    identified,
    in_time_order,
    listing,
    transfer_skip_reasons,
    transfer_table,
    unit_of,
)

SPLIT_S = 1.5
BIN_EDGES = (20_000, 35_000, 50_000, 75_000, 120_000)
ALL = "(all)"
_MIN_IN_BIN, _MOST_POINTS = 3, 3000


def regress(
    requests: pd.DataFrame, *, uncached: bool = False, where: Where = None, by: str | None = None
) -> pd.DataFrame:
    """Least squares of KV time on input length.

    Args:
        requests: A request table, or any DataFrame with `input_length` and `kv_s` in time order.
        uncached: Regress on the tokens that were not cached, to see whether cached prefixes travel.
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
    rows, unit, label = _transfers(requests, where, by)
    sized = rows.assign(input_length=rows["input_length"] - rows["cache_hit"]) if uncached else rows
    return of_groups(partial(line_table, unit=unit), sized, unit, label, by)


def cv_bins(
    requests: pd.DataFrame, *, edges: Sequence[float] | None = None, where: Where = None, by: str | None = None
) -> pd.DataFrame:
    """How much KV time per 1,000 tokens varies among transfers of a like length.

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
    rows, unit, label = _transfers(requests, where, by)
    return of_groups(partial(bins, unit=unit, edges=edges), rows, unit, label, by)


def _transfers(table: pd.DataFrame, where: Where, by: str | None) -> tuple[pd.DataFrame, Unit, str]:
    if "skip_reason" in table:
        table = narrow(table, where=where) if where else table
        return transfers_of(table, transfer_skip_reasons(table), by), unit_of(table), Source.of(table).label
    if not {"input_length", "kv_s"} <= set(table.columns):
        raise InputError(f"requests: needs the columns input_length and kv_s; found {listing(table.columns)}")
    kept, selection = kept_by(table, where)
    rows = table[kept & (table["input_length"] > 0) & table["kv_s"].notna()]
    rows = rows.assign(s_per_1k=rows["kv_s"] / rows["input_length"] * TOKENS.per, cache_hit=rows.get("cache_hit", 0))
    return rows, TOKENS, ", ".join([Source.of(table).label, *selection.values()])


def transfers_of(requests: pd.DataFrame, reasons: "pd.Series[Any]", by: str | None) -> pd.DataFrame:
    """The `transfer_table` with the user's own columns, and with the column `by` even if it is one of ours."""
    table = transfer_table(requests.reset_index(drop=True), reasons)
    places = table.index.to_numpy()
    table = with_columns(table.set_axis(requests.index[places]), requests, places, own_columns(requests))
    return (
        table
        if by is None or by in table or by not in requests
        else table.assign(**{by: requests[by].to_numpy()[places]})
    )


@dataclass
class Points(Stored):
    """The transfers behind a table, or an even sample of them, so that its figure needs nothing else."""

    key = "points"
    columns: dict[str, list[Any]] = field(default_factory=dict)
    count: int = 0
    label: str = ""
    by: str = ""

    @property
    def unit(self) -> Unit:
        return BYTES if BYTES.column in self.columns else TOKENS


def of_groups(
    table_of: Callable[[pd.DataFrame], pd.DataFrame], transfers: pd.DataFrame, unit: Unit, label: str, by: str | None
) -> pd.DataFrame:
    """A table of all transfers and then of each group, which stores its `Points`."""
    table = whole = table_of(transfers)
    groups = groups_of(transfers, by) if by else pd.Series("", transfers.index)
    if by:
        tables = {ALL: whole} | {str(name): table_of(rows) for name, rows in transfers.groupby(groups, observed=True)}
        table = pd.concat([each.assign(group=name) for name, each in tables.items()])
        table.attrs = whole.attrs
    points = transfers.filter([unit.column, "kv_s", *IDENTITY]).assign(
        group=(f"{by}=" if by else "") + groups.astype(str)
    )
    points = points.iloc[:: -(-len(points) // _MOST_POINTS) or 1].astype(object)
    columns = {str(name): column.where(column.notna(), None).tolist() for name, column in points.items()}
    return Points(columns, len(transfers), label, by or "").attach(table)


def line_table(transfers: pd.DataFrame, unit: Unit) -> pd.DataFrame:
    return pd.DataFrame(least_squares_line(transfers, unit).values(), index=["setup_s", unit.per_key, "r2"])


@dataclass
class BinCounts(Stored):
    """The transfers that a table of bins leaves out, and whether its edges came from the data."""

    outside: int = 0  # in no bin
    sparse: int = 0  # in a bin of under three
    from_data: bool = False
    edges: dict[str, list[float]] = field(default_factory=dict)  # of each bin, by its label


def least_squares_line(transfers: pd.DataFrame, unit: Unit, *, uncached: bool = False) -> dict[str, Estimate]:
    """Least squares of KV time on size: `setup_s`, `slope` and `r2`."""
    size = transfers[unit.column] - (transfers["cache_hit"] if uncached else 0)
    setup_s, slope, r2 = jackknife(line, size.to_numpy() / unit.per, transfers["kv_s"].to_numpy())
    return {"setup_s": setup_s, "slope": slope, "r2": r2.clipped(0, 1)}


def split(transfers: pd.DataFrame, unit: Unit, split_s: float) -> pd.DataFrame:
    high, size = transfers["kv_s"] >= split_s, transfers[unit.column]
    mean = "mean_input" if unit is TOKENS else "mean_bytes"
    groups = {"low": size[~high], "high": size[high]}
    return pd.DataFrame([{"group": k, "n": len(v), mean: v.mean()} for k, v in groups.items()])


def modes(kv_s: Array) -> tuple[float, float] | None:
    """Two clear modes: the best cut of log time leaves a tenth on each side and a valley between."""
    logs = np.sort(np.log(kv_s[kv_s > 0]))
    n = len(logs)
    if n < 30:
        return None
    left = np.arange(1, n)
    cut = int(((logs - logs.mean()).cumsum()[:-1] ** 2 / (left * (n - left))).argmax()) + 1
    low, high = float(np.median(logs[:cut])), float(np.median(logs[cut:]))
    if min(cut, n - cut) < n / 10 or high - low < math.log(2):
        return None
    near_low, valley, near_high = (
        np.sum(np.abs(logs - centre) < (high - low) / 6) for centre in (low, (low + high) / 2, high)
    )
    peak = min(near_low, near_high)
    clear = valley < peak / 3 and peak - valley > 3 * math.sqrt(peak + valley)
    return (math.exp(low), math.exp(high)) if clear else None


def bins(transfers: pd.DataFrame, unit: Unit, edges: Sequence[float] | None) -> pd.DataFrame:
    """Mean and CV of the cost per unit of size, in each bin `lo <= size < hi` with 3 records.

    Without `edges`, the usual bins are used, or the data's quartiles if most fall outside them.
    """
    size, cost = transfers[unit.column].to_numpy(), transfers[unit.per_key].to_numpy()
    usual = (size >= BIN_EDGES[0]) & (size < BIN_EDGES[-1])
    from_data = edges is None and (unit is not TOKENS or usual.sum() < len(size) / 2)
    if from_data and len(size):
        cuts = np.quantile(size, [0, 0.25, 0.5, 0.75, 1])
        step = 10 ** np.maximum(np.floor(np.log10(cuts)) - 1, 0)
        edges = np.unique((cuts // step + [0, 0, 0, 0, 1]) * step).tolist()
    edges = BIN_EDGES if edges is None else edges
    if len(edges) < 2 or any(lo >= hi for lo, hi in pairwise(edges)):
        raise InputError(f"bin_edges={list(edges)}: needs two or more rising numbers")
    rows, inside = [], 0
    for lo, hi in pairwise(edges):
        costs = cost[(size >= lo) & (size < hi)]
        inside += len(costs)
        if len(costs) >= _MIN_IN_BIN:
            cv = costs.std(ddof=1) / costs.mean() if costs.any() else math.nan
            rows.append((_bin_label(lo, hi, unit), len(costs), costs.mean(), cv))
    table = pd.DataFrame(rows, columns=["label", "n", f"mean_{unit.per_key}", "cv"])
    ends = {_bin_label(lo, hi, unit): [float(lo), float(hi)] for lo, hi in pairwise(edges)}
    sparse = inside - int(table["n"].sum())
    return BinCounts(len(size) - inside, sparse, bool(from_data), ends).attach(table)


def _bin_label(lo: float, hi: float, unit: Unit) -> str:
    scale, suffix = (1e6, " MB") if unit is not TOKENS else (1e3, "k") if hi >= 5e3 else (1, "")
    return f"{lo / scale:g}-{hi / scale:g}{suffix}"


def extremes(transfers: pd.DataFrame, unit: Unit, count: int, own: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The slowest and the fastest transfers by KV time, with these columns of the user's."""
    table = transfers[[unit.column, "kv_s", "prefill_s", unit.per_key, *IDENTITY, *own]]
    slowest, fastest = table.nlargest(count, "kv_s"), table.nsmallest(count, "kv_s")
    return slowest.astype({unit.column: int}), fastest.astype({unit.column: int})


def ttft_points(requests: pd.DataFrame) -> pd.DataFrame:
    rows = in_time_order(identified(requests), "offloaded", "outcome", "input_length", "cache_hit", "ttft_s", *IDENTITY)
    rows["uncached_tokens"] = rows["input_length"] - rows["cache_hit"]
    rows = rows[(rows["input_length"] > 0) & rows["ttft_s"].notna() & (rows["outcome"] == "ok")]
    return rows[["offloaded", "uncached_tokens", "ttft_s", *IDENTITY]]


def payoff(points: pd.DataFrame) -> dict[str, Any] | None:
    """Lines of TTFT on uncached tokens, offloaded and in place, and the size at which they cross.

    `gap_s` is offloaded minus in place at the median offloaded size.
    """
    sides = [points[points["offloaded"] == flag] for flag in (True, False)]
    if any(len(side) < 8 or side["uncached_tokens"].nunique() < 3 for side in sides):
        return None
    sizes = [side["uncached_tokens"].to_numpy() for side in sides]
    typical = float(np.median(sizes[0]))
    low, high = max(np.quantile(s, 0.01) for s in sizes), min(np.quantile(s, 0.99) for s in sizes)

    def line_and_height(x: Array, y: Array) -> tuple[float, float, float]:
        intercept, slope, _ = line(x, y)
        return intercept, slope, intercept + slope * typical

    away, here = (
        jackknife(line_and_height, x, side["ttft_s"].to_numpy()) for x, side in zip(sizes, sides, strict=True)
    )
    intercept, slope, gap = (a.minus(h) for a, h in zip(away, here, strict=True))
    crossing = -intercept.value / slope.value if slope.value else math.nan
    return {
        "offloaded_line": (away[0].value, away[1].value),
        "in_place_line": (here[0].value, here[1].value),
        "typical_tokens": typical,
        "gap_s": gap,
        "gap_is_extrapolated": not low <= typical <= high,
        "break_even_tokens": crossing if crossing > 0 else math.nan,
        "break_even_is_extrapolated": not low <= crossing <= high,
        "offload_wins_above": slope.value < 0,
        "slopes_differ": slope.low > 0 or slope.high < 0,
    }


def of_all(table: pd.DataFrame) -> pd.DataFrame:
    """A table without the rows of any groups."""
    return table[table["group"] == ALL].drop(columns="group") if "group" in table else table

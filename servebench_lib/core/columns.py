"""The user's own columns, and requests selected or grouped by any column."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .errors import InputError
from .source import Source, Stored
from .stats import Array
from .table import DERIVED, FIELDS, KV_PARTS, OUTSIDE, listing, skip, start_times
from .words import number

Where = Mapping[str, Any] | str | None
_OURS = {
    *FIELDS,
    *DERIVED,
    *KV_PARTS,
    *("offloaded", "skip_reason", "synthetic", "error", "outlier", "retracted", "servebench_run", "unlisted"),
    *("decode_alloc_wait_s", "client_slot_wait_s", "server_queue_s", "server_ttft_s", "gaps_s", "first_chunk_tokens"),
    *("hash_ids", "span_id", "conversation_id", "trajectory_id", "warm_up_length"),
}
_RANGE = re.compile(r"(-?[\d.]*?(?:e\d+)?)\.\.(-?[\d.]*(?:e\d+)?)")
_LONGEST_LABEL = 40
_MOST_GROUPS = 8
MISSING = "(missing)"


def own_columns(requests: pd.DataFrame) -> list[Any]:
    return [name for name in requests.columns if name not in _OURS and not str(name).endswith("_original")]


def label_columns(requests: pd.DataFrame) -> list[Any]:
    """Return the user's columns that hold numbers or short labels, which are worth testing against latency."""

    def short(column: "pd.Series[Any]") -> bool:
        values = column.dropna().head(1000)
        return all(pd.api.types.is_scalar(value) and len(str(value)) <= _LONGEST_LABEL for value in values)

    return [name for name in own_columns(requests) if short(requests[name])]


def named_columns(requests: pd.DataFrame, by: str | None = None) -> list[Any]:
    """Return the user's columns that `where` or `by` names. No other's values may reach an output."""
    return [name for name in own_columns(requests) if name in (*Source.of(requests).named, by)]


def with_columns(table: pd.DataFrame, requests: pd.DataFrame, rows: Array, names: list[Any]) -> pd.DataFrame:
    """Return `table`, which describes these `rows` of `requests`, with their columns `names` added."""
    own = requests[names].take(rows).set_axis(table.index)
    own.attrs = table.attrs
    return pd.concat([table, own.rename(columns=lambda n: f"{n}_original" if n in table else n)], axis="columns")


def narrow(
    requests: pd.DataFrame,
    *,
    where: Where = None,
    route_classes: Collection[str] = (),
    workers: Collection[str] = (),
    window_s: tuple[float, float] | None = None,
    input_length: tuple[float, float] | None = None,
) -> pd.DataFrame:
    """Select requests, by skipping the others instead of removing them.

    What is then said of the selection is a view of the whole run's fit.

    Args:
        requests: A request table.
        where: For any columns, the value to keep, a list of values, or a range such as "1000..5000".
        route_classes: Keep these classes, in any case.
        workers: Keep the requests that one of these workers served.
        window_s: Keep those that start in this range of seconds from the first request, ends included.
        input_length: Keep those in this range of tokens, ends included.

    Returns:
        A copy in which the other rows have a `skip_reason`.

    Example:
        >>> import servebench_lib as sb
        >>> requests = sb.load_requests(sb.sample())
        >>> set(sb.used(sb.narrow(requests, where={"decode_worker": "d0"}))["decode_worker"])
        {'d0'}
    """
    keep, conditions = kept_by(requests, where)
    route_classes, workers = ([names] if isinstance(names, str) else names for names in (route_classes, workers))
    if route_classes:
        keep &= requests["route_class"].isin([name.upper() for name in route_classes]).to_numpy()
    if workers:
        named = requests[["prefill_worker", "decode_worker"]].isin(list(workers))
        keep &= named.any(axis="columns").to_numpy()
    if window_s:
        start = pd.Series(start_times(requests))
        keep &= (start - start.min()).between(*window_s).to_numpy()
    if input_length:
        keep &= requests["input_length"].between(*input_length).to_numpy()
    narrowed = requests.copy()
    skip(narrowed, ~keep, OUTSIDE)
    source = Source.of(requests)
    source.named = [*source.named, *conditions]
    if not keep.all():
        ranges = ((window_s, "s"), (input_length, "tokens"))
        chosen = [
            *conditions.values(),
            *route_classes,
            *workers,
            *(f"{ends[0]:,.10g} to {ends[1]:,.10g} {unit}" for ends, unit in ranges if ends),
        ]
        source.narrowed = True
        source.selection = ", ".join(filter(None, [source.selection, *chosen]))
    return Stored.attach(source, narrowed)  # its count of rows stays that of the file


def widened(requests: pd.DataFrame) -> pd.DataFrame:
    """Return the whole run that a selection is of."""
    outside = requests["skip_reason"] == OUTSIDE
    if not outside.any():
        return requests
    whole = requests.assign(skip_reason=requests["skip_reason"].mask(outside))
    return Stored.attach(replace(Source.of(requests), narrowed=False, selection=""), whole)


def kept_by(table: pd.DataFrame, where: Where) -> tuple[Array, dict[str, str]]:
    """Return the rows that meet all conditions, and each column's condition as text."""
    if isinstance(where, str) and "=" in where:
        pairs = (each.partition("=") for each in re.split(r",\s*(?=[^,=]+=)", where))
        where = {name.strip(): value.removeprefix("=").strip().strip("'\"") for name, _, value in pairs}
    if where and not isinstance(where, Mapping):
        raise InputError(f'where={where!r}: expected columns and their values, such as {{"tenant": "a"}}')
    keep = np.ones(len(table), bool)
    words = {}
    for name, wanted in dict(where or {}).items():
        values = list(wanted) if pd.api.types.is_list_like(wanted) else [wanted]
        keep &= np.any([_matches(table, name, value) for value in values], axis=0)
        words[name] = f"{name}={' or '.join(map(str, values))}"
    return keep, words


def _column(requests: pd.DataFrame, name: str) -> "pd.Series[Any]":
    if not isinstance(name, str) or name not in requests:
        theirs = own_columns(requests)
        ours = [each for each in (*FIELDS, *DERIVED) if each in requests and requests[each].notna().any()]
        raise Source.of(requests).error(f"no column {name!r}; there are {listing([*theirs, *ours])}")
    return requests[name]


def labels_of(column: "pd.Series[Any]") -> "pd.Series[str]":
    """Return the values as people type them: 1 and not 1.0, and with no surrounding spaces."""
    text = column.astype(object).map(str, na_action="ignore").astype(object).fillna(MISSING)
    return text.astype(str).str.strip().replace("", MISSING).str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)


def _matches(requests: pd.DataFrame, name: str, value: Any) -> Array:
    """Text and numbers match as they read, since a command line has only text."""
    labels = labels_of(_column(requests, name))
    wanted = labels_of(pd.Series([value], dtype=object))[0]
    found = labels == wanted
    if found.any():
        return found.to_numpy()
    ends = _RANGE.fullmatch(wanted)
    if ends:
        low, high = pd.to_numeric(pd.Series(ends.groups()), errors="coerce").fillna({0: -np.inf, 1: np.inf})
        return pd.to_numeric(labels, errors="coerce").between(low, high).to_numpy()
    if "," in wanted:
        return np.asarray(np.any([_matches(requests, name, each.strip()) for each in wanted.split(",")], axis=0))
    found = labels.str.lower() == wanted.lower()
    if not found.any():
        raise Source.of(requests).error(f"no request has {name}={wanted}; it has {listing(labels.unique(), 10)}")
    return found.to_numpy()


def groups_of(requests: pd.DataFrame, by: str) -> "pd.Series[Any]":
    """Return each row's group, in an order fit for a figure: the quartiles of many numbers, or the commonest labels."""
    labels = labels_of(_column(requests, by))
    values = pd.to_numeric(labels, errors="coerce")
    counts = labels.value_counts()
    if len(counts) > _MOST_GROUPS and values.count() == (labels != MISSING).sum():
        bins = pd.qcut(values, 4, duplicates="drop")
        ends = values.groupby(bins, observed=False).agg(["min", "max"]).to_numpy()
        names = [f"{number(low)} to {number(high)}" for low, high in ends]
        labels = pd.Series(np.array([*names, MISSING])[bins.cat.codes], labels.index)
        order = [*dict.fromkeys(names), MISSING]
    else:
        common = counts.index[:_MOST_GROUPS]
        order = [*sorted(common, key=lambda label: (len(label) * label.isdecimal(), label)), "(the others)"]
        labels = labels.where(labels.isin(common), order[-1])
    return labels.astype(pd.CategoricalDtype(order))

"""From a reader's raw columns to the request table, with every repair on record."""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from . import table as t
from .chunks import add_first_chunks
from .derived import add_derived, add_session_ids
from .duplicates import drop_duplicates
from .durations import add_missing_stamps
from .errors import Option
from .outcomes import add_outcomes
from .outliers import mark_outliers
from .restarts import join_pieces
from .source import Source
from .table import UNLABELLED
from .values import TEXT, first_bad, first_record, to_numbers, to_seconds, to_text
from .words import seconds
from .workers import strip_credentials

_IF_LOGGED = (*t.EXTRA_STAMPS, "tool_s")
_OPTIONAL = ("cache_hit", "output_length", "kv_bytes", *_IF_LOGGED)
_TRUE = ["true", "1", "yes"]


def tidy(
    raw: pd.DataFrame,
    source: Source,
    *,
    offload_class: str = t.OFFLOAD_CLASS,
    skip_first_s: float = 0.0,
    time_unit: str | None = None,
    trusted: bool = False,
) -> pd.DataFrame:
    """Type, check and complete raw columns that already have our field names.

    `trusted` timestamps were taken by this library, so round ones are not a sign of lost digits.
    """
    rows = raw.copy(deep=False)
    rows.attrs = {}
    no_text = pd.Series([None], dtype=TEXT).take(np.zeros(len(raw), int)).set_axis(raw.index)
    for name in (*t.TEXTS, "skip_reason"):
        rows[name] = to_text(raw[name]) if name in raw else no_text
    add_session_ids(rows)
    strip_credentials(rows)
    if "synthetic" in raw:
        labels, marks = raw["synthetic"].factorize()
        rows["synthetic"] = np.r_[_is_true(pd.Series(marks)), False][labels]
        source.synthetic |= bool(rows["synthetic"].any())
    _read_numbers(rows, source, time_unit)
    _read_lists(rows)
    if not trusted:
        _check_resolution(rows, source)
    add_missing_stamps(rows, source)
    rows = drop_duplicates(rows, source)
    if not trusted:
        join_pieces(rows, source)
    _check_lengths(rows, source)
    _add_phases(rows, source)
    empty = rows[[*t.STAMPS, *t.PHASES, "input_length"]].isna().all(axis="columns")
    t.skip(rows, empty & (rows["unlisted"].isna() if "unlisted" in rows else True), "with no time or length")
    said_failed = add_outcomes(rows, source, raw.columns)
    if "skip_reason" not in raw:  # faulty timestamps are no reason to overlook a failure
        rows["skip_reason"] = rows["skip_reason"].mask(said_failed) if said_failed.any() else rows["skip_reason"]
    add_first_chunks(rows, source)
    source.derived = [name for name in source.derived if name in rows and rows[name].notna().any()]
    _add_offloaded(rows, source, offload_class)
    add_derived(rows)
    if skip_first_s:
        start = pd.Series(t.start_times(rows))
        if not skip_first_s > 0 or (len(rows) and start.isna().all()):
            raise source.error(f"skip_first_s={skip_first_s}: needs timestamps and a positive number")
        t.skip(rows, start < start.min() + skip_first_s, f"in the first {skip_first_s:g} s")
        if len(rows) and start.max() < start.min() + skip_first_s:
            span = seconds(start.max() - start.min())
            raise source.error(f"skip_first_s={skip_first_s} removes every request: all start within {span}")
    if not trusted:
        mark_outliers(rows, source)
    ours = [*t.TEXTS, "offloaded", "outcome", "skip_reason", *t.COUNTS, *t.STAMPS, *t.PHASES, *t.DERIVED]
    rows = rows[ours + [name for name in rows.columns if name not in ours]]
    return source.attach(rows.reset_index(drop=True))


def _read_numbers(rows: pd.DataFrame, source: Source, time_unit: str | None) -> None:
    units: set[str] = set()
    for name in (*t.COUNTS, *t.STAMPS, *_IF_LOGGED):
        if name not in rows:
            if name not in _IF_LOGGED:
                rows[name] = np.nan
            continue
        values, bad = to_numbers(rows[name], whole=name in t.COUNTS)
        if bad.any():
            kind = "a count" if name in t.COUNTS else "a number of seconds or an ISO 8601 time"
            fault = f"is not {kind} ({bad.sum():,} such values)"
            if name not in _OPTIONAL:
                if bad.sum() > np.isfinite(values).sum():
                    place = first_bad(rows[name], bad, name)
                    raise source.error(f"{place} {fault}; write numbers plainly, as in 1234.5")
                t.skip(rows, bad, f"unreadable {name}")
            source.warnings.append(f"{first_record(rows[name], bad)}: {name} {fault}")
            rows[f"{name}_original"] = rows[name].astype(TEXT)
        if name.startswith("t_"):
            values, found = to_seconds(values, time_unit, source)
            units |= found
        rows[name] = values
    if units:
        source.remark(f"epoch timestamps in {', '.join(sorted(units))} were converted to s")
    _blank_unset_stamps(rows, source)


def _read_lists(rows: pd.DataFrame) -> None:
    """Parse the lists that a CSV file holds as text. Any other value stays, for whatever needs it to refuse."""

    def parsed(cell: Any) -> Any:
        with suppress(ValueError, RecursionError):
            if isinstance(cell, str) and cell.startswith("["):
                return json.loads(cell.replace("'", '"'))
        return cell

    for name in ("hash_ids", "gaps_s"):
        if name in rows and rows[name].dtype == TEXT:
            rows[name] = rows[name].astype(object).map(parsed)


def _blank_unset_stamps(rows: pd.DataFrame, source: Source) -> None:
    """Proxies write 0 or -1 for a timestamp that they never took. Only the start of a run can really be at 0."""
    names = [name for name in (*t.STAMPS, *t.EXTRA_STAMPS) if name in rows]
    if not any((rows[name] <= 0).any() for name in names):
        return
    stamps = rows[names].to_numpy(float)
    marks = (stamps == 0) | (stamps == -1)
    real = np.where(marks, np.nan, stamps)
    goes_back = np.fmax.accumulate(real, axis=1) > stamps
    impossible = (real > 1e5).any(axis=1, keepdims=True) | ((stamps == -1) & ~(real < 0).any())
    for name, unset in zip(names, (marks & (goes_back | impossible)).T, strict=True):
        if unset.any():
            rows[name] = rows[name].mask(unset)
            source.warnings.append(f"{unset.sum():,} values of {name} are 0 or -1, read as missing")


def _check_resolution(rows: pd.DataFrame, source: Source) -> None:
    """Check for rounded timestamps, since a spreadsheet that shows 1.78E+09 saves just that."""
    stamps = rows[list(t.STAMPS)].head(2000).dropna(axis="columns", how="all")
    if len(stamps) < 2 or stamps.shape[1] < 2 or (stamps % 1 > 0).any(axis=None):
        return
    span = stamps.max(axis="columns") - stamps.min(axis="columns")
    if (span == 0).mean() > 0.5:
        raise source.error(
            "most records have the same value in every timestamp, so digits were lost, as when a "
            "spreadsheet saves 1.78E+09; export the timestamps with all their decimals"
        )
    source.warnings.append(
        "all timestamps are whole numbers and were read as seconds, so short phases are unreliable; "
        f"if they are another unit, give {Option.TIME_UNIT}"
    )


def _check_lengths(rows: pd.DataFrame, source: Source) -> None:
    empty = (rows["input_length"] == 0).sum()
    if empty:
        source.warnings.append(f"{empty:,} records have input_length 0 and give no per-token cost")
    excess = (rows["cache_hit"] > rows["input_length"]).sum()
    if excess:
        source.remark(f"cache_hit was capped at input_length in {excess:,} records")
    if rows["cache_hit"].isna().all() and "cache_hit" not in source.absent:
        source.absent.append("cache_hit")
    rows["cache_hit"] = np.fmin(rows["cache_hit"].fillna(0), rows["input_length"])
    if t.all_cached(rows):
        source.warnings.append(
            "cache_hit equals input_length in every record, so the field looks wrong; the fits take nothing as cached"
        )


def _add_phases(rows: pd.DataFrame, source: Source) -> None:
    latest = np.full(len(rows), -np.inf)
    disordered = np.zeros(len(rows), bool)
    for name in t.STAMPS:
        early = rows[name].to_numpy() < latest
        if early.any():
            where = first_bad(rows[name], early, name)
            source.warnings.append(f"{where} is before an earlier timestamp ({early.sum():,} such)")
        disordered |= early
        latest = np.fmax(latest, rows[name].to_numpy())
    t.skip(rows, disordered, "stamps out of order")
    for name, (after, before) in t.EXTRA_STAMPS.items():
        if name in rows:
            outside = (rows[name] < rows[after]) | (rows[name] > rows[before])
            if outside.any():
                rows[f"{name}_original"] = rows[name]
                rows[name] = rows[name].mask(outside)
                source.warnings.append(f"{name} is not between {after} and {before} in {outside.sum():,} records")
    for name, (start, end) in (t.PHASES | t.KV_PARTS).items():
        if start not in rows or end not in rows:
            continue
        phase = np.where(disordered, np.nan, rows[end].to_numpy() - rows[start].to_numpy())
        if name in rows:
            given, _ = to_numbers(rows[name])
            if np.isnan(phase).all():  # a source with durations and no timestamps
                phase = np.where(given < 0, np.nan, given)
            if not np.allclose(given, phase, rtol=0, atol=1e-4, equal_nan=True):
                rows[f"{name}_original"] = rows[name]
        rows[name] = phase


def _add_offloaded(rows: pd.DataFrame, source: Source, offload_class: str) -> None:
    codes, names = rows["route_class"].factorize()
    classes = [*(str(name).upper() for name in names), "OFFLOADED", UNLABELLED]
    wanted = offload_class.strip().upper()
    if wanted not in (*classes[:-2], t.OFFLOAD_CLASS):
        raise source.error(
            f"no record has route_class {wanted!r}; found the classes "
            f"{t.listing(sorted(set(classes[:-2])))} and the fields "
            f"{t.listing(rows.dropna(axis='columns', how='all').columns)}"
        )
    by_class = np.array([name == wanted for name in classes])[codes]
    offloaded = np.where(codes < 0, rows["t_prefill_done"].notna(), by_class)
    if "offloaded" in rows and wanted == t.OFFLOAD_CLASS:
        offloaded |= _is_true(rows["offloaded"]).to_numpy()
    codes = np.where(codes < 0, len(classes) - 1 - offloaded, codes)
    rows["route_class"] = pd.array(classes, dtype=TEXT).take(codes)
    rows["offloaded"] = offloaded


def _is_true(column: "pd.Series[Any]") -> "pd.Series[bool]":
    return column if column.dtype == bool else to_text(column).str.lower().isin(_TRUE)

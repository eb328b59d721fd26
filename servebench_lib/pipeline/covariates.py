"""The user's own columns, and those of them that the time which no stage explains follows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ..core.stats import Array, jackknife, rank_correlation
from ..core.table import FIELDS, KV_PARTS, PHASES, STAMPS
from .selection import Regime

_OURS = {
    *FIELDS,
    *KV_PARTS,
    "offloaded",
    "skip_reason",
    "synthetic",
    "error",
    "decode_alloc_wait_s",
    "gaps_s",
    "client_slot_wait_s",
    "server_queue_s",
    "server_ttft_s",
    "first_chunk_tokens",
    "retracted",
    "outlier",
    "servebench_run",
    "hash_ids",
}
_LEAST_CORRELATION = 0.3
_MOST_LEVELS = 64


def own_columns(requests: pd.DataFrame) -> list[Any]:
    return [name for name in requests.columns if name not in _OURS and not str(name).endswith("_original")]


def columns_followed(requests: pd.DataFrame, regimes: list[Regime]) -> pd.DataFrame:
    """A row for each of the user's columns that goes with the time that a model leaves over, strongest first."""
    names = own_columns(requests)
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


def _as_numbers(rows: pd.DataFrame, names: list[Any], residual: Array) -> Iterator[tuple[Any, Array, str | None]]:
    """Numbers as they are, unless they restate one of our times. Labels as their mean in the other half of the rows."""
    times, ranks = rows[[*PHASES, *STAMPS]], pd.Series(residual).rank().to_numpy()
    for name in names:
        text = rows[name].astype(object).where(rows[name].notna()).map(str, na_action="ignore")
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

"""Leads on what no stage explains: the user's own columns that it follows, and the fields that would settle it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ..core.stats import Array, jackknife, rank_correlation
from ..core.table import FIELDS, KV_PARTS, PHASES, STAMPS
from .parts import Parts

_OURS = {*FIELDS, *KV_PARTS, "offloaded", "skip_reason", "synthetic", "error", "decode_alloc_wait_s"}
_LEAST_CORRELATION = 0.3
_MOST_LEVELS = 64
_PREFILL_FIELDS = ("t_proxy_recv", "t_prefill_start", "t_prefill_done", "prefill_worker")
_KV_FIELDS = ("decode_worker", "t_copy_start", "t_copy_end", "t_done", "output_length")


def columns_followed(requests: pd.DataFrame, parts: Parts) -> pd.DataFrame:
    """A row for each of the user's columns that goes with the time that a model leaves over, strongest first."""
    names = [name for name in requests.columns if name not in _OURS and not str(name).endswith("_original")]
    found = []
    for fit in parts.fits if names else ():
        reading = fit.search.best
        if reading.scatter < 0.08 and reading.late[reading.seen].mean() < 0.03:
            continue
        rows = requests.iloc[reading.span.rows.position[reading.seen]]
        left_over = reading.ratio[reading.seen]
        for name, values, worst in _as_numbers(rows, names, left_over):
            known = np.isfinite(values)
            rho = jackknife(rank_correlation, values[known], left_over[known], blocks=8)[0].clipped(-1, 1)
            beyond_chance = abs(rho.value) * np.sqrt(known.sum()) > 4 and rho.low * rho.high > 0
            if beyond_chance and (abs(rho.value) if worst is None else rho.value) >= _LEAST_CORRELATION:
                found.append((str(name), *rho, worst))
    table = pd.DataFrame(found, columns=["column", "rank_correlation", "low", "high", "slowest_value"])
    table = table.sort_values("rank_correlation", key=abs, ascending=False)
    return table.drop_duplicates("column", ignore_index=True)


def _as_numbers(rows: pd.DataFrame, names: list[Any], left_over: Array) -> Iterator[tuple[Any, Array, str | None]]:
    """Numbers as they are, unless they restate one of our times. Labels as their mean in the other half of the rows."""
    times, ranks = rows[[*PHASES, *STAMPS]], pd.Series(left_over).rank().to_numpy()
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


def fields_to_log(requests: pd.DataFrame, parts: Parts) -> list[str]:
    """Up to three fields that the file lacks, for the leg in which most is unexplained."""
    in_kv = parts.scope == "kv" or parts.kv_unexplained_s > parts.seconds["unexplained"].sum() / 2
    size = [] if parts.run.size[parts.covered].any() else ["input_length"]
    wanted = [*size, *(_KV_FIELDS if in_kv else _PREFILL_FIELDS)]
    return [name for name in wanted if name not in requests or requests[name].isna().all()][:3]

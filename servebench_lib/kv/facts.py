"""The numbers about a run's transfers that stand in no table."""

import math
from dataclasses import dataclass

import pandas as pd

from ..core.stats import Estimate, alike, share_interval
from ..core.table import KV_PARTS, Unit, all_cached, used
from . import tables


@dataclass(frozen=True)
class Facts:
    split_s: float
    median_kv_s: float
    one_size: bool
    setup_share: float  # of the median
    modes_s: tuple[float, float] | None
    uncached_r2: float  # NaN if nothing is cached
    cache_looks_wrong: bool
    kv_parts: dict[str, Estimate]  # shares of KV time, where the engine times the copy
    memory_wait_share: Estimate  # of TTFT, where the engine logs it
    unfinished: int
    unfinished_share: float
    unfinished_median_size: float
    finished_median_size: float
    median_gb_per_s: float
    kv_value_bytes: float
    kv_bytes_per_token: float | None  # as the user gave it
    link_gbps: float | None
    link_share: float  # of the link's rate
    faster_than_link: int


def facts_of(
    requests: pd.DataFrame,
    transfers: pd.DataFrame,
    unit: Unit,
    setup_s: float,
    gb_per_s: Estimate,
    *,
    split_s: float,
    kv_value_bytes: float,
    kv_bytes_per_token: float | None,
    link_gbps: float | None,
) -> Facts:
    rows = used(requests[["skip_reason", "offloaded", "outcome", unit.column]])
    size, failed = rows.loc[rows["offloaded"], unit.column], rows.loc[rows["offloaded"], "outcome"] != "ok"
    copy_s = transfers["kv_copy_s"].fillna(transfers["kv_s"]) if "kv_copy_s" in transfers else transfers["kv_s"]
    rates, limit = (transfers["kv_bytes"] / 1e9 / copy_s.where(copy_s > 0)).dropna(), (link_gbps or math.nan) / 8
    cached = (transfers["cache_hit"] > 0).any()
    return Facts(
        split_s=split_s,
        median_kv_s=float(transfers["kv_s"].quantile(0.5)),
        one_size=alike(transfers[unit.column].to_numpy()),
        setup_share=setup_s / (transfers["kv_s"].quantile(0.5) or math.nan),
        modes_s=tables.modes(transfers["kv_s"].to_numpy()),
        uncached_r2=tables.fit(transfers, unit, uncached=True)["r2"].value if cached else math.nan,
        cache_looks_wrong=all_cached(transfers),
        kv_parts={part: share for part in KV_PARTS if not math.isnan((share := _share(transfers, part, "kv_s")).value)},
        memory_wait_share=_share(transfers, "decode_alloc_wait_s", "ttft_s"),
        unfinished=int(failed.sum()),
        unfinished_share=failed.mean(),
        unfinished_median_size=size[failed].quantile(0.5),
        finished_median_size=size[~failed].quantile(0.5),
        median_gb_per_s=float(rates.quantile(0.5)),
        kv_value_bytes=kv_value_bytes,
        kv_bytes_per_token=kv_bytes_per_token,
        link_gbps=link_gbps,
        link_share=(rates.quantile(0.5) if math.isnan(gb_per_s.value) else gb_per_s.value) / limit,
        faster_than_link=int((rates > limit).sum()),
    )


def _share(transfers: pd.DataFrame, part: str, whole: str) -> Estimate:
    return share_interval(*transfers[[part, whole]].dropna().to_numpy().T) if part in transfers else Estimate()

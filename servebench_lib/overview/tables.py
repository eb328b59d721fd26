"""A run's route classes, phases and totals."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..core.percentiles import estimates, latencies, percentile_table, percentiles_of
from ..core.source import Source
from ..core.stats import Estimate, share_interval
from ..core.table import PHASES, STAMPS, UNLABELLED, in_time_order, queue_share, start_times, used

TTFT_PARTS = ["queue_s", "prefill_s", "kv_s"]


@dataclass(frozen=True)
class Totals:
    requests: int
    span_s: float
    offloaded: int
    failed: int
    failed_share: float
    percentiles: pd.DataFrame
    phase_shares: dict[str, Estimate]  # of the offloaded requests' TTFT, largest first
    queue_share: Estimate  # of end-to-end time, if there is no TTFT
    own_summary: dict[str, float]  # a benchmark's
    absent_phases: list[str]


def class_names(route_class: "pd.Series[str]") -> "pd.Series[str]":
    """For a figure. A file with no classes has only the names that reading gave it."""
    alone = (route_class == UNLABELLED).all()
    return route_class.replace({UNLABELLED: "all requests" if alone else "no route class"})


def classes(requests: pd.DataFrame) -> pd.DataFrame:
    """A row a route class: how many requests, how many failed, and their median lengths."""
    rows = used(requests)
    table = (
        rows.assign(failed=rows["outcome"] != "ok")
        .groupby("route_class")
        .agg(
            requests=("failed", "size"),
            failed_or_unfinished=("failed", "sum"),
            median_input=("input_length", "median"),
            median_cached=("cache_hit", "median"),
            median_output=("output_length", "median"),
        )
    )
    return table.sort_values("requests", ascending=False).reset_index()


def phases(requests: pd.DataFrame) -> pd.DataFrame:
    """A row for each route class and phase, of the successful requests. A p99 from under 300 is left out."""
    rows = []
    for name, group in used(requests[["route_class", "skip_reason", "outcome", *STAMPS, *PHASES]]).groupby(
        "route_class"
    ):
        for phase in (column.removesuffix("_s") for column in PHASES):
            if len(values := (sample := latencies(group, phase))[0]):
                table = percentile_table([(phase, sample)], (0.5, 0.9, 0.99))
                p50, p90, p99 = estimates(table, phase).values()
                tail = np.nan if table["too_few"].iloc[-1] else p99.value
                rows.append((name, phase, len(values), values.mean(), *p50, p90.value, tail))
    names = ["route_class", "phase", "n", "mean_s", "p50_s", "p50_low_s", "p50_high_s", "p90_s", "p99_s"]
    return pd.DataFrame(rows, columns=names)


def totals(requests: pd.DataFrame) -> Totals:
    rows, start = in_time_order(requests, "outcome", "offloaded", *PHASES), pd.Series(start_times(used(requests)))
    split, failed = rows.loc[rows["outcome"] == "ok", [*TTFT_PARTS, "ttft_s"]].dropna(), rows["outcome"] != "ok"
    largest_first = list(split[TTFT_PARTS].sum().sort_values(ascending=False).index) if split["ttft_s"].any() else []
    return Totals(
        requests=len(rows),
        span_s=start.max() - start.min(),
        offloaded=int(rows["offloaded"].sum()),
        failed=int(failed.sum()),
        failed_share=failed.mean(),
        percentiles=percentiles_of(requests, ("ttft", "e2e"), (0.5, 0.9)),
        phase_shares={p[:-2]: share_interval(split[p].to_numpy(), split["ttft_s"].to_numpy()) for p in largest_first},
        queue_share=queue_share(requests),
        own_summary=Source.of(requests).summary,
        absent_phases=[phase for phase in PHASES if requests[phase].isna().all()],
    )

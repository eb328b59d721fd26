"""A run's counts and latencies, by route class and by phase."""

import pandas as pd

from ..core.display import Column, display_table, value_table
from ..core.percentiles import percentiles_of
from ..core.records import reading_caveats, records_table, stated_summary
from ..core.results import Findings
from ..core.source import Source, count_records
from ..core.stats import share_interval
from ..core.table import PHASES, failed_share, in_time_order, is_outlier, queue_share, succeeded, used
from ..core.words import METRIC_NAMES, counted, heading, percent, seconds, with_interval

_PHASES = [name.removesuffix("_s") for name in (*PHASES, "colocated_prefill_s")]
_PHASE_COLUMNS = ["route_class", "phase", "n", "mean_s", "p50_s", "p50_low_s", "p50_high_s", "p90_s", "p99_s"]


def classes(requests: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each route class: its requests, its failures and its median lengths."""
    rows = used(requests)
    by_class = rows.assign(failed=rows["outcome"] != "ok").groupby("route_class")
    table = by_class.agg(
        requests=("failed", "size"),
        failed_or_unfinished=("failed", "sum"),
        median_input=("input_length", "median"),
        median_cached=("cache_hit", "median"),
        median_output=("output_length", "median"),
    )
    return table.sort_values("requests", ascending=False).reset_index()


def phases(requests: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each route class and phase of the successful requests. A p99 takes 300 of them."""
    rows = []
    for name, group in succeeded(requests).groupby("route_class"):
        table = percentiles_of(group, _PHASES, (0.5, 0.9, 0.99))
        for phase, stats in table.groupby("metric", sort=False):
            p50, p90, p99 = stats.itertuples()
            median = p50.successes_s, p50.low_s, p50.high_s
            tail_s = float("nan") if p99.too_few else p99.successes_s
            rows.append((name, phase, p50.n, group[f"{phase}_s"].mean(), *median, p90.successes_s, tail_s))
    return pd.DataFrame(rows, columns=_PHASE_COLUMNS)


def findings(requests: pd.DataFrame) -> Findings:
    """Return the run's size and its latencies by route class, and the phases that its timestamps cannot show."""
    source = Source.of(requests)
    rows = used(requests)
    split = in_time_order(succeeded(requests[~is_outlier(requests)]), "queue_s", "prefill_s", "kv_s", "ttft_s").dropna()
    ttft_s = split.pop("ttft_s").to_numpy()
    phase_shares = {str(name)[:-2]: share_interval(part.to_numpy(), ttft_s) for name, part in split.items()}
    numbers = {
        "records": count_records(requests),
        "requests": len(rows),
        "offloaded": int(rows["offloaded"].sum()),
        "failed": int((rows["outcome"] != "ok").sum()),
        "failed_share": failed_share(requests),
        "percentiles": percentiles_of(requests, ("ttft", "e2e"), (0.5, 0.9)),
        "phase_shares": phase_shares,
        "queue_share": queue_share(requests),
    }
    shares = {f"{heading(name)}, of offloaded TTFT": share for name, share in phase_shares.items()}
    shares["queue, of E2E latency"] = queue_share(requests)
    latency = display_table(
        phases(requests),
        Column("route class", "route_class"),
        Column("phase", "phase", METRIC_NAMES),
        Column("requests", "n"),
        Column("p50 (95% CI)", "p50_s", seconds, ("p50_low_s", "p50_high_s")),
        Column("p90", "p90_s", seconds),
        Column("p99", "p99_s", seconds),
    )
    absent = {heading(name[:-2]): " and ".join(ends) for name, ends in PHASES.items() if requests[name].isna().all()}
    failures = f", and {numbers['failed']:,} failed" if failed_share(requests) >= 0 else ""
    return Findings.of(
        f"The run has {counted(len(rows), 'request')}; {numbers['offloaded']:,} were offloaded{failures}.",
        context=source.label,
        tables={
            "Latency of successful requests": latency,
            "Shares (95% CI)": value_table({name: with_interval(share, percent) for name, share in shares.items()}),
            **stated_summary(requests),
        },
        details={
            "Route classes": classes(requests),
            "Not in this file": pd.DataFrame(absent.items(), columns=["phase", "needs"]),
            "Records": records_table(requests),
        },
        caveats=reading_caveats(requests),
        numbers=numbers,
    )

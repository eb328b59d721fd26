"""A run's totals in words."""

import math

import pandas as pd

from ..core.findings import Findings
from ..core.percentiles import estimates, metric_name
from ..core.source import accounting
from ..core.words import number, percent, seconds, with_interval
from .tables import Totals, totals

_NEEDS = {
    "ttft_s": "TTFT needs t_proxy_recv and t_first_token",
    "e2e_s": "end-to-end time needs t_proxy_recv and t_done",
    "prefill_s": "measuring the phases of TTFT needs t_prefill_sent and t_prefill_done",
    "kv_s": "the KV diagnosis needs t_prefill_done and t_first_token",
}


def findings(requests: pd.DataFrame) -> Findings:
    """The accounting, then what the run looks like, then what its stamps cannot support."""
    run = totals(requests)
    own = ", ".join(f"{key} {number(value)}" for key, value in run.own_summary.items() if "mean" not in key)
    shares = ", ".join(f"{metric_name(p)} is {with_interval(share, percent)}" for p, share in run.phase_shares.items())
    lacks = "; ".join(needs for phase, needs in _NEEDS.items() if phase in run.absent_phases)
    return accounting(requests) | Findings.of(
        run,
        summary=f"The benchmark's own summary, with times in seconds and no intervals: {own}." if own else "",
        traffic=_traffic(run),
        queue=f"Queueing is {with_interval(run.queue_share, percent)} of end-to-end time."
        if run.queue_share.value > 0
        else "",
        ttft=_times(run, "ttft", "TTFT"),
        e2e=_times(run, "e2e", "end-to-end time"),
        phases=f"Of the offloaded requests' TTFT, {shares}." if shares else "",
        needs=f"Not available from this file: {lacks}." if lacks else "",
    )


def _traffic(run: Totals) -> str:
    if not run.requests:
        return ""
    span = "" if math.isnan(run.span_s) else f" over {seconds(run.span_s)}"
    offloaded = f", {run.offloaded:,} of them offloaded" if run.offloaded else ""
    return (
        f"There are {run.requests:,} requests{span}{offloaded}; {run.failed:,} "
        f"({percent(run.failed_share)}) failed or never finished."
    )


def _times(run: Totals, metric: str, name: str) -> str:
    if not (found := estimates(run.percentiles, metric)):
        return ""
    median, p90 = (with_interval(found[stat], seconds) for stat in ("p50", "p90"))
    count = run.percentiles.loc[run.percentiles["metric"] == metric, "n"].iloc[0]
    return f"Median {name} is {median} and p90 is {p90}, over {count:,} successful requests."

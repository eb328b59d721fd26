"""One run as a headline, tables and coded caveats."""

import math
from types import SimpleNamespace

import pandas as pd

from ..core.display import Column, display_table, value_table
from ..core.records import reading_caveats, records_table
from ..core.results import Findings
from ..core.source import Source, count_records
from ..core.stats import Estimate
from ..core.words import METRIC_NAMES, counted, heading, number, percent, seconds, with_interval
from .analysis import attainment, metric_name, percentiles, performance
from .table import LoadRun

_CAVEATS = {
    "never_settled": "The run never settled: by its end most calls failed or hung, so no rate describes it.",
    "not_steady": "The run is too short for a steady state, or has no timestamps, so throughput is a lower bound.",
    "few_samples": "A percentile with under three samples beyond it is unreliable.",
    "closed_loop": "A closed loop sends nothing while it waits, so its percentiles understate stalls.",
}


def findings(calls: pd.DataFrame, *, slo_s: float | None = None, metric: str = "e2e") -> Findings:
    """Return a run's throughput, failures and percentiles, and with `slo_s` its goodput and SLO attainment."""
    target = f"{metric_name(metric)} within {seconds(slo_s or math.nan)}"
    run = LoadRun.of(calls)
    source = Source.of(calls)
    table = percentiles(calls)
    measured = tuple(table["metric"])
    found = SimpleNamespace(
        **performance(calls, slo_s, metric),
        records=count_records(calls),
        clients=run.clients,
        offered_per_s=run.rate,
        percentiles=table,
        own_summary={key: time for key, time in source.summary.items() if "_p" in key and not key.startswith(measured)},
        slo_s=slo_s,
        attainment=attainment(calls, slo_s, metric) if slo_s else Estimate(),
    )
    rates = {
        "throughput (req/s)": with_interval(found.throughput),
        "over the whole run (req/s)": number(found.whole_run_throughput),
        "goodput (req/s)": with_interval(found.goodput),
        target: with_interval(found.attainment, percent),
        **{f"failed: {outcome}": f"{count:,}" for outcome, count in found.failures.items()},
        "top error": next(iter(found.error_types), ""),
    }
    stated = {heading(key): seconds(time) for key, time in found.own_summary.items()}
    answered = table.query("n > 0")
    applies = {
        "never_settled": found.collapsed,
        "not_steady": found.throughput.value > 0 and not (found.steady or found.collapsed),
        "few_samples": answered["too_few"].any(),
        "closed_loop": run.clients and len(answered),
    }
    return Findings.of(
        _headline(found, target),
        context=f"{source.label}: {counted(found.calls, 'call')}{_loop(run)}",
        tables={
            "Throughput and failures": value_table(rates),
            "Latency": _latency_table(answered, any_failed=found.failed > 0),
            "The benchmark's own summary": value_table(stated),
        },
        details={"Records": records_table(calls)},
        caveats=[*((code, text) for code, text in _CAVEATS.items() if applies[code]), *reading_caveats(calls)],
        numbers=vars(found),
    )


def _loop(run: LoadRun) -> str:
    if run.clients:
        return f", closed loop of {counted(run.clients, 'client')}"
    if run.rate:
        return f", open loop at {number(run.rate)} req/s"
    return ", open loop at given times" if run.max_in_flight else ""


def _headline(found: SimpleNamespace, target: str) -> str:
    if found.failed_share == 1:
        return "Every call failed."
    rate = found.throughput.value
    if found.collapsed:
        text = (
            f"Throughput did not hold: it is {number(found.whole_run_throughput)} req/s over the whole run "
            f"and {number(rate)} req/s after the ramp-up"
        )
    elif math.isnan(rate):
        text = "This run does not show its throughput"
    else:
        text = f"Throughput is {'' if found.steady else 'at least '}{number(rate)} req/s"
    if found.failed:
        text += f"; {found.failed:,} of {found.calls:,} calls failed"
    if not math.isnan(found.attainment.value):
        text += f". {percent(found.attainment.value)} of calls succeed with {target}"
    return f"{text}."


def _latency_table(table: pd.DataFrame, *, any_failed: bool) -> pd.DataFrame:
    """Return the percentiles for reading. ITL is the gap between a stream's items, which no failure has."""
    counts_failures = (table["metric"] != "gap") & any_failed
    return display_table(
        table.assign(with_failures_s=table["with_failures_s"].where(counts_failures)),
        Column("metric", "metric", METRIC_NAMES | {"gap": "ITL"}),
        Column("percentile", "stat"),
        Column("successes", "successes_s", seconds, ("low_s", "high_s")),
        Column("counting failures", "with_failures_s", seconds),
        Column("samples", "n"),
        Column("note", "too_few", {True: "too few samples", False: ""}),
    )

"""Latency, throughput and a sweep in words."""

import math
from dataclasses import asdict
from textwrap import shorten
from typing import Any

import pandas as pd

from ..core.findings import Findings
from ..core.source import accounting
from ..core.stats import Estimate
from ..core.table import used
from ..core.words import number, percent, seconds, with_interval
from .analysis import METRICS, performance
from .measurement import LoadRun
from .sweeps import Slo, highest_rate


def findings(calls: pd.DataFrame, *, slo_s: float | None = None, metric: str = "e2e") -> Findings:
    """The accounting, throughput, failures, percentiles and, given an SLO, goodput."""
    run = performance(calls, slo_s, metric)
    failures = ", ".join(f"{n:,} {name}" for name, n in run["failures"].items()) or "none"
    own = ", ".join(f"{key.replace('_', ' ')} {seconds(value)}" for key, value in run["own_summary"].items())
    rate = with_interval(run["throughput"])
    errors = used(calls).query("outcome != 'ok'").reindex(columns=["error"])["error"].replace("", None).value_counts()
    reason = shorten(str(errors.index[0]), 200) if len(errors) else ""
    if run["calls"] and sum(run["failures"].values()) == run["calls"]:
        silent = dict.fromkeys(("load", "throughput", *METRICS, "gap", "summary", "goodput", "closed"), "")
        failed = f"All {run['calls']:,} calls failed: {reason or failures}"
        return Findings.of(run, **silent, failures=f"{failed.rstrip('.')}.") | accounting(calls)
    failures += f". The commonest error is {reason.rstrip('.')}" if reason else ""
    return accounting(calls) | Findings.of(
        run,
        load=_load(LoadRun.of(calls)),
        throughput=""
        if math.isnan(run["throughput"].value)
        else f"Total throughput is {rate} successful calls a second.",
        failures=f"Failures among the {run['calls']:,} calls: {failures}." if run["calls"] else "",
        **{name: _percentiles(run, name) for name in (*METRICS, "gap")},
        summary=f"From the benchmark's own summary, with no intervals: {own}." if own else "",
        goodput=_goodput(run, metric),
        closed="A closed loop sends nothing while it waits, so these percentiles understate stalls."
        if run["clients"]
        else "",
    )


def _load(run: LoadRun) -> str:
    if run.clients:
        return f"The load was a closed loop of {run.clients} clients."
    offered = f"{number(run.rate)} calls a second" if run.rate else "the given times"
    return f"The load was an open loop at {offered}." if run.max_in_flight else ""


def _percentiles(run: dict[str, Any], metric: str) -> str:
    def worded(row: dict[Any, Any]) -> str:
        text = f"{row['stat']} {with_interval(Estimate(row['successes_s'], row['low_s'], row['high_s']), seconds)}"
        if row["too_few"]:
            text += f", from only {row['n']:,} samples"
        if run["failures"] and metric != "gap":
            text += f", or {seconds(row['with_failures_s'])} with failures counted"
        return text

    rows = [row for row in run["percentiles"].to_dict("records") if row["metric"] == metric and row["stat"] != "p90"]
    return f"The {METRICS.get(metric, 'gap between items')} has {'; '.join(map(worded, rows))}." if rows else ""


def _goodput(run: dict[str, Any], metric: str) -> str:
    if not run["slo_s"] or math.isnan(run["attainment"].value):
        return ""
    return (
        f"{with_interval(run['attainment'], percent)} of calls succeed with a {METRICS[metric]} within "
        f"{seconds(run['slo_s'])}, a goodput of {with_interval(run['goodput'])} a second."
    )


def slo_words(slo: Slo) -> str:
    return f"p{slo.quantile * 100:g} {METRICS[slo.metric]} within {seconds(slo.slo_s)}"


def sweep_findings(table: pd.DataFrame) -> Findings:
    """The highest rate that an `slo_table` shows to meet the SLO, and what it leaves open."""
    slo, best = Slo.of(table), highest_rate(table)
    missed = table.loc[table["verdict"] == "misses", "rate"].min()
    unsure = table.loc[table["verdict"] == "unsure", "rate"].tolist()
    bound = table.loc[table["client_bound"].astype(bool), "rate"].tolist()
    text = f"No rate tried is shown to keep {slo_words(slo)}."
    if not math.isnan(best):
        text = f"The highest rate shown to keep {slo_words(slo)} is {number(best)} calls a second."
    if len(table) and not (table["throughput"] > 0).any():
        text = "No call succeeded at any rate."
    text += (
        " No rate tried clearly misses it." if pd.isna(missed) else f" The lowest that misses it is {number(missed)}."
    )
    if unsure:
        text += f" The data cannot tell at {', '.join(map(number, unsure))}; run for longer."
    if bound:
        text += f" At {', '.join(map(number, bound))} the client itself was lagging, so the server may do better."
    rates = {"highest_rate": best, "lowest_miss": missed, "unsure_rates": unsure, "client_bound_rates": bound}
    return Findings.of(asdict(slo) | rates, sweep=text)

"""Latency, throughput and a sweep in words."""

import math
from dataclasses import asdict
from typing import Any

import pandas as pd

from ..core.findings import Findings
from ..core.source import accounting
from ..core.stats import Estimate
from ..core.words import counted, number, percent, seconds, with_interval
from .analysis import METRICS, performance
from .measurement import LoadRun
from .sweeps import Slo, highest_load, saturating_load

_NOT_STEADY = " The run is too short to show a steady state, or has no timestamps."


def findings(calls: pd.DataFrame, *, slo_s: float | None = None, metric: str = "e2e") -> Findings:
    """The accounting, throughput, failures, percentiles and, given an SLO, goodput."""
    run = performance(calls, slo_s, metric)
    failures = ", ".join(f"{n:,} {name}" for name, n in run["failures"].items()) or "none"
    own = ", ".join(f"{key.replace('_', ' ')} {seconds(value)}" for key, value in run["own_summary"].items())
    rate = with_interval(run["throughput"])
    rate += "" if run["steady"] else " or more"
    reason = next(iter(run["error_types"]), "")
    if run["calls"] and sum(run["failures"].values()) == run["calls"]:
        silent = dict.fromkeys(("load", "throughput", *METRICS, "gap", "summary", "goodput", "closed"), "")
        failed = f"All {run['calls']:,} calls failed: {reason or failures}"
        return Findings.of(run, **silent, failures=f"{failed.rstrip('.')}.") | accounting(calls)
    failures += f". The commonest error is {reason}" if reason else ""
    at_rate = f" at {number(run['offered_per_s'])} req/s" if run["offered_per_s"] else ""
    return accounting(calls) | Findings.of(
        run,
        load=_load(LoadRun.of(calls)),
        throughput=""
        if math.isnan(run["throughput"].value)
        else f"Total throughput is {rate} successful calls a second.{'' if run['steady'] else _NOT_STEADY}",
        failures=f"Failures among the {run['calls']:,} calls{at_rate}: {failures}." if run["calls"] else "",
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
    return f"p{slo.quantile * 100:g} {METRICS[slo.metric]} within {seconds(slo.slo_s or math.nan)}"


def load_words(slo: Slo, load: float) -> str:
    return counted(int(load), "client") if slo.load == "clients" else f"{number(load)} req/s"


def sweep_findings(table: pd.DataFrame) -> Findings:
    """The highest load that an `slo_table` shows to meet the SLO, where its throughput levels off, and its failures."""
    slo = Slo.of(table)
    loads = table[slo.load]
    missed = loads[table["verdict"] == "misses"].min()
    unsure = loads[table["verdict"] == "unsure"].tolist()
    bound = loads[table["client_bound"].astype(bool)].tolist()
    sentences = [f"{sweep_headline(table)}."]
    if slo.slo_s and pd.isna(missed):
        sentences.append("No load tried clearly misses it.")
    elif slo.slo_s:
        sentences.append(f"The lowest that misses it is {load_words(slo, missed)}.")
    if unsure:
        sentences.append(f"The data cannot tell at {_listed(slo, unsure)}; run for longer.")
    if bound:
        sentences.append(f"At {_listed(slo, bound)} the client itself was lagging, so the server may do better.")
    numbers = {
        f"highest_{slo.load}": highest_load(table),
        "lowest_miss": missed,
        "unsure_rates" if slo.load == "rate" else "unsure_clients": unsure,
        "client_bound_rates" if slo.load == "rate" else "client_bound_clients": bound,
        "peak_throughput": table["throughput"].max(),
        "saturating_load": saturating_load(table),
    }
    return Findings.of(
        asdict(slo) | numbers,
        sweep=" ".join(sentences),
        saturation=f"{_saturation(table)}." if slo.slo_s and (table["throughput"] > 0).any() else "",
        sweep_failures=_sweep_failures(table),
    )


def sweep_headline(table: pd.DataFrame) -> str:
    slo = Slo.of(table)
    best = highest_load(table)
    if table.empty:
        return "No load was measured to its end"
    if (table["failed_share"] == 1).all():
        return "No call succeeded at any load"
    if not slo.slo_s:
        return _saturation(table)
    if math.isnan(best):
        return f"No load tried is shown to keep {slo_words(slo)}"
    return f"The highest load shown to keep {slo_words(slo)} is {load_words(slo, best)}"


def _saturation(table: pd.DataFrame) -> str:
    slo = Slo.of(table)
    load = saturating_load(table)
    if math.isnan(load):
        return "These runs give no throughput"
    peak = f"{number(table['throughput'].max())} req/s"
    if load == table[slo.load].max():
        return f"Throughput is {peak} at {load_words(slo, load)}, the highest load tried, and may rise further"
    return f"Throughput peaks at {peak}, and is first within 10% of that at {load_words(slo, load)}"


def _sweep_failures(table: pd.DataFrame) -> str:
    slo = Slo.of(table)
    described = []
    for row in table[table["failed"] > 0].to_dict("records"):
        commonest = f", most often {row['error_type']}" if row["error_type"] else ""
        share = percent(row["failed_share"])
        described.append(f"{row['failed']:,} of {row['n']:,} at {load_words(slo, row[slo.load])} ({share}{commonest})")
    if described:
        return f"Calls failed in the sweep: {'; '.join(described)}."
    return "No call failed in the sweep." if table["n"].sum() else ""


def _listed(slo: Slo, loads: list[float]) -> str:
    return ", ".join(load_words(slo, load) for load in loads)

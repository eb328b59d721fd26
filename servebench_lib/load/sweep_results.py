"""A sweep as a headline, a table and coded caveats."""

import math
from dataclasses import asdict

import pandas as pd

from ..core.display import Column, display_table
from ..core.results import Findings
from ..core.words import counted, number, percent, seconds
from .analysis import metric_name
from .slo import Slo, Verdict, highest_load, with_every_column

_NEAR_PEAK = 0.9
_CAVEATS = {
    "never_settled": "The run never settled at {}: by its end most calls failed or hung.",
    "not_steady": "Throughput is a lower bound at {}: the run is too short, or has no timestamps.",
    "unsure": "The data cannot tell whether the SLO is met at {}; run for longer.",
    "client_bound": "The client itself lagged at {}, so the server may do better.",
    "no_miss": "No load up to {} clearly misses the SLO, so the limit may be higher.",
}


def sweep_findings(table: pd.DataFrame) -> Findings:
    """Return the highest load that a sweep shows to meet the SLO, where throughput levels off, and a row a load."""
    slo = Slo.of(table)
    table = with_every_column(table)
    loads = table[slo.load]
    collapsed = table["collapsed"].eq(True)
    lowest_miss = loads[table["verdict"] == Verdict.MISSES].min()
    flagged = {
        "never_settled": loads[collapsed],
        "not_steady": loads[table["steady"].eq(False) & (table["throughput"] > 0) & ~collapsed],
        "unsure": loads[table["verdict"] == Verdict.UNSURE],
        "client_bound": loads[table["client_bound"].eq(True)],
    }
    caveats = [(code, _CAVEATS[code].format(_named(slo, *at))) for code, at in flagged.items() if at.any()]
    if pd.isna(lowest_miss) and highest_load(table) > 0:
        caveats.append(("no_miss", _CAVEATS["no_miss"].format(_named(slo, loads.max()))))
    plural = "rates" if slo.load == "rate" else "clients"
    shown = display_table(
        table,
        Column("offered", "rate"),
        Column("clients", "clients"),
        Column("calls", "n"),
        Column("steady", "throughput"),
        Column("whole run", "whole_run_throughput"),
        Column("goodput", "goodput"),
        Column("p50", "p50_s", seconds),
        Column(slo.stat, "tail_s", seconds, ("tail_low_s", "tail_high_s")),
        Column("SLO", "verdict"),
        Column("failed", "failed_share", percent),
        Column("top error", "error_type"),
    )
    return Findings.of(
        ". ".join(sweep_headline(table)) + ".",
        context=f"{slo.label or 'A sweep'}: {counted(table['n'].sum(), 'call')} at {counted(len(table), 'load')}",
        tables={f"Rates (req/s) and {metric_name(slo.metric)} at each load": shown},
        caveats=caveats,
        numbers={
            **asdict(slo),
            f"highest_{slo.load}": highest_load(table),
            "lowest_miss": lowest_miss,
            "peak_throughput": table["throughput"].max(),
            "saturating_load": _saturating_load(table, slo),
            **{f"{code}_{plural}": at.tolist() for code, at in flagged.items()},
        },
    )


def sweep_headline(table: pd.DataFrame) -> list[str]:
    """Return the headline's sentences, the main one first."""
    slo = Slo.of(table)
    if table.empty:
        return ["No load was measured to its end"]
    if (table["failed_share"] == 1).all():
        return ["No call succeeded at any load"]
    saturation = _saturation(table, slo)
    if not slo.slo_s:
        return [saturation]
    target = f"{slo.stat} {metric_name(slo.metric)} within {seconds(slo.slo_s)}"
    best = highest_load(table)
    if math.isnan(best):
        return [f"No load tried is shown to keep {target}", saturation]
    return [f"The highest load shown to keep {target} is {_named(slo, best)}", saturation]


def _saturating_load(table: pd.DataFrame, slo: Slo) -> float:
    """Return the lowest load whose throughput is within 10% of the highest, or NaN if no call succeeded."""
    rates = table["throughput"]
    return float(table.loc[(rates > 0) & (rates >= _NEAR_PEAK * rates.max()), slo.load].min())


def _saturation(table: pd.DataFrame, slo: Slo) -> str:
    load = _saturating_load(table, slo)
    peak = table["throughput"].max()
    if math.isnan(load):
        return "These runs give no steady throughput"
    if load == table[slo.load].max():
        return f"Throughput is {number(peak)} req/s at {_named(slo, load)}, the highest load tried"
    return f"Throughput peaks at {number(peak)} req/s, and is first within 10% of that at {_named(slo, load)}"


def _named(slo: Slo, *loads: float) -> str:
    """Return loads with their unit, such as "50 req/s, 80 req/s" or "1 client"."""
    return ", ".join(f"{number(load)} req/s" if slo.load == "rate" else counted(int(load), "client") for load in loads)

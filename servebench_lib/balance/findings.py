"""The headlines, tables and caveats of measured and simulated balance."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from ..core.display import Column, value_table
from ..core.records import reading_caveats, records_table
from ..core.results import Findings
from ..core.source import count_records
from ..core.stats import share_interval
from ..core.words import counted, number, percent, seconds, with_interval
from .metrics import ATTENTION, BATCH, mean_and_max
from .step_time import StepTime

CAVEATS = {
    "silence_is_idle": "A silent rank counts as idle, so work that is too short to be logged is missed.",
    "workers_as_ranks": "Workers are taken as ranks. They wait for each other only if they step together.",
    "assumed_costs": "Step times are assumed and prefill is not simulated, so this ranks routers but does not "
    "predict latency.",
    "short_trace": "With under 50 requests per rank, filling and draining dominate each simulated run.",
    "oracle": "The oracle knows output lengths and cannot be deployed. It is greedy, so a real router can beat it.",
    "summed_counts": "The expert counts are summed over the run, so single steps are less balanced.",
    "not_measured": "Measuring balance needs an SGLang log, or requests with decode_worker, t_first_token and t_done.",
    "not_simulated": "Simulating routers needs 10 requests with input and output lengths for each seed.",
    "longest_reply": "No router is recommended: none would end the batch before its longest reply.",
    "has_sessions": "No router is recommended: a session's hits depend on its router, and this simulation has no "
    "prefix cache. The what-if of explain has one.",
    "prefill_ranks": "No router is recommended: these are prefill ranks, and the simulation is of decode.",
    "ttft_dominates": "No router is recommended: TTFT is over a quarter of E2E latency, and the simulation leaves out "
    "prefill and KV transfer.",
}
# What a sweep keeps of each simulation.
_COLUMNS = [
    Column("token balance", "token_balance", percent),
    Column("request balance", "batch_balance", percent),
    Column("output tok/s", "tokens_per_s"),
    Column("mean TPOT", "tpot_mean_s", seconds),
    Column("mean queueing", "wait_mean_s", seconds),
    Column("p99 queueing", "wait_p99_s", seconds),
    Column("mean latency", "latency_mean_s", seconds),
]
MEASURES = {column.name: column for column in _COLUMNS}
# The headline gives the ceiling if request balance is near it, and token balance is near request balance.
_NEAR_CEILING = 0.85
_NEAR_REQUEST_BALANCE = 0.8
_BUSY_STEPS = ["p10", "p50", "p90"]
_ALL_STEPS = ["mean", "min", "max"]


def caveats(**applies: object) -> list[tuple[str, str]]:
    """Return the caveats whose condition is true."""
    return [(code, CAVEATS[code]) for code, condition in applies.items() if condition]


def combined(*parts: Findings, headline: str = "") -> Findings:
    """Return the parts as one answer. Without a `headline`, that of the last part which has one stands."""
    whole = Findings.of(
        headline,
        context="; ".join(part.context for part in parts if part.context),
        caveats=[caveat for part in parts for caveat in part.coded()],
    )
    for part in parts:
        whole["headline"] = headline or part.headline or whole.headline
        whole.tables |= part.tables
        whole.details |= part.details
        vars(whole.numbers).update(vars(part.numbers))
    return whole


def record_notes(table: pd.DataFrame, reasons: Any = None, key: str = "records") -> Findings:
    """Return what became of a file's records, given each row's reason to be skipped."""
    records = count_records(table, reasons)
    details = {key.capitalize(): records_table(table, records)}
    return Findings.of("", details=details, caveats=reading_caveats(table), numbers={key: records})


def balance_findings(batch: pd.DataFrame, tokens: pd.DataFrame, label: str, summary: dict[str, float]) -> Findings:
    """Return the balance by tokens and by requests, and the best that any router could reach."""
    ranks = tokens.shape[1]
    by_tokens = share_interval(*mean_and_max(tokens))
    by_requests = share_interval(*mean_and_max(batch))
    shares = tokens.sum().rename(str) / (tokens.sum().sum() or np.nan)
    running = batch.sum(axis="columns")
    mean_running = running[running > 0].mean()
    # Whole requests cannot be spread more evenly than this.
    ceiling = running.sum() / ranks / (np.ceil(running / ranks).sum() or np.nan)
    numbers = {
        "steps": len(batch),
        "summary": summary,
        "rank_count": ranks,
        "token_balance": by_tokens,
        "batch_balance": by_requests,
        "waiting_share": 1 - by_tokens.value,
        "token_shares": shares.to_dict(),
        "mean_running": mean_running,
        "batch_ceiling": ceiling,
    }
    context = f"{label}: {counted(ranks, 'rank')}"
    if np.isnan(by_tokens.value):
        return Findings.of("No rank ever holds any tokens.", context=context, numbers=numbers)

    headline = f"The work-weighted balance is {percent(by_tokens.value)} by tokens"
    if ranks == 1:
        headline = "With one rank there is nothing to balance."
    elif by_requests.value > _NEAR_CEILING * ceiling and by_tokens.value > _NEAR_REQUEST_BALANCE * by_requests.value:
        headline += f" and {percent(by_requests.value)} by requests, where no router could exceed {percent(ceiling)}."
    else:
        headline += f", so ranks wait {percent(1 - by_tokens.value)} of the time if each step waits for the fullest."
    table = pd.DataFrame(
        {"by": name, "work-weighted": with_interval(weighted, percent)}
        | {ending: percent(summary[f"{key}_{ending}"]) for ending in _BUSY_STEPS + _ALL_STEPS}
        for name, key, weighted in (("tokens", ATTENTION, by_tokens), ("requests", BATCH, by_requests))
    )
    facts = {
        "rank time spent waiting for the fullest": percent(1 - by_tokens.value),
        "mean running requests": number(mean_running),
        "best possible request balance": percent(ceiling),
        "most loaded rank": f"{shares.idxmax()}, with {percent(shares.max())} of tokens",
        "least loaded rank": f"{shares.idxmin()}, with {percent(shares.min())} of tokens",
    }
    return Findings.of(
        headline,
        context=context,
        tables={"Balance": table.drop(columns=_ALL_STEPS), "Load": value_table(facts)},
        details={"Balance over all steps, idle ones included": table[["by", *_ALL_STEPS]]},
        numbers=numbers,
    )


def simulation_findings(
    balance: Findings, steps: int, summary: dict[str, Any], step_time: StepTime, work: pd.DataFrame
) -> Findings:
    """Return the findings on a simulation's `balance`, with its throughput, latency and assumptions."""
    facts = {column.heading: column.cell(summary) for name, column in MEASURES.items() if name in summary} | {
        "completed requests": f"{summary['completed']:,} of {len(work):,}",
        "evictions": f"{summary['evictions']:,}",
        "mean batch size": number(summary["avg_batch_size"]),
        "duration": seconds(summary["duration_s"]),
        "steps": f"{steps:,}",
        "step time": str(step_time),
    }
    run = Findings.of(
        "",
        tables={"Simulated run": value_table(facts)},
        caveats=caveats(assumed_costs=not step_time.per_prefill_token_s),
        numbers={"steps": steps, "summary": summary, "step_time": asdict(step_time)},
    )
    return combined(balance, run, record_notes(work))

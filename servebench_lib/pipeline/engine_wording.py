"""Time per token, the cost of a step and the limit that a run reached, in words."""

from typing import Any

import pandas as pd

from ..core.findings import Findings
from ..core.percentiles import all_gaps
from ..core.stats import Estimate
from ..core.words import capitalised, in_words, percent, seconds, with_interval
from .budget import Budget
from .causes import TPOT_PARTS
from .colocated import EngineFit
from .settings import LIMITS, SCHEDULERS
from .steps import StepFit
from .thresholds import WORTH_NAMING

_TOPICS = ("limit", "tpot", "step", "gaps", "logged")
_FREEZE = 3  # times the typical gap between tokens
_COSTS = {  # each with how many of its unit a reader can picture
    "per_sequence_s": (10, "for 10 sequences"),
    "per_context_token_s": (10_000, "for 10,000 tokens of context"),
    "per_prefill_token_s": (1000, "for 1,000 prompt tokens"),
    "per_prompt_s": (1, "for each prompt"),
}


def engine_findings(budget: Budget) -> Findings:
    if not (steps := budget.pipeline.steps):
        return Findings.of({}, **dict.fromkeys(_TOPICS, "") | {"tpot": _tpot(budget)})
    fit = budget.pipeline.engine
    most = {"most_running": fit.occupancy.running.max(), "most_kv_tokens": fit.occupancy.tokens.max()} if fit else {}
    run, logged = budget.pipeline.run, budget.logged.drop(columns="time_s", errors="ignore")
    peaks = {str(name): most for name, most in logged.max().items()} if len(logged) else {}
    gaps: dict[str, Any] = {
        "typical_gap_s": pd.Series(run.typical_gap_s).median(),
        "longest_gap_s": pd.Series(run.longest_gap_s).median(),
        "p99_gap_s": pd.Series(all_gaps(budget.pipeline.requests)).quantile(0.99),
    }
    return Findings.of(
        most | gaps | {"step_scatter": steps.scatter, "logged_peaks": peaks},
        logged=_logged(**peaks) if peaks else "",
        limit=_limit(fit, **most) if fit else "",
        tpot=_tpot(budget),
        step=_step(steps),
        gaps=_gaps(**gaps),
    )


def limit_reached(fit: EngineFit) -> str:
    """As a clause. The run reached a limit."""
    if fit.limit == "max_num_seqs":
        return f"requests wait for one of {fit.engine.max_num_seqs:,} sequence slots"
    tokens = fit.engine.kv_cache_tokens
    size = f"{tokens:,}" if fit.known["kv_cache_tokens"] == "given" else f"about {float(f'{tokens:.3g}'):,.0f}"
    return f"the KV cache is full, at {size} tokens"


def limit_and_flag(fit: EngineFit) -> str:
    assert fit.limit
    schedulers = [fit.scheduler] if fit.scheduler else list(SCHEDULERS)
    flags = " or ".join(f"{fit.ran_with.flag(LIMITS[fit.limit], each)} in {SCHEDULERS[each]}" for each in schedulers)
    engines = fit.ran_with.engines
    shared = f" ({fit.per_engine(LIMITS[fit.limit]):,} on each of {engines} engines)" if engines > 1 else ""
    return f"{capitalised(limit_reached(fit))}{shared}, set by {flags}."


def tpot_headline(budget: Budget) -> str:
    largest = str(budget.tpot_parts["share"].idxmax())
    share, median = percent(budget.tpot_parts["share"][largest]), seconds(budget.tpot["p50_s"])
    return f"Median time per token is {median}, and {share} of the mean is {TPOT_PARTS[largest]}"


def _limit(fit: EngineFit, most_running: float, most_kv_tokens: float) -> str:
    if not fit.limit:
        return (
            f"Requests did not wait for a sequence cap or for KV memory. At its busiest an engine ran "
            f"{most_running:,.0f} sequences, and held up to {most_kv_tokens:,.0f} tokens."
        )
    if fit.known[LIMITS[fit.limit]] == "given":
        return limit_and_flag(fit)
    text = f"{limit_and_flag(fit)} That is inferred from the level at which admissions stop."
    several = "" if fit.steps.batches.rows.roles else " Several engines behind one address would show as their sum."
    return text + several


def _logged(running: float, waiting: float, kv_usage: float) -> str:
    usage = f", and the KV cache up to {percent(kv_usage)} full" if kv_usage >= 0 else ""
    return f"The server's log shows up to {running:,.0f} requests running and {waiting:,.0f} waiting{usage}."


def _tpot(budget: Budget) -> str:
    if budget.tokens.empty:
        return ""
    text = f"Median time per token is {seconds(budget.tpot['p50_s'])} and p90 {seconds(budget.tpot['p90_s'])}."
    if (parts := budget.tpot_parts).empty:
        return text
    ranked = parts[parts["share"] >= WORTH_NAMING].sort_values("share", ascending=False)
    listed = [
        f"{TPOT_PARTS[str(part)]} {with_interval(Estimate(*row[['share', 'low', 'high']]), percent)}"
        for part, row in ranked.iterrows()
    ]
    return f"{text} The mean goes to {in_words(listed)}."


def _step(steps: StepFit) -> str:
    """Only the costs that matter in this run."""
    cost, means = steps.cost, steps.terms[steps.batches.timed].mean(axis=0)
    shares = dict(zip(cost._fields, means * cost / (means @ cost), strict=True))
    added = in_words(
        [
            f"{seconds(getattr(cost, name) * count)} {unit}"
            for name, (count, unit) in _COSTS.items()
            if shares[name] >= WORTH_NAMING
        ]
    )
    text = f"A step takes {seconds(cost.step_s)}" + (f", plus {added}" if added else "")
    if steps.free_tokens and shares["per_prefill_token_s"] >= WORTH_NAMING:
        text += (
            f". Up to about {steps.free_tokens:,.0f} tokens a step cost no compute time, as memory bandwidth bounds it"
        )
    return f"{text}. Requests' times per token scatter by {percent(steps.scatter)} about that fit."


def _gaps(typical_gap_s: float, longest_gap_s: float, p99_gap_s: float) -> str:
    if not longest_gap_s > _FREEZE * typical_gap_s:
        return ""
    return (
        f"Streams pause: the median request's longest gap between tokens is {seconds(longest_gap_s)}, "
        f"against its usual {seconds(typical_gap_s)}. Of all gaps, p99 is {seconds(p99_gap_s)}."
    )

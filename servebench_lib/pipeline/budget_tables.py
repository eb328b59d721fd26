"""A budget's tables, formatted for reading."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from ..core.display import Column, display_table, value_table
from ..core.percentiles import all_gaps
from ..core.stats import quantile_interval
from ..core.words import number, percent, seconds, with_interval
from ..readers.limits import KV_CACHE
from .budget import Budget
from .causes import TIME_NAMES
from .settings import SCHEDULERS, SETTINGS
from .thresholds import WORTH_NAMING

_SMALLEST_SHOWN = 0.005
_SHARE = Column("share (95% CI)", "share", percent, ("low", "high"))
_ANOMALY_NAMES = {
    "worker": "workers differ",
    "time": "change over time",
    "batch_size": "batch size",
    "stalls": "stalls of all streams",
    "front_end": "front-end queue",
    "column": "some requests differ",
}
_STEP_COSTS = {  # each with the amount that it is shown for
    "per_sequence_s": (10, "added by 10 sequences"),
    "per_context_token_s": (10_000, "added by 10k context tokens"),
    "per_prefill_token_s": (1000, "added by 1k prompt tokens"),
    "per_prompt_s": (1, "added by each prompt"),
    "per_prefill_step_s": (1, "added if it holds any prompt"),
    "per_root_sequence_s": (10, "added at 100 sequences, growing as their square root"),
}


def latency(budget: Budget) -> pd.DataFrame:
    """Return the p50 and p90 of TTFT and TPOT, with their intervals."""
    samples = {TIME_NAMES[budget.covers]: budget.total_s, "TPOT": budget.tpot_s}
    rows = [
        (name, len(values), *(with_interval(quantile_interval(values, q), seconds) for q in (0.5, 0.9)))
        for name, values in samples.items()
        if len(values)
    ]
    return pd.DataFrame(rows, columns=["metric", "requests", "p50 (95% CI)", "p90 (95% CI)"])


def time_parts(budget: Budget) -> pd.DataFrame:
    """Return the main parts of the time that the budget covers, if it can be split."""
    return pd.DataFrame() if budget.unsplit else main_parts(budget.parts, budget.part_names)


def main_parts(parts: pd.DataFrame, names: Mapping[str, str]) -> pd.DataFrame:
    """Return the parts that take any real share, the largest first."""
    if parts.empty:
        return parts
    rows = parts[parts["share"] >= _SMALLEST_SHOWN].sort_values("share", ascending=False).reset_index()
    rows["basis"] = rows["basis"].mask(rows["part"] == "unexplained")
    columns = Column("part", "part", names), Column("mean", "mean_s", seconds), _SHARE, Column("basis", "basis")
    return display_table(rows, *columns)


def all_parts(budget: Budget) -> pd.DataFrame:
    """Return every part that took time or that the file cannot show, also for the slowest tenth of the requests."""
    parts = budget.parts.join(budget.slowest_parts.add_prefix("slowest_"))
    if budget.without_episodes:
        parts["calm_share"] = budget.without_episodes.parts["share"]
    known = parts["known"]
    rows = pd.concat([parts[known & (parts["mean_s"] > 0)], parts.loc[~known, []].assign(note="not in this file")])
    return display_table(
        rows.reset_index(),
        Column("part", "part", budget.part_names),
        Column("mean", "mean_s", seconds),
        _SHARE,
        Column("in the slowest 10%", "slowest_share", percent, ("slowest_low", "slowest_high")),
        Column("without bursts", "calm_share", percent),
        Column("note", "note"),
    )


def groups(budget: Budget) -> pd.DataFrame:
    """Return a row for each value of the column `by`, the slowest first."""
    time = TIME_NAMES[budget.covers]
    rows = [
        {"group": label, "requests": len(group.rows), "largest": group.largest, **group.time}
        for label, group in budget.groups.items()
    ]
    return display_table(
        pd.DataFrame(rows).sort_values("p50_s", ascending=False) if rows else pd.DataFrame(),
        Column("group", "group"),
        Column("requests", "requests"),
        Column(f"{time} p50", "p50_s", seconds),
        Column(f"{time} p90", "p90_s", seconds),
        Column("largest part", "largest", budget.part_names),
    )


def anomalies(budget: Budget) -> pd.DataFrame:
    """Return the large anomalies, with the share of each mean that it accounts for."""
    return display_table(
        budget.anomalies.query("large"),
        Column("anomaly", "kind", _ANOMALY_NAMES),
        Column(f"share of {TIME_NAMES[budget.covers]}", "share_of_ttft", percent),
        Column("share of TPOT", "share_of_tpot", percent),
        Column("next step", "action"),
    )


def bursts(budget: Budget) -> pd.DataFrame:
    """Return the short stretches that hold much of the run's time."""
    return display_table(
        budget.episodes,
        Column("from (s)", "start_s"),
        Column("to (s)", "end_s"),
        Column("requests", "requests"),
        Column(f"share of {TIME_NAMES[budget.covers]}", "share", percent),
        Column("largest part", "largest", budget.part_names),
    )


def settings(budget: Budget) -> pd.DataFrame:
    """Return the limits of one engine, how each is known, and the flags that set them."""
    fit = budget.pipeline.engine
    if fit is None:
        return pd.DataFrame()
    names = ("running sequences", "tokens per step", "KV cache tokens")
    schedulers = [fit.scheduler] if fit.scheduler else list(SCHEDULERS)
    rows = [
        {
            "limit": name,
            "per engine": number(getattr(fit.engine, setting) / fit.ran_with.engines),
            "basis": fit.known.get(setting, "assumed"),
            **{f"{SCHEDULERS[each]} flag": fit.ran_with.flag(setting, each) for each in schedulers},
        }
        for name, setting in zip(names, SETTINGS, strict=True)
        if setting != KV_CACHE or setting in fit.known
    ]
    return pd.DataFrame(rows)


def engine_numbers(budget: Budget) -> dict[str, Any]:
    """Return the peaks of the run and of its log, and the gaps between tokens. Empty if no step cost was fitted."""
    pipeline = budget.pipeline
    if pipeline.steps is None:
        return {}
    logged = budget.logged.drop(columns="time_s", errors="ignore")
    numbers = {
        "typical_gap_s": pd.Series(pipeline.run.typical_gap_s).median(),
        "longest_gap_s": pd.Series(pipeline.run.longest_gap_s).median(),
        "p99_gap_s": pd.Series(all_gaps(pipeline.requests)).quantile(0.99),
        "step_scatter": pipeline.steps.scatter,
        "logged_peaks": logged.max().to_dict() if len(logged) else {},
    }
    if pipeline.engine:
        held = pipeline.engine.occupancy
        numbers |= {"most_running": float(held.running.max()), "most_kv_tokens": held.tokens.max()}
    return numbers


def engine(budget: Budget, numbers: Mapping[str, Any]) -> pd.DataFrame:
    """Return the costs of a step that matter in this run, and the `engine_numbers`."""
    steps = budget.pipeline.steps
    if steps is None:
        return pd.DataFrame()
    mean_s = pd.Series(steps.terms.mean(axis=0) * steps.cost, steps.cost._fields)
    values = {"fixed cost of a step": seconds(steps.cost.step_s)}
    for name, (amount, label) in _STEP_COSTS.items():
        if mean_s[name] >= WORTH_NAMING * mean_s.sum():
            values[label] = seconds(getattr(steps.cost, name) * amount)
    if steps.free_tokens:
        values["tokens per step that add no compute time"] = number(steps.free_tokens)
    known = pd.Series({**numbers["logged_peaks"], **numbers}, dtype=object)
    others = {
        "scatter of TPOT about the fit": ("step_scatter", percent),
        "peak running, by timestamps": ("most_running", number),
        "peak KV tokens": ("most_kv_tokens", number),
        "peak running, logged": ("running", number),
        "peak waiting, logged": ("waiting", number),
        "peak KV cache usage, logged": ("kv_usage", percent),
        "ITL p50": ("typical_gap_s", seconds),
        "ITL p99": ("p99_gap_s", seconds),
        "longest ITL of the median request": ("longest_gap_s", seconds),
    }
    return value_table(values | {label: word(known[name]) for label, (name, word) in others.items() if name in known})

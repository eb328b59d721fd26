"""The display names of measures, verdicts and differences, which the tables, headlines and figures share."""

import math
from collections.abc import Callable

import pandas as pd

from ..core.percentiles import metric_name
from ..core.words import number, percent, seconds, times
from ..pipeline.anomaly import LARGE
from ..pipeline.causes import TIME_NAMES
from .changes import Row
from .confounds import Reason
from .result import Comparison
from .split import Split
from .workload import Difference, and_more

MIN_TIME_S = 1e-5  # a shorter time is the rounding of two timestamps
MEASURES = {
    "throughput": "whole-run req/s",
    "output_tokens": "whole-run output tok/s",
    "failed": "failure rate",
    "stuck": "stuck requests",
    "frozen": "frozen streams",
}
VERDICTS = {"no_difference": "no difference", "too_few": "too few to judge"}
DIFFERENCES: dict[str, tuple[str, Callable[[float], str]]] = {
    "rate": ("arrival rate", lambda rate: f"{number(rate)} req/s"),
    "session_rate": ("arrival rate", lambda rate: f"{number(rate)} sessions/s"),
    "clients": ("clients", number),
    "in_flight": ("peak concurrency", number),
    "input_length": ("input length", number),
    "input_p90": ("input length p90", number),
    "output_length": ("output length", number),
    "cached_share": ("cached share", percent),
    "offloaded_share": ("offloaded share", percent),
    "offload_above": ("offload threshold", lambda tokens: "never" if math.isinf(tokens) else number(tokens)),
    "warmer_cache": ("prefix cache hits", number),
    "hit_rate": ("prefix cache hit rate", percent),
    "timing": ("bursts or duration", number),
    "copy": ("KV transfer cost", seconds),
    "prefill": ("prefill cost", seconds),
    "step": ("decode step cost", seconds),
    "prefill_workers": ("prefill workers", number),
    "decode_workers": ("decode workers", number),
    "max_num_seqs": ("sequence limit", number),
    "kv_cache_tokens": ("KV cache tokens", number),
    "unknown": ("cause not found", number),
}
_CAUSES = {
    (): "neither the workload nor the system shows a change",
    ("workload",): "the workload changed ({workload}), and the system shows no change",
    ("system",): "the system changed ({system}), and the workload shows no change",
    ("workload", "system"): "both the workload ({workload}) and the system ({system}) changed",
}
_NOT_SEPARABLE = {
    (): "the files do not show the load, so the cause is unknown",
    ("workload",): "the workload changed ({workload}), and the runs cannot show whether the system did too",
}
_MAIN = (
    "(stat == 'p50' and metric in ('ttft', 'kv', 'tpot', 'e2e')) or (stat == 'p90' and metric == 'ttft')"
    " or stat == 'per_s'"
    " or (stat == 'share' and verdict in ('better', 'worse'))"
    " or (metric == 'failed' and (baseline != 0 or candidate != 0))"
)


def measure_name(row: Row) -> str:
    """Return a name such as "TTFT p50"."""
    return MEASURES.get(row["metric"], f"{metric_name(row['metric'])} {row['stat']}")


def value_text(row: Row, side: str) -> str:
    """Return one side's value with its unit."""
    return {"per_s": number, "share": percent}.get(row["stat"], seconds)(row[side])


def movement(row: Row) -> str:
    """Return a clause such as "TTFT p50 went from 1 s to 2 s"."""
    if math.isnan(row["baseline"] + row["candidate"]):
        return f"{measure_name(row)} is known on one side only"
    return f"{measure_name(row)} went from {value_text(row, 'baseline')} to {value_text(row, 'candidate')}"


def standing(row: Row) -> str:
    """Return a measure's verdict for a reader."""
    if row["explained_by"]:
        return f"follows {row['explained_by']}"
    if row["verdict"] == "too_few" and math.isnan(row["baseline"] + row["candidate"]):
        return "unknown"
    if row["verdict"] == "no_difference" and row["inconclusive"]:
        return "cannot tell"
    return VERDICTS.get(row["verdict"]) or row["verdict"]


def outcome(comparison: Comparison) -> str:
    """Return the verdict and the measure that decides it, as a sentence with no full stop."""
    if not comparison.comparable and not comparison.overall.moved:
        return "The runs are not comparable: one of them ran on a warmer prefix cache"
    if comparison.verdict == "too_few":
        return "No verdict: these files hold too few requests, or only summaries, to measure noise"
    row = comparison.overall.deciding[0]
    if row["metric"] == "failed" and row["candidate"] == 1:
        return "The candidate is worse: every request failed"
    if comparison.overall.moved:
        return f"The candidate is {comparison.verdict}: {movement(row)}"
    if not comparison.inconclusive:
        return f"No difference: a change over {percent(comparison.min_change)} is ruled out in the main medians"
    if not row["inconclusive"] or Reason.INPUTS in set(comparison.changes["explained_by"]):
        return "These runs cannot tell: what moved may only follow their different lengths"
    return f"These runs cannot tell a change from noise: {movement(row)}"


def because_of_hits(comparison: Comparison) -> str:
    """Return how the hit rate moved, if that is the main difference and it moved the way of the verdict."""
    for first in comparison.split.differences[:1]:
        if first.what == "hit_rate" and comparison.verdict == ("worse" if first.worse else "better"):
            verb = "fell" if first.worse else "rose"
            return f"the prefix cache hit rate {verb} from {percent(first.baseline)} to {percent(first.candidate)}"
    return ""


def trade_off(comparison: Comparison) -> str:
    """Return what the routing policy did to each route's cohort, as a sentence with no full stop, or else nothing."""
    cohorts = comparison.cohorts.dropna(subset=["baseline", "candidate"])
    offloaded = cohorts.query("offloaded and metric == 'ttft' and stat == 'p50'").to_dict("records")
    others = cohorts.query("not offloaded and metric == 'tpot' and stat == 'p90'").to_dict("records")
    if not (offloaded and others):
        return ""
    verdicts = {offloaded[0]["verdict"], others[0]["verdict"]}
    lead = "The policy is a trade-off" if verdicts == {"better", "worse"} else "With this policy"
    clauses = f"the offloaded requests' {movement(offloaded[0])}, and the others' {movement(others[0])}"
    return f"{lead}: {clauses}"


def visible_rows(comparison: Comparison) -> pd.DataFrame:
    """Return the changes without the phases that take no time."""
    return comparison.changes.query(f"stat == 'share' or baseline >= {MIN_TIME_S} or candidate >= {MIN_TIME_S}")


def main_rows(comparison: Comparison) -> pd.DataFrame:
    """Return the main measures, every share that moved, any failures, and the measure that decides the verdict."""
    deciding = [f"(metric == '{row['metric']}' and stat == '{row['stat']}')" for row in comparison.overall.deciding[:1]]
    return visible_rows(comparison).query(" or ".join([_MAIN, *deciding]))


def parts_of(comparison: Comparison) -> str:
    """Return what the parts add up to."""
    budget = comparison.budgets[0][0]
    return f"mean {TIME_NAMES[budget.covers]}" + (" of offloaded requests" if budget.offloaded_only else "")


def difference_name(difference: Difference) -> str:
    """Return a name such as "KV transfer cost on d2", or that of a setting."""
    if difference.is_setting:
        return difference.what
    return " on ".join(filter(None, [DIFFERENCES[difference.what][0], difference.where]))


def causes(split: Split) -> dict[str, str]:
    """Return, for the workload and the system if they changed, the first difference and the number of others."""
    texts = {}
    for kind in split.changed:
        first, *others = (each for each in split.differences if each.kind == kind)
        ratio = f"{times(first.ratio.value)} " if first.ratio.value > 0 else ""
        name = ratio + difference_name(first)
        if kind == "system":  # an anomaly of the slower side is the best lead
            slower = split.anomalies["side"] == ("candidate" if first.worse else "baseline")
            if first.what != "unknown":
                slower &= split.anomalies[["share_of_ttft", "share_of_tpot"]].max(axis="columns") >= LARGE
            name = next((f"{row.side} only: {row.label}" for row in split.anomalies[slower].itertuples()), name)
        texts[kind] = and_more([name, *others])
    return texts


def cause(split: Split) -> str:
    """Return a clause that says whether the workload or the system changed."""
    templates = _CAUSES if split.separable else _NOT_SEPARABLE
    return templates[tuple(split.changed)].format(**causes(split))

"""A comparison's tables in words."""

import math
from typing import Any

import numpy as np
import pandas as pd

from ..core.findings import Findings
from ..core.percentiles import metric_name
from ..core.stats import Estimate
from ..core.words import number, percent, seconds, times, with_interval
from .changes import HEADLINES

SIDES = ("baseline", "candidate")
_UNALIKE = 1.15  # a ratio of load or length beyond which the runs are called different
_TOPICS = "verdict worse better same too_few mix load cause survivors levels noise parts"


def comparison_findings(
    changes: pd.DataFrame, mix: pd.DataFrame, ttft: pd.DataFrame, counted: list[list[Findings]]
) -> Findings:
    """`counted` has the accounting of each run of each side."""
    runs = {
        f"{name}_{index}": f"{name.capitalize()}: {' '.join(run.values())}"
        for name, side in zip(SIDES, counted, strict=True)
        for index, run in enumerate(side)
    }
    numbers = {
        "changes": changes,
        "mix": mix,
        "phases": ttft,
        "mean_ttft_change_s": ttft["change_s"].sum(),
        "records": [run.numbers.records for side in counted for run in side],
    }
    sentences = runs | _verdicts(changes) | _caveats(changes, mix) | _parts(ttft)
    return Findings.of(numbers, **sentences | {topic: "" for topic in _TOPICS.split() if topic not in sentences})


def runs_findings(runs: pd.DataFrame) -> Findings:
    """How many of the rows of `summarise_runs` were read, their causes, and each error."""
    bad, causes = runs["error"].dropna(), runs["cause"].value_counts().to_dict()
    counts = {"given": len(runs), "read": len(runs) - len(bad), "synthetic": int(runs["synthetic"].sum())}
    synthetic = f", {counts['synthetic']} of them synthetic" if counts["synthetic"] else ""
    named = ", ".join(f"{n} {cause}" for cause, n in causes.items()) or "none diagnosed"
    return Findings.of(
        {"counts": counts, "causes": causes},
        runs=f"{counts['read']} of {counts['given']} runs were read{synthetic}. Causes: {named}.",
        **{f"error_{row}": f"Not read: {error}" for row, error in bad.items()},
    )


def row_name(row: dict[Any, Any]) -> str:
    name = metric_name(row["metric"])
    return {"throughput": name, "failed": "share failed"}.get(name, f"{name} {row['stat']}")


def _change(row: dict[Any, Any]) -> str:
    word = {"throughput": number, "failed": percent}.get(row["metric"], seconds)
    ratio = Estimate(row["ratio"], row["ratio_low"], row["ratio_high"])
    if len(known := [side for side in SIDES if not math.isnan(row[side])]) == 1:
        return f"{row_name(row)} {word(row[known[0]])} in the {known[0]} alone"
    text = f"{row_name(row)} {word(row['baseline'])} to {word(row['candidate'])}"
    return text if math.isnan(ratio.value) else f"{text}, {with_interval(ratio, times)}"


def _verdicts(table: pd.DataFrame) -> Findings:
    found, rows = Findings(), table.to_dict("records")
    leading = [r for r in rows if (r["stat"] == "p50" and r["metric"] in HEADLINES) or r["metric"] == "throughput"]
    if (table["verdict"] == "too_few").all():
        shown = "; ".join(map(_change, leading)) or "nothing"
        return Findings(
            verdict=(
                "No verdict: these files hold too few requests, or only summaries, to measure noise. "
                f"Side by side: {shown}."
            )
        )
    for verdict in ("worse", "better"):
        if chosen := [r for r in rows if r["verdict"] == verdict]:
            detailed = [r for r in chosen if r in leading] or chosen[:2]
            others = ", ".join(row_name(r) for r in chosen if r not in detailed)
            found[verdict] = f"{verdict.capitalize()}: {'; '.join(map(_change, detailed))}."
            if others:
                found[verdict] += f" Also {verdict}: {others}."
    if same := [r for r in leading if r["verdict"] == "no_difference"]:
        found["same"] = (
            f"No difference shown, which does not rule out one inside its interval: {'; '.join(map(_change, same))}."
        )
    if unknown := [row_name(r) for r in rows if r["verdict"] == "too_few"]:
        found["too_few"] = f"Too few requests to judge: {', '.join(unknown)}."
    return found


def _caveats(table: pd.DataFrame, mix: pd.DataFrame) -> Findings:
    found, (before, after) = Findings(), mix.to_dict("records")

    def differs(key: str) -> bool:
        return bool(max(before[key], after[key]) > _UNALIKE * min(before[key], after[key]))

    medians = [r for r in table.to_dict("records") if r["stat"] == "p50" and r["metric"] in ("ttft", "kv")]
    if not np.isnan([before["input_p50"], after["input_p50"]]).any():
        like = "; ".join(
            f"{row_name(r)} is {with_interval(Estimate(r['like_ratio'], r['like_low'], r['like_high']), times)}, "
            f"{r['like_verdict']}"
            for r in medians
            if not math.isnan(r["like_ratio"])
        )
        cached = f", and the cached share from {percent(before['cached_share'])} to {percent(after['cached_share'])}"
        if mix["cached_share"].isna().any():
            cached = "; the cached share is unknown on at least one side"
        found["mix"] = (
            f"Input lengths {'differ' if differs('input_p50') or differs('input_p90') else 'are alike'}: "
            "the median goes from "
            f"{number(before['input_p50'])} to {number(after['input_p50'])} tokens{cached}. "
        ) + (f"At a like mix of lengths, {like}." if like else "No like mix of lengths could be formed.")
    if not np.isnan([before["arrivals_per_s"], after["arrivals_per_s"]]).any():
        found["load"] = (
            f"Arrivals go from {number(before['arrivals_per_s'])} to {number(after['arrivals_per_s'])} a second."
        )
        if mix["in_flight"].notna().all():
            found["load"] += (
                f" Requests in flight go from {number(before['in_flight'])} to {number(after['in_flight'])}."
            )
        if differs("arrivals_per_s"):
            found["load"] += (
                " The load differs, as a cause or, with a closed-loop client, as an effect; "
                "nothing here corrects for it."
            )
    if mix["cause"].notna().all():
        moved = f"changed from {before['cause']} to" if before["cause"] != after["cause"] else "is, on both sides,"
        found["cause"] = f"The diagnosed cause {moved} {after['cause']}."
    if table.loc[table["metric"] == "failed", "verdict"].isin(["better", "worse"]).any():
        found["survivors"] = "Times are of successful requests only, which flatters the side that failed more."
    if (table["verdict"] == "too_few").all():
        return found
    found["levels"] = (
        "Intervals are 95% for median TTFT, KV time and end-to-end time and for failures, and 99.5% for the rest, "
        "because so many measures are tested at once."
    )
    found["noise"] = (
        f"Each run is one observation ({before['repeats']} against {after['repeats']}), "
        "so the intervals include run-to-run noise."
        if mix["repeats"].min() > 1
        else "A side with one run is cut into blocks of time, so run-to-run noise is not measured."
    )
    return found


def _parts(ttft: pd.DataFrame) -> Findings:
    if len(ttft) < 2:
        return Findings()
    parts = ", ".join(f"{metric_name(r['phase'])} {seconds(r['change_s'])}" for r in ttft.to_dict("records"))
    return Findings(parts=f"Mean TTFT changes by {seconds(ttft['change_s'].sum())}: {parts}.")

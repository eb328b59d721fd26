"""A what-if's table in words."""

import math
from typing import Any

import pandas as pd

from ..core.findings import Findings
from ..core.words import percent, seconds, times
from ..pipeline.wording import AT_BEST, PAST_SATURATION


def what_if_findings(table: pd.DataFrame, busiest: str | None, refusal: str) -> Findings:
    rows = table.to_dict("records")
    replayed = not rows[0]["declined"]
    return Findings.of(
        {"scenarios": table},
        match=_match(*rows[:2]) if replayed else "",
        saturation="" if refusal else _saturation(rows[1], busiest),
        what_if=f"No prediction: {refusal}." if refusal else "",
        **{row["scenario"]: _scenario(row, rows[1]) for row in ([] if refusal else rows[2:])},
    )


def _match(seen: dict[Any, Any], unchanged: dict[Any, Any]) -> str:
    pairs = (
        f"{stat} {seconds(unchanged[f'kv_{stat}_s'])} against the dump's {seconds(seen[f'kv_{stat}_s'])}"
        for stat in ("p50", "p99")
    )
    return f"Replayed with nothing changed, KV time has {' and '.join(pairs)}."


def _saturation(unchanged: dict[Any, Any], busiest: str | None) -> str:
    if math.isnan(unchanged["saturates_at"]):
        return "No contention was seen, so the load at which the link saturates is unknown."
    what = "Decode memory" if busiest == "memory" else "The busiest link"
    return (
        f"{what} is on average {percent(unchanged['utilisation'])} used, so it saturates by "
        f"{times(unchanged['saturates_at'])} this traffic, and sooner in bursts."
    )


def _scenario(row: dict[Any, Any], unchanged: dict[Any, Any]) -> str:
    if row["declined"]:
        return f"No prediction for {row['scenario']}: {row['declined']}."
    p50, p99 = (f"from {seconds(unchanged[key])} to {seconds(row[key])}" for key in ("kv_p50_s", "kv_p99_s"))
    text = (
        f"Modelled, with {row['scenario']}: median KV time goes {p50} ({seconds(row['kv_p50_low_s'])} to "
        f"{seconds(row['kv_p50_high_s'])} over the replays), and p99 {p99}."
    )
    if not math.isnan(row["ttft_p50_s"]):
        text += f" Median TTFT goes from {seconds(unchanged['ttft_p50_s'])} to {seconds(row['ttft_p50_s'])}."
    if row["at_best"]:
        text += f" {AT_BEST}"
    if row["utilisation"] >= 1:
        text += f" {PAST_SATURATION}"
    return text

"""KV time after a change, from the run's own arrivals and sizes and its fitted model."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import require_positive
from ..core.findings import Findings
from ..core.stats import Array
from ..core.words import percent, seconds, times
from ..pipeline.diagnosis import Diagnosis
from ..pipeline.levers import Levers
from ..pipeline.replay.reach import out_of_reach
from ..pipeline.replay.twin import Twin
from ..pipeline.wording import AT_BEST, PAST_SATURATION

_KEYS = ("kv_p50_s", "kv_p99_s", "ttft_p50_s", "ttft_p99_s")
_MATCH_WITHIN = {"kv_p50_s": 1.25, "kv_p99_s": 1.6}  # ratios of the unchanged replay to the dump
_UNCHANGED = "replay, no change"
_COLUMNS = [
    "scenario",
    *_KEYS,
    "kv_p50_low_s",
    "kv_p50_high_s",
    "saturates_at",
    "declined",
    "kv_p50_ratio",
    "kv_p99_ratio",
    "utilisation",
]
_NO_MODEL = {
    "unexplained": "no tested cause explains KV time, so there is no model to replay",
    "too_few": "there is too little data for a model to replay",
}


@dataclass(frozen=True)
class KvWhatIf:
    """`table` has a row a scenario; the first two are the dump and the unchanged replay.

    A scenario that cannot be predicted has its reason in `declined`, and NaN for its numbers.
    """

    table: pd.DataFrame
    findings: Findings
    label: str = ""
    n: int = 0

    def prediction(self) -> dict[str, Any] | None:
        """The last scenario's numbers, or None if it was declined."""
        last = self.table.iloc[-1]
        return None if last["declined"] else {str(k): v for k, v in last.drop("declined").items()}


def what_if(
    diagnosis: Diagnosis,
    *,
    link_speed: float = 1.0,
    traffic: float = 1.0,
    decode_memory: float = 1.0,
    skip_cached: bool = False,
    separately: bool = False,
) -> KvWhatIf:
    """Predict the offloaded requests' KV time and TTFT after a change, by replaying the dump.

    Args:
        diagnosis: What `diagnose` gave.
        link_speed: How many times as fast the link is. That many times fewer KV bytes act alike.
        traffic: How many times as many transfers start each second.
        decode_memory: How many times as much room each decode worker has.
        skip_cached: Whether cached prefixes are no longer sent.
        separately: Make each change a scenario of its own, instead of applying them together.

    Returns:
        A row a scenario, after the dump and the unchanged replay. One that the run gives no evidence on is
        declined.

    Example:
        >>> import servebench_lib as sb
        >>> requests = sb.load_requests(sb.sample())
        >>> faster = sb.kv.what_if(sb.kv.diagnose(requests), link_speed=2)
        >>> bool(faster.prediction()["kv_p50_ratio"] < 0.5)
        True
    """
    require_positive(link_speed=link_speed, traffic=traffic, decode_memory=decode_memory)
    levers = Levers(link_speed, traffic, decode_memory, skip_cached)
    changes = [Levers()._replace(**{name: levers.pulled[name]}) for name in levers.phrases] if separately else []
    scenarios = {", ".join(change.phrases.values()) or _UNCHANGED: change for change in changes or [levers]}
    rows, busiest, refusal = _rows(diagnosis, scenarios)
    table = pd.DataFrame(rows, columns=_COLUMNS).assign(declined=[row.get("declined", "") for row in rows])
    table["at_best"] = [row.get("at_best", False) for row in rows]
    return KvWhatIf(table, what_if_findings(table, busiest, refusal), diagnosis.label, diagnosis.n)


def _rows(diagnosis: Diagnosis, scenarios: dict[str, Levers]) -> tuple[list[dict[str, Any]], str | None, str]:
    """The table's rows, the busiest resource, and the reason if all scenarios are declined."""
    refusal, regime = _refusal(diagnosis), diagnosis.pipeline.copy_regime
    if refusal or regime is None:
        return [{"scenario": name, "declined": refusal} for name in scenarios], None, refusal
    twin = Twin(diagnosis.pipeline, closed_loop=0, kv_only=True)
    seen, (unchanged, busiest) = _percentiles(twin, twin.traffic.total_s), _predict(twin, Levers())
    if not all(0 < seen[key] / limit <= unchanged[key] <= seen[key] * limit for key, limit in _MATCH_WITHIN.items()):
        refusal = "the unchanged replay does not match the dump"
    rows: list[dict[str, Any]] = [{"scenario": "the dump", **seen}, {"scenario": _UNCHANGED, **unchanged}]
    for name, change in scenarios.items():
        if declined := refusal or out_of_reach(twin, change):
            rows.append({"scenario": name, "declined": declined})
        elif change.pulled:
            row = _predict(twin, change)[0]
            ratios = {f"kv_{stat}_ratio": row[f"kv_{stat}_s"] / unchanged[f"kv_{stat}_s"] for stat in ("p50", "p99")}
            rows.append({"scenario": name, **row, **ratios, "at_best": twin.at_best(change)})
    return rows, busiest, refusal


def _predict(twin: Twin, levers: Levers) -> tuple[dict[str, float], str | None]:
    """The middle of the twin's draws, and the resource that is busiest."""
    outcomes = twin.replays(levers)
    draws, used = pd.DataFrame([_percentiles(twin, outcome.total_s) for outcome in outcomes]), outcomes[0].utilisation
    utilisation = max(used.values(), default=0) or math.nan
    return {key: float(draws[key].quantile(0.5)) for key in _KEYS} | {
        "kv_p50_low_s": draws["kv_p50_s"].min(),
        "kv_p50_high_s": draws["kv_p50_s"].max(),
        "saturates_at": levers.traffic / utilisation,
        "utilisation": utilisation,
    }, max(used, key=used.__getitem__, default=None)


def _percentiles(twin: Twin, kv_s: Array) -> dict[str, float]:
    """TTFT keeps each request's time before the transfer as it was."""
    rows, scored = twin.traffic.rows, twin.traffic.scored
    values = [np.quantile(time_s[scored], [0.5, 0.99]) for time_s in (kv_s, kv_s + rows.prefill_done - rows.received)]
    return dict(zip(_KEYS, np.ravel(values).tolist(), strict=True))


def _refusal(diagnosis: Diagnosis) -> str:
    if diagnosis.cause in _NO_MODEL:
        return _NO_MODEL[diagnosis.cause]
    for regime in diagnosis.pipeline.kv_regimes:
        if not regime.usual:
            return "some stretches of this run follow another model than the rest; narrow it to one of them"
        if any(stage.last_resort and stage.cause == diagnosis.cause for stage in regime.model.waits):
            return "the dump does not show why the workers stall, so there is no model to replay"
    return ""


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

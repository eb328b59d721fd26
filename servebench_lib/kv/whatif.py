"""Replay a dump's own arrivals and sizes through its fitted model, with one thing changed."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import require_positive
from ..core.findings import Findings
from ..core.stats import Array
from ..pipeline.diagnosis.result import Diagnosis, copy_fit
from ..pipeline.levers import Levers
from ..pipeline.replay.reach import out_of_reach
from ..pipeline.replay.twin import Twin
from .whatif_wording import what_if_findings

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
class WhatIf:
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
) -> WhatIf:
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
    return WhatIf(table, what_if_findings(table, busiest, refusal), diagnosis.label, diagnosis.n)


def _rows(diagnosis: Diagnosis, scenarios: dict[str, Levers]) -> tuple[list[dict[str, Any]], str | None, str]:
    """The table's rows, the busiest resource, and the reason if all scenarios are declined."""
    refusal, fit = _refusal(diagnosis), copy_fit(diagnosis.pipeline)
    if refusal or fit is None or diagnosis.pipeline is None:
        return [{"scenario": name, "declined": refusal} for name in scenarios], None, refusal
    twin = Twin(diagnosis.pipeline, closed_loop=0)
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
    if diagnosis.cause in _NO_MODEL or diagnosis.pipeline is None:
        return _NO_MODEL.get(diagnosis.cause, _NO_MODEL["too_few"])
    for fit in diagnosis.pipeline.fits:
        if not fit.usual:
            return "some stretches of this run follow another model than the rest; narrow it to one of them"
        if any(stage.last_resort and stage.cause == diagnosis.cause for stage in fit.model.waits):
            return "the dump does not show why the workers stall, so there is no model to replay"
    return ""

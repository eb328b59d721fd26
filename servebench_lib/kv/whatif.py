"""Replay a dump's own arrivals and sizes through its fitted model, with one thing changed."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..errors import require_positive
from ..findings import Findings, percent, seconds, times
from ..stats import Array
from . import links
from .candidates import Candidate, labels
from .causes import Diagnosis

_REPLAYS = 15
_MATCH_WITHIN = {"kv_p50_s": 1.25, "kv_p99_s": 1.6}  # ratios of the unchanged replay to the dump
_LEAST_COPY_SHARE = 0.5
_KEYS = ("kv_p50_s", "kv_p99_s", "ttft_p50_s", "ttft_p99_s")


@dataclass(frozen=True)
class WhatIf:
    """`table` has a row a scenario; the first two are the dump and the unchanged replay.

    A scenario that cannot be predicted has its reason in `declined`, and NaN for its numbers.
    """

    table: pd.DataFrame
    findings: Findings
    _label: str = ""
    _n: int = 0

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
    """Predict the offloaded requests' KV time and TTFT. The three numbers are factors.

    `link_speed` also stands for that many times fewer KV bytes on the wire. The changes are
    applied together, or with `separately` each as a scenario of its own.
    """
    require_positive(link_speed=link_speed, traffic=traffic, decode_memory=decode_memory)
    levers: dict[str, dict[str, Any]] = {
        f"link {link_speed:g}× as fast": {"link_speed": link_speed} if link_speed != 1 else {},
        "cached prefixes not sent": {"skip_cached": True} if skip_cached else {},
        f"{traffic:g}× the traffic": {"traffic": traffic} if traffic != 1 else {},
        f"{decode_memory:g}× the decode memory": {"memory": decode_memory} if decode_memory != 1 else {},
    }
    scenarios = {name: change for name, change in levers.items() if change}
    if scenarios and not separately:
        scenarios = {", ".join(scenarios): {k: v for c in scenarios.values() for k, v in c.items()}}
    model, timeline = diagnosis._model, diagnosis._timeline
    rows: list[dict[str, Any]] = []
    found = Findings()
    refusal = _refusal(diagnosis)
    if model and not refusal:
        scored = timeline[timeline["scored"]]
        seen = dict(zip(_KEYS, _percentiles(scored["kv_s"], scored["ttft_s"]), strict=True))
        rows = [{"scenario": "the dump", **seen}, {"scenario": "replay, no change", **_predict(model, timeline)}]
        match = " and ".join(
            f"{key[3:6]} {seconds(rows[1][key])} against the dump's {seconds(seen[key])}" for key in _MATCH_WITHIN
        )
        found["match"] = f"Replayed with nothing changed, KV time has {match}."
        if any(not 1 / limit <= rows[1][key] / seen[key] <= limit for key, limit in _MATCH_WITHIN.items()):
            refusal = "the unchanged replay does not match the dump"
        else:
            found["saturation"] = _saturation(model, rows[1]["saturates_at"])
    for name, change in (scenarios or {"replay, no change": {}}).items():
        declined = refusal or (_out_of_reach(model, change) if model else "")
        if declined or model is None:
            rows.append({"scenario": name, "declined": declined})
            found["what_if" if refusal else name] = f"No prediction{'' if refusal else f' for {name}'}: {declined}."
        elif change:
            rows.append({"scenario": name, **_predict(model, timeline, **change)})
            found[name] = _sentence(rows[-1], rows[1])
    table = pd.DataFrame(
        rows, columns=["scenario", *_KEYS, "kv_p50_low_s", "kv_p50_high_s", "saturates_at", "declined"]
    )
    return WhatIf(
        table.assign(declined=[row.get("declined", "") for row in rows]), found, diagnosis._label, diagnosis.n
    )


def _refusal(diagnosis: Diagnosis) -> str:
    if diagnosis.cause in ("unexplained", "too_few", "worker_stall"):
        return f"the diagnosis is {diagnosis.cause}, which gives no model to replay"
    scored = diagnosis._timeline[diagnosis._timeline["scored"]]
    assert diagnosis._model is not None
    if scored["copy_s"].sum(min_count=1) < _LEAST_COPY_SHARE * diagnosis._model.fit.time.sum():
        return "the engine's own stamps show that most of the modelled time is not the copy"
    return ""


def _out_of_reach(model: Candidate, change: dict[str, Any]) -> str:
    if change.get("traffic", 1) > 1 and model.cause in ("size", "blocks", "slow_worker"):
        return "this run shows no contention, so it cannot say where contention would begin"
    return ""


def _percentiles(kv_s: Any, ttft_s: Any) -> Array:
    return np.ravel([np.quantile(values, [0.5, 0.99]) for values in (kv_s, ttft_s)])


def _predict(
    model: Candidate,
    timeline: pd.DataFrame,
    link_speed: float = 1.0,
    traffic: float = 1.0,
    memory: float = 1.0,
    skip_cached: bool = False,
) -> dict[str, float]:
    """Each replay deals the fit's residuals out afresh; a transfer's own would just echo the dump."""
    fit, (rows, tokens) = model.fit, model.holders(timeline)
    scored, moving = rows["scored"].to_numpy(), rows["moving"].to_numpy()
    size = rows["uncached" if skip_cached else model.basis].to_numpy()
    size = np.ceil(size / model.block) * model.block if model.block else size
    group = pd.Index(model.slope_names).get_indexer(pd.Index(rows[model.slope_per])) if model.slope_per else 0
    delay_s = min(model.delay_s, fit.setup_s)
    cost_s = (fit.setup_s - delay_s + fit.slopes[np.maximum(group, 0)] * size / link_speed) * moving
    errors = np.maximum(fit.time - delay_s, 0) / np.maximum(fit.predicted - delay_s, fit.predicted / 10)
    start, hold = rows["start"].to_numpy() / traffic, (rows["done"] - rows["end"]).to_numpy()
    lane = labels(rows, "decode_worker" if model.capacity else model.link_per)
    rng, results = np.random.default_rng(0), []
    for _ in range(_REPLAYS):
        need = cost_s * rng.choice(errors, len(rows))
        if model.capacity:
            end = links.memory_ends(start + delay_s, need, hold, tokens, lane, model.capacity * memory)
        elif model.cause in ("shared_link", "serial_link"):
            play = links.shared_ends if model.cause == "shared_link" else links.serial_ends
            end = play(start + delay_s, need, lane)
        else:
            end = start + delay_s + need
        change = end - start - (rows["end"] - rows["start"])
        results.append(_percentiles((rows["kv_s"] + change)[scored], (rows["ttft_s"] + change)[scored]))
    demand = cost_s * errors.mean()
    if model.capacity:
        demand = (demand + hold) * tokens / (model.capacity * memory)
    contended = model.cause in ("shared_link", "serial_link", "decode_memory")
    busiest = np.bincount(lane, demand).max() * traffic / timeline.attrs["covered_s"]
    medians = np.array(results)[:, 0]
    return dict(zip(_KEYS, np.median(results, axis=0).tolist(), strict=True)) | {
        "kv_p50_low_s": float(medians.min()),
        "kv_p50_high_s": float(medians.max()),
        "saturates_at": traffic / busiest if contended and busiest else math.nan,
        "overloaded": contended and busiest >= 1,
    }


def _saturation(model: Candidate, factor: float) -> str:
    if math.isnan(factor):
        return "No contention was seen, so the load at which the link saturates is unknown."
    what = "Decode memory" if model.capacity else "The busiest link"
    return (
        f"{what} is on average {percent(1 / factor)} used, so it saturates by {times(factor)} this "
        "traffic, and sooner in bursts."
    )


def _sentence(row: dict[str, Any], unchanged: dict[str, Any]) -> str:
    p50, p99 = (f"{seconds(row[key])} ({times(row[key] / unchanged[key])})" for key in _KEYS[:2])
    text = (
        f"Modelled, with {row['scenario']}: KV time has p50 {p50} and p99 {p99}, relative to the "
        f"unchanged replay; p50 ran from {seconds(row['kv_p50_low_s'])} to "
        f"{seconds(row['kv_p50_high_s'])} over replays."
    )
    if not math.isnan(row["ttft_p50_s"]):
        text += f" TTFT has p50 {seconds(row['ttft_p50_s'])} and p99 {seconds(row['ttft_p99_s'])}."
    if row["overloaded"]:
        text += " That is past saturation: the backlog grows for as long as the run lasts."
    return text

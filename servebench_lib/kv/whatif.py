"""Replay a dump's own arrivals and sizes through its fitted model, with one thing changed."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..errors import require_positive
from ..findings import Findings, percent, seconds, times
from ..pipeline.stage import Levers
from .diagnosis import Diagnosis, copy_fit
from .replay import KEYS, Replay

_MATCH_WITHIN = {"kv_p50_s": 1.25, "kv_p99_s": 1.6}  # ratios of the unchanged replay to the dump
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
    """Predict the offloaded requests' KV time and TTFT. The three numbers are factors.

    `link_speed` also stands for that many times fewer KV bytes on the wire. The changes are
    applied together, or with `separately` each as a scenario of its own.
    """
    require_positive(link_speed=link_speed, traffic=traffic, decode_memory=decode_memory)
    levers: dict[str, dict[str, Any]] = {
        f"link {link_speed:g}× as fast": {"link_speed": link_speed} if link_speed != 1 else {},
        "cached prefixes not sent": {"skip_cached": True} if skip_cached else {},
        f"{traffic:g}× the traffic": {"traffic": traffic} if traffic != 1 else {},
        f"{decode_memory:g}× the decode memory": {"decode_memory": decode_memory} if decode_memory != 1 else {},
    }
    scenarios = {name: change for name, change in levers.items() if change}
    if scenarios and not separately:
        scenarios = {", ".join(scenarios): {k: v for c in scenarios.values() for k, v in c.items()}}
    rows: list[dict[str, Any]] = []
    found, refusal, replay, busiest = Findings(), _refusal(diagnosis), None, None
    if diagnosis.pipeline and (fit := copy_fit(diagnosis.pipeline)) and not refusal:
        replay = Replay(diagnosis.pipeline, fit)
        seen, (unchanged, busiest) = replay.observed(), replay.predict(Levers())
        rows = [{"scenario": "the dump", **seen}, {"scenario": "replay, no change", **unchanged}]
        match = " and ".join(
            f"{key[3:6]} {seconds(unchanged[key])} against the dump's {seconds(seen[key])}" for key in _MATCH_WITHIN
        )
        found["match"] = f"Replayed with nothing changed, KV time has {match}."
        if all(0 < seen[key] / limit <= unchanged[key] <= seen[key] * limit for key, limit in _MATCH_WITHIN.items()):
            found["saturation"] = _saturation(busiest, unchanged["saturates_at"])
        else:
            refusal = "the unchanged replay does not match the dump"
    for name, change in (scenarios or {"replay, no change": {}}).items():
        declined = refusal or _out_of_reach(diagnosis, Levers(**change), contended=busiest is not None)
        if declined or replay is None:
            rows.append({"scenario": name, "declined": declined})
            found["what_if" if refusal else name] = f"No prediction{'' if refusal else f' for {name}'}: {declined}."
        elif change:
            rows.append({"scenario": name, **replay.predict(Levers(**change))[0]})
            found[name] = _sentence(rows[-1], rows[1], change.get("traffic", 1))
    table = pd.DataFrame(rows, columns=["scenario", *KEYS, "kv_p50_low_s", "kv_p50_high_s", "saturates_at", "declined"])
    return WhatIf(table.assign(declined=[row.get("declined", "") for row in rows]), found, diagnosis.label, diagnosis.n)


def _refusal(diagnosis: Diagnosis) -> str:
    if diagnosis.cause in _NO_MODEL or diagnosis.pipeline is None:
        return _NO_MODEL.get(diagnosis.cause, _NO_MODEL["too_few"])
    for fit in diagnosis.pipeline.fits:
        if not fit.usual:
            return "some stretches of this run follow another model than the rest; narrow it to one of them"
        if any(stage.last_resort and stage.cause == diagnosis.cause for stage in fit.model.waits):
            return "the dump does not show why the workers stall, so there is no model to replay"
    return ""


def _out_of_reach(diagnosis: Diagnosis, levers: Levers, *, contended: bool) -> str:
    assert diagnosis.pipeline
    run = diagnosis.pipeline.run
    if levers.traffic > 1 and not contended:
        return "this run shows no contention, so it cannot say where contention would begin"
    if levers.decode_memory < 1 and diagnosis.capacity is None:
        return "memory was never seen to run short, so its size is unknown"
    if levers.skip_cached and (run.uncached == run.size).all():
        return "cache_hit is missing or zero, or looks wrong by being the whole length of every prompt"
    return ""


def _saturation(busiest: str | None, factor: float) -> str:
    if math.isnan(factor):
        return "No contention was seen, so the load at which the link saturates is unknown."
    what = "Decode memory" if busiest == "memory" else "The busiest link"
    return (
        f"{what} is on average {percent(1 / factor)} used, so it saturates by {times(factor)} this "
        "traffic, and sooner in bursts."
    )


def _sentence(row: dict[str, Any], unchanged: dict[str, Any], traffic: float) -> str:
    p50, p99 = (f"{seconds(row[key])} ({times(row[key] / unchanged[key])})" for key in KEYS[:2])
    text = (
        f"Modelled, with {row['scenario']}: KV time has p50 {p50} and p99 {p99}, relative to the "
        f"unchanged replay; p50 ran from {seconds(row['kv_p50_low_s'])} to "
        f"{seconds(row['kv_p50_high_s'])} over replays."
    )
    if not math.isnan(row["ttft_p50_s"]):
        text += f" TTFT has p50 {seconds(row['ttft_p50_s'])} and p99 {seconds(row['ttft_p99_s'])}."
    if row["saturates_at"] <= traffic:
        text += " That is past saturation: the backlog grows for as long as the run lasts."
    return text

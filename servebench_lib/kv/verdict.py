"""A diagnosis in words."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..findings import Findings, number, percent, seconds, times, with_interval
from .candidates import SLOW_FACTOR, Candidate
from .scoring import Fit

if TYPE_CHECKING:
    from .causes import Diagnosis

HEADLINES = {
    "size": "KV time follows size",
    "shared_link": "Transfers share a link",
    "serial_link": "Transfers take turns on a link",
    "blocks": "KV time rises in steps",
    "slow_worker": "One worker is slower than the others",
    "decode_memory": "Transfers wait for decode memory",
    "worker_stall": "Workers stall, then notice transfers together",
    "unexplained": "No tested cause explains KV time",
    "too_few": "Too little data to name a cause",
}
QUANTITIES = {
    "size": "KV time",
    "shared_link": "fair-share time",
    "serial_link": "turn time",
    "blocks": "KV time",
    "slow_worker": "KV time",
    "decode_memory": "time after admission",
}
_EXPERIMENTS = {
    "size": "send fewer bytes a token and see KV time fall in proportion",
    "shared_link": "rerun with one transfer in flight",
    "serial_link": "rerun with one transfer in flight, then with a second sender thread",
    "blocks": "change the block size and see the steps move",
    "slow_worker": "move that worker to another host or NIC",
    "decode_memory": "rerun with more decode memory, and log when each request gets its blocks",
    "worker_stall": "log the decode worker's step times beside the copy's own start and end",
}


def cause_findings(d: Diagnosis) -> Findings:
    found = Findings(cause=f"{HEADLINES[d.cause]} ({d.cause}, n = {d.n:,}). {_evidence(d)}")
    model, named = d._model, d.cause in _EXPERIMENTS
    if model is None:
        return found
    if not math.isnan(d.slope.value):
        found["cost"] = _cost(d, model)
    if d.worker and d.cause != "slow_worker":
        found["second_cause"] = f"On top of that, {_slow_worker(d, model)}."
    found["steps"] = "Smooth or stepwise? " + _steps(d)
    found["crowding"] = _crowding(d)
    if named:
        found["next"] = (
            f"This is evidence from stamps, not an experiment. To confirm, {_EXPERIMENTS[d.cause]}. "
            "KV time also holds any wait on the decode worker and its first step."
        )
    elif d.cause == "unexplained":
        found["next"] = (
            "Next, log the copy's own start and end, the time that decode memory is granted, and "
            "both workers' names. KV time also holds any wait on the decode worker and its first step."
        )
    if d._span != "KV time":
        found["cause"] += f" This is about {d._span}; the waits around it follow no model."
    return found


def _evidence(d: Diagnosis) -> str:
    model, bunching = d._model, d._bunching
    if d.cause == "too_few" or model is None or bunching is None:
        return f"The reason: {d._doubt}."
    if d.cause == "unexplained":
        tried = d.scores["model"].tolist()
        untested = [name for name in _EXPERIMENTS if name not in tried]
        missing = f" Not testable on these fields: {', '.join(untested)}." if untested else ""
        return f"Ruled out as the whole story: {', '.join(tried)}; {d._doubt}.{missing}"
    if d.cause == "worker_stall":
        return (
            f"{percent(bunching.ends)} of transfers end within {seconds(bunching.window_s)} of "
            f"another on their decode worker, against {percent(bunching.starts)} of their starts "
            f"and {percent(bunching.by_chance)} by chance."
        )
    scores = d.scores.set_index("model")
    r2, alone = scores["r2"][d.cause], scores["r2"]["size"]
    fit = f"{percent(model.fit.scatter)} scatter"
    if d.cause == "size":
        moving = d._timeline[d._timeline["moving"]]
        overlapping = (moving["start"] < moving["end"].cummax().shift()).mean()
        caveat = f" With {percent(overlapping)} of transfers overlapping, contention had little chance to show."
        text = f"A line explains {percent(r2)} of it, with {fit}, and no other model is clearly better."
        return text + caveat if overlapping < 0.1 else text
    allowing = {
        "shared_link": f"overlap on {_link(model)}",
        "serial_link": f"the queue at {_link(model)}",
        "blocks": f"blocks of {d.block or 0:,} {d._unit.name}",
        "slow_worker": "each worker's own speed",
        "decode_memory": f"room for about {d.capacity or 0:,} {d._unit.name} on each decode worker",
    }[d.cause]
    if math.isnan(r2):
        text = f"Allowing for {allowing} leaves {fit}, against {percent(scores['scatter']['size'])} without."
    else:
        text = (
            f"Size alone explains {percent(alone)} of KV time, with "
            f"{percent(scores['scatter']['size'])} scatter; allowing for {allowing} it explains "
            f"{percent(r2)}, with {fit}."
        )
    return f"{text} The {_slow_worker(d, model)}." if d.cause == "slow_worker" else text


def _link(model: Candidate) -> str:
    return f"one link per {model.link_per.replace('_', ' ')}" if model.link_per else "one link"


def _slow_worker(d: Diagnosis, model: Candidate) -> str:
    slopes = model.fit.slopes * d._unit.per
    others = int((slopes > SLOW_FACTOR * slopes.min()).sum()) - 1
    return (
        f"{str(model.slope_per).replace('_', ' ')} {d.worker} costs {seconds(slopes.max())} per "
        f"{d._unit.per_words}, {times(slopes.max() / d.slope.value if d.slope.value else math.inf)} the usual"
    ) + (f", and {others} more are slow too" if others else "")


def _cost(d: Diagnosis, model: Candidate) -> str:
    fit: Fit = model.fit
    uncached = model.basis == "uncached" and d.cause != "worker_stall"
    per = d._unit.per_words.replace("tokens", "uncached tokens") if uncached else d._unit.per_words
    setup = "" if math.isnan(d.setup_s.value) else f"{with_interval(d.setup_s, seconds)} plus "
    text = f"Uncontended, a transfer costs {setup}{with_interval(d.slope, seconds)} per {per}"
    if d.cause in ("size", "blocks"):
        return f"{text}."
    scored = d._timeline[d._timeline["scored"]]
    size = scored["size"] if d.cause == "worker_stall" else fit.size
    alone_s = (0 if not setup else d.setup_s.value) * len(scored) + d.slope.value * size.sum() / d._unit.per
    lost = max(0.0, 1 - alone_s / (scored["end"] - scored["start"]).sum())
    sample = f" in the {len(scored):,} transfers searched" if len(scored) < d.n else ""
    return f"{text}, so this cause accounts for {percent(lost)} of {d._span}{sample}."


def _steps(d: Diagnosis) -> str:
    if d.block:
        return f"Cost rises in steps of {d.block:,} {d._unit.name}."
    if d._no_steps_from and d.cause in QUANTITIES:
        return f"There are no steps of {number(d._no_steps_from)} {d._unit.name} or more; smaller ones would not show."
    return "The data cannot tell."


def _crowding(d: Diagnosis) -> str:
    rho = d._crowding
    if math.isnan(rho.value):
        return "The traffic around each transfer does not vary, so it says nothing about contention."
    reading = "transfers are slower" if rho.low > 0 else "there is no clear sign that transfers are slower"
    return (
        f"With no model of the link, {reading} when more data starts near them: rank correlation "
        f"{with_interval(rho, '{:.2f}'.format)}. A closed-loop client bends this test."
    )

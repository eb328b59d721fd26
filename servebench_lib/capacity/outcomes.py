"""A change, simulated on each of a model's draws and summed up in a row of numbers for each."""

import math

import numpy as np
import pandas as pd

from ..core.pieces import longest_usual_gap_s
from ..core.stats import Array
from ..engine.simulation import Timestamps, simulate
from ..engine.system import Workload
from ..pipeline import queues
from ..pipeline.model import Model
from .levers import Levers
from .scenarios import changed

_PERCENTILES = (50, 90, 99)


def outcomes(model: Model, levers: Levers, among: Array | None = None) -> pd.DataFrame:
    """A row for each draw, the best guess first."""
    return pd.DataFrame([outcome(model, levers, draw, among) for draw in range(len(model.draws))])


def outcome(model: Model, levers: Levers, draw: int = 0, among: Array | None = None) -> dict[str, float]:
    system, workload, rows = changed(model, levers, draw)
    return summed_up(model, simulate(system, workload), workload, rows, among)


def measured(model: Model, among: Array | None = None) -> dict[str, float]:
    """The same numbers of the run itself."""
    workload = model.draws[0].workload
    return summed_up(model, model.measured, workload, np.arange(len(workload)), among)


def latencies(model: Model, stamps: Timestamps, workload: Workload, rows: Array) -> dict[str, Array]:
    """Each request's TTFT, KV time and TPOT. NaN for what the model does not cover."""
    total_s, unknown = stamps.first - stamps.arrived + model.before_s[rows], np.full(len(rows), np.nan)
    tpot_s = np.divide(stamps.done - stamps.first, workload.output - 1, out=unknown.copy(), where=workload.output > 1)
    times = {"ttft": total_s, "kv": unknown if model.client_only else stamps.first - stamps.prefill_done}
    if model.covers == "kv":  # the time before the transfer is taken to stay as it was
        times = {"ttft": total_s + (model.traffic.rows.prefill_done - model.traffic.rows.received)[rows], "kv": total_s}
    return times | {"tpot": tpot_s if model.has_tpot else unknown}


def summed_up(
    model: Model, stamps: Timestamps, workload: Workload, rows: Array, among: Array | None = None
) -> dict[str, float]:
    """Percentiles of the requests `among` the model's, and rates from first arrival to last answer, as benchmarks do.

    `used_` and a resource is the share of the time that its busiest instance would need. From 1 on, a backlog grows.
    """
    chosen, ok = (model.scored if among is None else among)[rows], model.served[rows]
    found: dict[str, float] = {}
    for name, time_s in latencies(model, stamps, workload, rows).items():
        counted = model.succeeded[rows] if name == "tpot" else chosen  # as in the budget, TPOT is of both routes
        known = time_s[counted & np.isfinite(time_s)]
        values = np.maximum(np.percentile(known, _PERCENTILES), 1e-9) if len(known) else [math.nan] * len(_PERCENTILES)
        found |= {f"{name}_p{at}_s": float(value) for at, value in zip(_PERCENTILES, values, strict=True)}
    lasted_s = max(float(stamps.done.max() - stamps.arrived.min()), 1e-9)
    gaps_s = np.diff(np.sort(stamps.arrived))
    offered_s = (
        lasted_s if workload.clients else float(gaps_s[gaps_s <= longest_usual_gap_s(np.sort(stamps.arrived))].sum())
    )
    used = {f"used_{name}": work_s / max(offered_s, 1e-9) for name, work_s in stamps.work_s.items()}
    return (
        found
        | used
        | {
            "requests_per_s": ok.sum() / lasted_s,
            "output_tokens_per_s": workload.output[ok].sum() / lasted_s
            if model.traffic.rows.output.any()
            else math.nan,
            "utilisation": max(used.values(), default=0.0),
            "most_decoding": queues.peak_held(stamps.first, stamps.done, np.zeros(len(rows), int), np.ones(len(rows))),
        }
    )

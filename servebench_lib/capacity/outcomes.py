"""A change, simulated on each of a model's draws and summed up in a row of numbers for each."""

import math
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from ..core.pieces import longest_usual_gap_s, regular_gaps
from ..core.stats import Array
from ..engine.simulation import Timestamps, simulate
from ..engine.system import System, Workload
from ..pipeline.fitted import Shows
from ..pipeline.model import Model
from ..pipeline.queues import peak_held
from ..pipeline.traffic import busy_s
from .levers import Levers
from .scenarios import changed, copies_of

PERCENTILES = (50, 90, 99)
_MAX_COPIES = 8  # of the run's requests, beyond which a part of the replicas stands for all
_WORTH_SENDING = 1500  # requests. Fewer are simulated in less time than another process takes to get them
_INSTANT_S = 1e-9


def outcomes(
    model: Model, levers: Levers, among: Array | None = None, executor: Executor | None = None, first: int = 0
) -> pd.DataFrame:
    """Return the `outcome` of each draw from the `first` as a row: that of the fit itself, and then its refits'."""
    spread = executor.map if executor and len(model.traffic.rows) > _WORTH_SENDING else map
    return pd.DataFrame(spread(partial(outcome, model, levers, among=among), range(first, len(model.draws))))


def pooled(draws: pd.DataFrame) -> pd.DataFrame:
    """Return the `outcomes` with the best guess in the first row. It is their median, since each has its own luck."""
    values = draws.to_numpy()
    return pd.DataFrame(np.vstack([draws.median(), values[1:]]), columns=draws.columns)


def outcome(model: Model, levers: Levers, draw: int = 0, among: Array | None = None) -> dict[str, float]:
    """Return the numbers of `summed_up` for one simulation of a change."""
    scale = 1.0
    copies = copies_of(model, levers)
    if levers.replicas and copies > _MAX_COPIES:
        replicas = round(levers.replicas * _MAX_COPIES / copies)
        scale = levers.replicas / replicas
        levers = levers._replace(replicas=replicas, traffic=levers.traffic / scale)

    system, workload, rows = changed(model, levers, draw)
    piece = model.traffic.piece[rows]
    stamps = _simulate_pieces(system, workload, piece)
    numbers = summed_up(model, stamps, workload, rows, among)
    numbers["requests_per_s"] *= scale
    numbers["output_tokens_per_s"] *= scale
    numbers["most_decoding"] /= copies_of(model, levers)  # the copies have workers of their own
    decoding = (stamps.done - stamps.first).sum() / max(busy_s(stamps.arrived, stamps.done, piece), _INSTANT_S)
    numbers["mean_batch"] = 1 + decoding / (system.decode.count or 1)  # as a request finds it, with itself
    return numbers


def _simulate_pieces(system: System, workload: Workload, piece: Array) -> Timestamps:
    """Return the simulated timestamps. The clients of a closed loop all finish one piece before they begin the next."""
    if not workload.clients or piece[0] == piece[-1]:
        return simulate(system, workload)
    parts = [simulate(system, workload.take(piece == number)) for number in np.unique(piece)]
    *arrays, work_s, preemptions = zip(*parts, strict=True)
    total_work_s = {str(name): total for name, total in pd.DataFrame(work_s).sum().items()}
    return Timestamps._make([*map(np.concatenate, arrays), total_work_s, sum(preemptions)])


def measured(model: Model, among: Array | None = None) -> dict[str, float]:
    """Return the numbers of `summed_up` for the run itself."""
    workload = model.draws[0].workload
    if model.sessions:
        workload = replace(workload, session=model.sessions.session_of)
    return summed_up(model, model.measured, workload, np.arange(len(workload)), among)


def latencies(model: Model, stamps: Timestamps, workload: Workload, rows: Array) -> dict[str, Array]:
    """Return each request's "ttft", "kv" time and "tpot", with NaN for what the model does not cover."""
    unknown = np.full(len(rows), np.nan)
    modelled_s = stamps.first - stamps.arrived + model.before_s[rows]
    times = {"ttft": modelled_s, "kv": unknown, "tpot": unknown}
    if model.covers == "kv":  # the time before the transfer is taken to stay as it was
        run = model.traffic.rows
        times["ttft"] = modelled_s + (run.prefill_done - run.received)[rows]
        times["kv"] = modelled_s
    elif model.shows is Shows.STAGES:
        times["kv"] = stamps.first - stamps.prefill_done
    if model.has_tpot:
        times["tpot"] = (stamps.done - stamps.first) / np.where(workload.output > 1, workload.output - 1, np.nan)
    return times


def summed_up(
    model: Model, stamps: Timestamps, workload: Workload, rows: Array, among: Array | None = None
) -> dict[str, float]:
    """Return the percentiles of the requests `among` the model's, the rates and each resource's utilisation.

    Rates run from the first arrival to the last answer, as a benchmark's do, but without the pauses. A key such as
    `used_link` is the share of the time that the resource's busiest instance would need. From 1 on, a backlog grows.
    """
    among = model.scored if among is None else among
    numbers: dict[str, float] = {}
    for name, time_s in latencies(model, stamps, workload, rows).items():
        counted = model.succeeded if name == "tpot" else among  # as in the budget, TPOT is of both routes
        numbers |= _percentiles(name, time_s[counted[rows]])

    piece = model.traffic.piece[rows]
    lasted_s = max(busy_s(stamps.arrived, stamps.done, piece), _INSTANT_S)
    opens = np.sort(np.unique(workload.session, return_index=True)[1]) if model.sessions else slice(None)
    offered_s = lasted_s if workload.clients else _arrival_span_s(stamps.arrived[opens], piece[opens])
    used = {f"used_{name}": work_s / offered_s for name, work_s in stamps.work_s.items()}
    served = model.served[rows]
    output_tokens = workload.output[served].sum() if model.traffic.rows.output.any() else math.nan
    return {
        **numbers,
        **used,
        **_of_sessions(model, stamps, workload, lasted_s / len(np.unique(piece))),
        "requests_per_s": served.sum() / lasted_s,
        "output_tokens_per_s": output_tokens / lasted_s,
        "utilisation": max(used.values(), default=0.0),
        "most_decoding": peak_held(stamps.first, stamps.done, piece, np.ones(len(rows))),
    }


def _of_sessions(model: Model, stamps: Timestamps, workload: Workload, makespan_s: float) -> dict[str, float]:
    """Return the share of the prompt tokens that were prefilled, the median session's time and the makespan."""
    numbers = dict.fromkeys(["miss_rate", "session_p50_s", "makespan_s"], math.nan)
    rows = model.traffic.rows
    if (rows.uncached < rows.size).any():
        numbers["miss_rate"] = max(stamps.uncached.sum() / workload.prompt.sum(), _INSTANT_S)
    if model.sessions:
        began = pd.Series(stamps.arrived).groupby(workload.session).min()
        ended = pd.Series(stamps.done).groupby(workload.session).max()
        numbers |= {"session_p50_s": float((ended - began).median()), "makespan_s": makespan_s}
    return numbers


def _percentiles(name: str, time_s: Array) -> dict[str, float]:
    known_s = time_s[np.isfinite(time_s)]
    values = np.percentile(known_s if len(known_s) else math.nan, PERCENTILES).clip(min=_INSTANT_S)
    return {f"{name}_p{level}_s": float(value) for level, value in zip(PERCENTILES, values, strict=True)}


def _arrival_span_s(arrived: Array, piece: Array) -> float:
    """Return the time over which an open loop's requests arrived, without the pauses."""
    gaps_s = np.diff(arrived)
    counted = regular_gaps(arrived, piece) & (gaps_s <= longest_usual_gap_s(arrived))
    return max(float(gaps_s[counted].sum()), _INSTANT_S)

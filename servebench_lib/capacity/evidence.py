"""What a run gives evidence on. Each function returns the reason to decline a prediction, or nothing."""

import numpy as np
import pandas as pd

from ..core.errors import Option
from ..core.table import rows_removed
from ..pipeline.fitted import RUN_NUMBER, FittedRun
from ..pipeline.model import MOST_UNEXPLAINED, Model
from ..pipeline.run import DECODE_WORKER, PREFILL_WORKER
from ..pipeline.thresholds import MIN_REQUESTS, WORTH_NAMING
from .flags import refusal
from .levers import ENGINE_LEVERS, Levers

_ONE_SYSTEM = 1.15
_MAY_HIDE_A_STAGE = 0.1  # of the time
BEFORE_THE_TRANSFER = {"prefill_speed", "prefill_workers", "offload_above"}
_OF_THE_LINK = {"link_speed", "skip_cached", "mend_slow_worker"}
_QUEUES = ("prefill_wait", "slot_wait", "memory_wait", "link_wait")


def cannot_simulate(pipeline: FittedRun, *, kv_only: bool) -> str:
    regimes = pipeline.kv_regimes if kv_only else pipeline.regimes
    if not pipeline.covered.any() or not np.median(pipeline.total_s[pipeline.covered]) > 0:
        return (
            "every request failed"
            if not pipeline.succeeded.any() and len(pipeline.run)
            else "the run has no time to first token"
        )
    if not pipeline.engine and not (regimes and (kv_only or pipeline.prefill[1])):
        return f"fitting the stages takes at least {MIN_REQUESTS} requests"
    if not all(regime.interval.timed for regime in regimes):
        return "the file does not give all arrival times"
    if rows_removed(pipeline.requests):
        return "rows were removed after loading, so a simulation would lack some of the traffic"
    reserving_s = pipeline.measured_s.get("memory_wait", 0) * (not kv_only and not pipeline.engine)
    if reserving_s > _MAY_HIDE_A_STAGE * pipeline.total_s[pipeline.covered].sum():
        return "requests wait for decode memory before their prefill, which the simulator does not model"
    return not_one_system(pipeline)


def not_one_system(pipeline: FittedRun) -> str:
    """Of runs that were joined: one set of costs must give each one's TPOT."""
    if (steps := pipeline.steps) is None or pipeline.first_run is None:
        return ""
    numbers, timed = pipeline.requests[RUN_NUMBER].to_numpy()[steps.batches.rows.position], steps.batches.timed
    ratios = pd.Series(steps.ratio[timed]).groupby(numbers[timed] + 1).median()
    if ratios.max() < _ONE_SYSTEM * ratios.min():
        return ""
    return (
        f"run {ratios.idxmax()!s} is slower than run {ratios.idxmin()!s} at equal load, so they are not of one system"
    )


def out_of_reach(model: Model, levers: Levers) -> str:
    checks = (_layout, _load) if model.colocated else (_layout, _link, _memory, _prefill, _decode, _routes, _load)
    return next(filter(None, (check(model, levers) for check in (*checks, _fits, refusal))), "")


def no_arrival_rate(model: Model | None) -> str:
    """Return the reason why the run has no traffic to multiply, or nothing. Only a sustained rate can be given then."""
    if model and model.traffic.at_once and not model.traffic.clients:
        return "the requests were sent all at once, so the run has no arrival rate to scale"
    return ""


def queued(model: Model) -> list[str]:
    """The parts at which the run shows a queue. A shorter wait does not show how one behaves."""
    queues = [*_QUEUES, "worker_wait"] if model.system.link.waits_for_local_prefill else _QUEUES
    return [part for part in queues if model.shares.get(part, 0) >= WORTH_NAMING]


def not_simulated(model: Model, time: str) -> str:
    if model.rough_waits:
        return f"too much of {time} is unexplained or known too roughly to simulate"
    return f"too much of {time} is unexplained"


def _hidden(model: Model, what: str) -> str:
    return f"{not_simulated(model, 'the time')}, and {what}" if model.shares["unexplained"] > _MAY_HIDE_A_STAGE else ""


def _layout(model: Model, levers: Levers) -> str:
    pulled = set(levers.pulled)
    if model.colocated:
        if pulled & (_OF_THE_LINK | {"prefill_workers", "offload_above"}):
            return "one engine served each request, with no prefill workers or KV transfer"
        if levers.decode_memory < 1 and not (levers.kv_cache_tokens or "kv_cache_tokens" in model.known):
            return "memory was never seen to run short, so its size is unknown"
        return ""
    if model.client_only and pulled & {*_OF_THE_LINK, "decode_memory", "decode_workers", "replicas", *ENGINE_LEVERS}:
        return "a client's timestamps do not show the link or the decode workers"
    if model.covers == "kv" and pulled & BEFORE_THE_TRANSFER:
        return "the run times only the transfers"
    return "this run has prefill and decode workers, not replicas" if levers.replicas else ""


def _link(model: Model, levers: Levers) -> str:
    link, rows = model.system.link, model.traffic.rows
    if levers.link_speed != 1 and not rows.size[rows.offloaded].any():
        return "the file gives no input_length, so the transfer cannot be told from its setup"
    if levers.link_speed != 1 or levers.skip_cached:
        if model.link_doubt:
            return model.link_doubt
        if not (link.per_token_s or link.fixed_s or link.setup_s):
            return "too few transfers have the timestamps to fit the link"
        if model.shares["unexplained"] > model.shares.get("copy", 0) + model.shares.get("link_wait", 0):
            return _hidden(model, "the link may be part of that") or _cached(model, levers)
    if levers.mend_slow_worker and not link.slow:
        return "no worker was found to be slow"
    return _cached(model, levers)


def _cached(model: Model, levers: Levers) -> str:
    rows = model.traffic.rows
    if levers.skip_cached and (rows.uncached == rows.size)[rows.offloaded].all():
        return "cache_hit is missing or zero, or looks wrong by being the whole length of every prompt"
    return ""


def _memory(model: Model, levers: Levers) -> str:
    if levers.decode_memory == 1 or levers.kv_cache_tokens or "kv_cache_tokens" in model.known:
        return ""
    if levers.decode_memory < 1:
        return "memory was never seen to run short, so its size is unknown"
    return _hidden(model, "a wait for memory may be part of that")


def _fits(model: Model, levers: Levers) -> str:
    engine, rows = model.system.decode.engine, model.traffic.rows
    capacity = ((levers.kv_cache_tokens or 0) * model.ranks or engine.kv_cache_tokens) * levers.decode_memory
    needs = (rows.size + rows.output * (engine.memory != "prompt"))[model.scored]
    too_large = capacity < engine.kv_cache_tokens and (needs > capacity).any()
    return "some of the requests would not fit in a worker's KV memory at all" if too_large else ""


def _prefill(model: Model, levers: Levers) -> str:
    pool, today = model.system.prefill, model.workers[PREFILL_WORKER]
    if pool is None or (levers.prefill_workers is None and levers.prefill_speed >= 1):
        return ""
    if pool.count:
        return "this run has no prefill workers of their own" if levers.prefill_workers and not today else ""
    if today is None and levers.prefill_workers:
        return "the run names no prefill workers and shows no queue for them, so their number is unknown"
    if levers.prefill_speed < 1 or (levers.prefill_workers or 0) < (today or 0):
        return "no queue for prefill shows, so the run cannot say where one would begin"
    return _hidden(model, "a queue for prefill may be part of that")


def _decode(model: Model, levers: Levers) -> str:
    today = model.workers[DECODE_WORKER]
    if today is None and (levers.decode_workers or set(levers.pulled) & set(ENGINE_LEVERS)):
        return "the run names no decode workers, so their number is unknown"
    if levers.decode_workers and levers.decode_workers < (today or 0) and not set(queued(model)) - {"prefill_wait"}:
        return "nothing queued at the decode workers, so the run cannot say where that would begin"
    return ""


def _routes(model: Model, levers: Levers) -> str:
    if levers.offload_above is not None and not model.fits_local:
        return "it takes enough requests on both routes, offloaded and colocated"
    return ""


def _load(model: Model, levers: Levers) -> str:
    clients = model.traffic.clients
    if levers.clients and not clients:
        return f"the run does not look like a closed loop; if it was one, give its clients ({Option.CLOSED_LOOP})"
    factor = levers.clients_of(model) / clients if clients else levers.traffic
    if factor != 1 and model.shares.get("queue", 0) > MOST_UNEXPLAINED:
        return "much of the time is spent in the client or proxy, whose queue the run does not show"
    if factor > 1 and not model.colocated and not queued(model):
        return "this run shows no contention, so it cannot say where contention would begin"
    return ""

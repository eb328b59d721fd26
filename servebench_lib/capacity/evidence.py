"""What a run gives evidence on. Each check returns the reason to decline a prediction, or "" if it has none."""

import numpy as np
import pandas as pd

from ..core.errors import Option
from ..core.table import rows_removed
from ..core.words import percent
from ..pipeline.fitted import RUN_NUMBER, FittedRun, Shows
from ..pipeline.model import MOST_UNEXPLAINED, Model
from ..pipeline.run import DECODE_WORKER, PREFILL_WORKER
from ..pipeline.thresholds import MIN_REQUESTS, WORTH_NAMING
from ..readers.limits import KV_CACHE
from .flags import refusal
from .levers import CHANGES, NEVER, Levers, Target, counts

_SAME_SYSTEM = 1.15  # the largest ratio between two runs' TPOT at equal load
_MAY_HIDE_A_STAGE = 0.1  # of the time
_FEW_MISSES = 0.05  # of the prompt tokens: less load has no more than those to gain
MANY_HITS = 0.5  # of the prompt tokens: losing them would double the work of prefill
QUEUES = ("prefill_wait", "slot_wait", "memory_wait", "link_wait")


def cannot_simulate(pipeline: FittedRun, *, kv_only: bool) -> str:
    """Return why nothing can be simulated from this run."""
    regimes = pipeline.kv_regimes if kv_only else pipeline.regimes
    total_s = pipeline.total_s[pipeline.covered]
    if len(pipeline.run) and not pipeline.succeeded.any():
        return "every request failed"
    if not (len(total_s) and np.median(total_s) > 0):
        return "the run has no time to first token"
    if not pipeline.engine and not (regimes and (kv_only or pipeline.prefill[1])):
        return f"fitting the stages takes at least {MIN_REQUESTS} requests"
    if not all(regime.interval.timed for regime in regimes):
        return "the file does not give all arrival times"
    if rows_removed(pipeline.requests):
        return "rows were removed after loading, so a simulation would lack some of the traffic"
    waits_for_memory = pipeline.measured_s.get("memory_wait", 0) > _MAY_HIDE_A_STAGE * total_s.sum()
    if waits_for_memory and not (kv_only or pipeline.engine):
        return "requests wait for decode memory before their prefill, which the simulator does not model"
    return _not_one_system(pipeline)


def _not_one_system(pipeline: FittedRun) -> str:
    """Return which of several joined runs differ, if one set of costs does not give each one's TPOT."""
    steps = pipeline.steps
    if steps is None or pipeline.first_run is None:
        return ""
    timed = steps.batches.timed
    run_numbers = pipeline.requests[RUN_NUMBER].to_numpy()[steps.batches.rows.position] + 1
    ratios = pd.Series(steps.ratio[timed]).groupby(run_numbers[timed]).median()
    if ratios.max() < _SAME_SYSTEM * ratios.min():
        return ""
    return (
        f"run {ratios.idxmax()!s} is slower than run {ratios.idxmin()!s} at equal load, so they are not of one system"
    )


def out_of_reach(model: Model, levers: Levers) -> str:
    """Return why this change cannot be predicted from a run that can be simulated."""
    of_stages = () if model.colocated else (_unseen, _link, _cached, _prefill, _decode, _routes)
    for check in (not_applicable, *of_stages, _faults, _sessions, _hits, _memory, _load, _fits, refusal):
        reason = check(model, levers)
        if reason:
            return reason
    return ""


def not_applicable(model: Model, levers: Levers) -> str:
    """Return what the change acts on that this run does not have."""
    targets = _targets(levers)
    if model.colocated and targets & {Target.LINK, Target.PREFILL_WORKERS}:
        return _unbuilt(levers)
    if model.covers == "kv" and targets & {Target.PREFILL, Target.PREFILL_WORKERS}:
        return "the run times only the transfers"
    if Target.SESSIONS in targets and not model.sessions:
        return "it takes a session_id, and a run in which one engine served each turn"
    if not model.colocated and Target.REPLICAS in targets:
        return _unseen(model, levers) or "this run has prefill and decode workers, not replicas"
    return ""


def _unbuilt(levers: Levers) -> str:
    """Return what a change lacks in order to give a colocated system its prefill workers."""
    if levers.offload_above is None:
        return "one engine served each request, with no prefill workers or KV transfer"
    if levers.offload_above != NEVER and not (levers.prefill_workers and levers.link_gbps):
        return f"offloading takes prefill workers ({Option.PREFILL_WORKERS}) and a link rate ({Option.LINK_GBPS})"
    return ""


def no_arrival_rate(model: Model | None) -> str:
    """Return why the run has no traffic to multiply. Only a sustained rate can be given then."""
    if model and model.senders.at_once and not model.traffic.clients:
        senders = "sessions" if model.sessions else "requests"
        return f"the {senders} were sent all at once, so the run has no arrival rate to scale"
    return ""


def not_simulated(model: Model, time: str) -> str:
    """Return the reason that too much of this time is missing from the simulation."""
    if model.rough_waits:
        return f"too much of {time} is unexplained or known too roughly to simulate"
    return f"too much of {time} is unexplained"


def _targets(levers: Levers) -> set[Target]:
    return {CHANGES[name].target for name in levers.pulled}


def _queues_seen(model: Model) -> set[str]:
    """Return the parts at which the run shows a queue. A shorter wait does not show how one behaves."""
    queues = [*QUEUES, "worker_wait"] if model.system.link.waits_for_local_prefill else QUEUES
    return {part for part in queues if model.shares.get(part, 0) >= WORTH_NAMING}


def _may_be_hidden(model: Model, what: str) -> str:
    if model.shares["unexplained"] <= _MAY_HIDE_A_STAGE:
        return ""
    return f"{not_simulated(model, 'the time')}, and {what} may be part of that"


def _unseen(model: Model, levers: Levers) -> str:
    if model.shows is Shows.CLIENT and _targets(levers) & {Target.LINK, Target.DECODE, Target.REPLICAS}:
        return "a client's timestamps do not show the link or the decode workers"
    return ""


def _faults(model: Model, levers: Levers) -> str:
    if levers.fix_faults and not model.fixes():
        return "the run shows no fault that the simulation can remove"
    if levers.mend_slow_worker and not model.system.link.slow:
        return "no worker was found to be slow"
    return ""


def _sessions(model: Model, levers: Levers) -> str:
    needs_cache = levers.router == "affinity" or levers.host_cache_tokens or levers.host_gbps
    if needs_cache and not model.simulates_sessions_cache:
        return f"the prefix cache cannot be simulated; {_what_the_cache_takes(model)}"
    if levers.host_cache_tokens and not levers.host_gbps:
        return f"a host cache takes the rate of its reloads ({Option.HOST_GBPS})"
    if levers.parallel_replies and not (model.sessions and model.sessions.reply_cost):
        return "replies were not seen to queue between turns, which takes tool_s"
    return ""


def _hits(model: Model, levers: Levers) -> str:
    """Return why a change would move a hit rate that the simulation holds fixed. An offload policy is still judged."""
    if model.hits_at_risk < MANY_HITS or model.covers == "kv" or not moves_the_hits(model, levers):
        return ""
    share = percent(model.hits_at_risk)
    return f"it would move the cache hits ({share} of tokens); {_what_the_cache_takes(model)}"


def moves_the_hits(model: Model, levers: Levers) -> bool:
    """Return whether a change alters how many sessions compete for a prefix cache, or which cache a turn meets."""
    clients = model.traffic.clients
    load = levers.clients_of(model) / clients if clients else levers.traffic
    today = counts(model)
    other_workers = any(count != today.get(name) for name, count in counts(model, levers).items())
    other_memory = model.colocated and (levers.kv_cache_tokens or levers.decode_memory != 1)
    other_load = load > 1 or (load < 1 and not model.hits_to_gain < _FEW_MISSES)
    return bool(other_load or levers.router or other_memory or (other_workers and levers.offload_above is None))


def _what_the_cache_takes(model: Model) -> str:
    if not model.colocated:
        return "a prefix cache is simulated only where one engine serves each turn"
    if not model.sessions:
        return f"log session_id ({Option.FIELDS})"
    return "log cache_hit and decode_worker"


def _link(model: Model, levers: Levers) -> str:
    if levers.link_speed == 1 and not (levers.skip_cached or levers.link_gbps):
        return ""
    link = model.system.link
    rows = model.traffic.rows
    if levers.link_speed != 1 and not rows.size[rows.offloaded].any():
        return "the file gives no input_length, so the transfer cannot be told from its setup"
    if model.link_doubt:
        return model.link_doubt
    if not (link.per_token_s or link.fixed_s or link.setup_s):
        return "too few transfers have the timestamps to fit the link"
    if model.shares["unexplained"] > model.shares.get("copy", 0) + model.shares.get("link_wait", 0):
        return _may_be_hidden(model, "the link")
    return ""


def _cached(model: Model, levers: Levers) -> str:
    rows = model.traffic.rows
    if levers.skip_cached and (rows.uncached == rows.size)[rows.offloaded].all():
        return "cache_hit is missing or zero, or looks wrong by being the whole length of every prompt"
    return ""


def _memory(model: Model, levers: Levers) -> str:
    if levers.decode_memory == 1 or levers.kv_cache_tokens or KV_CACHE in model.known:
        return ""
    if levers.decode_memory < 1:
        return "memory was never seen to run short, so its size is unknown"
    return "" if model.colocated else _may_be_hidden(model, "a wait for memory")


def _fits(model: Model, levers: Levers) -> str:
    engine = model.system.decode.engine
    rows = model.traffic.rows
    capacity = (levers.kv_cache_tokens or 0) * model.ranks or engine.kv_cache_tokens
    capacity *= levers.decode_memory
    needed = rows.size if engine.memory == "prompt" else rows.size + rows.output
    if capacity < engine.kv_cache_tokens and (needed[model.scored] > capacity).any():
        return "some of the requests would not fit in a worker's KV memory at all"
    return ""


def _prefill(model: Model, levers: Levers) -> str:
    pool = model.system.prefill
    today = model.workers[PREFILL_WORKER]
    if pool is None or (levers.prefill_workers is None and levers.prefill_speed >= 1):
        return ""
    if pool.count:
        return "this run has no prefill workers of their own" if levers.prefill_workers and not today else ""
    if today is None and levers.prefill_workers:
        return "the run names no prefill workers and shows no queue for them, so their number is unknown"
    if levers.prefill_speed < 1 or (levers.prefill_workers or 0) < (today or 0):
        return "no queue for prefill shows, so the run cannot say where one would begin"
    return _may_be_hidden(model, "a queue for prefill")


def _decode(model: Model, levers: Levers) -> str:
    today = model.workers[DECODE_WORKER]
    sets_a_limit = any(CHANGES[name].setting for name in levers.pulled)
    if today is None and (levers.decode_workers or sets_a_limit):
        return "the run names no decode workers, so their number is unknown"
    fewer = levers.decode_workers and levers.decode_workers < (today or 0)
    if fewer and _queues_seen(model) <= {"prefill_wait"}:
        return "nothing queued at the decode workers, so the run cannot say where that would begin"
    return ""


def _routes(model: Model, levers: Levers) -> str:
    if levers.offload_above is not None and not model.fits_local:
        return "it takes enough requests on both routes, offloaded and colocated"
    if levers.offload_above == NEVER and not (model.workers[PREFILL_WORKER] and model.workers[DECODE_WORKER]):
        return "the run does not show how many workers would serve without offloading"
    return ""


def _load(model: Model, levers: Levers) -> str:
    clients = model.traffic.clients
    if levers.clients and not clients:
        return f"the run does not look like a closed loop; if it was one, give its clients ({Option.CLOSED_LOOP})"
    factor = levers.clients_of(model) / clients if clients else levers.traffic
    if factor != 1 and model.shares.get("queue", 0) > MOST_UNEXPLAINED:
        return "much of the time is spent in the client or proxy, whose queue the run does not show"
    if factor > 1 and not model.colocated and not _queues_seen(model):
        return "this run shows no contention, so it cannot say where contention would begin"
    return ""

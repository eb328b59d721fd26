"""What a simulation takes for granted, as caveats. Predictions and plans share them."""

import math
from collections.abc import Iterator

import numpy as np

from ..core.errors import Option
from ..core.words import counted, heading, in_words, percent, times
from ..pipeline.causes import PARTS
from ..pipeline.fitted import Shows
from ..pipeline.model import Model
from ..readers.limits import BUDGET, CAP, KV_CACHE
from .actions import more_memory
from .baseline import Baseline
from .evidence import MANY_HITS, moves_the_hits
from .flags import flags_of
from .levers import LINK_EFFICIENCY, NEVER, Levers

_SOME_HITS = 0.25  # of the prompt tokens
_NOTABLE_MISS = 1.25
_FAR_PAST = 1.5  # times the run's largest batch


def change_caveats(model: Model, levers: Levers) -> Iterator[tuple[str, str]]:
    """Yield what the simulation of this change assumes about the parts that it adds."""
    yield from memory_caveats(model, levers)
    rerouted = levers.offload_above is not None and model.hits_at_risk + model.simulates_sessions_cache >= MANY_HITS
    if rerouted or (model.hits_at_risk >= _SOME_HITS and moves_the_hits(model, levers)):
        yield "hits_fixed", "Each request's cache hit is held as it was."
    if model.sessions and (levers.replicas or 1) > 1 == model.system.decode.count and not levers.router:
        yield "router_assumed", "The replicas are simulated behind a least-loaded router."
    if levers.link_gbps and levers.offload_above != NEVER:
        text = f"Transfers are assumed to get {percent(LINK_EFFICIENCY)} of the link's rate"
        yield "link_assumed", text + (", and prefill workers to have this engine's costs." if model.colocated else ".")


def lower_bound_caveat(model: Model) -> tuple[str, str]:
    """Return the caveat for a result that a KV cache larger than the simulated one would improve."""
    least = f"{model.per_engine(KV_CACHE):,}"
    return "cache_lower_bound", f"Nothing was evicted, so the KV cache is simulated at its least size, {least} tokens."


def memory_caveats(model: Model, levers: Levers) -> Iterator[tuple[str, str]]:
    """Yield how to get this change's larger KV cache, and what the simulation leaves out of that."""
    way = more_memory(model, levers)
    if not way.words(model):
        return
    text = f"The larger KV cache takes {way.words(model)}"
    if way.tensor_parallelism > 1:
        flag = model.ran_with.flag(KV_CACHE, model.scheduler or "vllm")
        text += f", whose effect on speed is not simulated. A higher {flag} adds a little."
    elif model.ran_with.kv_value_bytes:
        text += "; check accuracy."
    else:
        text += ", if not set already; check accuracy."
    yield "kv_cache_size", text


def simulation_caveats(
    baseline: Baseline, levers: Levers, past_busiest: float, *, adds_load: bool
) -> Iterator[tuple[str, str]]:
    """Yield what a simulation with these changes takes for granted."""
    model = baseline.model
    if model is None:
        return
    if model.traffic.clients_from == "arrivals":
        clients = counted(baseline.clients, "client")
        yield (
            "closed_loop",
            f"This looks like a closed loop of {clients}. Otherwise set {Option.CLOSED_LOOP} to 0.",
        )
    misses = np.abs(np.log(baseline.check["ratio"]))
    if misses.max() > math.log(_NOTABLE_MISS):
        metric = str(misses.idxmax())
        ratio = times(baseline.check["ratio"][metric])
        yield "rough_fit", f"Simulated {heading(metric.removesuffix('_s'))} is {ratio} the measured."
    if baseline.requests < baseline.of_requests:
        yield "sampled", f"The simulation uses {baseline.requests:,} of the {baseline.of_requests:,} requests."
    if model.colocated:
        yield from _settings_caveats(model, levers)
    elif adds_load and _unlimited_resources(model, levers):
        unlimited = in_words(_unlimited_resources(model, levers))
        yield "no_limit_seen", f"The run shows no limit to {unlimited}; more load may reach one."
    if past_busiest > _FAR_PAST and model.has_tpot:
        yield "extrapolated", f"This extrapolates to {times(past_busiest)} the largest batch."


def _settings_caveats(model: Model, levers: Levers) -> Iterator[tuple[str, str]]:
    assumed = []
    for name in (CAP, BUDGET, KV_CACHE):
        if name not in model.known and name not in levers.pulled:
            value = model.per_engine(name)
            unlimited = "unlimited KV cache" if name == KV_CACHE else "no sequence limit"
            assumed.append(flags_of(model, {name: value}) if value < math.inf else unlimited)
    if assumed:
        yield "assumed_settings", f"The simulation assumes {in_words(assumed)}."
    if assumed or set(model.known.values()) - {"given"}:
        yield "no_log", f"Pass the server log ({Option.LOGS}) to check limits."


def _unlimited_resources(model: Model, levers: Levers) -> list[str]:
    system = model.system
    has_limit = {"prefill_wait": bool(not system.prefill or system.prefill.count)}
    if model.shows is Shows.STAGES:
        has_limit["link_wait"] = system.link.sharing != "none"
        has_limit["memory_wait"] = bool(model.per_engine(KV_CACHE) < math.inf or levers.kv_cache_tokens)
    return [PARTS[part].resource for part, limited in has_limit.items() if not limited]

"""From the fit of one engine to the simulator's input: the fit itself, or with a random generator a refit."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..core.stats import Array
from ..core.table import block_size
from ..engine.system import Pool, System, Workload
from .calibration import in_engine, with_budget
from .colocated import EngineFit, with_faults, workload_on
from .run import DECODE_WORKER, PREFILL_WORKER, Run
from .session_cache import CacheFit
from .settings import SETTINGS, RanWith
from .steps import StepFit
from .thresholds import CAPACITY_ERROR
from .traffic import Traffic

Rng = np.random.Generator | None
_SLOPE_ERROR = 0.15  # of what a larger batch adds to a step, since real costs are only roughly linear
_SECOND_TIER = 1.25  # times the KV cache


class Draw(NamedTuple):
    """One input of the simulator."""

    system: System
    workload: Workload


class ColocatedDraws:
    """The draws of a run whose requests were each served by one engine. Each has resampled residuals."""

    def __init__(self, fit: EngineFit, traffic: Traffic, requests: pd.DataFrame, cache: CacheFit | None) -> None:
        self._fit = fit
        self._cache = cache
        self._traffic = traffic
        self._blocks = _blocks(requests.take(traffic.rows.position))
        self.known = fit.known
        self.workers = {PREFILL_WORKER: None, DECODE_WORKER: (fit.system.decode.count or 1) * fit.ran_with.replicas}
        self.tuned_on = np.zeros(len(traffic.rows), bool)

    def draw(self, rng: Rng) -> Draw:
        """Return the fit itself, or with `rng` what another run might have given."""
        fit = self._fit
        system = self._redrawn(rng) if rng else fit.system
        workload = workload_on(system, fit.steps, self._traffic)
        ratio = _resampled_noise(fit.steps, len(workload), or_seeded(rng))
        if fit.limit == "kv_cache":  # the simulation has its own preemptions
            ratio = np.minimum(ratio, 1)
        workload = replace(workload, steps=np.rint(workload.steps * ratio).astype(int), **self._blocks)
        workload = replace(workload, overhead_factor=or_seeded(rng).lognormal(0, fit.overhead_spread, len(workload)))
        return Draw(_as_replicas(self._with_second_tier(system), fit.ran_with), workload)

    def _with_second_tier(self, system: System) -> System:
        """Return the system with a host tier, if the sessions found far more than its KV cache can hold."""
        cache = self._cache
        if cache and cache.tokens.low > _SECOND_TIER * self._fit.engine.kv_cache_tokens:
            return system.with_decode(host_cache_tokens=np.nan_to_num(cache.tokens.value, nan=np.inf))
        return system

    def _redrawn(self, rng: np.random.Generator) -> System:
        fit = self._fit
        steps = fit.steps.redrawn(rng)
        system = fit.rival if fit.rival and rng.random() < 1 / 3 else fit.system
        budget = fit.other_budget if fit.other_budget and rng.random() < 1 / 3 else fit.engine.max_num_batched_tokens
        system = with_budget(with_faults(system, steps), steps.tilted(error_factor(rng, _SLOPE_ERROR)), budget)
        capacity = fit.engine.kv_cache_tokens * error_factor(rng, self._capacity_error())
        if rng.random() < 1 / 3:  # a concave cost must level off somewhere, and the run shows no larger batch
            system = system.with_decode(all_experts_batch=float(steps.batches.running.max()))
        return system.with_decode(free_tokens=steps.free_tokens, kv_cache_tokens=capacity)

    def _capacity_error(self) -> float:
        """Return the log-normal spread of the KV cache's size."""
        if self.known.get("kv_cache_tokens") == "given":
            return 0.0
        if not (self._cache and self._cache.vague) or self._fit.limit == "kv_cache":  # whose waits show the size
            return CAPACITY_ERROR
        _, low, high = self._cache.tokens
        return float(np.log(high / low)) / 4  # a 95% interval is four of them wide


def _resampled_noise(steps: StepFit, count: int, rng: np.random.Generator) -> Array:
    """Return factors of TPOT that are drawn from the fit's residuals. Those of short replies are mostly jitter."""
    rows = steps.problem.rows
    weight = steps.problem.weight(rows)
    return np.asarray(rng.choice(steps.noise[rows], count, p=weight / weight.sum()))


def _as_replicas(system: System, ran_with: RanWith) -> System:
    """Return the separate servers that a fit took for one engine.

    Each has its share of the limits and of the load, so a unit of its own load costs that many times as much. The fit
    counted the rest of a request's own prefill as overhead.
    """
    replicas = ran_with.replicas
    if replicas == 1:
        return system
    engine = system.decode.engine
    pooled = engine.cost
    prefill_first = ran_with.scheduler == "sglang" and ran_with.ranks == 1
    root_s = pooled.per_root_sequence_s * replicas**0.5
    cost = in_engine(pooled.scaled(replicas)._replace(step_s=pooled.step_s, per_root_sequence_s=root_s), prefill_first)
    summed = (*SETTINGS, "all_experts_batch", "cliff_batch")
    limits = {name: np.rint(getattr(engine, name) / replicas).item() for name in summed}
    added_s = cost.per_prompt_s + cost.per_prefill_step_s - pooled.per_prompt_s - pooled.per_prefill_step_s
    added_per_token_s = cost.per_prefill_token_s - pooled.per_prefill_token_s
    return replace(
        system,
        decode=Pool(replace(engine, cost=cost, prefill_first=prefill_first, **limits), replicas),
        overhead_s=max(system.overhead_s - added_s, 0),
        overhead_per_token_s=max(system.overhead_per_token_s - added_per_token_s, 0),
    )


def _blocks(requests: pd.DataFrame) -> dict[str, Any]:
    """Return the full blocks of each prompt, if the run has hashes and used its prefix cache."""
    hashed = "hash_ids" in requests and requests["hash_ids"].map(np.ndim).all() and requests["cache_hit"].any()
    size = block_size(requests) if hashed else None
    if not size:
        return {}
    counts = requests["input_length"].fillna(0) // size
    full = [tuple(hashes[: int(count)]) for hashes, count in zip(requests["hash_ids"], counts, strict=True)]
    return {"blocks": np.fromiter(full, object), "block_tokens": size}


def picked(values: Array, of: Run, rows: Run, missing: float) -> Array:
    """Return the values `of` some requests, for these `rows`."""
    return np.asarray(np.r_[values, missing][pd.Index(of.position).get_indexer(pd.Index(rows.position))])


def error_factor(rng: Rng, spread: float) -> float:
    """Return a random factor with this log-normal spread, or 1 for the fit itself."""
    return rng.lognormal(0, spread) if rng else 1.0


def or_seeded(rng: Rng) -> np.random.Generator:
    """Return a refit's generator, or the one with which the fit itself resamples its residuals."""
    return rng or np.random.default_rng(0)

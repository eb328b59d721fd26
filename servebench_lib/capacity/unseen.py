"""Costs that a run cannot show, and how far they widen an interval on one side or the other.

Another token budget cuts prompts into chunks of a size that the run may never have had. A step's time is only roughly
linear in those, and near saturation a small error there is a large one in the queue. So both ends are simulated.

Below the batches that the run had, an MoE model's step loads fewer experts, and may shrink as the batch's square root.
"""

import math
from collections.abc import Iterable

import numpy as np

from ..core.stats import Estimate
from ..engine.system import Engine
from ..pipeline.model import Model
from .baseline import MODEL_ERROR
from .levers import Levers, with_settings

_FIXED_COST_ERROR = 2.0  # the factor within which the cost of the steps that are added or saved is known
_NEGLIGIBLE = 1.05


def chunk_cost_ends(model: Model, levers: Levers) -> list[Levers]:
    """Return the change with prefill as fast and as slow as the run allows, or nothing if that hardly matters."""
    if not (model.colocated and levers.max_num_batched_tokens):
        return []
    systems = model.system, with_settings(model.system, levers, model.ranks)
    shorter_s, longer_s = sorted(_prefill_s(model, system.decode.engine) for system in systems)
    factor = _FIXED_COST_ERROR ** (1 - shorter_s / (longer_s or math.inf))
    if factor < _NEGLIGIBLE:
        return []
    return [levers._replace(prefill_speed=levers.prefill_speed * speed) for speed in (factor, 1 / factor)]


def small_batch_end(model: Model, batch_moved: float) -> float:
    """Return the least ratio of a step's time to the fitted one, where the mean batch is this many times the run's."""
    return math.sqrt(np.fmin(batch_moved / model.small_batch, 1))


def widened_by(estimate: Estimate, ratios: Iterable[float]) -> Estimate:
    """Return a positive estimate widened, on each side, by the `ratios` of other outcomes to the fitted one."""
    moved = [0.0, *(math.log(ratio) * (1 + MODEL_ERROR) for ratio in ratios if ratio > 0)]
    if not any(moved):
        return estimate
    value, low, high = estimate
    below = math.hypot(math.log(value / low), min(moved))
    above = math.hypot(math.log(high / value), max(moved))
    return Estimate(value, value / math.exp(below), value * math.exp(above))


def _prefill_s(model: Model, engine: Engine) -> float:
    """Return the mean time of a prompt's steps under this engine's budget, at today's costs."""
    rows = model.traffic.rows
    cost = model.system.decode.engine.cost
    steps = np.ceil(rows.uncached / engine.max_num_batched_tokens).clip(1) if engine.chunked_prefill else 1
    return float(np.mean(cost.prefill_s(rows.size, rows.uncached) + steps * (cost.step_s + cost.per_prefill_step_s)))

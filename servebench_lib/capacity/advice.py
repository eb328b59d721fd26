"""What to do about a run: the changes to try, their order, the one to advise, and whether any is needed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import Any

from ..pipeline.budget import Budget
from ..pipeline.model import Model
from ..pipeline.settings import LIMITS
from ..readers.limits import BUDGET
from .baseline import Baseline
from .evidence import QUEUES, not_applicable
from .flags import accepted
from .levers import CHANGES, Cost, Levers, larger_budget
from .predictions import RATES, WhatIf

_WORTH_TRYING = 0.9  # of today's latency
_NET_GAIN = 0.95  # of today's, for the geometric mean of an objective's metrics
_CLEARLY_WORSE = 1.05
_LITTLE_QUEUEING = 1 / 3  # of TTFT
_FEW_FAILURES = 0.01
TTFT = ("p50_s", "p90_s")
TPOT = ("tpot_p50_s", "tpot_p90_s")


def usual_changes(model: Model) -> list[Levers]:
    """Return the changes that an operator could make to this system, each on its own."""
    changes = [Levers(**{name: value}) for name, change in CHANGES.items() for value in change.usual(model)]
    possible = [accepted(model, levers) for levers in changes if not not_applicable(model, levers)]
    return [levers for levers in dict.fromkeys(possible) if levers.pulled]


def advised(result: WhatIf, budget: Budget) -> WhatIf:
    """Return the predictions of the usual changes in order, with the one to try and whether the run is healthy."""
    made = sorted(result.made, key=lambda prediction: score(result, prediction))
    helpful = [prediction for prediction in made if helps(result, prediction)]
    without_gpus = [prediction for prediction in helpful if prediction.gpus == 1]
    first = [prediction for prediction in without_gpus if not _buys_second_best(result, prediction, helpful)]
    fixes = [prediction for prediction in first if result.changes[prediction.lever].removes_a_fault]
    order = list(dict.fromkeys(each.lever for each in (*fixes, *first, *helpful, *made, *result.predictions)))
    healthy = not without_gpus and _nothing_is_wrong(result.baseline, budget)
    return replace(
        result,
        rows=result.rows.set_index("lever").loc[order].reset_index(),
        advice=order[0] if helpful and not healthy else None,
        healthy=healthy,
    )


def metrics_of(objective: str, prediction: Any) -> tuple[str, ...]:
    """Return the columns that measure an objective. Throughput is in tokens, if the run counts them."""
    if objective == "throughput":
        return ("output_tokens_per_s",) if prediction.output_tokens_per_s > 0 else ("requests_per_s",)
    return {"tpot": TPOT, "makespan": ("makespan_s",)}.get(objective, TTFT)


def ratio(prediction: Any, metric: str) -> float:
    """Return a metric's ratio to that with no change, turned so that below 1 is better."""
    change: float = getattr(prediction, metric) / getattr(prediction, f"baseline_{metric}")
    return 1 / change if metric in RATES else change


def gains(result: WhatIf, prediction: Any) -> list[str]:
    """Return the metrics for which a change is worth trying.

    Removing a fault is judged on TTFT and TPOT as well. Where few requests waited, a higher limit or more GPUs show
    only in the tail, so those are judged on p99 too.
    """
    levers = result.changes[prediction.lever]
    metrics = metrics_of(result.optimize, prediction)
    found = []
    if score(result, prediction) < _NET_GAIN and not keeps_up(result):
        found = _improved(prediction, metrics)
    if levers.removes_a_fault:
        return list(dict.fromkeys(found + _improved(prediction, (*TTFT, *TPOT))))
    adds_room = lifts_the_limit(result, prediction) or prediction.gpus > 1
    if metrics == TTFT and adds_room and score(result, prediction) < _CLEARLY_WORSE:
        return found or _improved(prediction, ["p99_s"])
    return found


def losses(prediction: Any) -> list[str]:
    """Return the first metric of TTFT, of TPOT and of throughput that a change clearly makes worse."""
    found = []
    for metrics in (TTFT, TPOT, metrics_of("throughput", prediction)):
        worse = [name for name in metrics if name in prediction.worse and ratio(prediction, name) > _CLEARLY_WORSE]
        found += worse[:1]
    return found


def helps(result: WhatIf, prediction: Any) -> bool:
    """Return whether a change is worth trying, and the run can promise its gain."""
    return bool(gains(result, prediction)) and not prediction.at_best


def lifts_the_limit(result: WhatIf, prediction: Any) -> bool:
    """Return whether a change raises the limit that the run reached."""
    model = result.baseline.model
    return bool(model and model.limit and LIMITS[model.limit] in result.changes[prediction.lever].pulled)


def is_overloaded(baseline: Baseline, utilisation: float) -> bool:
    """Return whether requests arrive faster than they are served."""
    return bool(utilisation >= 1 and has_arrival_rate(baseline))


def keeps_up(result: WhatIf) -> bool:
    """Return whether throughput is optimized although the arrivals set it, so that no change can raise it."""
    baseline = result.baseline
    if result.optimize != "throughput" or not has_arrival_rate(baseline):
        return False
    return not is_overloaded(baseline, baseline.unchanged()["utilisation"][0])


def small_budget(model: Model, budget: Budget) -> dict[str, int] | None:
    """Return a token budget that slows prefill, a typical prompt's steps with it, and a better one."""
    engine = budget.pipeline.engine
    if not (engine and engine.steps_per_prompt):
        return None
    today = round(model.per_engine(BUDGET))
    larger = accepted(model, Levers(max_num_batched_tokens=larger_budget(today))).max_num_batched_tokens
    return {"today": today, "steps": engine.steps_per_prompt, "larger": larger} if larger else None


def has_arrival_rate(baseline: Baseline) -> bool:
    """Return whether the run is a steady open loop."""
    return bool(baseline.model and not (baseline.clients or baseline.model.senders.at_once))


def _improved(prediction: Any, metrics: Sequence[str]) -> list[str]:
    """Return the metrics that clearly gain enough. A small gain in throughput is worth it only without more GPUs."""
    clear = [name for name in metrics if name in prediction.better]
    enough = _NET_GAIN if metrics[0] in RATES and prediction.gpus == 1 else _WORTH_TRYING
    return [name for name in clear if ratio(prediction, name) < enough]


def score(result: WhatIf, prediction: Any) -> float:
    """Return the geometric mean of the objective's ratios, so that a gain at p50 does not hide a loss at p90.

    An offload policy is judged at p90 alone, since the median request is one that it hardly touches.
    """
    metrics = metrics_of(result.optimize, prediction)
    ratios = [ratio(prediction, metric) for metric in (metrics[-1:] if prediction.both_routes else metrics)]
    return geometric_mean(ratios) if all(each > 0 for each in ratios) else math.inf


def _buys_second_best(result: WhatIf, prediction: Any, helpful: Sequence[Any]) -> bool:
    """Return whether a change is a faster network, and more GPUs would gain more. Neither is free."""
    costs = {CHANGES[name].cost for name in result.changes[prediction.lever].pulled}
    own = score(result, prediction)
    return Cost.NETWORK in costs and any(other.gpus != 1 and score(result, other) < own for other in helpful)


def _nothing_is_wrong(baseline: Baseline, budget: Budget) -> bool:
    """Return whether a run that the model explains shows no limit, overload, long queue, large anomaly or failures."""
    model = baseline.model
    if model is None or baseline.declined or baseline.covers != "ttft":
        return False
    waits = ["queue", *QUEUES]
    if not model.colocated:  # on one engine, that is only the wait for the next step
        waits.append("worker_wait")
    signs = [
        model.limit,
        is_overloaded(baseline, baseline.unchanged()["utilisation"][0]),
        budget.parts["share"][waits].sum() > _LITTLE_QUEUEING,
        budget.anomalies["large"].any(),
        budget.sessions and (budget.sessions.wastes_the_cache or budget.sessions.waits_outside),
        budget.failed_share > _FEW_FAILURES,
        model.colocated and not model.has_tpot and len(budget.tpot_s),
    ]
    return not any(signs)

"""Did the workload change or the system, and how much of the change in latency comes from each?"""

import math
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..capacity.baseline import MODEL_ERROR, Baseline
from ..capacity.outcomes import summed_up
from ..core.stats import Array, Estimate, interval_of_draws
from ..engine.simulation import simulate
from ..pipeline.model import Model
from .changes import Row, ratio_in
from .costs import compare_costs
from .intervals import clearly_beyond, ratio_of
from .parts import moved_parts
from .sides import Sides
from .system import limit_differences, one_sided_anomalies, setting_differences, worker_differences
from .workload import Difference

BEYOND_CHANCE = 1.15  # on the same workload, a change this large is the system's even if no cost shows it
MAX_COST_INTERVAL = 1.5  # an interval that reaches this ratio rules nothing out
_POLICY = ("offload_above", "offloaded_share")
MOSTLY = 0.75  # of a change, on a log scale


class Split(NamedTuple):
    """What differs between two sides.

    Attributes:
        differences: Those of the workload, then those of the system with the largest first.
        costs: Each cost's ratio at equal work, whether it changed or not.
        separable: False if the runs cannot tell a change in the workload from one in the system.
        amounts: If both changed, the `ratio` of TTFT p50 and of TPOT p50, as a simulated factor from the `workload`
            times one from the `system`. It is empty if a run cannot be simulated.
        anomalies: Those of the runs' fits that only one `side` has.
    """

    differences: list[Difference]
    costs: dict[str, Estimate]
    separable: bool
    amounts: pd.DataFrame
    anomalies: pd.DataFrame

    @property
    def changed(self) -> list[str]:
        """The kinds of difference: "workload", "system", both or neither."""
        return list(dict.fromkeys(each.kind for each in self.differences))


def split_of(
    sides: Sides, known: list[Difference], moved: list[Row], settings: pd.DataFrame, parts: pd.DataFrame
) -> Split:
    """Return what differs, given the differences that are `known` from the requests and the measures that `moved`."""
    workload = [each for each in known if each.kind == "workload"]
    costs, system = compare_costs(sides)
    system += [each for each in known if each.kind == "system"]
    system += [*worker_differences(sides), *limit_differences(sides), *setting_differences(settings)]
    system.sort(key=lambda each: -np.nan_to_num(abs(math.log(each.ratio.value))))
    policy = [each for each in system if each.what in _POLICY]
    if policy:  # it moves instances between roles, so fewer of one kind is no loss in itself
        others = [each._replace(worse=None) if each.what.endswith("_workers") else each for each in system]
        system = policy + [each for each in others if each.what not in _POLICY]
    load_known = all(run.load.per_s > 0 or run.load.clients for run in sides.runs)
    differences = workload + system
    if load_known and not differences:
        differences = _unexplained_change(sides, moved)

    separable = load_known or bool(system)
    if separable and {each.kind for each in differences} == {"workload"}:
        main_cost = "prefill" if sides.baseline[0].budget.covers == "ttft" else "copy"
        precise = all(max(ratio.high, 1 / ratio.low) < MAX_COST_INTERVAL for ratio in costs.values())
        unmodelled = moved_parts(parts).index[:1].isin(["queue", "unexplained"]).any()
        failures_moved = any(row["metric"] == "failed" for row in moved)
        separable = main_cost in costs and precise and not unmodelled and not failures_moved
    amounts = pd.DataFrame(_simulate_split(sides) if workload and system else [])
    return Split(differences, costs, separable, amounts, one_sided_anomalies(sides))


def _unexplained_change(sides: Sides, moved: list[Row]) -> list[Difference]:
    """Return the cause of a clear change that nothing measured explains: the requests' timing, or else the system."""
    row = next(filter(_beyond_chance, moved), None)
    if row is None:
        return []
    for simulated in _simulate_split(sides) if row["stat"] == "p50" else []:
        if simulated["metric"] == row["metric"] and math.log(simulated["workload"].value, row["ratio"]) > MOSTLY:
            return [Difference("workload", "timing")]
    return [Difference("system", "unknown", worse=row["verdict"] == "worse")]


def _beyond_chance(row: Row) -> bool:
    if row["stat"] == "share":  # a tail that both sides have may thicken by chance
        return bool(row["metric"] != "stuck" or min(row["baseline"], row["candidate"]) == 0)
    return clearly_beyond(ratio_in(row), BEYOND_CHANCE)


def _simulate_split(sides: Sides) -> list[dict[str, Any]]:
    """Simulate each run's requests on each run's fitted system. The result is empty unless both can be simulated.

    In a queue the two changes multiply each other, so each gets the mean of its effects with and without the other.
    """
    before = sides.baseline[0].budget
    after = sides.candidate[0].budget
    fits = [Baseline.of(budget.pipeline, None) for budget in (before, after)]
    models = [fit.model for fit in fits if fit.model and not fit.declined]
    if len(models) < 2 or len({(model.shows, model.covers) for model in models}) > 1:
        return []
    draws = range(min(len(model.draws) for model in models))
    results = pd.DataFrame(_replay(*case) for case in product(draws, models, models))
    ratios = {
        before.covers: after.time["p50_s"] / before.time["p50_s"],
        "tpot": ratio_of(before.tpot["p50_s"], after.tpot["p50_s"]),
    }
    rows = []
    for metric, ratio in ratios.items():
        logs = np.log(results[f"{metric}_p50_s"].to_numpy()).reshape(-1, 2, 2)  # by draw, workload and system
        if np.isfinite(logs).all():
            workload = _factor(logs[:, 1, :] - logs[:, 0, :])
            system = _factor(logs[:, :, 1] - logs[:, :, 0])
            rows.append({"metric": metric, "ratio": ratio, "workload": workload, "system": system})
    return rows


def _factor(log_effects: Array) -> Estimate:
    """Return one change's factor. Its effects have a row for each draw and a column for each order of the changes."""
    order_error = np.ptp(log_effects[0]) / 2
    return interval_of_draws(np.exp(log_effects.mean(axis=1)), order_error, MODEL_ERROR * log_effects[0].mean())


def _replay(draw: int, workload_from: Model, system_from: Model) -> dict[str, float]:
    workload = workload_from.draws[draw].workload
    system = system_from.draws[draw].system
    own = workload_from.system
    slowness = system_from.draws[draw].workload.slowness  # a fault of the system, though its requests hold it
    workload = replace(workload, slowness=slowness[np.arange(len(workload)) * len(slowness) // len(workload)])
    unrouted = np.full(len(workload), -1)  # with another number of workers, the recorded routing does not apply
    if system.prefill and own.prefill and system.prefill.count != own.prefill.count:
        workload = replace(workload, prefill_worker=unrouted)
    if system.decode and own.decode and system.decode.count != own.decode.count:
        workload = replace(workload, decode_worker=unrouted)
    if system.local_prefill is None or own.local_prefill is None:
        system = replace(system, local_prefill=own.local_prefill)
    return summed_up(workload_from, simulate(system, workload), workload, np.arange(len(workload)))

"""Did the workload change, or the system, and how much of a change in latency comes from each?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ..capacity.baseline import MODEL_ERROR, Baseline
from ..capacity.outcomes import summed_up
from ..core.stats import Estimate, interval_of_draws
from ..engine.simulation import simulate
from ..pipeline.budget import Budget
from ..pipeline.model import Model
from .system import compare_systems
from .verdict import Overall
from .workload import Difference, Load

KINDS = ("workload", "system")
_BEYOND_CHANCE = 1.15  # a change at least this large, on the same workload, is the system's even if no cost shows it
_NEARLY_ALL = 0.75  # of a change, on a log scale
_UNMODELLED = ("queue", "unexplained")
_SAME_SETTING = 0.05  # measured ones, such as the KV cache's size, differ a little between starts


@dataclass(frozen=True)
class Split:
    """What differs between two sides.

    Attributes:
        differences: The workload's, then the system's with the largest first.
        costs: Each cost's factor at equal work, whether it changed or not.
        separable: False if the workload changed, and the runs cannot show whether the system did too.
        amounts: A row each for TTFT and time per token: the `ratio` of the medians, as a factor from the `workload`
            times one from the `system`. Empty if neither changed, or if both did and a run cannot be simulated.
    """

    differences: list[Difference] = field(default_factory=list)
    costs: dict[str, Estimate] = field(default_factory=dict)
    separable: bool = True
    amounts: pd.DataFrame = field(default_factory=pd.DataFrame)

    def of(self, kind: str) -> list[Difference]:
        return [each for each in self.differences if each.kind == kind]

    @property
    def changed(self) -> list[str]:
        return [kind for kind in KINDS if self.of(kind)]

    def to_dict(self) -> dict[str, Any]:
        return {
            "changed": self.changed,
            "separable": self.separable,
            "differences": [each._asdict() for each in self.differences],
            "cost_ratios": self.costs,
            "split": self.amounts,
        }


def split_of(
    workload: list[Difference],
    budgets: tuple[list[Budget], list[Budget]],
    settings: pd.DataFrame,
    changes: pd.DataFrame,
    overall: Overall,
    moved_parts: Sequence[str],
) -> Split:
    """`moved_parts` are those of the budget that clearly moved, the largest first."""
    systems = compare_systems(*budgets)
    system = [*systems.differences, *_settings(settings)]
    moved = [row for row in overall.deciding if overall.verdict in ("better", "worse")]
    beyond = [row for row in moved if _beyond_chance(row)]
    loads = [Load.of(budget.pipeline.requests) for side in budgets for budget in side]
    load_known = all(load.per_s > 0 or load.clients for load in loads)
    if beyond and not workload and not system and load_known:
        if _timing_accounts_for(beyond[0], budgets):
            workload = [Difference("workload", "timing")]
        else:
            system = [Difference("system", "unknown", worse=overall.verdict == "worse")]
    unmodelled = any(part in _UNMODELLED for part in moved_parts[:1]) or any(row["metric"] == "failed" for row in moved)
    separable = bool(system) or (load_known and (not workload or (systems.told and not unmodelled)))
    split = Split([*workload, *system], systems.ratios, separable)
    return replace(split, amounts=_amounts(split, budgets, changes))


def _beyond_chance(row: dict[Any, Any]) -> bool:
    if row["stat"] == "share":
        return bool(row["metric"] != "stuck" or not min(row["baseline"], row["candidate"]))
    return bool(row["ratio_low"] > _BEYOND_CHANCE or row["ratio_high"] < 1 / _BEYOND_CHANCE)


def _timing_accounts_for(row: dict[Any, Any], budgets: tuple[list[Budget], list[Budget]]) -> bool:
    """Whether the other run's requests alone move that median as far, as a burst or a longer overload does."""
    factors = _crossed(budgets).get(row["metric"]) if row["stat"] == "p50" else None
    return bool(factors and math.log(factors["workload"].value) / math.log(row["ratio"]) > _NEARLY_ALL)


def _settings(settings: pd.DataFrame) -> list[Difference]:
    def alike(was: Any, became: Any) -> bool:
        numbers = isinstance(was, Real) and isinstance(became, Real)
        return bool(was == became or (numbers and math.isclose(was, became, rel_tol=_SAME_SETTING)))

    rows = (row for row in settings.to_dict("records") if not alike(row["baseline"], row["candidate"]))
    return [Difference("system", row["name"], where=row["server"]) for row in rows]


def _amounts(split: Split, budgets: tuple[list[Budget], list[Budget]], changes: pd.DataFrame) -> pd.DataFrame:
    if not split.changed or not split.separable:
        return pd.DataFrame()
    both, first = len(split.changed) == 2, budgets[0][0].covers
    factors, rows = _crossed(budgets) if both else {}, []
    for row in changes.query(f"metric in ('{first}', 'tpot') and stat == 'p50' and ratio > 0").to_dict("records"):
        ratio = Estimate(row["ratio"], row["ratio_low"], row["ratio_high"])
        shares = (
            factors.get(row["metric"]) if both else {kind: Estimate(1) for kind in KINDS} | {split.changed[0]: ratio}
        )
        if both and row["metric"] == first:  # the simulation is of the budget's requests
            ratio = Estimate(budgets[1][0].time["p50_s"] / budgets[0][0].time["p50_s"])
        if shares:
            rows.append({"metric": row["metric"], "ratio": ratio.value, **shares, "simulated": both})
    return pd.DataFrame(rows)


def _crossed(budgets: tuple[list[Budget], list[Budget]]) -> dict[str, dict[str, Estimate]]:
    """Each run's requests through each run's system. Empty unless both can be simulated, and are of one kind.

    In a queue the two changes multiply each other, so each gets the mean of its effects with and without the other.
    """
    before, after = (None if (each := Baseline.of(side[0].pipeline, None)).declined else each.model for side in budgets)
    if not (before and after) or len({(each.colocated, each.client_only, each.covers) for each in (before, after)}) > 1:
        return {}
    draws = range(min(len(before.draws), len(after.draws)))
    played = [[[_played(w, s, draw) for s in (before, after)] for w in (before, after)] for draw in draws]
    found = {}
    for metric in (before.covers, "tpot"):
        logs = np.log([[[each[f"{metric}_p50_s"] for each in row] for row in table] for table in played])
        if np.isfinite(logs).all():
            effects = {"workload": logs[:, 1] - logs[:, 0], "system": logs[:, :, 1] - logs[:, :, 0]}
            found[metric] = {
                kind: interval_of_draws(np.exp(each.mean(axis=1)), np.ptp(each[0]) / 2, MODEL_ERROR * each[0].mean())
                for kind, each in effects.items()
            }
    return found


def _played(requests_of: Model, system_of: Model, draw: int) -> dict[str, float]:
    system, workload = system_of.draws[draw].system, requests_of.draws[draw].workload
    for name, pool, own in (
        ("prefill_worker", system.prefill, requests_of.system.prefill),
        ("decode_worker", system.decode, requests_of.system.decode),
    ):
        if pool and own and pool.count != own.count:
            unrouted: dict[str, Any] = {name: np.full(len(workload), -1)}
            workload = replace(workload, **unrouted)
    if (system.local_prefill is None) != (requests_of.system.local_prefill is None):
        system = replace(system, local_prefill=requests_of.system.local_prefill)
    return summed_up(requests_of, simulate(system, workload), workload, np.arange(len(workload)))

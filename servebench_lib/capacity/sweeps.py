"""Several values of some changes: their combinations, the usual ones for an offload policy, and the best of them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import InputError
from ..core.routes import offload_threshold
from ..pipeline.fitted import FittedRun
from ..pipeline.model import Model
from ..pipeline.run import DECODE_WORKER, PREFILL_WORKER
from ..pipeline.thresholds import MIN_REQUESTS
from .advice import has_arrival_rate, is_overloaded, losses, score
from .levers import CHANGES, NEVER, Levers, checked_count, counts, effective
from .predictions import RATES, WhatIf

LOADS = {"traffic", "clients"}  # conditions to serve under, and no settings to choose from
_FIRST = ("offload_above", "traffic", "clients", "link_speed", "link_gbps")  # in a table, and on a figure's axis
_MOST_COMBINATIONS = 1000
_AS_GOOD = 1.05  # times the best score, within which the cheaper setting wins
_THRESHOLD_FACTORS = (0.5, 1, 2, 3)
_USUAL_OFFLOADED = 0.15  # the share of the requests, for a run that has no threshold


def lists_in(arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the changes for which a function's arguments give a list."""
    return tuple(name for name in dict.fromkeys((*_FIRST, *CHANGES)) if pd.api.types.is_list_like(arguments.get(name)))


def combinations(arguments: Mapping[str, Any], instances: int | None) -> list[Levers]:
    """Return a change for each combination of the listed values. The decode workers are the rest of `instances`."""
    lists = {name: list(arguments[name]) for name in lists_in(arguments)}
    count = math.prod(map(len, lists.values()))
    if not 0 < count <= _MOST_COMBINATIONS:
        raise InputError(f"{', '.join(lists)}: a sweep takes 1 to {_MOST_COMBINATIONS:,} combinations, not {count:,}")
    cases = [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]
    changes = [Levers.checked({**arguments, **case}) for case in cases]
    if checked_count("instances", instances):
        changes = [_split(levers, int(instances or 0)) for levers in changes]
    return list(dict.fromkeys(changes))


def _split(levers: Levers, instances: int) -> Levers:
    if levers.decode_workers or not 0 < (levers.prefill_workers or 0) < instances:
        raise InputError(f"instances={instances}: give fewer prefill workers than that, and no decode workers")
    return levers._replace(decode_workers=instances - (levers.prefill_workers or 0))


def values_of(changes: list[Levers], swept: tuple[str, ...]) -> pd.DataFrame:
    """Return a row for each change, with the values that any of them sets. An offload policy always has its link."""
    names = {*swept, *(name for levers in changes for name in levers.pulled)}
    if "offload_above" in names:
        names.add("link_speed")
    return pd.DataFrame(changes)[[name for name in CHANGES if name in names]]


def policy_grid(fit: FittedRun, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the thresholds, link speeds and splits around today's, as far as the user has not `given` them."""
    grid: dict[str, Any] = {"offload_above": [*_thresholds(fit.requests), NEVER]}
    if not fit.engine and "link_gbps" not in given:
        grid["link_speed"] = [1, 2]
    prefill = len(fit.run.named(PREFILL_WORKER))
    decode = len(fit.run.named(DECODE_WORKER))
    if fit.engine:
        decode = max(decode, 1) * fit.ran_with.replicas
    if decode and (prefill or fit.engine) and "decode_workers" not in given:
        instances = given.get("instances") or max(decode + prefill, 2)
        usual = prefill or max(round(instances / 4), 1)
        splits = [count for count in (usual - 1, usual, usual + 1) if 0 < count < instances]
        grid |= {"prefill_workers": splits, "instances": instances}
    return grid | dict(given)


def _thresholds(requests: pd.DataFrame) -> list[float]:
    """Return thresholds around today's. Each of the others leaves enough requests to offload."""
    tokens = requests["uncached_tokens"].dropna()
    today = offload_threshold(requests)
    if tokens.empty:
        return []
    middle = today if 0 < today < NEVER else float(f"{tokens.quantile(1 - _USUAL_OFFLOADED):.1g}")
    tried = (middle * factor for factor in _THRESHOLD_FACTORS)
    return [each for each in tried if each == today or (tokens > each).sum() >= MIN_REQUESTS / 4]


def beyond_today(model: Model, levers: Levers) -> Levers:
    """Return the change without what stays as it is today, or has no effect."""
    levers = effective(model, levers)
    if levers.offload_above == model.offload_above:
        levers = levers._replace(offload_above=None)
    same: dict[str, Any] = {
        name: None for name, count in counts(model).items() if counts(model, levers).get(name) == count
    }
    if same.keys() == {"replicas"}:
        same["decode_workers"] = None
    return levers._replace(**same)


def against_slo(result: WhatIf) -> WhatIf:
    """Return the predictions with each one's `slo_ratio` and `meets_slo`."""
    slo = result.slo
    if slo is None:
        return result
    rows = result.rows
    stat = f"p{100 * slo.q:g}_s"
    limits_s = {stat: slo.ttft_s, f"tpot_{stat}": slo.tpot_s}
    ratios = pd.DataFrame({name: rows[name] / limit_s for name, limit_s in limits_s.items() if limit_s})
    ratio = ratios.max(axis="columns", skipna=False)
    steady = np.array([not is_overloaded(result.baseline, each) for each in rows["utilisation"]], bool)
    return replace(result, rows=rows.assign(slo_ratio=ratio, meets_slo=(ratio <= 1) & steady))


def recommended(result: WhatIf) -> WhatIf:
    """Return the sweep with its best setting as the advice. A sweep over load has none."""
    made = result.made
    if not made or LOADS & set(result.swept):
        return result
    pool = [each for each in made if not falls_behind(result, each)] or made
    meeting = [each for each in pool if each.meets_slo]
    if result.slo and not meeting:
        return replace(result, advice=min(pool, key=lambda each: each.slo_ratio).lever)
    best = min(score(result, each) for each in pool)
    good = meeting or [each for each in pool if score(result, each) <= _AS_GOOD * best]
    return replace(result, advice=min(good, key=lambda each: (*_price(result, each), score(result, each))).lever)


def falls_behind(result: WhatIf, prediction: Any) -> bool:
    """Return whether a setting cannot serve the arrivals, so that a backlog grows or throughput clearly falls."""
    serves_less = bool(set(RATES) & set(losses(prediction))) and has_arrival_rate(result.baseline)
    return serves_less or is_overloaded(result.baseline, prediction.utilisation)


def _price(result: WhatIf, prediction: Any) -> tuple[float, ...]:
    """Return what a setting takes: GPUs, a faster network and, where no SLO decides, any change at all."""
    assert result.baseline.model
    levers = beyond_today(result.baseline.model, result.changes[prediction.lever])
    changes = 0 if result.slo else len(levers.pulled)
    return float(np.nan_to_num(prediction.gpus, nan=1)), levers.link_gbps or levers.link_speed, changes

"""The same requests in both runs, by the route that they took in the candidate.

An offload policy moves requests between routes, so a route's own requests differ from one run to the other. A cohort's
do not.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..core.routes import offload_threshold
from .sides import SIDES, Run, Sides

OFFLOADED = "all offloaded"
COLOCATED = "all colocated"
_NOT_PAIRED = "(not paired)"
_LEAST_REROUTED = 0.02  # of the requests


class Routes(NamedTuple):
    """How two sides' routes differ.

    Attributes:
        thresholds: Each side's, as `offload_threshold` gives it.
        cohorts: For each run, every request's `route_class` and `offloaded` as the candidate has them. It is empty if
            nothing says which of the baseline's requests those are.
    """

    thresholds: list[float]
    cohorts: list[pd.DataFrame]


def differing_routes(sides: Sides) -> Routes | None:
    """Return how the routing policy differs, or None if the same requests would take the same routes."""
    tables = [pd.concat(run.rows for run in side) for side in (sides.baseline, sides.candidate)]
    thresholds = list(map(offload_threshold, tables))
    if not _rerouted(sides, tables, thresholds):
        return None
    # A candidate that offloads nothing and has one class does not say which requests the policy is about.
    labelled = int(tables[1]["offloaded"].any() or tables[1]["route_class"].nunique() > 1)
    own = [run.requests[["route_class", "offloaded"]] for run in sides.runs]
    if sides.pairs:
        rows = sides.pairs.baseline, sides.pairs.candidate
        paired = own[labelled].loc[rows[labelled]].set_axis(rows[1 - labelled]).reindex(own[1 - labelled].index)
        own[1 - labelled] = paired.fillna({"route_class": _NOT_PAIRED, "offloaded": False}).astype({"offloaded": bool})
        return Routes(thresholds, own)
    labelled = int(tables[1]["offloaded"].any())
    if math.isnan(thresholds[labelled]):
        return Routes(thresholds, [])
    offload_class = tables[labelled].query("offloaded")["route_class"].mode().iloc[0]
    return Routes(thresholds, [_by_threshold(run, thresholds[labelled], offload_class) for run in sides.runs])


def _rerouted(sides: Sides, tables: list[pd.DataFrame], thresholds: list[float]) -> bool:
    baseline, candidate = (table["offloaded"] for table in tables)
    if sides.pairs:
        moved = baseline.loc[sides.pairs.baseline].to_numpy() != candidate.loc[sides.pairs.candidate].to_numpy()
        return bool(moved.mean() >= _LEAST_REROUTED)
    if np.isnan(thresholds).any():
        return bool(baseline.any() != candidate.any())
    tokens = pd.concat(table["uncached_tokens"] for table in tables)
    return bool(tokens.between(min(thresholds), max(thresholds), "right").mean() >= _LEAST_REROUTED)


def _by_threshold(run: Run, threshold: float, offload_class: str) -> pd.DataFrame:
    """Return the routes that this threshold would give a run's requests. The others keep their class where they can."""
    requests = run.requests
    offloaded = requests["uncached_tokens"] > threshold
    classes = (
        requests["route_class"].mask(requests["offloaded"], "(below the threshold)").mask(offloaded, offload_class)
    )
    return pd.DataFrame({"route_class": classes, "offloaded": offloaded})


def members(cohorts: list[pd.DataFrame]) -> dict[str, list["pd.Series[bool]"]]:
    """Return each cohort's requests in each run: the classes of each route, and the whole route if it has several."""
    found = {}
    together = pd.concat(cohorts)
    for offloaded, whole in ((True, OFFLOADED), (False, COLOCATED)):
        classes = sorted(together.loc[together["offloaded"] == offloaded, "route_class"].unique())
        on_route = [(run["offloaded"] == offloaded) & (run["route_class"] != _NOT_PAIRED) for run in cohorts]
        if len(set(classes) - {_NOT_PAIRED}) > 1:
            found[whole] = on_route
        found |= {name: [run["route_class"] == name for run in cohorts] for name in classes}
    return found


def paired_rows(sides: Sides, routes: Routes | None) -> pd.DataFrame:
    """Return a row for each request that both runs sent, with its cohort and each side's route and latencies."""
    if sides.pairs is None:
        return pd.DataFrame()
    indices = sides.pairs.baseline, sides.pairs.candidate
    runs = [run.requests.loc[rows].reset_index(drop=True) for run, rows in zip(sides.runs, indices, strict=True)]
    table = runs[1][["request_id", "input_length", "uncached_tokens", "output_length"]]
    cohort = routes.cohorts[1].loc[indices[1]] if routes else runs[1]
    table = table.assign(cohort=cohort["route_class"].to_numpy())
    for name in ("route_class", "ttft_s", "tpot_s", "e2e_s"):
        table = table.assign(**{f"{side}_{name}": run[name] for side, run in zip(SIDES, runs, strict=True)})
    table.attrs = {}
    return table

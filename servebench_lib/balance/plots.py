"""Figures of balance."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..core.errors import InputError
from ..core.source import Source
from ..core.stats import mean_interval
from ..core.words import percent, seconds
from ..present import figures as f
from .experts import ExpertLayout
from .findings import MEASURES
from .loads import RankLoads
from .metrics import balancedness, work_weighted
from .recommendation import choose_router, leading, load_name, router_means
from .routers import ORACLE, ROUTERS
from .simulator import Simulation
from .sweep import SweepSettings

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_HEAT_MAP_COLUMNS = 400
_LONG_STEP_COLUMNS = 2  # a column within a long step has no moment of its own, but is not idle
_MOST_TICKS = 16
_MARKERS = "osD^vPX"
_BALANCE_AXIS = "balancedness (mean over ranks / maximum)"


def _loads_of(result: RankLoads | Simulation | None) -> RankLoads:
    loads = result.loads if isinstance(result, Simulation) else result
    if loads is None or not loads.tokens.any(axis=None):
        raise f.NoFigure("it needs a log with batch lines, or requests with decode_worker, t_first_token and t_done.")
    return loads


@f.figure("balance-loads")
def plot_loads(ax: Axes, result: RankLoads | Simulation | None) -> f.Chart:
    """Draw each rank's tokens over time as a heat map."""
    loads = _loads_of(result)
    tokens = loads.tokens
    moments, ranks = tokens.shape
    columns = min(_HEAT_MAP_COLUMNS, moments)
    edges = np.linspace(tokens.index[0], tokens.index[-1] + 1e-9, columns + 1)
    data = tokens.groupby(np.digitize(tokens.index, edges) - 1).mean().reindex(range(columns))
    data = data.ffill(limit=_LONG_STEP_COLUMNS).fillna(0).set_axis(edges[:-1])
    mesh = ax.pcolormesh(edges, np.arange(ranks + 1) - 0.5, data.T / 1e3, cmap="Blues", vmin=0, rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label="tokens on the rank (thousands)")
    every = math.ceil(ranks / _MOST_TICKS)
    f.label_rows(ax, ["" if row % every else str(name) for row, name in enumerate(tokens)])
    ax.grid(False)
    title = f"The work-weighted token balance is {percent(work_weighted(tokens))}"
    return f.Chart(
        title if ranks > 1 else "With one rank there is nothing to balance",
        x="time (s)",
        y="rank",
        note=f"n = {moments:,} moments; {loads.label}",
        data=data.reset_index(names="time_s"),
        name="simulated" if loads.simulated else "",
    )


@f.figure("balance-distribution")
def plot_distribution(ax: Axes, result: RankLoads | Simulation | None) -> f.Chart:
    """Draw the distribution of balancedness over the moments that have any work."""
    loads = _loads_of(result)
    if loads.tokens.shape[1] == 1:
        raise f.NoFigure("with one rank there is nothing to balance.")
    data = pd.DataFrame({"quantile": np.linspace(0, 1, 201)})
    for name, load, colour in (("requests", loads.batch, f.ORANGE), ("tokens", loads.tokens, f.BLUE)):
        ratios = balancedness(load[load.any(axis="columns")])
        data.insert(1, name, np.quantile(ratios, data["quantile"]))
        ax.ecdf(data[name], color=colour, label=f"by {name}")
    ax.set_xlim(0, 1.01)
    p10, p50 = np.quantile(ratios, [0.1, 0.5])
    return f.Chart(
        f"Token balance has a p50 of {percent(p50)} and a p10 of {percent(p10)}",
        x=_BALANCE_AXIS,
        y="share of busy moments at or below",
        note=f"n = {len(ratios):,} moments; {loads.label}",
        data=data,
        name="simulated" if loads.simulated else "",
    )


@f.figure("balance-routers")
def plot_routers(ax: Axes, sweep: pd.DataFrame | None, *, measure: str = "token_balance") -> f.Chart:
    """Draw one measure for each router at each rank count and load, with the interval of its gap to the baseline."""
    if measure not in MEASURES:
        raise InputError(f"measure={measure!r}: expected one of {', '.join(MEASURES)}")
    if sweep is None:
        raise f.NoFigure("it needs requests with input and output lengths.")
    data = _paired_intervals(sweep, measure)
    names = list(data["router"].unique())
    colour_order = [*ROUTERS, *(name for name in names if name not in ROUTERS)]
    for index, (name, rows) in enumerate(data.groupby("router", sort=False)):
        x = np.arange(len(rows)) + (index - (len(names) - 1) / 2) * 0.7 / len(names)
        colour = f.colour(colour_order.index(name))
        label = "oracle (not deployable)" if name == ORACLE else f" {name}"  # the space keeps a leading underscore
        ax.vlines(x, rows["low"], rows["high"], color=colour, linewidth=1.6)
        ax.plot(x, rows["mean"], _MARKERS[index % len(_MARKERS)], color=colour, markersize=7, label=label)
    ticks = [
        f"{case['ranks']} ranks\n{percent(case['load'])}" + ("\n(own)" if case.get("own_rate") else "")
        for case in sweep.drop_duplicates(["ranks", "load"]).to_dict("records")
    ]
    ax.set_xticks(range(len(ticks)), ticks, fontsize="small")
    ax.grid(False, axis="x")

    cases = leading(sweep)
    choice = choose_router(cases)
    column = MEASURES[measure]
    verdict = f"no router clearly beats {choice.baseline} on latency"
    if choice.router != choice.baseline:
        means = router_means(cases).set_index("router").to_dict("index")
        before = column.cell(means[choice.baseline])
        verdict = f"{choice.router} takes {column.heading} from {before} to {column.cell(means[choice.router])}"
    settings = SweepSettings.of(sweep)
    costs = "Costs are as given." if settings.step_per_prefill_token_s else "Prefill is not simulated."
    return f.Chart(
        f"Simulated at {load_name(cases)}: {verdict}",
        x="ranks and offered load",
        y=column.heading + (" (s)" if column.format is seconds else ""),
        note=f"Bars are 95% intervals for the gap to {choice.baseline}. {costs} "
        f"n = {sweep['seed'].nunique()} stretches of {settings.label}",
        data=data,
        name=measure.replace("_", "-"),
    )


def _paired_intervals(sweep: pd.DataFrame, measure: str) -> pd.DataFrame:
    """Return each router's mean and interval. All see the same stretches, so what those differ in is left out."""
    keys = ["ranks", "load", "router"]
    rows = []
    for case, runs in sweep.groupby(keys[:2], sort=False):
        baseline = runs.groupby("seed")[measure].transform("first")
        paired = runs[measure] - baseline + baseline.mean()
        for router, values in paired.groupby(runs["router"], sort=False):
            rows.append((*case, router, *mean_interval(values).clipped(0)))
    return pd.DataFrame(rows, columns=[*keys, "mean", "low", "high"])


@f.figure("balance-experts")
def plot_experts(ax: Axes, table: pd.DataFrame | None) -> f.Chart:
    """Draw each layer's expert balance, as placed and rearranged."""
    if table is None:
        raise f.NoFigure("it needs expert load counts or routed-expert ids.")
    x = np.arange(len(table))
    ax.bar(x, table["balancedness"], 0.7, color=f.BLUE, label="experts in order")
    ax.plot(x, table["rearranged"], "D", color=f.ORANGE, label="rearranged")
    every = math.ceil(len(table) / _MOST_TICKS)
    ax.set_xticks(x[::every], table["layer"].tolist()[::every])
    ax.set_ylim(0, 1.05)
    ax.grid(False, axis="x")
    return f.Chart(
        f"Over {ExpertLayout.of(table).ep_size} expert-parallel ranks, "
        f"the worst layer is {percent(table['balancedness'].min())} balanced",
        x="layer",
        y=_BALANCE_AXIS,
        note=f"n = {len(table)} layers; {Source.of(table).label}",
        data=table,
    )

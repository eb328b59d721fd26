"""Figures of balance."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..core.errors import InputError
from ..core.source import Source
from ..core.stats import mean_interval
from ..core.values import TEXT
from ..core.words import number, percent, seconds
from ..present import figures as f
from . import metrics
from .experts import ExpertLayout
from .measured import RankLoads
from .routers import ORACLE, ROUTERS
from .simulator import Simulation
from .sweep import SweepSettings, choose_router, leading
from .wording import load_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS, _LONGEST_STEP = 400, 2  # a column within a long step has no moment of its own, but is not idle
_NO_LOADS = "it needs a log with batch lines, or requests with decode_worker, t_first_token and t_done."
_MEASURES = {  # each with its unit on an axis, and its wording
    "token_balance": ("work-weighted token balance", "", percent),
    "batch_balance": ("work-weighted balance by requests", "", percent),
    "latency_mean_s": ("mean latency", " (s)", seconds),
    "wait_mean_s": ("mean waiting time", " (s)", seconds),
    "wait_p99_s": ("p99 waiting time", " (s)", seconds),
    "tokens_per_s": ("tokens a second", "", number),
    "tpot_mean_s": ("mean time per token", " (s)", seconds),
}


def _kind(loads: RankLoads) -> str:
    return "simulated" if loads.simulated else ""


@f.figure("balance-loads")
def plot_loads(ax: Axes, result: RankLoads | Simulation | None) -> f.Chart:
    """Each rank's tokens over time, as a heat map."""
    loads = result.loads if isinstance(result, Simulation) else result
    if loads is None or not loads.tokens.to_numpy().any():
        raise f.NoFigure(_NO_LOADS)
    tokens, moments = loads.tokens, loads.tokens.index.to_numpy()
    edges = np.linspace(moments[0], moments[-1] + 1e-9, min(_COLUMNS, len(moments)) + 1)
    data = tokens.groupby(edges.searchsorted(moments, "right") - 1).mean().reindex(range(len(edges) - 1))
    data = data.ffill(limit=_LONGEST_STEP).fillna(0)
    mesh = ax.pcolormesh(
        edges, np.arange(tokens.shape[1] + 1) - 0.5, data.T / 1e3, cmap="Blues", vmin=0, rasterized=True
    )
    ax.figure.colorbar(mesh, ax=ax, label="tokens on the rank (thousands)")
    every = -(-tokens.shape[1] // 16)
    f.label_rows(ax, [str(name) if i % every == 0 else "" for i, name in enumerate(tokens.columns)])
    ax.grid(False)
    title = f"Ranks carry {percent(metrics.work_weighted(tokens))} of the fullest one's load, weighted by work"
    if tokens.shape[1] == 1:
        title = "With one rank there is nothing to balance"
    data = data.set_axis(pd.Index(edges[:-1], name="time_s")).reset_index()
    return f.Chart(
        title, x="time (s)", y="rank", note=f"n = {len(tokens):,} moments; {loads.label}", data=data, name=_kind(loads)
    )


@f.figure("balance-distribution")
def plot_distribution(ax: Axes, result: RankLoads | Simulation | None) -> f.Chart:
    """The distribution of balancedness over the moments that have any work."""
    import seaborn as sns

    loads = result.loads if isinstance(result, Simulation) else result
    if loads is None or not loads.tokens.to_numpy().any():
        raise f.NoFigure(_NO_LOADS)
    if loads.tokens.shape[1] == 1:
        raise f.NoFigure("with one rank there is nothing to balance.")
    busy, shares = loads.batch.to_numpy().any(axis=1), np.linspace(0, 1, 201)
    data = pd.DataFrame({"quantile": shares})
    for name, frame, colour in (("tokens", loads.tokens, f.BLUE), ("requests", loads.batch, f.ORANGE)):
        data[name] = np.quantile(metrics.balancedness(frame[busy]), shares)
        sns.ecdfplot(x=data[name], color=colour, label=f"by {name}", ax=ax)
    ax.set_xlim(0, 1.01)
    title = f"Token balance has a median of {percent(data['tokens'][100])} and a p10 of {percent(data['tokens'][20])}"
    x, y = "balancedness (mean over ranks / maximum)", "share of busy moments at or below"
    return f.Chart(title, x=x, y=y, note=f"n = {busy.sum():,} moments; {loads.label}", data=data, name=_kind(loads))


@f.figure("balance-routers")
def plot_routers(ax: Axes, sweep: pd.DataFrame | None, *, measure: str = "token_balance") -> f.Chart:
    """One measure for each router, at each rank count and load, with the interval of its gap to the first.

    All routers see the same stretches, so what differs between stretches is left out of the intervals.
    """
    if measure not in _MEASURES:
        raise InputError(f"measure={measure!r}: expected one of {', '.join(_MEASURES)}")
    keys = ["ranks", "load", "router"]
    if sweep is None:
        raise f.NoFigure("it needs requests with input and output lengths.")
    first = sweep.groupby(["ranks", "load", "seed"])[measure].transform("first")
    paired = sweep[measure] - first + first.groupby([sweep["ranks"], sweep["load"]]).transform("mean")
    groups = paired.groupby([sweep[key] for key in keys], sort=False)
    rows_of = [(*key, *mean_interval(values).clipped(0)) for key, values in groups]
    data = pd.DataFrame(rows_of, columns=[*keys, "mean", "low", "high"])
    names = list(data["router"].unique())
    known = [*ROUTERS, *(name for name in names if name not in ROUTERS)]
    for index, (name, rows) in enumerate(data.groupby("router", sort=False)):
        x = np.arange(len(rows)) + (index - (len(names) - 1) / 2) * 0.7 / len(names)
        label = "oracle (not deployable)" if name == ORACLE else f" {name}"
        ax.vlines(x, rows["low"], rows["high"], color=(colour := f.colour(known.index(name))), linewidth=1.6)
        ax.plot(x, rows["mean"], "osD^vPX"[index % 7], color=colour, markersize=7, label=label)
    cases = data.drop_duplicates(["ranks", "load"]).to_dict("records")
    own = set(leading(sweep)["load"]) if "own_rate" in sweep else set()
    ticks = [f"{c['ranks']} ranks\n{percent(c['load'])}" + ("\n(own)" if c["load"] in own else "") for c in cases]
    ax.set_xticks(range(len(cases)), ticks, fontsize="small")
    ax.grid(False, axis="x")
    choice, (quantity, unit, word) = choose_router(sweep), _MEASURES[measure]
    means = choice.means.set_index("router")[measure]
    title = f"Simulated {load_words(choice)}: no router clearly beats {choice.baseline} on latency"
    if choice.router != choice.baseline:
        was, became = word(means[choice.baseline]), word(means[choice.router])
        title = f"Simulated {load_words(choice)}: {choice.router} takes {quantity} from {was} to {became}"
    costs = "Costs are fitted." if choice.settings.step_per_prefill_token_s else "Prefill is not simulated."
    note = (
        f"Bars are 95% intervals for the gap to {choice.baseline}. {costs} "
        f"n = {sweep['seed'].nunique()} stretches of {SweepSettings.of(sweep).label}"
    )
    return f.Chart(
        title, x="ranks and offered load", y=quantity + unit, note=note, data=data, name=measure.replace("_", "-")
    )


@f.figure("balance-experts")
def plot_experts(ax: Axes, table: pd.DataFrame | None) -> f.Chart:
    """Expert balance in each layer, as placed and rearranged."""
    if table is None:
        raise f.NoFigure("it needs expert load counts or routed-expert ids.")
    x, every = np.arange(len(table)), -(-len(table) // 16)
    ax.bar(x, table["balancedness"], 0.7, color=f.BLUE, label="experts in order")
    ax.plot(x, table["rearranged"], "D", color=f.ORANGE, label="rearranged")
    ax.set_xticks(x[::every], table["layer"].astype(TEXT).tolist()[::every])
    ax.set_ylim(0, 1.05)
    ax.grid(False, axis="x")
    title = (
        f"Over {ExpertLayout.of(table).ep_size} expert-parallel ranks, "
        f"the worst layer is {percent(table['balancedness'].min())} balanced"
    )
    note = f"n = {len(table)} layers; {Source.of(table).label}"
    return f.Chart(title, x="layer", y="balancedness (mean over ranks / maximum)", note=note, data=table)

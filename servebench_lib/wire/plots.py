"""Figures of wire cost, drawn from measured tables alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from ..core.words import seconds
from ..present import figures as f
from . import costs
from .codecs import BUFFER, COMPRESSED, ORJSON, PACKED, PEER, SHIPPED, TODAY, VARIATIONS
from .comparison import compare, with_totals
from .http import DEFAULT_JSON
from .measurement import USUAL_TOKENS, Measurement
from .results import HTTP_TIMES, advice, megabytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {
    TODAY: f.RED,
    ORJSON: f.ORANGE,
    PEER: f.PINK,
    "msgpack": f.GREEN,
    SHIPPED: f.BLUE,
    COMPRESSED: f.SKY,
    BUFFER: f.colour(8),
    PACKED: f.colour(9),
}


def _note(table: pd.DataFrame, what: str) -> str:
    return f"{what}. {Measurement.of(table).label()}"


@f.figure("wire-codecs")
def plot_codecs(ax: Axes, sweep: pd.DataFrame, *, tokens: int | None = None) -> f.Chart:
    """Plot each codec's round trip and size at one length."""
    comparison = compare(sweep, tokens)
    table = comparison.codecs.reset_index()
    fastest_ms = table["total_min_s"] * 1e3
    slowest_ms = table["total_max_s"] * 1e3
    colours = [_COLOURS.get(name, f.GREY) for name in table["name"]]
    bars = ax.barh(table.index, fastest_ms, 0.7, xerr=[0 * fastest_ms, slowest_ms - fastest_ms], color=colours)
    labels = table["total_min_s"].map(seconds) + ", " + table["bytes"].map(megabytes)
    ax.bar_label(bars, labels, padding=5, fontsize="small")
    ax.set_xlim(0, slowest_ms.max() * 1.33)
    f.label_rows(ax, list(table["name"]))
    note = _note(sweep, "Bars are the fastest runs, and whiskers reach the slowest")
    return f.Chart(advice(comparison), x="round trip, arrays to arrays (ms)", note=note, data=table)


@f.figure("wire-cost-curve")
def plot_cost_curve(
    ax: Axes, sweep: pd.DataFrame, *, tokens: int | None = None, requests: pd.DataFrame | None = None
) -> f.Chart:
    """Plot the round trip against the length, with a dump's p50 and p99 lengths if one is given.

    The title compares the codecs at `tokens`, as `findings` and `plot_codecs` do.
    """
    tokens, codecs, chosen = compare(sweep, tokens)
    runs_ms = (with_totals(sweep)["total_s"] * 1e3).groupby([sweep["name"], sweep["tokens"]])
    data = runs_ms.agg(total_ms="median", min_ms="min", max_ms="max").reset_index()
    for name in pd.Index(costs.rates(sweep)["name"]).difference(list(VARIATIONS), sort=False):
        rows = data[data["name"] == name]
        whiskers = [0 * rows["min_ms"], rows["max_ms"] - rows["min_ms"]]
        colour = _COLOURS.get(name, f.INK)
        ax.errorbar(rows["tokens"], rows["min_ms"], whiskers, fmt="o-", color=colour, capsize=4, label=f" {name}")
    if requests is not None:
        lengths = costs.request_lengths(requests).quantile([0.5, 0.99]).dropna()
        for length, name, style in zip(lengths, ("p50", "p99"), (":", "--"), strict=False):
            ax.axvline(length, color=f.GREY, linestyle=style, label=f"dump's {name} length")
    f.log_axis(ax, "x")
    f.log_axis(ax, "y")
    compared = codecs[codecs.index.isin([TODAY, chosen])]
    trips = " and ".join(f"{seconds(time_s)} with {name}" for name, time_s in compared["total_min_s"].items())
    title = f"At {tokens:,} tokens, a round trip takes {trips}"
    note = _note(sweep, "Lines join the fastest runs, and whiskers reach the slowest")
    return f.Chart(title, x="trajectory length (tokens)", y="round trip (ms)", note=note, data=data)


@f.figure("wire-http")
def plot_http(ax: Axes, http: pd.DataFrame) -> f.Chart:
    """Plot the latency and each side's longest event-loop stall."""
    import seaborn as sns

    times_s = http.set_index("name")[list(HTTP_TIMES)]
    sns.barplot(
        (times_s * 1e3).rename(columns=HTTP_TIMES).reset_index().melt("name"),
        x="value",
        y="name",
        hue="variable",
        estimator="median",
        errorbar=("pi", 100),
        palette=[f.GREY, f.WINE, f.GREEN],
        saturation=1,
        ax=ax,
    )
    f.label_rows(ax, list(http["name"].unique()))
    stall_s = times_s.drop(columns="latency_s").groupby("name").median().max(axis=1)
    title = (
        f"One reply blocks an event loop for {seconds(stall_s[DEFAULT_JSON])} as default JSON and "
        f"{seconds(stall_s[SHIPPED])} as a frame"
    )
    note = _note(http, f"Medians and ranges at {Measurement.of(http).tokens:,} tokens on loopback")
    return f.Chart(title, x="time (ms)", note=note, data=http)


@f.figure("wire-trajectory")
def plot_trajectory(ax: Axes, sweep: pd.DataFrame, *, tokens: int = USUAL_TOKENS, turns: int = 30) -> f.Chart:
    """Plot the modelled CPU time over a rollout's turns, for today's codec, the frame and the bill's cheapest fix."""
    data = costs.trajectory(sweep, tokens, turns)
    fixes = data.merge(costs.FIXES).set_index("name")["cpu_s"]
    if len(fixes):
        data = data[data["name"].isin([TODAY, SHIPPED, fixes.idxmin()])]
    for (name, sends), rows in data.groupby(["name", "sends"], sort=False):
        style = "-" if sends == costs.WHOLE_PREFIX else "--"
        ax.plot(rows["turn"], rows["cpu_s"], style, color=_COLOURS.get(str(name), f.INK), label=f" {name}, {sends}")
    f.log_axis(ax, "y")
    final_s = data.query("turn == @turns")["cpu_s"]
    title = (
        f"Modelled: {turns} turns take {seconds(final_s.max())} of CPU the slowest way and {seconds(final_s.min())} "
        "the fastest"
    )
    note = _note(sweep, f"Modelled from measured rates, growing evenly to {tokens:,} tokens")
    return f.Chart(title, x="turn", y="CPU time so far (s, log scale)", note=note, data=data)

"""Figures of wire cost, drawn from measured tables alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..core.words import number, seconds
from ..present import figures as f
from . import costs
from .codecs import BUFFER, COMPRESSED, PACKED, PEER, SHIPPED, TODAY, VARIATIONS
from .http import DEFAULT_JSON
from .timing import USUAL_TOKENS, Measurement
from .wording import IDS, advice

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {TODAY: f.RED, "orjson": f.ORANGE, PEER: f.PINK, "msgpack": f.GREEN, COMPRESSED: f.SKY, SHIPPED: f.BLUE}
_COLOURS |= {BUFFER: f.colour(8), PACKED: f.colour(9)}


def _note(table: pd.DataFrame, what: str) -> str:
    about = Measurement.of(table)
    if not about.model:  # `concat` keeps what tables store only if it is the same in all
        return f"{what}; several measurements joined, with synthetic payloads"
    return f"{what}; n = up to {about.repeats} runs. {about.model}, {IDS[about.routing]}. {about.machine}"


@f.figure("wire-codecs")
def plot_codecs(ax: Axes, sweep: pd.DataFrame, *, tokens: int | None = None) -> f.Chart:
    """Each codec's round trip and size at one token count."""
    comparison = costs.compare(sweep, tokens)
    table = comparison.codecs.sort_values("total_min_s", ascending=False, ignore_index=True)
    time_s = table["name"].map(comparison.time_s)
    spread_ms = [np.zeros(len(table)), (table["total_max_s"] - time_s) * 1e3]
    colours = [_COLOURS.get(name, f.GREY) for name in table["name"]]
    bars = ax.barh(range(len(table)), time_s * 1e3, 0.7, xerr=spread_ms, color=colours)
    labels = [f"{seconds(s)}, {number(b / 1e6)} MB" for s, b in zip(time_s, table["bytes"], strict=True)]
    ax.bar_label(bars, labels, padding=5, fontsize="small")
    ax.set_xlim(0, table["total_max_s"].max() * 1.33e3)
    f.label_rows(ax, table["name"].tolist())
    note = _note(sweep, f"Fastest runs at {comparison.tokens:,} tokens; whiskers reach the slowest")
    return f.Chart(advice(comparison), x="encode plus decode, arrays to arrays (ms)", y="", note=note, data=table)


@f.figure("wire-cost-curve")
def plot_cost_curve(
    ax: Axes, sweep: pd.DataFrame, *, tokens: int | None = None, requests: pd.DataFrame | None = None
) -> f.Chart:
    """Round trip against token count, with a dump's p50 and p99 lengths if one is given.

    The title compares the codecs at `tokens`, as `findings` and `plot_codecs` do.
    """
    rates = costs.rates(sweep).set_index("name")["ms_per_1k"]
    data = sweep.assign(total_ms=(sweep["encode_s"] + sweep["decode_s"]) * 1e3)
    runs = data.groupby(["name", "tokens"])["total_ms"]
    data = runs.agg(total_ms="median", min_ms="min", max_ms="max").reset_index()
    for name in rates.index.difference(list(VARIATIONS), sort=False):
        rows, colour = data[data["name"] == name], _COLOURS.get(name, f.INK)
        ax.plot(rows["tokens"], rows["min_ms"], "o-", color=colour, markersize=5, label=f" {name}")
        ax.errorbar(
            rows["tokens"],
            rows["min_ms"],
            [0 * rows["min_ms"], rows["max_ms"] - rows["min_ms"]],
            ls="",
            color=colour,
            elinewidth=1.2,
            capsize=4,
        )
    if len(lengths := costs.request_lengths(requests)):
        for name, length, style in zip(("p50", "p99"), np.quantile(lengths, [0.5, 0.99]), (":", "--"), strict=True):
            ax.axvline(length, color=f.GREY, linestyle=style, label=f"dump's {name} length")
    f.log_axis(ax, "x")
    f.log_axis(ax, "y")
    comparison = costs.compare(sweep, tokens)
    names = [name for name in dict.fromkeys([TODAY, comparison.chosen]) if name in comparison.time_s]
    trips = " and ".join(f"{seconds(comparison.time_s[name])} with {name}" for name in names)
    title = f"At {comparison.tokens:,} tokens, a round trip takes {trips}"
    x, y = "trajectory length (tokens)", "encode plus decode (ms)"
    note = _note(sweep, "Noise only adds time, so lines join the fastest runs and whiskers reach the slowest")
    return f.Chart(title, x=x, y=y, note=note, data=data)


@f.figure("wire-http")
def plot_http(ax: Axes, http: pd.DataFrame) -> f.Chart:
    """Latency and each side's longest event-loop stall."""
    runs = http.drop(columns="run").groupby("name", sort=False)
    median, low, high = runs.median(), runs.min(), runs.max()
    series = {
        "latency_s": ("request latency", f.GREY),
        "server_stall_s": ("server loop stalled", f.INK),
        "client_stall_s": ("client loop stalled", f.GREEN),
    }
    for offset, (column, (label, colour)) in zip((-0.27, 0, 0.27), series.items(), strict=True):
        spread = np.array([median[column] - low[column], high[column] - median[column]]) * 1e3
        ax.barh(
            np.arange(len(median)) + offset,
            median[column] * 1e3,
            0.26,
            xerr=spread,
            color=colour,
            label=label,
            ecolor="#666666",
        )
    f.label_rows(ax, median.index.tolist())
    worst = median[["server_stall_s", "client_stall_s"]].max(axis="columns")
    title = (
        f"One reply blocks an event loop for {seconds(worst[DEFAULT_JSON])} as default JSON and "
        f"{seconds(worst[SHIPPED])} as a frame"
    )
    note = _note(http, f"Measured at {Measurement.of(http).tokens:,} tokens on loopback; whiskers are the range")
    return f.Chart(title, x="time (ms)", y="", note=note, data=http)


@f.figure("wire-trajectory")
def plot_trajectory(ax: Axes, sweep: pd.DataFrame, *, tokens: int = USUAL_TOKENS, turns: int = 30) -> f.Chart:
    """Modelled cumulative cost over an agent's turns."""
    data = costs.trajectory(sweep, tokens=tokens, turns=turns)
    data = data[data["name"].isin(costs.featured(sweep))]
    for (name, sends), rows in data.groupby(["name", "sends"], sort=False):
        style = "-" if sends == "whole prefix" else "--"
        ax.plot(rows["turn"], rows["cpu_s"], style, color=_COLOURS.get(str(name), f.INK), label=f" {name}, {sends}")
    f.log_axis(ax, "y")
    final = data.loc[data["turn"] == turns, "cpu_s"]
    title = (
        f"Modelled: {turns} turns cost {seconds(final.max())} of CPU the dearest way and {seconds(final.min())} "
        "the cheapest"
    )
    note = _note(sweep, f"Modelled from measured rates, growing evenly to {tokens:,} tokens")
    return f.Chart(title, x="turn", y="CPU time so far (s, log scale)", note=note, data=data)

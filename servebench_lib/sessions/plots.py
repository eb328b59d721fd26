"""Figures of a run's sessions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..capacity.predictions import WhatIf, with_ends
from ..core.words import number, percent, seconds
from ..pipeline import session_findings
from ..pipeline.sessions import Sessions
from ..present import figures as f
from .analysis import NO_SESSIONS, SessionAnalysis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MISS_COLOURS = {"new": f.GREY, "evicted": f.PINK, "routed_elsewhere": f.ORANGE, "avoidable": f.RED}
_TIME_COLOURS = (f.BLUE, f.PHASE_COLOURS["decode"], f.GREY, f.RED)  # in the order of `time_parts`


def _sessions_of(analysis: SessionAnalysis) -> Sessions:
    if analysis.sessions is None:
        raise f.NoFigure(NO_SESSIONS)
    return analysis.sessions


def _note(analysis: SessionAnalysis) -> str:
    return f"n = {len(analysis.turns):,} turns in {len(analysis.table):,} sessions; {analysis.label}"


@f.figure("sessions-misses")
def plot_misses(ax: Axes, analysis: SessionAnalysis) -> f.Chart:
    """Plot the share of all prompt tokens that were cached, new, evicted or routed elsewhere."""
    sessions = _sessions_of(analysis)
    hit_rate = sessions.hit_rate.value
    if math.isnan(hit_rate):
        raise f.NoFigure("it needs input_length and cache_hit.")
    causes = session_findings.miss_shares(sessions)
    shares = [sessions.hit_rate, *(share.scaled(1 - hit_rate) for share in causes.values())]
    names = ["found in the cache", *(session_findings.MISS_NAMES[cause] for cause in causes)]
    data = pd.DataFrame(shares, columns=["share", "low", "high"]).assign(tokens=names)
    f.set_height(ax, 2.4 + 0.55 * len(data))
    ax.barh(data.index, 100 * data["share"], 0.6, color=[f.BLUE, *map(_MISS_COLOURS.__getitem__, causes)])
    ax.hlines(data.index, 100 * data["low"], 100 * data["high"], color=f.INK, lw=1.5)
    for row, (share, end) in enumerate(zip(data["share"], data[["share", "high"]].max(axis="columns"), strict=True)):
        ax.annotate(percent(share), (100 * end, row), (6, 0), textcoords="offset points", va="center")
    ax.set_xlim(0, 110)
    f.label_rows(ax, names)
    title = session_findings.cache_headline(sessions).partition(":")[0]
    return f.Chart(title, x="share of prompt tokens (%)", note=f"Lines are 95% intervals. {_note(analysis)}", data=data)


@f.figure("sessions-step")
def plot_step(ax: Axes, analysis: SessionAnalysis) -> f.Chart:
    """Plot the sessions in flight against time, above the time split of the session that ended last."""
    sessions = _sessions_of(analysis)
    step = sessions.step
    if not sessions.makespan_s > 0:
        raise f.NoFigure("it needs t_proxy_recv and t_done.")
    changes = pd.concat([pd.Series(1, step["start_s"]), pd.Series(-1, step["end_s"])]).sort_index(kind="stable")
    data = changes.cumsum().rename("sessions").rename_axis("time_s").reset_index()
    ax.step(data["time_s"], data["sessions"], where="post", color=f.INK, label="sessions in flight")
    ax.set_ylim(bottom=0)
    makespan = seconds(sessions.makespan_s)
    title = f"Up to {data['sessions'].max():,} sessions were in flight, over {makespan}"
    if sessions.is_rl_step:
        tail_from_s = sessions.makespan_s * (1 - sessions.tail_share)
        ax.axvspan(tail_from_s, sessions.makespan_s, color=f.ORANGE, alpha=0.25, lw=0, label="the last tenth")
        title = f"The step takes {makespan}, {percent(sessions.tail_share)} of it for the last tenth of the sessions"
    below = f.panel_below(ax, 0.25)
    f.set_height(ax, 6.5)
    left_s = step.sort_values("end_s")["start_s"].iloc[-1]
    parts = session_findings.time_parts(sessions.last_session)
    for (name, length_s), colour in zip(parts.items(), _TIME_COLOURS, strict=False):
        below.barh(0, length_s, 0.6, left_s, color=colour, label=f"{name}: {seconds(length_s)}")
        left_s += length_s
    f.label_rows(below, ["the last\nsession"])
    note = f"The last session's parts are sums, not in order of time. {_note(analysis)}"
    return f.Chart(title, x="time since the first session began (s)", y="sessions", note=note, data=data)


@f.figure("sessions-cache-size")
def plot_cache_size(ax: Axes, sweep: WhatIf) -> f.Chart:
    """Plot the hit rate and TTFT p50 against each engine's KV cache, from `sweep_cache`, with today's marked."""
    model = sweep.baseline.model
    made = sweep.rows[sweep.rows["declined"] == ""]
    if not (model and model.simulates_sessions_cache and "kv_cache_tokens" in sweep.swept and len(made)):
        raise f.NoFigure(f"{sweep.baseline.declined or 'it needs sessions whose hits show the size of the cache'}.")
    below = f.panel_below(ax)
    f.set_height(ax, 6.8)
    today = model.per_engine("kv_cache_tokens") / 1e3
    others = [name for name in sweep.swept if name != "kv_cache_tokens"]
    lines = made.sort_values("kv_cache_tokens").groupby(others or np.zeros(len(made)).tolist())
    for panel, metric, factor, hidden in ((ax, "hit_rate", 100, ""), (below, "p50_s", 1, "_")):
        for index, (_, line) in enumerate(lines):
            value, low, high = (factor * line[column] for column in with_ends(metric))
            label = ", ".join(str(line[name].iloc[0]) for name in others) or "simulated"
            panel.plot(line["kv_cache_tokens"] / 1e3, value, "o-", color=f.colour(index), ms=6, label=hidden + label)
            panel.fill_between(line["kv_cache_tokens"] / 1e3, low, high, color=f.colour(index), alpha=0.15, lw=0)
        level = factor * made[f"baseline_{metric}"].iloc[0]
        panel.plot(today, level, "o", ms=16, mfc="none", mew=2, color=f.INK, label=f"{hidden}today")
    ax.set_ylim(0, 100)
    f.log_axis(below, "y")
    below.set_ylabel("TTFT p50 (s, log)")
    first = next(iter(lines))[1].iloc[-1]
    before = percent(first["baseline_hit_rate"])
    after = percent(first["hit_rate"])
    outcome = f"stays at {after}" if before == after else f"goes from {before} to {after}"
    title = f"With a KV cache of {number(first['kv_cache_tokens'])} tokens, the hit rate {outcome}"
    note = f"Simulated, with 95% intervals. n = {sweep.baseline.requests:,}; {sweep.label}"
    return f.Chart(title, x="KV cache per engine (thousand tokens)", y="hit rate (%)", note=note, data=sweep.table)

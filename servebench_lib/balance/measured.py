"""The load of each rank over time, from a server log or from a request table."""

import math
import os
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ..errors import require_positive
from ..findings import Findings, percent, seconds, with_interval
from ..readers.sglang_batches import load_batch_lines
from ..source import accounting, count_records, source_of
from ..stats import Array, share_interval
from ..table import listing
from . import metrics
from .recorders import ATTENTION, BATCH

_SAMPLES = 4000
_EXPIRES_AFTER = 3  # usual gaps between one rank's lines


@dataclass(frozen=True)
class RankLoads:
    """Requests and tokens, with a row a moment (the index, in seconds) and a column a rank."""

    batch: pd.DataFrame
    tokens: pd.DataFrame
    _label: str = ""
    _notes: Findings = field(default_factory=Findings)

    @property
    def summary(self) -> dict[str, float]:
        return metrics.summarise(self.batch, BATCH) | metrics.summarise(self.tokens, ATTENTION)

    @property
    def findings(self) -> Findings:
        found = Findings(self._notes)
        tokens, batch = (share_interval(*metrics.mean_and_max(loads)) for loads in (self.tokens, self.batch))
        if math.isnan(tokens.value):
            return Findings(found | {"balance": f"{self._label}: no rank ever has any load."})
        ranks, shares = self.tokens.shape[1], self.tokens.sum() / self.tokens.sum().sum()
        running = self.batch.sum(axis="columns")
        ceiling = running.sum() / ranks / np.ceil(running / ranks).sum()
        found["balance"] = (
            f"{self._label}: over {ranks} ranks, work-weighted balance is {with_interval(tokens, percent)} by "
            f"tokens and {with_interval(batch, percent)} by requests. If a step lasts as long as its "
            f"fullest rank, {percent(1 - tokens.value)} of rank time is spent waiting."
        )
        found["ranks"] = (
            f"Rank {shares.idxmax()} carries {percent(shares.max())} of the tokens and rank {shares.idxmin()} "
            f"{percent(shares.min())}. With {running[running > 0].mean():.3g} requests running on average, "
            f"no router could bring the balance by requests above {percent(ceiling)}."
        )
        return found


def loads_from_log(path: str | os.PathLike[str], *, ranks: int | None = None, kind: str | None = None) -> RankLoads:
    """Loads from SGLang's batch lines. `kind` is "decode" (the default, if any) or "prefill".

    An idle rank logs nothing. So a decode line stands for the time since the rank's last line, but
    after a long silence only for one usual gap, and a rank with no line to cover it counts as empty.
    Prefill lines are chunks, and are summed in bins of one usual gap.
    """
    lines = load_batch_lines(path)
    source, seen = source_of(lines), int(lines["rank"].max()) + 1
    kind = kind or ("decode" if (lines["kind"] == "decode").any() else "prefill")
    if (ranks := ranks or lines.attrs["ranks"]) is None:
        source.warnings.append(
            f"the log does not give dp_size, so {seen} ranks are assumed; a last rank that never logged would be missed"
        )
    chosen, ranks = lines[lines["kind"] == kind], ranks or seen
    if chosen.empty or ranks < seen:
        raise source.error(
            f"kind={kind!r}, ranks={ranks}: the log has {seen} ranks and {listing(lines['kind'].unique())} lines"
        )
    gaps = chosen.groupby("rank")["time_s"].diff()
    # Stamps are whole seconds, so the mean of the short gaps is finer than their median.
    usual_s = max(float(np.nan_to_num(gaps[gaps <= 2 * gaps.median() + 1].mean())), 0.1) if gaps.count() else 1.0
    bin_s = max(1, round(usual_s)) if kind == "prefill" else 1
    slot = np.ceil(chosen["time_s"] / bin_s).astype(int)
    cells = (
        chosen.groupby([slot, "rank"])[["batch", "tokens"]].agg("sum" if kind == "prefill" else "mean").reset_index()
    )
    if kind == "decode":
        silence = cells.groupby("rank")["time_s"].diff()
        covers = silence.where(silence <= math.ceil(_EXPIRES_AFTER * usual_s), max(1, round(usual_s))).astype(int)
        cells = cells.loc[cells.index.repeat(covers)]
        cells["time_s"] -= cells.groupby(level=0).cumcount().to_numpy()
    moments = np.unique(np.r_[cells["time_s"], cells["time_s"] - 1, cells["time_s"] + 1])[1:-1]
    batch, tokens = (
        cells.pivot(index="time_s", columns="rank", values=name)
        .reindex(index=moments, columns=range(ranks))
        .fillna(0)
        .set_axis(moments * bin_s)
        for name in ("batch", "tokens")
    )
    notes = accounting(
        source.attach(lines), count_records(lines, lines["kind"].where(lines["kind"] != kind) + " lines")
    )
    counts = chosen["rank"].value_counts().reindex(range(ranks), fill_value=0)
    notes["method"] = (
        f"Ranks wrote {counts.min():,} to {counts.max():,} {kind} lines each, about {seconds(usual_s)} apart "
        "when busy. Silence counts as idle, so work too short to be logged is missed."
    )
    return RankLoads(batch, tokens, source.label, notes)


def loads_from_requests(requests: pd.DataFrame, *, ranks: int | None = None) -> RankLoads | None:
    """Loads of the decode workers, each request counting from its first token until it is done.

    None if no request has a worker and both stamps. `ranks` adds workers that got no request.
    """
    require_positive(ranks=ranks)
    needed = ["decode_worker", "t_first_token", "t_done"]
    lacking = requests[needed].isna().any(axis="columns")
    reasons = requests["skip_reason"].mask(
        requests["skip_reason"].isna() & lacking, f"without all of {', '.join(needed)}"
    )
    rows = requests[reasons.isna()]
    if not rows["decode_s"].gt(0).any():
        return None
    origin = rows["t_first_token"].min()
    moments = (np.arange(_SAMPLES) + 0.5) / _SAMPLES * (rows["t_done"].max() - origin)
    batch, tokens = {}, {}
    for worker, own in rows[rows["decode_s"] > 0].groupby("decode_worker"):
        start, end = (own[name].to_numpy() - origin for name in needed[1:])
        growth = (own["output_length"].fillna(0) / own["decode_s"]).to_numpy()
        offset = own["input_length"].fillna(0).to_numpy() - growth * start
        count, offsets, slopes = (_while_running(moments, start, end, w) for w in (np.ones(len(own)), offset, growth))
        batch[worker], tokens[worker] = (count, np.maximum(offsets + slopes * moments, 0) * (count > 0))
    names = [*batch, *(f"unused {i + 1}" for i in range((ranks or 0) - len(batch)))]
    frames = (pd.DataFrame(v, moments).reindex(columns=names, fill_value=0) for v in (batch, tokens))
    notes = accounting(requests, count_records(requests, reasons))
    notes["method"] = "Workers are taken as ranks. They wait for each other only if they step together."
    return RankLoads(next(frames), next(frames), source_of(requests).label, notes)


def _while_running(moments: Array, start: Array, end: Array, weights: Array) -> Array:
    opens, closes = (np.bincount(moments.searchsorted(t), weights, len(moments) + 1) for t in (start, end))
    total: Array = (opens - closes).cumsum()[:-1]
    return total

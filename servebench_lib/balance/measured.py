"""The load of each rank over time, from a server log or from a request table."""

import math
import os
from dataclasses import asdict, dataclass, field

import numpy as np
import pandas as pd

from ..core.errors import require_positive
from ..core.findings import Findings
from ..core.percentiles import time_per_token
from ..core.pieces import idle_gaps
from ..core.source import Source, accounting, count_records
from ..core.stats import Array, share_interval
from ..core.table import is_outlier, listing, start_times
from ..core.words import in_words, percent, seconds, with_interval
from ..readers.server_logs import span_of
from ..readers.sglang_log import ServerSize, load_batch_lines
from . import metrics
from .metrics import ATTENTION, BATCH

_SAMPLES = 4000
_AT_THE_START, _SETS_THE_END = 0.1, 0.85  # of a batch's time
_NEAR_THE_CEILING, _TOKENS_TOO = 0.85, 0.8  # beyond which a router has little left to gain
_EXPIRES_AFTER = 3  # usual gaps between one rank's lines


@dataclass(frozen=True)
class RankLoads:
    """Requests and tokens, with a row a moment (the index, in seconds) and a column a rank."""

    batch: pd.DataFrame
    tokens: pd.DataFrame
    label: str = ""
    notes: Findings = field(default_factory=Findings)  # on how they were measured
    simulated: bool = False
    of_prefill: bool = False
    server: ServerSize = field(default_factory=ServerSize)  # as its log has it

    @property
    def summary(self) -> dict[str, float]:
        return metrics.summarise(self.batch, BATCH) | metrics.summarise(self.tokens, ATTENTION)

    @property
    def findings(self) -> Findings:
        found = _evenness(self.batch, self.tokens, self.label)
        return found.on("ceiling", "balance") | self.notes | found


def loads_from_log(
    path: str | os.PathLike[str],
    *,
    ranks: int | None = None,
    kind: str | None = None,
    during: pd.DataFrame | None = None,
    utc_offset_h: float = 0.0,
) -> RankLoads:
    """Each rank's load over time, from SGLang's batch lines.

    An idle rank logs nothing. So a decode line stands for the time since the rank's last line, but after a long
    silence only for one usual gap, and a rank with no line to cover it counts as empty. Prefill lines are chunks,
    and are summed in bins of one usual gap.

    Args:
        path: The server's log.
        ranks: The number of data-parallel ranks, if the log does not say.
        kind: "decode" or "prefill". By default decode, if the log has any such lines.
        during: A run's request table. Only the lines from its time are read.
        utc_offset_h: How many hours the log's clock is ahead of UTC.

    Returns:
        The loads, with their `summary` and `findings`.

    Example:
        >>> import servebench_lib as sb
        >>> sb.balance.loads_from_log(sb.sample("decode_dp8.log")).tokens.shape[1]
        8
    """
    lines = load_batch_lines(path, (math.nan, math.nan) if during is None else span_of(during), utc_offset_h * 3600)
    source, seen = Source.of(lines), int(lines["rank"].max()) + 1
    kind = kind or ("decode" if (lines["kind"] == "decode").any() else "prefill")
    if (ranks := ranks or ServerSize.of(lines).ranks) is None:
        source.warnings.append(
            f"the log does not give dp_size, so {seen} ranks are assumed; a last rank that never logged would be missed"
        )
    chosen, ranks = lines[lines["kind"] == kind], ranks or seen
    if chosen.empty or ranks < seen:
        raise source.error(
            f"kind={kind!r}, ranks={ranks}: the log has {seen} ranks and {listing(lines['kind'].unique())} lines"
        )
    here = [rank for rank in range(ranks) if rank not in ServerSize.of(lines).elsewhere]
    gaps = chosen.groupby("rank")["time_s"].diff()
    # Timestamps are whole seconds, so the mean of the short gaps is finer than their median.
    usual_s = max(float(np.nan_to_num(gaps[gaps <= 2 * gaps.quantile(0.5) + 1].mean())), 0.1) if gaps.count() else 1.0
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
        .reindex(index=moments, columns=here)
        .fillna(0)
        .set_axis(moments * bin_s)
        for name in ("batch", "tokens")
    )
    notes = accounting(
        source.attach(lines), count_records(lines, lines["kind"].where(lines["kind"] != kind) + " lines")
    )
    counts = chosen["rank"].value_counts().reindex(here, fill_value=0)
    server = ServerSize.of(lines)
    known = [f"the {server.router} router"] * bool(server.router)
    known += [f"{server.max_total_tokens:,} KV tokens a rank"] if server.max_total_tokens else []
    notes |= Findings.of(
        {"lines_a_rank": counts.tolist(), "usual_gap_s": usual_s, "server": asdict(server)},
        server=f"The server ran with {in_words(known)}." if known else "",
        method=f"Ranks wrote {counts.min():,} to {counts.max():,} {kind} lines each, about {seconds(usual_s)} apart "
        "when busy. Silence counts as idle, so work too short to be logged is missed.",
    )
    return RankLoads(batch, tokens, source.label, notes, of_prefill=kind == "prefill", server=server)


def loads_from_requests(requests: pd.DataFrame, *, ranks: int | None = None) -> RankLoads | None:
    """Each decode worker's load over time. A request counts from its first token until it is done.

    Args:
        requests: A request table.
        ranks: The number of workers, if some got no request.

    Returns:
        The loads, or None if no request has a worker and both timestamps.

    Example:
        >>> import servebench_lib as sb
        >>> requests = sb.load_requests(sb.sample())
        >>> list(sb.balance.loads_from_requests(requests).tokens)
        ['d0', 'd1', 'd2', 'd3']
    """
    require_positive(ranks=ranks)
    needed = ["decode_worker", "t_first_token", "t_done"]
    lacking = requests[needed].isna().any(axis="columns")
    reasons = requests["skip_reason"].mask(
        requests["skip_reason"].isna() & lacking, f"without all of {', '.join(needed)}"
    )
    reasons = reasons.mask(reasons.isna() & is_outlier(requests), "outlier")
    rows = requests[reasons.isna()]
    if not rows["decode_s"].gt(0).any():
        return None
    gaps = idle_gaps(requests)
    rows = rows.assign(**{name: gaps.closed(rows[name].to_numpy()) for name in needed[1:]})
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
    return RankLoads(next(frames), next(frames), Source.of(requests).label, _rollout(rows) | notes)


def _rollout(rows: pd.DataFrame) -> Findings:
    """Of requests that were all sent at the start: a worker that has finished idles until the last one has."""
    start = pd.Series(start_times(rows), rows.index)
    lasted_s, ends_s = rows["t_done"].max() - start.min(), rows.groupby("decode_worker")["t_done"].max() - start.min()
    if start.max() - start.min() > _AT_THE_START * lasted_s or len(ends_s) < 2:
        return Findings.of({}, rollout="")
    idle, longest = 1 - ends_s.mean() / lasted_s, rows.iloc[int(rows["decode_s"].argmax())]
    # Even on an empty worker, that reply would go no faster than the fastest tokens of the run.
    alone_s = np.nan_to_num(longest["output_length"] * time_per_token(rows).quantile(0.02))
    one_reply = bool(alone_s > _SETS_THE_END * lasted_s)
    text = (
        f"This is one batch, as in an RL rollout. Workers finish after {seconds(ends_s.min())} to {seconds(lasted_s)}, "
        f"and so idle for {percent(idle)} of it."
    )
    if one_reply:
        text += f" One reply of {longest['output_length']:,.0f} tokens sets its end, so no router helps."
    return Findings.of({"rollout_idle_share": idle, "one_reply_sets_the_end": one_reply}, rollout=text)


def _while_running(moments: Array, start: Array, end: Array, weights: Array) -> Array:
    opens, closes = (np.bincount(moments.searchsorted(t), weights, len(moments) + 1) for t in (start, end))
    total: Array = (opens - closes).cumsum()[:-1]
    return total


def _evenness(batch: pd.DataFrame, tokens: pd.DataFrame, label: str) -> Findings:
    by_tokens, by_batch = (share_interval(*metrics.mean_and_max(loads)) for loads in (tokens, batch))
    ranks, running = tokens.shape[1], batch.sum(axis="columns")
    shares = {str(rank): share for rank, share in (tokens.sum() / (tokens.sum().sum() or math.nan)).items()}
    # Whole requests cannot be spread more evenly than this.
    ceiling = running.sum() / ranks / (np.ceil(running / ranks).sum() or math.nan)
    numbers = {
        "rank_count": ranks,
        "token_balance": by_tokens,
        "batch_balance": by_batch,
        "waiting_share": 1 - by_tokens.value,
        "token_shares": shares,
        "mean_running": running[running > 0].mean(),
        "batch_ceiling": ceiling,
    }
    if math.isnan(by_tokens.value):
        return Findings.of(numbers, balance=f"{label}: no rank ever has any load.", ranks="", ceiling="")
    most, least = max(shares, key=shares.__getitem__), min(shares, key=shares.__getitem__)
    bound = (
        f"router could do better than {percent(ceiling)} balance by requests, with {numbers['mean_running']:.3g} "
        f"running on {ranks} ranks on average"
    )
    at_best = (
        ranks > 1 and by_batch.value > _NEAR_THE_CEILING * ceiling and by_tokens.value > _TOKENS_TOO * by_batch.value
    )
    return Findings.of(
        numbers,
        ceiling=f"No {bound}, and the run has {percent(by_batch.value)}." if at_best else "",
        balance=f"{label}: over {ranks} ranks, work-weighted balance is {with_interval(by_tokens, percent)} by tokens "
        f"and {with_interval(by_batch, percent)} by requests. If a step lasts as long as its fullest rank, "
        f"{percent(1 - by_tokens.value)} of rank time is spent waiting.",
        ranks=f"Rank {most} carries {percent(shares[most])} of the tokens and rank {least} {percent(shares[least])}."
        + ("" if at_best else f" No {bound}."),
    )

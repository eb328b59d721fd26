"""Each rank's measured load over time, from a server log or from a request table."""

import math
import os
from dataclasses import asdict

import numpy as np
import pandas as pd

from ..core.display import plain, value_table
from ..core.errors import require_positive
from ..core.pieces import idle_gaps
from ..core.results import Findings
from ..core.source import Source
from ..core.table import is_outlier, listing, start_times
from ..core.words import percent, seconds
from ..readers.log_clocks import span_of
from ..readers.sglang_log import ServerSize, load_batch_lines
from .findings import caveats, record_notes
from .loads import RankLoads, running_sums
from .workloads import skip_reasons

_MOMENTS = 4000  # at which a request table is sampled
_EXPIRY_GAPS = 3  # a decode line covers a silence of up to this many usual gaps
_ROLLOUT_START_SHARE = 0.1  # of the run, within which all requests of one batch are sent
_LONGEST_REPLY_SHARE = 0.85  # of the run, above which one reply sets its end
_FASTEST_TPOT_QUANTILE = 0.02


def loads_from_log(
    path: str | os.PathLike[str],
    *,
    ranks: int | None = None,
    kind: str | None = None,
    during: pd.DataFrame | None = None,
    utc_offset_h: float = 0.0,
) -> RankLoads:
    """Return each rank's load over time, from SGLang's batch lines.

    An idle rank logs nothing. So a decode line stands for the time since the rank's last line, but after a long
    silence only for one usual gap, and a rank with no line to cover it counts as empty. Prefill lines are chunks,
    and are summed in bins of one usual gap.

    Args:
        path: The server's log.
        ranks: The number of data-parallel ranks, if the log does not say.
        kind: "decode" or "prefill". The default is decode, if the log has any such lines.
        during: A run's request table. Only the lines from its time are read.
        utc_offset_h: How many hours the log's clock is ahead of UTC.

    Returns:
        The loads as `batch` and `tokens`, with their `summary` and `findings`.

    Example:
        >>> import servebench_lib as sb
        >>> sb.balance.loads_from_log(sb.sample("decode_dp8.log")).tokens.shape[1]
        8
    """
    lines = load_batch_lines(path, (math.nan, math.nan) if during is None else span_of(during), utc_offset_h * 3600)
    source = Source.of(lines)
    server = ServerSize.of(lines)
    seen = int(lines["rank"].max()) + 1
    if not (ranks or server.ranks):
        source.warnings.append(f"the log has no dp_size, so {seen} ranks are assumed; a silent last rank is missed")
    ranks = ranks or server.ranks or seen
    kinds = set(lines["kind"])
    kind = kind or ("decode" if "decode" in kinds else "prefill")
    if kind not in kinds or ranks < seen:
        raise source.error(f"kind={kind!r}, ranks={ranks}: the log has {seen} ranks and {listing(sorted(kinds))} lines")
    chosen = lines[lines["kind"] == kind]
    here = [rank for rank in range(ranks) if rank not in server.elsewhere]
    gap_s = _usual_gap_s(chosen)
    loads = _binned(chosen, kind, gap_s)
    batch, tokens = (pd.DataFrame(loads[name]).reindex(columns=here).fillna(0) for name in ("batch", "tokens"))

    counts = chosen["rank"].value_counts().reindex(here, fill_value=0)
    facts = {
        "router": plain(server.router),
        "KV capacity per rank (tokens)": plain(server.max_total_tokens),
        f"{kind} lines per rank": f"{counts.min():,} to {counts.max():,}",
        "usual gap between lines": seconds(gap_s),
    }
    about_log = Findings.of(
        "",
        tables={"Server log": value_table(facts)},
        caveats=caveats(silence_is_idle=True),
        numbers={"lines_a_rank": counts.tolist(), "usual_gap_s": gap_s, "server": asdict(server)},
    )
    records = record_notes(source.attach(lines), lines["kind"].where(lines["kind"] != kind) + " lines")
    return RankLoads(batch, tokens, source.label, (about_log, records), of_prefill=kind == "prefill", server=server)


def _usual_gap_s(lines: pd.DataFrame) -> float:
    """Return the time between a busy rank's lines. Timestamps are whole seconds, so a median would be too coarse."""
    gaps = lines.groupby("rank")["time_s"].diff().dropna()
    if gaps.empty:
        return 1.0
    return max(float(gaps[gaps <= 2 * gaps.median() + 1].mean()), 0.1)


def _binned(lines: pd.DataFrame, kind: str, gap_s: float) -> pd.DataFrame:
    """Return each rank's `batch` and `tokens` in bins of time. Of a silence on all ranks, only the ends are kept."""
    whole_gap_s = max(1, round(gap_s))
    bin_s = whole_gap_s if kind == "prefill" else 1
    bins = lines.groupby([np.ceil(lines["time_s"] / bin_s).astype(int) * bin_s, "rank"])[["batch", "tokens"]]
    if kind == "prefill":
        cells = bins.sum().reset_index()
    else:
        cells = bins.mean().reset_index()
        silence_s = cells.groupby("rank")["time_s"].diff()
        covered_s = silence_s.where(silence_s <= math.ceil(_EXPIRY_GAPS * gap_s), whole_gap_s)
        cells = cells.loc[cells.index.repeat(covered_s)]
        cells["time_s"] -= cells.groupby(level=0).cumcount()
    moments = np.unique(np.add.outer(cells["time_s"].to_numpy(), [-bin_s, 0, bin_s]))[1:-1]
    return cells.pivot(index="time_s", columns="rank").reindex(moments).rename_axis(None)


def loads_from_requests(requests: pd.DataFrame, *, ranks: int | None = None) -> RankLoads | None:
    """Return each decode worker's load over time. A request counts from its first token until it is done.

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
    reasons = skip_reasons(requests, needed, f"without all of {', '.join(needed)}")
    reasons = reasons.mask(reasons.isna() & is_outlier(requests), "outlier")
    gaps = idle_gaps(requests)
    rows = requests[reasons.isna()]
    rows = rows.assign(**{name: gaps.closed(rows[name].to_numpy()) for name in needed[1:]})
    decoded = rows[rows["decode_s"] > 0]
    if decoded.empty:
        return None

    origin = rows["t_first_token"].min()
    moments = (np.arange(_MOMENTS) + 0.5) / _MOMENTS * (rows["t_done"].max() - origin)
    start, end = decoded[needed[1:]].to_numpy().T - origin
    rank, workers = decoded["decode_worker"].factorize(sort=True)
    names = [*workers, *(f"unused {number + 1}" for number in range((ranks or 0) - len(workers)))]
    # A request's length at time t is offset + growth × t.
    growth = (decoded["output_length"].fillna(0) / decoded["decode_s"]).to_numpy()
    offset = decoded["input_length"].fillna(0).to_numpy() - growth * start
    batch, offsets, growths = running_sums(moments, len(names), rank, start, end, offset, growth)
    tokens = (offsets + growths * moments[:, None]).clip(0) * (batch > 0)
    notes = (_rollout(rows), record_notes(requests, reasons), Findings.of("", caveats=caveats(workers_as_ranks=True)))
    label = Source.of(requests).label
    return RankLoads(pd.DataFrame(batch, moments, names), pd.DataFrame(tokens, moments, names), label, notes)


def _rollout(rows: pd.DataFrame) -> Findings:
    """Return how long workers idle until the last one finishes, if all requests were sent at the start."""
    start = start_times(rows)
    ends_s = rows.groupby("decode_worker")["t_done"].max() - start.min()
    duration_s = ends_s.max()
    if np.ptp(start) > _ROLLOUT_START_SHARE * duration_s or len(ends_s) < 2:
        return Findings()
    idle_share = 1 - ends_s.mean() / duration_s
    longest = rows["output_length"].iloc[rows["decode_s"].argmax()]
    # Even on an empty worker, that reply would be no faster than the fastest tokens of the run.
    alone_s = longest * rows["tpot_s"].quantile(_FASTEST_TPOT_QUANTILE)
    one_reply = bool(alone_s > _LONGEST_REPLY_SHARE * duration_s)
    facts = {
        "workers finish after": f"{seconds(ends_s.min())} to {seconds(duration_s)}",
        "worker time spent idle": percent(idle_share),
    }
    return Findings.of(
        f"One reply of {longest:,.0f} tokens sets the end of this batch, so no router helps." if one_reply else "",
        tables={"One batch, as in an RL rollout": value_table(facts)},
        numbers={"rollout_idle_share": idle_share, "one_reply_sets_the_end": one_reply, "longest_reply": longest},
    )

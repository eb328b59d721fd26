"""What SGLang's time stats get wrong, put right: clocks, retractions, and stages that overlap.

Each function changes tables of lines in place. Those of prefill and decode have a row for the same requests.

- The logs' clocks are aligned so that decode has the KV just after prefill sent it. An error in that shift moves the
  setup cost, and not the slope.
- NIXL times the send from the first chunk, so prefill is taken to last that chunk's time for each chunk.
- An optimistic prefill runs during its bootstrap. An overlap of over 50 ms is taken out.
- A retraction stretches a line's durations past the line's own time. Its pause counts once, in decoding.
"""

import numpy as np
import pandas as pd

from ...core.source import Source

MOMENTS = ("entered", "start", "received", "running", "end")
_CLOCKS_AGREE_S = 0.005
_LEAST_OVERLAP_S = 0.05  # any less can be the two servers noticing the same event a step apart
_LINE_TIME_S = 1.1  # a line's own time is in whole seconds, and it is written a moment after its request ends


def remove_overlap(prefill: pd.DataFrame, decode: pd.DataFrame, source: Source) -> None:
    """An optimistic prefill runs during its bootstrap. It shows as decode waiting less than prefill then took."""
    overlap_s = (prefill["after_wait_s"] - decode["after_wait_s"]).clip(upper=prefill["wait_s"])
    overlap_s = overlap_s.where(overlap_s > _LEAST_OVERLAP_S, 0)
    if overlap_s.any():
        for name in ("running", "end"):
            prefill[name] -= overlap_s
        source.warnings.append(
            f"in {(overlap_s > 0).sum():,} requests prefill began during bootstrap (optimistic prefill)"
        )


def share_one_clock(prefill: pd.DataFrame, decode: pd.DataFrame, source: Source) -> None:
    """Move every log onto the first prefill log's clock, through the requests they share."""
    gaps = pd.DataFrame(
        {
            "prefill": "prefill:" + prefill["file"],
            "decode": "decode:" + decode["file"],
            "at": prefill["start"],
            "start": decode["start"] - prefill["start"],
            "end": decode["received"] - prefill["end"],
            "wall": prefill["wall_clock"].eq(True) & decode["wall_clock"].eq(True),
        }
    ).dropna()
    links = []
    for (p, d), shared in sorted(gaps.sort_values("at").groupby(["prefill", "decode"]), key=lambda pair: -len(pair[1])):
        drift = _clock_drift(shared)
        if drift.any():
            decode.loc[shared.index, list(MOMENTS)] = decode.loc[shared.index, list(MOMENTS)].sub(drift, axis="index")
            source.warnings.append(f"the clocks of {p} and {d} move by {np.ptp(drift):.3f} s during the run; undone")
        links.append(
            (str(p), str(d), _clock_offset(shared.assign(start=shared["start"] - drift, end=shared["end"] - drift)))
        )
    ahead: dict[str, float] = {}
    while links:
        reached = [link for link in links if link[0] in ahead or link[1] in ahead]
        if ahead and not reached:
            source.warnings.append("some logs share no request, so their clocks were not aligned")
        p, d, offset = (reached or links)[0]
        links.remove((p, d, offset))
        ahead.setdefault(p, ahead.get(d, offset) - offset)
        ahead.setdefault(d, ahead[p] + offset)
    for role, lines in (("prefill", prefill), ("decode", decode)):
        shift = (f"{role}:" + lines["file"]).map(ahead).astype(float).fillna(0)
        for name in MOMENTS:
            lines[name] -= shift
    moved = [f"{log} by {-offset:+.3f} s" for log, offset in ahead.items() if offset]
    if moved:
        source.warnings.append(
            f"the hosts' clocks differ; moved {', '.join(moved)}. The shift is estimated from "
            "shared requests, and any error in it goes into the setup cost"
        )


def _clock_offset(gaps: pd.DataFrame) -> float:
    """Decode has the KV just after prefill has sent it, and both get a request together."""
    offset = float(gaps["end"].quantile(0.02))
    if gaps["start"].quantile(0.75) - gaps["start"].quantile(0.25) < 2 * _CLOCKS_AGREE_S:
        offset = min(offset, float(gaps["start"].median()))
    return 0.0 if gaps["wall"].all() and abs(offset) < _CLOCKS_AGREE_S else offset


def _clock_drift(gaps: pd.DataFrame) -> "pd.Series[float]":
    """Return how far the offset has moved at each request. A clock moves both gaps alike, and a real wait only one."""
    start = gaps["start"]
    end = gaps["end"]
    level = start.rolling(7, center=True, min_periods=1).median()
    usual_s = (end - level).median()
    level = level.mask((end - start - usual_s).abs() < (end - level - usual_s).abs() - 4 * _CLOCKS_AGREE_S, start)
    moves = np.ptp(level) > max(4 * _CLOCKS_AGREE_S, 6 * start.diff().abs().quantile(0.5))
    before, after = ((each - each.median()).abs().mean() for each in (end, end - level))
    return level.sub(level.iloc[0]).mul(float(len(gaps) >= 10 and moves and after < before))


def overshoot_s(lines: pd.DataFrame) -> "pd.Series[float]":
    """By how much the durations run past the line's own time. NaN if the log's times do not follow its requests."""
    past_s = lines["end"] - lines["logged"]
    lowest = past_s.groupby(lines["file"]).transform(lambda each: each.quantile(0.05))
    agrees = (past_s - lowest).between(-_LINE_TIME_S, _LINE_TIME_S)
    shows = lines["logged"].where(agrees).groupby(lines["file"]).transform(lambda each: each.max() - each.min()) > 3
    offset_s = past_s.where(agrees).groupby(lines["file"]).transform("median")
    return (past_s - offset_s).where(shows & (agrees.groupby(lines["file"]).transform("mean") > 0.2))


def undo_unified_retractions(lines: pd.DataFrame, source: Source) -> None:
    """A retraction moves the entry and adds its pause to the queue time. The forward time already holds all of that."""
    lines["retracted"] = retracted = lines["overshoot_s"] > _LINE_TIME_S
    began = np.minimum(lines["running"] - lines["overshoot_s"], lines["entered"])
    lines["end"] = lines["end"].mask(retracted, began + lines["forward_s"])
    lines["start"] = lines["start"].mask(retracted, began)
    lines["queued_until"] = lines["queued_until"].mask(retracted)
    _note(retracted, "their first wait in the queue is unknown", source)


def undo_decode_retractions(prefill: pd.DataFrame, decode: pd.DataFrame, source: Source) -> None:
    """A retraction stretches the transfer up to it, and adds its pause to the queue time. Decoding began as usual."""
    late_s = decode["received"] - prefill["end"]
    queue_s = decode["running"] - decode["received"]
    steps = pd.to_numeric(decode["output_len"], errors="coerce")
    paused_s = decode["forward_s"] - steps * float(
        (decode["forward_s"] / steps)[late_s < _LEAST_OVERLAP_S].quantile(0.5)
    )
    looks_so = (np.minimum(late_s, queue_s) > _LEAST_OVERLAP_S) & (late_s + queue_s < decode["forward_s"])
    line_shows = decode["overshoot_s"].notna() & ~(late_s + queue_s < 2 * _LINE_TIME_S)
    retracted = (decode["overshoot_s"] > _LINE_TIME_S).where(line_shows, looks_so & ~(paused_s < queue_s / 2))
    usual_s = np.nan_to_num((decode["running"] - prefill["end"])[~retracted].quantile(0.5))
    began = (prefill["end"] + usual_s).fillna(decode["running"] - decode["overshoot_s"])
    decode["running"] = decode["running"].mask(retracted, began)
    decode["retracted"] = retracted
    decode["end"] = decode["running"] + decode["forward_s"]
    _note(retracted, "their first token is taken to follow the transfer as the others' did", source)


def _note(retracted: "pd.Series[bool]", consequence: str, source: Source) -> None:
    if retracted.any():
        source.remark(f"{retracted.sum():,} requests were retracted while decoding, and {consequence}")


def add_send_times(prefill: pd.DataFrame, source: Source) -> None:
    """Add when prefill was `done`, and when the last chunk began `sending`.

    Most backends time only the last chunk's send. NIXL times from the first chunk, which therefore shows what a chunk
    of prefill costs. Later chunks cost at least as much, and the last one's send takes at most its share of the whole.
    Whatever lies between those two bounds may be either, and stays unexplained.
    """
    began = (prefill["end"] - prefill["send_s"]).clip(lower=prefill["start"])
    tokens = pd.to_numeric(prefill["input_len"], errors="coerce") - pd.to_numeric(
        prefill["cached_input_len"], errors="coerce"
    ).fillna(0)
    chunks = tokens / prefill["chunk_tokens"].where(prefill["chunk_tokens"] > 0)
    overlaps = prefill["backend"].eq("nixl") & (chunks > 1)
    computed = (prefill["running"] + (began - prefill["running"]) * chunks).clip(began, prefill["end"])
    last_chunk_s = prefill["send_s"] * (chunks - np.ceil(chunks) + 1) / chunks
    prefill["done"] = began.mask(overlaps, computed)
    prefill["sending"] = began.mask(overlaps, np.maximum(computed, prefill["end"] - last_chunk_s))
    if overlaps.any():
        source.remark(
            "NIXL sends while later chunks are prefilled, so KV time is only what follows the last, an estimate"
        )
    elif began.notna().any() and not (chunks <= 1).all():
        source.remark(
            "of a prompt in chunks, the log times the last one's send but counts all bytes, so rates may be high"
        )

"""What SGLang's time stats get wrong, put right: clocks, retractions, and stages that overlap.

Each function changes tables of lines in place. Those of prefill and decode have a row for the same requests.

- The logs' clocks are aligned so that decode has the KV just after prefill sent it. An error in that shift moves the
  setup cost, and not the slope.
- NIXL times the send from the first chunk, so prefill is taken to last that chunk's time for each chunk.
- An optimistic prefill runs during its bootstrap. An overlap of over 50 ms is taken out.
- A retraction stretches a line's durations past the line's own time. Its pause counts once, in decoding.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ...core.source import Source

MOMENTS = ("entered", "start", "received", "running", "end")
_CLOCKS_AGREE_S = 0.005
_LEAST_OVERLAP_S = 0.05  # any less can be the two servers noticing the same event a step apart
_LINE_TIME_S = 1.1  # a line's own time is in whole seconds, and it is written a moment after its request ends


class _Link(NamedTuple):
    """Two logs that share requests, and how far the decode log's clock is ahead."""

    prefill: str
    decode: str
    offset_s: float


def remove_overlap(prefill: pd.DataFrame, decode: pd.DataFrame, source: Source) -> None:
    """Take out an optimistic prefill's overlap, which shows as decode waiting less than prefill then took."""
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
    pairs = gaps.sort_values("at").groupby(["prefill", "decode"])
    links = []
    for (sender, receiver), shared in sorted(pairs, key=lambda pair: -len(pair[1])):
        drift = _clock_drift(shared)
        if drift.any():
            decode.loc[shared.index, list(MOMENTS)] = decode.loc[shared.index, list(MOMENTS)].sub(drift, axis="index")
            source.warnings.append(
                f"the clocks of {sender} and {receiver} move by {np.ptp(drift):.3f} s during the run; undone"
            )
        steady = shared.assign(start=shared["start"] - drift, end=shared["end"] - drift)
        links.append(_Link(str(sender), str(receiver), _clock_offset(steady)))
    ahead = _ahead_of_first(links, source)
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


def _ahead_of_first(links: list[_Link], source: Source) -> dict[str, float]:
    """Return how far each log's clock is ahead of the first link's prefill log. Earlier links are preferred."""
    ahead: dict[str, float] = {}
    while links:
        reached = [link for link in links if link.prefill in ahead or link.decode in ahead]
        if ahead and not reached:
            source.warnings.append("some logs share no request, so their clocks were not aligned")
        link = (reached or links)[0]
        links.remove(link)
        ahead.setdefault(link.prefill, ahead.get(link.decode, link.offset_s) - link.offset_s)
        ahead.setdefault(link.decode, ahead[link.prefill] + link.offset_s)
    return ahead


def _clock_offset(gaps: pd.DataFrame) -> float:
    """Return how far decode's clock is ahead. It has the KV just after it is sent, and both get a request together."""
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
    both_jumped = (end - start - usual_s).abs() < (end - level - usual_s).abs() - 4 * _CLOCKS_AGREE_S
    level = level.mask(both_jumped, start)
    moves = np.ptp(level) > max(4 * _CLOCKS_AGREE_S, 6 * start.diff().abs().quantile(0.5))
    steadies_end = _spread(end - level) < _spread(end)
    drifts = len(gaps) >= 10 and moves and steadies_end
    return level.sub(level.iloc[0]).mul(float(drifts))


def _spread(values: "pd.Series[float]") -> float:
    return float((values - values.median()).abs().mean())


def overshoot_s(lines: pd.DataFrame) -> "pd.Series[float]":
    """Return how far the durations run past each line's own time, or NaN if a log's times do not follow them."""
    file = lines["file"]
    past_s = lines["end"] - lines["logged"]
    lowest = past_s.groupby(file).transform("quantile", 0.05)
    agrees = (past_s - lowest).between(-_LINE_TIME_S, _LINE_TIME_S)
    logged = lines["logged"].where(agrees).groupby(file)
    long_enough = logged.transform("max") - logged.transform("min") > 3
    often = agrees.groupby(file).transform("mean") > 0.2
    offset_s = past_s.where(agrees).groupby(file).transform("median")
    return (past_s - offset_s).where(long_enough & often)


def undo_unified_retractions(lines: pd.DataFrame, source: Source) -> None:
    """Undo what a retraction does to the entry and the queue time. The forward time already holds its pause."""
    retracted = lines["overshoot_s"] > _LINE_TIME_S
    began = np.minimum(lines["running"] - lines["overshoot_s"], lines["entered"])
    lines["retracted"] = retracted
    lines["end"] = lines["end"].mask(retracted, began + lines["forward_s"])
    lines["start"] = lines["start"].mask(retracted, began)
    lines["queued_until"] = lines["queued_until"].mask(retracted)
    _note(retracted, "their first wait in the queue is unknown", source)


def undo_decode_retractions(prefill: pd.DataFrame, decode: pd.DataFrame, source: Source) -> None:
    """Undo what a retraction does to the transfer and the queue time. Decoding began as it did for the others."""
    retracted = _retracted_in_decode(prefill, decode)
    usual_s = np.nan_to_num((decode["running"] - prefill["end"])[~retracted].quantile(0.5))
    began = (prefill["end"] + usual_s).fillna(decode["running"] - decode["overshoot_s"])
    decode["running"] = decode["running"].mask(retracted, began)
    decode["retracted"] = retracted
    decode["end"] = decode["running"] + decode["forward_s"]
    _note(retracted, "their first token is taken to follow the transfer as the others' did", source)


def _retracted_in_decode(prefill: pd.DataFrame, decode: pd.DataFrame) -> "pd.Series[bool]":
    """Return which requests were retracted. The line's own time tells, unless the pause was too short for it."""
    late_s = decode["received"] - prefill["end"]
    queue_s = decode["running"] - decode["received"]
    steps = pd.to_numeric(decode["output_len"], errors="coerce")
    step_s = float((decode["forward_s"] / steps)[late_s < _LEAST_OVERLAP_S].quantile(0.5))
    paused_s = decode["forward_s"] - steps * step_s
    both_stretched = np.minimum(late_s, queue_s) > _LEAST_OVERLAP_S
    within_decoding = late_s + queue_s < decode["forward_s"]
    by_durations = both_stretched & within_decoding & ~(paused_s < queue_s / 2)
    line_shows = decode["overshoot_s"].notna() & ~(late_s + queue_s < 2 * _LINE_TIME_S)
    return (decode["overshoot_s"] > _LINE_TIME_S).where(line_shows, by_durations)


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
    cached = pd.to_numeric(prefill["cached_input_len"], errors="coerce").fillna(0)
    tokens = pd.to_numeric(prefill["input_len"], errors="coerce") - cached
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

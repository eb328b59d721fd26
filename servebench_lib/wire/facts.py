"""The numbers that a set of wire measurements comes down to."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..core.stats import Array
from . import costs
from .codecs import PEER, SHIPPED, TODAY
from .records import Measurement


@dataclass(frozen=True)
class SweepFacts:
    codec_tokens: int
    turns: int
    codecs: pd.DataFrame
    chosen: str  # the frame, or else the fastest
    against_chosen: pd.DataFrame  # today's codec and the peer's, as multiples of it
    break_even_gbps: float
    rates: pd.DataFrame  # of today's codec and the frame, as are the next two
    trajectory: pd.DataFrame
    dump: pd.DataFrame
    dump_lengths: dict[str, float]


def sweep_facts(sweep: pd.DataFrame, tokens: int, turns: int, lengths: Array) -> SweepFacts:
    codecs, rates = costs.summarise(sweep, tokens), costs.rates(sweep)
    table = codecs.set_index("name")
    chosen = SHIPPED if SHIPPED in table.index else table.index[-1]
    ours, others = table.loc[[chosen]].iloc[0], codecs[codecs["name"].isin({TODAY, PEER} - {chosen})]
    against = others[["name"]].assign(
        time=others["total_s"] / ours["total_s"],
        time_low=others["total_min_s"] / ours["total_max_s"],
        time_high=others["total_max_s"] / ours["total_min_s"],
        bytes=others["bytes"] / ours["bytes"],
    )
    shown = rates["name"].isin([TODAY, SHIPPED])
    rates = rates[shown] if shown.any() else rates.tail(1)
    trajectory, millions = costs.trajectory(sweep, tokens=tokens, turns=turns), lengths.sum() / 1e6
    dump = rates[["name"]].assign(cpu_s=rates["ms_per_1k"] * millions, gb=rates["mb_per_1k"] * millions)
    p50, p99 = np.quantile(lengths, [0.5, 0.99]) if len(lengths) else (np.nan, np.nan)
    return SweepFacts(
        codec_tokens=tokens,
        turns=turns,
        codecs=codecs,
        chosen=chosen,
        against_chosen=against,
        break_even_gbps=costs.compression_break_even_gbps(sweep, tokens),
        rates=rates,
        trajectory=trajectory[(trajectory["turn"] == turns) & trajectory["name"].isin(rates["name"])],
        dump=dump if len(lengths) else dump[:0],
        dump_lengths={"n": len(lengths), "p50": p50, "p99": p99, "longest_timed": sweep["tokens"].max()},
    )


def size_facts(paths: pd.DataFrame) -> dict[str, float]:
    about = Measurement.of(paths)
    assert about.tokens and about.body_bytes and about.routing_bytes and about.uint8_bytes
    return {
        "tokens": about.tokens,
        "body_bytes": about.body_bytes,
        "routing_share": about.routing_bytes / about.body_bytes,
        "uint8_bytes": about.uint8_bytes,
        "repeats": about.repeats,
    }


def http_facts(http: pd.DataFrame) -> pd.DataFrame:
    """A row a way of sending: medians, and the range of the client's stall."""
    runs = http.drop(columns="run").groupby("name")
    stalls = runs["client_stall_s"].agg(client_stall_min_s="min", client_stall_max_s="max")
    return runs.median().join(stalls).reset_index()

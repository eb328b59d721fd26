"""The descriptive tables in words. An empty sentence means that there is nothing to say."""

import math
from typing import Any

import pandas as pd

from ..findings import Findings, number, percent, seconds, with_interval
from ..source import source_of
from ..stats import Estimate, share_interval
from ..table import Unit, all_cached, listing, used
from . import tables
from .diagnosis import Diagnosis

PART_NAMES = {
    "proxy_gap_s": "the proxy's own gap",
    "kv_wait_s": "the wait before the copy",
    "kv_copy_s": "the copy",
    "kv_after_s": "the wait after the copy",
}


def nothing(requests: pd.DataFrame, source_format: str) -> str:
    present = requests.columns[requests.notna().any()]
    fields = present.drop(["offloaded", "outcome", "skip_reason"], errors="ignore")
    return (
        "There is no transfer to analyse. KV analysis needs finished, offloaded requests with "
        f"t_prefill_done, t_first_token and a size. This {source_format} file has the classes "
        f"{listing(sorted(requests['route_class'].unique()))} and the fields {listing(fields)}. "
        "If yours are named differently, use --offload-class and --map."
    )


def left_out(requests: pd.DataFrame, unit: Unit) -> Findings:
    found = Findings()
    rows = used(requests[["skip_reason", "offloaded", "outcome", unit.column]])
    size, failed = rows[unit.column], rows["outcome"] != "ok"
    lost, kept = size[rows["offloaded"] & failed], size[rows["offloaded"] & ~failed]
    if len(lost):
        found["unfinished"] = (
            f"{len(lost):,} offloaded requests ({percent(len(lost) / (len(lost) + len(kept)))}) failed "
            f"or never finished. Their median {unit.noun} is {number(lost.median())} against "
            f"{number(kept.median())} for the rest, and leaving them out flatters the tail."
        )
    if len(requests) < (source_of(requests).rows or 0):
        found["blind"] = (
            "Rows were removed after loading, so the overlap may be incomplete and the diagnosis "
            "wrong. Select with narrow() instead."
        )
    return found


def parts(transfers: pd.DataFrame) -> Findings:
    found, shares = Findings(), []
    for column, name in PART_NAMES.items():
        if column in transfers and len(timed := transfers[[column, "kv_s"]].dropna()):
            shares.append(f"{name} is {with_interval(share_interval(*timed.to_numpy().T), percent)}")
    if shares:
        found["parts"] = f"Of KV time, {'; '.join(shares)}."
    if "decode_alloc_wait_s" in transfers:
        share = share_interval(*transfers[["decode_alloc_wait_s", "ttft_s"]].dropna().to_numpy().T)
        if share.value > 0.05:
            found["memory_wait"] = (
                f"The decode server's wait for memory is {with_interval(share, percent)} of TTFT. "
                "SGLang reserves memory before prefill runs, so that wait shows as prefill, not as KV time."
            )
    return found


def fit(transfers: pd.DataFrame, line: dict[str, Estimate], unit: Unit) -> str:
    if math.isnan(line["r2"].value):
        return "No line can be fitted: that takes three transfers that differ in size and time."
    median_s = transfers["kv_s"].median()
    share = percent(line["setup_s"].value / median_s if median_s else math.nan)
    return (
        f"Least squares of KV time on {unit.noun} gives R² {with_interval(line['r2'], '{:.3f}'.format)}, "
        f"{with_interval(line['slope'], seconds)} per {unit.per_words}, and a setup cost of "
        f"{with_interval(line['setup_s'], seconds)}, which is {share} of the median KV time of "
        f"{seconds(median_s)}."
    )


def cached(transfers: pd.DataFrame, line: dict[str, Estimate], diagnosis: Diagnosis) -> str:
    if all_cached(transfers):
        return "cache_hit equals the input length in every transfer, so that field looks wrong and was not used."
    if not (transfers["cache_hit"] > 0).any() or math.isnan(line["r2"].value):
        return ""
    r2 = tables.fit(transfers, diagnosis.unit, uncached=True)["r2"].value
    verdict = {
        True: "Under the diagnosed model, cached prefixes travel too",
        False: "Under the diagnosed model, cached prefixes do not travel",
        None: "The data cannot tell whether cached prefixes travel",
    }[diagnosis.travels]
    return f"On uncached tokens R² is {r2:.3f}, against {line['r2'].value:.3f} on all tokens. {verdict}."


def split(transfers: pd.DataFrame, groups: pd.DataFrame, unit: Unit, split_s: float) -> str:
    (_, n_low, low), (_, n_high, high) = groups.itertuples(index=False)
    text = f"{n_high:,} transfers took {split_s:g} s or more and {n_low:,} took less"
    if n_low and n_high:
        text += f"; their mean {unit.noun}s are {number(high)} and {number(low)} {unit.name}"
    if modes := tables.modes(transfers["kv_s"].to_numpy()):
        return f"{text}. KV time has two clear modes, near {seconds(modes[0])} and {seconds(modes[1])}."
    return f"{text}. Two clear modes were not found."


def bins(table: pd.DataFrame, unit: Unit) -> str:
    if not len(table):
        return "No bin holds three transfers."
    chosen = " The bins were chosen from the data." * table.attrs["from_data"]
    return (
        f"Within bins of {unit.noun}, the cost per {unit.per_words} has a CV of {table['cv'].min():.2f} "
        f"to {table['cv'].max():.2f}. On its own a CV cannot tell contention from noise. "
        f"{table.attrs['outside']:,} transfers fall outside all bins and {table.attrs['sparse']:,} in "
        f"bins of under three.{chosen}"
    )


def payoff(result: dict[str, Any] | None) -> str:
    if result is None:
        return (
            "Whether offload pays cannot be told: that takes TTFT and varied input lengths for "
            "eight requests both offloaded and served in place."
        )
    gap, crossing = result["gap_s"], result["break_even_tokens"]
    verdict = "pays" if gap.high < 0 else "does not pay" if gap.low > 0 else "may or may not pay"
    guess = " (an extrapolation beyond the sizes that both routes served)"
    text = (
        f"At the median offloaded size of {number(result['typical_tokens'])} uncached tokens, offload "
        f"{verdict}{guess * result['gap_is_extrapolated']}: TTFT is {with_interval(gap, seconds)} "
        "relative to serving in place. "
    )
    if math.isnan(crossing):
        text += "The two lines do not cross at any size."
    elif result["slopes_differ"]:
        side = "above" if result["offload_wins_above"] else "below"
        text += f"Offload wins {side} about {number(crossing)} tokens{guess * result['break_even_is_extrapolated']}."
    else:
        text += f"The lines cross near {number(crossing)} tokens, but their slopes are too alike to trust that."
    return f"{text} The relief that offload gives other requests is not counted."


def rate(transfers: pd.DataFrame, alone: Estimate, sized_by: str, link_gbps: float | None) -> str:
    copy_s = transfers["kv_copy_s"].fillna(transfers["kv_s"]) if "kv_copy_s" in transfers else transfers["kv_s"]
    rates = (transfers["kv_bytes"] / 1e9 / copy_s.where(copy_s > 0)).dropna()
    if not len(rates):
        return "A rate in GB/s needs the model's config.json (--model)."
    text = f"The median transfer moves {number(rates.median())} GB/s (bytes: {sized_by})"
    text += "." if math.isnan(alone.value) else f"; uncontended and after setup, {with_interval(alone)} GB/s."
    if link_gbps is None:
        return text
    limit = link_gbps / 8
    best = rates.median() if math.isnan(alone.value) else alone.value
    text += f" That is {percent(best / limit)} of the {link_gbps:g} Gb/s link."
    if (too_fast := (rates > limit).sum()) or alone.low > limit:
        return (
            f"{text} A rate above the link's is a measuring error ({too_fast:,} transfers show one): "
            "check the bytes a token, and whether sending starts before t_prefill_done."
        )
    if alone.high < 0.05 * limit:
        return (
            f"{text} So steady a rate so far below the link's points to a fallback to a slow path, "
            "such as TCP in place of RDMA."
        )
    return text

"""The diagnosis and the descriptive tables in words. An empty sentence means that there is nothing to say."""

import math
import warnings
from dataclasses import replace
from typing import Any

import pandas as pd

from ..core.errors import DataWarning, Option
from ..core.findings import Findings
from ..core.models import ModelShape
from ..core.source import Source
from ..core.stats import Estimate
from ..core.table import Unit, listing, rows_removed
from ..core.words import in_words, number, percent, seconds, with_interval
from ..pipeline.budget import Budget
from ..pipeline.causes import CAUSE_NAMES, CAUSES
from ..pipeline.diagnosis import NOT_SIZE, Diagnosis, diagnosis_of
from ..pipeline.run import DECODE_WORKER
from ..pipeline.wording import ROWS_REMOVED, follows, stage_sentences, stuck_request, what_to_log
from ..pipeline.worker_names import pipeline_of
from .regression import BinCounts, Points

_MOSTLY_FIXED, _WAITS_THAT_COUNT = 0.5, 0.05
PART_NAMES = {
    "proxy_gap_s": "the proxy's own gap",
    "kv_wait_s": "the wait before the transfer",
    "kv_copy_s": "the transfer",
    "kv_after_s": "the wait after the transfer",
}


def headline(d: Diagnosis) -> str:
    if d.cause == "size" and d.fixed_share > _MOSTLY_FIXED:
        return "KV time is mostly a fixed cost, and the rest follows size"
    return CAUSES[d.cause].headline


def diagnose(requests: pd.DataFrame | Budget) -> Diagnosis:
    """Name the cause that takes the most KV time, or say that the data cannot tell.

    Args:
        requests: A whole request table. `narrow` selects requests without hiding those that they met. Given the
            budget of one, the run is not fitted again.

    Returns:
        The cause, the uncontended cost of a transfer, and every tested cause's score.

    Example:
        >>> import servebench_lib as sb
        >>> requests = sb.load_requests(sb.sample())
        >>> sb.kv.diagnose(requests).cause
        'shared_link'
    """
    pipeline = requests.pipeline if isinstance(requests, Budget) else pipeline_of(requests)
    requests = pipeline.requests
    if rows_removed(requests):
        warnings.warn(ROWS_REMOVED, DataWarning, stacklevel=2)
    d = diagnosis_of(pipeline)
    synthetic = ", synthetic" if Source.of(requests).synthetic else ""
    found = Findings.of(
        {"diagnosis": d.to_dict()},
        cause=f"{headline(d)} (n = {d.n:,}{synthetic}). {_evidence(d)}",
        cost=_cost(d),
        second_cause=_others(d),
        stuck=stuck_request(pipeline, pipeline.kv_seconds(pipeline.covered, "part")["unexplained"]) if d.shares else "",
        follows="" if d.cause == "unexplained" else follows(d.follows),
        steps=f"Smooth or stepwise? {_steps(d)}" if d.shares else "",
        crowding=_crowding(d) if d.shares else "",
        blind=ROWS_REMOVED if rows_removed(requests) else "",
        next=_next(d),
    )
    return replace(d, findings=found)


def _mechanism(d: Diagnosis, cause: str) -> str:
    run = d.pipeline.run
    chosen = [effect for effect in d.effects if cause in (effect.stage.cause, *effect.stage.marks(run))]
    return " ".join(dict.fromkeys(text for effect in chosen for text in stage_sentences(effect, run)))


def _evidence(d: Diagnosis) -> str:
    if d.cause == "too_few":
        return f"The reason: {d.doubt}."
    if d.cause == "unexplained":
        return " ".join(filter(None, [f"The reason: {d.doubt}.", follows(d.follows), _tested(d)]))
    if d.cause == "size":
        text = f"Transfers scatter {percent(d.scatter)} about a line, and no wait that was tested matters."
        if doubt := d.pipeline.link_doubt:
            text += f" It is far slower than prefill, and {doubt}."
        if d.overlapping < 0.1:
            text += f" With {percent(d.overlapping)} of transfers overlapping, contention had little chance to show."
        return text
    text = _mechanism(d, d.cause)
    if d.cause in d.shares:
        text += f" That is {with_interval(d.shares[d.cause], percent)} of KV time."
    if d.cause != "decode_step" and not math.isnan(d.slope.value) and d.scatter < 0.3:
        text += f" Allowing for it, transfers scatter {percent(d.scatter)} about their cost."
    return text


def _tested(d: Diagnosis) -> str:
    """A cause that acts on each worker can be tested only if the workers are named."""
    if not d.pipeline.run.named(DECODE_WORKER):
        return "With no worker names, waits for a worker, for its memory or for its link remain possible."
    absent = [cause for cause in d.scores["model"] if cause != "size" and cause not in d.shares]
    return f"No sign was found of {in_words([CAUSE_NAMES[cause] for cause in absent])}." if absent else ""


def _others(d: Diagnosis) -> str:
    sentences = []
    for cause, share in d.shares.items():
        if cause not in (d.cause, "size") and (share.value >= 0.05 or cause == "slow_worker"):
            mechanism = _mechanism(d, cause)
            what = f"goes to {CAUSE_NAMES[cause]}" if cause != "unexplained" else "is unexplained"
            sentences.append(f"Of KV time, {with_interval(share, percent)} {what}. {mechanism}".strip())
    return " ".join(sentences)


def _cost(d: Diagnosis) -> str:
    fixed = ""
    if d.fixed_share > _MOSTLY_FIXED:
        fixed = (
            f"Most of a typical transfer, {percent(d.fixed_share)}, is a fixed cost that a faster link would not cut."
        )
    if math.isnan(d.slope.value):
        return fixed if d.doubt == NOT_SIZE and d.follows.empty else ""
    per = "1k uncached tokens" if d.travels is False else d.unit.per_words
    setup = "" if math.isnan(d.setup_s.value) else f"{with_interval(d.setup_s, seconds)} plus "
    return f"Uncontended, a transfer costs {setup}{with_interval(d.slope, seconds)} per {per}. {fixed}".strip()


def _steps(d: Diagnosis) -> str:
    if d.block:
        return f"Cost rises in steps of {d.block:,} {d.unit.name}."
    if d.no_steps_from:
        return f"There are no steps of {number(d.no_steps_from)} {d.unit.name} or more; smaller ones would not show."
    return "The data cannot tell."


def _crowding(d: Diagnosis) -> str:
    rho = d.crowding
    if math.isnan(rho.value):
        return "The traffic around each transfer does not vary, so it says nothing about contention."
    fit = "transfers are slower" if rho.low > 0 else "there is no clear sign that transfers are slower"
    return (
        f"With no model of the link, {fit} when more data starts near them: rank correlation "
        f"{with_interval(rho, '{:.2f}'.format)}. A closed-loop client bends this test."
    )


def _next(d: Diagnosis) -> str:
    caveat = "KV time also holds any wait on the decode worker and its first step."
    if experiment := CAUSES[d.cause].experiment:
        return f"This is evidence from timestamps, not an experiment. To confirm, {experiment}. {caveat}"
    return f"{what_to_log(d.to_log)} {caveat}" if d.cause == "unexplained" else ""


def nothing(requests: pd.DataFrame, source_format: str) -> str:
    needs = (
        "There is no transfer to analyse: that takes finished, offloaded requests with t_prefill_done, t_first_token "
    )
    needs += "and a size."
    if Source.of(requests).derived or Source.of(requests).summary or Source.of(requests).narrowed:  # nothing to rename
        return needs
    present = requests.columns[requests.notna().any()]
    fields = present.drop(["offloaded", "outcome", "skip_reason"], errors="ignore")
    return (
        f"{needs} This {source_format} file has the classes "
        f"{listing(sorted(requests['route_class'].unique()))} and the fields {listing(fields)}. "
        f"If yours are named differently, use {Option.OFFLOAD_CLASS} and {Option.FIELDS}."
    )


def unfinished(facts: dict[str, Any], unit: Unit) -> str:
    if not facts["unfinished"]:
        return ""
    text = (
        f"{facts['unfinished']:,} offloaded requests ({percent(facts['unfinished_share'])}) failed or never finished."
    )
    if math.isnan(facts["unfinished_median_size"] + facts["finished_median_size"]):
        return text
    return (
        f"{text} Their median {unit.noun} is {number(facts['unfinished_median_size'])} against "
        f"{number(facts['finished_median_size'])} for the rest, and leaving them out flatters the tail."
    )


def parts(facts: dict[str, Any]) -> str:
    shares = [f"{PART_NAMES[part]} is {with_interval(share, percent)}" for part, share in facts["kv_parts"].items()]
    return f"Of KV time, {'; '.join(shares)}." if shares else ""


def memory_wait(facts: dict[str, Any]) -> str:
    if not facts["memory_wait_share"].value > 0.05:
        return ""
    return (
        f"The decode server's wait for memory is {with_interval(facts['memory_wait_share'], percent)} of TTFT. "
        "SGLang reserves memory before prefill runs, so that wait shows as prefill, not as KV time."
    )


def fit(line: dict[str, Estimate], facts: dict[str, Any], diagnosis: Diagnosis) -> str:
    unit = diagnosis.unit
    if math.isnan(line["r2"].value) or facts["one_size"]:
        return "No line can be fitted: that takes three transfers that differ in size and time."
    text = (
        f"Least squares of KV time on {unit.noun} gives R² {with_interval(line['r2'], '{:.3f}'.format)}, "
        f"{with_interval(line['slope'], seconds)} per {unit.per_words}"
    )
    if 1 - diagnosis.shares.get("size", Estimate(1)).value > _WAITS_THAT_COUNT:
        setup = "" if math.isnan(diagnosis.setup_s.value) else f" Setup is {with_interval(diagnosis.setup_s, seconds)}."
        return (
            f"{text}. Its intercept of {seconds(line['setup_s'].value)} holds waiting, so it is no setup cost.{setup}"
        )
    if not 0 <= facts["setup_share"] <= 1:
        return f"{text}. Its intercept is below zero or above the median KV time, so it is no setup cost."
    return (
        f"{text}, and a setup cost of {with_interval(line['setup_s'], seconds)}, which is "
        f"{percent(facts['setup_share'])} of the median KV time of {seconds(facts['median_kv_s'])}."
    )


def by(lines: pd.DataFrame, unit: Unit) -> str:
    slopes = lines.loc[[unit.per_key]][1:].to_dict("records")
    each = [f"{with_interval(Estimate(r['value'], r['low'], r['high']), seconds)} for {r['group']}" for r in slopes]
    return f"By {Points.of(lines).by}, KV time per {unit.per_words} is {in_words(each)}." if each else ""


def cached(line: dict[str, Estimate], facts: dict[str, Any], diagnosis: Diagnosis) -> str:
    if facts["cache_looks_wrong"]:
        return "cache_hit equals the input length in every transfer, so that field looks wrong and was not used."
    if facts["one_size"] or math.isnan(facts["uncached_r2"]) or math.isnan(line["r2"].value):
        return ""
    verdict = {
        True: "Under the diagnosed model, cached prefixes travel too",
        False: "Under the diagnosed model, cached prefixes do not travel",
        None: "The data cannot tell whether cached prefixes travel",
    }[diagnosis.travels]
    return (
        f"On uncached tokens R² is {facts['uncached_r2']:.3f}, against {line['r2'].value:.3f} on all tokens. {verdict}."
    )


def split(groups: pd.DataFrame, facts: dict[str, Any], unit: Unit) -> str:
    (_, n_low, low), (_, n_high, high) = groups.itertuples(index=False)
    text = f"{n_high:,} transfers took {facts['split_s']:g} s or more and {n_low:,} took less"
    if n_low and n_high:
        text += f"; their mean {unit.noun}s are {number(high)} and {number(low)} {unit.name}"
    if modes := facts["modes_s"]:
        return f"{text}. KV time has two clear modes, near {seconds(modes[0])} and {seconds(modes[1])}."
    return f"{text}. Two clear modes were not found."


def bins(table: pd.DataFrame, unit: Unit) -> str:
    if not len(table):
        return "No bin holds three transfers."
    if table["cv"].isna().all():
        return "KV time is zero in every bin, so it has no CV."
    counts = BinCounts.of(table)
    chosen = " The bins were chosen from the data." if counts.from_data else ""
    return (
        f"Within bins of {unit.noun}, the cost per {unit.per_words} has a CV of {table['cv'].min():.2f} "
        f"to {table['cv'].max():.2f}. On its own a CV cannot tell contention from noise. "
        f"{counts.outside:,} transfers fall outside all bins and {counts.sparse:,} in "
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
    size = gap if gap.value >= 0 else Estimate(-gap.value, -gap.high, -gap.low)
    guess = {True: " (an extrapolation beyond the sizes that both routes served)", False: ""}
    text = (
        f"At the median offloaded size of {number(result['typical_tokens'])} uncached tokens, offload "
        f"{verdict}{guess[result['gap_is_extrapolated']]}: TTFT is {with_interval(size, seconds)} "
        f"{'slower' if gap.value >= 0 else 'faster'} than serving in place. "
    )
    if math.isnan(crossing):
        text += "The two lines do not cross at any size."
    elif result["slopes_differ"]:
        side = "above" if result["offload_wins_above"] else "below"
        text += f"Offload wins {side} about {number(crossing)} tokens{guess[result['break_even_is_extrapolated']]}."
    else:
        text += f"The lines cross near {number(crossing)} tokens, but their slopes are too alike to trust that."
    return f"{text} The relief that offload gives other requests is not counted."


def rate(facts: dict[str, Any], alone: Estimate, shape: ModelShape | None) -> str:
    """`shape` is the model from which the bytes were worked out, if the engine gave none."""
    if math.isnan(facts["median_gb_per_s"]):
        if shape:
            why = shape.kv_caveat or "its KV size is not known"
            return f"There is no rate in GB/s for {shape.name}: {why}. Give {Option.KV_BYTES} instead."
        return f"A rate in GB/s needs the model's config.json ({Option.MODEL}) or a token's size ({Option.KV_BYTES})."
    sized_by = "as the engine counts them"
    if facts["kv_bytes_per_token"]:
        sized_by = f"{number(facts['kv_bytes_per_token'])} a token, as given"
    elif shape:
        sized_by = "; ".join(
            filter(None, [f"{shape.name} at {facts['kv_value_bytes']:g} bytes a value", shape.kv_caveat])
        )
    text = f"The median transfer moves {number(facts['median_gb_per_s'])} GB/s (bytes: {sized_by})"
    text += "." if math.isnan(alone.value) else f"; uncontended and after setup, {with_interval(alone)} GB/s."
    if facts["link_gbps"] is None:
        return text
    limit = facts["link_gbps"] / 8
    text += f" That is {percent(facts['link_share'])} of the {facts['link_gbps']:g} Gb/s link."
    if facts["faster_than_link"] or alone.low > limit:
        return (
            f"{text} A rate above the link's is a measuring error ({facts['faster_than_link']:,} transfers show one): "
            "check the bytes a token, and whether sending starts before t_prefill_done."
        )
    if alone.high < 0.05 * limit and facts["kv_parts"].get("kv_copy_s"):
        return f"{text} So steady a rate so far below the link's points to a slow path, such as TCP in place of RDMA."
    if alone.high < 0.05 * limit:
        return (
            f"{text} So far below the link's rate, the time is either a slow path, such as TCP in place of RDMA, or no "
            "transfer at all, such as tokenising again on the decode side. t_copy_start and t_copy_end tell them apart."
        )
    return text

"""A comparison in words."""

import math
from typing import Any

import pandas as pd

from ..core.findings import Findings
from ..core.outliers import outliers_in
from ..core.percentiles import all_gaps, metric_name
from ..core.source import accounting
from ..core.stats import Estimate
from ..core.words import capitalised, counted, in_words, number, percent, seconds, times, with_interval
from ..pipeline.causes import CAUSE_NAMES, PARTS
from ..pipeline.wording import time_name
from ..readers.server_logs import Servers
from .changes import HEADLINES, RATES, has_answers
from .confounds import INPUTS
from .result import Comparison, clearly_moved
from .sides import SIDES
from .split_wording import all_differences, costs_at_equal_work, split_amounts, what_changed
from .verdict import MEASURE_NAMES, VERDICTS, Row, differing_input, row_name, row_verdict, standing

LEADING = (
    "verdict",
    "split",
    "by",
    "side_by_side",
    "silent",
    "cache",
    "cut_short",
    "outliers",
    "freezes",
    "closed_loop",
    "lengths",
    "survivors",
    "moved",
    "settings",
    "costs",
    "paired",
)
_MOST_SETTINGS, _WORTH_NAMING, _FELL, _MAY_BE_WORSE = 8, 0.03, 0.93, 1.5


def comparison_findings(c: Comparison) -> Findings:
    runs = {
        f"{name}_{index}": f"{name.capitalize()}: {' '.join(accounting(run).values())}"
        for name, side in zip(SIDES, c.sides, strict=True)
        for index, run in enumerate(side)
    }
    warnings = dict.fromkeys(text for side in c.servers for each in side for text in each.warnings)
    logs = Servers(warnings=list(warnings)).findings
    failures_moved = c.changes.query("metric == 'failed'")["verdict"].isin(["better", "worse"]).any()
    return Findings.of(
        c.to_dict() | vars(logs.numbers),
        verdict=verdict(c),
        split=split_amounts(c.split),
        side_by_side=_side_by_side(c),
        by=_by(c),
        silent=_silent(c),
        cache=_cache(c) if c.verdict in ("better", "worse") or c.comparable else "",
        cut_short=_cut_short(c),
        outliers=_outliers(c),
        freezes=_freezes(c),
        closed_loop=_closed_loop(c),
        lengths=_lengths(c),
        survivors="Times are of successful requests only, which flatters the side that failed more."
        if failures_moved
        else "",
        moved=_moved(c),
        settings=_settings(c),
        costs=costs_at_equal_work(c.split),
        differences=all_differences(c.split),
        paired=f"The runs send the same requests, so {c.paired:,} are paired by {c.paired_by}." if c.paired else "",
        **logs,
        **_measures(c),
        mix=_mix(c),
        load=_load(c),
        cause=_cause(c),
        parts=_phases(c.ttft),
        **_method(c),
        **runs,
    )


def _word(row: Row) -> Any:
    return number if row["metric"] in RATES else percent if row["stat"] == "share" else seconds


def _change(row: Row) -> str:
    word, ratio = _word(row), Estimate(row["ratio"], row["ratio_low"], row["ratio_high"])
    if len(known := [side for side in SIDES if not math.isnan(row[side])]) == 1:
        return f"{row_name(row)} is {word(row[known[0]])} in the {known[0]} alone"
    text = f"{row_name(row)} went from {word(row['baseline'])} to {word(row['candidate'])}"
    return text if math.isnan(ratio.low) else f"{text} ({_range(ratio, row)})"


def _range(ratio: Estimate, row: Row) -> str:
    """A ratio as people say it, such as "1.95 times slower; 1.3 to 2.9" or "a ratio of 0.88 to 1.03"."""
    if ratio.low > 1.005 and math.isfinite(ratio.high):
        way = "as high" if row["metric"] in MEASURE_NAMES else "slower"
        return f"{number(ratio.value)} times {way}; {number(ratio.low)} to {number(ratio.high)}"
    if 0 < ratio.low <= ratio.high < 0.995:
        way = "lower" if row["metric"] in MEASURE_NAMES else "faster"
        return f"{number(1 / ratio.value)} times {way}; {number(1 / ratio.high)} to {number(1 / ratio.low)}"
    return f"a ratio of {number(ratio.low)} to {number(ratio.high)}"


def is_leading(row: Row) -> bool:
    return bool((row["stat"] == "p50" and row["metric"] in (*HEADLINES, "tpot")) or row["metric"] in RATES)


def verdict(c: Comparison) -> str:
    """The verdict, the two files, what moved, and whether the workload or the system changed."""
    verdict, inconclusive, deciding, _ = c.overall
    changed = what_changed(c.split)
    if not c.comparable and verdict not in ("better", "worse"):
        return f"The runs are not comparable ({c.label}). {_cache(c)}"
    if deciding and deciding[0]["metric"] == "failed" and deciding[0]["candidate"] == 1:
        before = percent(deciding[0]["baseline"])
        return f"The candidate is worse ({c.label}): every request failed, against {before} in the baseline."
    if verdict == "too_few":
        return f"No verdict ({c.label}): these files hold too few requests, or only summaries, to measure noise."
    if verdict != "no_difference":
        return f"The candidate is {verdict} ({c.label}): {_leading_part(c)}{what_moved(c)}{_but(c)}; {changed}."
    also = f"; {changed}" if c.changed else ""
    if not inconclusive:
        measures = in_words([row_name(row) for row in deciding])
        return f"No difference ({c.label}): a change over {percent(c.min_change)} is ruled out in {measures}{also}."
    question = f"{row_name(deciding[0])} moved" if c.changed else "the change helped"
    opening = f"These runs cannot tell whether {question} ({c.label})"
    if not deciding[0]["inconclusive"] or INPUTS in set(c.changes["explained_by"]):
        return f"{opening}: what moved may only follow their different lengths; {changed}."
    longer = f" It would take runs about {number(c.overall.longer_by)} times as long."
    return f"{opening}: {_change(deciding[0])}; {changed}.{longer if c.overall.longer_by > 0 else ''}"


def what_moved(c: Comparison) -> str:
    """The measure that decides a verdict of better or worse."""
    row = c.overall.deciding[0]
    both_routes = row["metric"] == "ttft" and 0 < c.budgets[0][0].pipeline.run.offloaded.mean() < 1
    return _change(row).replace(" went", " on both routes went" if both_routes else " went", 1)


def _leading_part(c: Comparison) -> str:
    """The one that moved most, if that is the way that the verdict went."""
    moved = [part for part in clearly_moved(c.parts) if (c.parts["change_s"][part] > 0) == (c.verdict == "worse")]
    return f"{_went(c, moved[0])} on average, and " if moved and c.parts_show_it else ""


def _went(c: Comparison, part: str) -> str:
    was, became = (seconds(c.parts[f"{side}_s"][part]) for side in SIDES)
    return f"{part_name(c, part)} went from {was} to {became}"


def _but(c: Comparison) -> str:
    if against := c.overall.against:
        return f", though {row_name(against[0])} got better"
    unsure = [row for row in c.changes.to_dict("records") if is_leading(row) and standing(row) == "unsure"]
    risks = [row for row in unsure if row["metric"] not in RATES and row["ratio"] > _MAY_BE_WORSE]
    return f", but {row_name(risks[0])} may have got worse" if risks and c.verdict == "better" else ""


def _side_by_side(c: Comparison) -> str:
    rows = [row for row in c.changes.to_dict("records") if is_leading(row)] if c.verdict == "too_few" else []
    return f"Side by side: {'; '.join(map(_change, rows))}." if rows else ""


def _by(c: Comparison) -> str:
    each = [f"for {row['group']}, {_change(row)}: {row_verdict(row)}" for row in c.groups.to_dict("records")]
    return f"{capitalised('; '.join(each))}." if each else ""


def _silent(c: Comparison) -> str:
    """A workload trace looks just like a run in which nothing came back."""
    answered = [any(map(has_answers, side)) for side in c.sides]
    if all(answered) or not any(answered) or c.sides[silent := answered.index(False)][0].empty:
        return ""
    return f"The {SIDES[silent]} has no answer on record, so all its requests count as failed. Is it only a workload?"


def _cache(c: Comparison) -> str:
    if c.warmer is None:
        return ""
    sign = "the prompts are the same, and its TTFT does not grow with their length"
    if c.mix["cached_share"].notna().all():
        sign = f"the cached share goes {_from_to(c, 'cached_share', percent)}"
    return (
        f"The {SIDES[c.warmer]} ran on a warmer prefix cache: {sign}. That says nothing of the engine's speed; "
        "to measure that, reset the cache before each run."
    )


def _cut_short(c: Comparison) -> str:
    if c.cut_short is None:
        return ""
    shorter, longer = c.mix["requests"][[c.cut_short, 1 - c.cut_short]]
    return f"The {SIDES[c.cut_short]} is the same workload cut short, with {shorter:,} of the {longer:,} requests."


def _outliers(c: Comparison) -> str:
    found = [(name, outliers_in(run)) for name, side in zip(SIDES, c.sides, strict=True) for run in side]
    return " ".join(f"In the {name}, {text}." for name, texts in found for text in texts)


def _freezes(c: Comparison) -> str:
    if not c.changes.query("metric == 'frozen'")["verdict"].isin(["better", "worse"]).any():
        return ""
    before, after = (seconds(max(all_gaps(run).max(initial=0) for run in side)) for side in c.sides)
    return f"The longest gap between tokens went from {before} to {after}."


def _measures(c: Comparison) -> dict[str, str]:
    """All that the verdict's own sentence leaves out."""
    said = {(row["metric"], row["stat"]) for row in c.overall.deciding[:1]}
    rows = [row for row in c.changes.to_dict("records") if (row["metric"], row["stat"]) not in said]
    found = dict.fromkeys(("worse", "better", "explained", "same", "unsure", "too_few"), "")
    if c.verdict == "too_few":
        return found
    for verdict in ("worse", "better"):
        if chosen := [row for row in rows if row["verdict"] == verdict and not row["explained_by"]]:
            detailed = [row for row in chosen if is_leading(row)] or chosen[:2]
            others = in_words([row_name(row) for row in chosen if row not in detailed])
            found[verdict] = f"{verdict.capitalize()}: {'; '.join(map(_change, detailed))}."
            found[verdict] += f" Also {verdict}: {others}." if others else ""
    explained = c.changes.query("explained_by != ''").groupby("explained_by", sort=False)
    found["explained"] = " ".join(
        f"Moved only with {reason}: {in_words([row_name(row) for row in moved.to_dict('records')])}."
        for reason, moved in explained
    )
    for topic, verdict in (("same", "no_difference"), ("unsure", "unsure")):
        if chosen := [row for row in rows if is_leading(row) and standing(row) == verdict]:
            found[topic] = f"{capitalised(VERDICTS[verdict])}: {'; '.join(map(_change, chosen))}."
    if unknown := [row_name(row) for row in rows if row["verdict"] == "too_few"]:
        found["too_few"] = f"Too few requests to judge {in_words(unknown)}."
    return found


def part_name(c: Comparison, part: str) -> str:
    if part == "prefill" and c.budgets[0][0].client_only:
        return "prefill itself (with any copy)"
    return PARTS[part].name


def _moved(c: Comparison) -> str:
    if c.parts.empty:
        return ""
    budget, moved, largest = c.budgets[0][0], clearly_moved(c.parts), str(c.parts["change_s"].abs().idxmax())
    whose = ("the offloaded requests' " if budget.offloaded_only else "") + f"mean {time_name(budget)}"
    sentences = [f"In {whose}, {in_words([_went(c, part) for part in moved[:3]])}."]
    if not moved:
        sentences = [f"No part of {whose} clearly moved."]
    if largest not in moved and abs(c.parts["change_s"][largest]) > _WORTH_NAMING * c.parts["baseline_s"].sum():
        sentences.append(f"{capitalised(_went(c, largest))}, but that could be noise.")
    if moved and c.parts.loc["unexplained", ["baseline_s", "candidate_s"]].max() > c.parts["change_s"].abs().max():
        sentences.append("More than that is unexplained, so the parts are uncertain.")
    return " ".join(sentences)


def _settings(c: Comparison) -> str:
    logged = [{server for servers in side for server in servers.settings} for side in c.servers]
    sentences = []
    for server in sorted(logged[0] & logged[1]):
        rows = c.settings[c.settings["server"] == server].to_dict("records")
        listed = in_words([*map(_setting, rows[:_MOST_SETTINGS]), *(["others"] if rows[_MOST_SETTINGS:] else [])])
        name = "the server" if server == "unified" else f"the {server} server"
        sentences.append(
            f"On {name}, {listed}." if rows else f"No setting of {name} differs, secrets and addresses aside."
        )
    for side, own, other in zip(SIDES, logged, logged[::-1], strict=True):
        sentences += [f"Only the {side} has the {server} server's settings." for server in sorted(own - other)]
    return " ".join(sentences)


def _setting(row: Row) -> str:
    before, after = row["baseline"], row["candidate"]
    if before == after:  # neither may be shown
        return f"{row['name']} differs"
    if isinstance(before, bool) and isinstance(after, bool):
        return f"{row['name']} went {'on' if after else 'off'}"
    return f"{row['name']} went from {'unset' if before is None else before} to {'unset' if after is None else after}"


def _from_to(c: Comparison, column: str, word: Any = number) -> str:
    return f"from {word(c.mix[column][0])} to {word(c.mix[column][1])}"


def _closed_loop(c: Comparison) -> str:
    before, after = c.mix["arrivals_per_s"]
    ttft = c.changes.query("metric == 'ttft' and stat == 'p50'")
    if not (after < _FELL * before and (ttft["ratio"] < 1).any()) or c.changed == ["workload"]:
        return ""
    clients = "The clients wait for their answers, so their" if c.closed_loop else "The"
    return (
        f"{clients} arrival rate fell {_from_to(c, 'arrivals_per_s')} a second. A better TTFT may be only that "
        "lighter load, as when a closed-loop client is held back by slower decoding."
    )


def _lengths(c: Comparison) -> str:
    sentences = []
    if grew := c.prompts_grew_by:
        sentences.append(
            f"Every prompt {'grew' if grew > 0 else 'shrank'} by {counted(abs(grew), 'token')}, as with another chat "
            "template. A few tokens can cross a padding or chunk size, so the engine may be the same."
        )
    if key := differing_input(c.differing):
        sentences.append(
            f"Input lengths differ: {'the median' if key == 'input_p50' else 'p90'} goes {_from_to(c, key)} tokens."
        )
    if "output_mean" in c.differing:
        sentences.append(
            f"Output lengths differ: the mean goes {_from_to(c, 'output_mean')} tokens, so read time per token "
            "and not end-to-end time."
        )
    return " ".join(sentences)


def _mix(c: Comparison) -> str:
    if c.mix["input_p50"].isna().any():
        return ""
    like = "; ".join(
        f"{row_name(r)} is {with_interval(Estimate(r['like_ratio'], r['like_low'], r['like_high']), times)} as long"
        for r in c.changes.query("stat == 'p50' and metric in ('ttft', 'kv') and like_ratio > 0").to_dict("records")
    )
    cached = f", and the cached share {_from_to(c, 'cached_share', percent)}"
    if c.mix["cached_share"].isna().any():
        cached = "; the cached share is unknown on at least one side"
    alike = "differ" if differing_input(c.differing) or c.prompts_grew_by else "are alike"
    text = f"Input lengths {alike}: the median goes {_from_to(c, 'input_p50')} tokens{cached}."
    if c.paired:
        return text
    return f"{text} At a like mix of lengths, {like}." if like else f"{text} No like mix of lengths could be formed."


def _load(c: Comparison) -> str:
    if c.mix["arrivals_per_s"].isna().any():
        return ""
    text = f"Arrivals go {_from_to(c, 'arrivals_per_s')} a second."
    if c.mix["in_flight"].notna().all():
        text += f" Requests in flight go {_from_to(c, 'in_flight')}."
    return text


def _cause(c: Comparison) -> str:
    if not all(c.causes):
        return ""
    before, after = (" or ".join(CAUSE_NAMES[cause] for cause in side) for side in c.causes)
    return f"The cause of KV time {'is, on both sides,' if before == after else f'changed from {before} to'} {after}."


def _phases(ttft: pd.DataFrame) -> str:
    if not {"prefill", "kv"} & set(ttft["phase"]):
        return ""
    rows = ttft.to_dict("records")
    went = [f"{metric_name(r['phase'])} from {seconds(r['baseline_s'])} to {seconds(r['candidate_s'])}" for r in rows]
    return f"By the timestamps alone, the means over all requests go: {in_words(went)}."


def _method(c: Comparison) -> dict[str, str]:
    if c.verdict == "too_few":
        return {"levels": "", "noise": ""}
    before, after = c.mix["repeats"]
    return {
        "levels": "Intervals are 95% for median TTFT, KV time and end-to-end time and for failures, and 99.5% for the "
        "rest, because so many measures are tested at once.",
        "noise": f"Each run is one observation ({before} against {after}), so the intervals include run-to-run noise."
        if min(before, after) > 1
        else "A side with one run is cut into blocks of time, so run-to-run noise is not measured.",
    }

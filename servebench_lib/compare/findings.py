"""A comparison's headline, tables and caveats."""

from collections.abc import Iterable, Iterator, Mapping

import pandas as pd

from ..core.display import Column, display_table
from ..core.records import reading_caveats, records_table
from ..core.results import Caveats, Findings
from ..core.stats import Estimate
from ..core.words import METRIC_NAMES, capitalised, number, percent, seconds, times, with_interval
from ..pipeline.causes import CAUSE_NAMES
from . import names
from .parts import moved_parts
from .result import Comparison
from .sides import SIDES, Sides
from .workload import and_more

MAX_SETTINGS = 6  # in the default output
MAY_BE_WORSE = 1.5  # the ratio of a main median that is worth a warning even within the noise
LIGHTER_LOAD = 0.93  # a ratio of arrival rates
USELESS_INTERVAL = 10  # the ratio of its ends

_MIX_COLUMNS = [
    Column("side", "side"),
    Column("input p50", "input_p50"),
    Column("input p90", "input_p90"),
    Column("output mean", "output_mean"),
    Column("cached", "cached_share", percent),
    Column("arrivals (req/s)", "arrivals_per_s"),
    Column("in flight", "in_flight"),
    Column("longest token gap", "longest_gap_s", seconds),
    Column("cause of KV time", "cause", CAUSE_NAMES),
]
_ANOMALY_COLUMNS = [
    Column("side", "side"),
    Column("anomaly", "label"),
    Column("share of TTFT", "share_of_ttft", percent),
    Column("share of TPOT", "share_of_tpot", percent),
]
_LIKE_MIX = Column("ratio at like lengths", "like_ratio", times, ("like_low", "like_high"))
_PART_COLUMNS = [
    Column("baseline", "baseline_s", seconds),
    Column("candidate", "candidate_s", seconds),
    Column("change", "change_s", seconds, ("low_s", "high_s")),
]


def comparison_findings(comparison: Comparison, sides: Sides) -> Findings:
    """Return the headline, tables and caveats of a comparison."""
    parts = f"Parts of {names.parts_of(comparison)}"
    part = Column("part", "part", comparison.budgets[0][0].part_names)
    settings = comparison.settings.map(str).rename(columns={"name": "setting"})
    amounts = [Column(f"from the {kind}", kind, ratio_text) for kind in ("workload", "system")]
    tables = {
        "The same requests, by route (* is clear of the noise)": _cohort_table(comparison.cohorts),
        "": _changes_table(names.main_rows(comparison)),
        "By group": _changes_table(comparison.groups),
        "What changed": _differences_table(comparison),
        "Anomalies that only one side has": display_table(comparison.split.anomalies, *_ANOMALY_COLUMNS),
        **first_rows("Settings that differ", settings, MAX_SETTINGS),
        "Simulated split": display_table(comparison.split.amounts, Column("p50", "metric", METRIC_NAMES), *amounts),
        f"{parts} that moved": display_table(moved_parts(comparison.parts).reset_index(), part, *_PART_COLUMNS),
    }
    costs = [
        {"cost": names.DIFFERENCES[name][0], "ratio": ratio_text(ratio)}
        for name, ratio in comparison.split.costs.items()
        if ratio.high < USELESS_INTERVAL * ratio.low
    ]
    timed_parts = comparison.parts.query(f"baseline_s + candidate_s > {names.MIN_TIME_S}").reset_index()
    details = {
        "Cohorts": _changes_table(comparison.cohorts.rename(columns={"cohort": "group"})),
        "All measures": _changes_table(names.visible_rows(comparison), _LIKE_MIX),
        parts: display_table(timed_parts, part, *_PART_COLUMNS),
        "Mean phases": display_table(comparison.ttft, Column("phase", "phase", METRIC_NAMES), *_PART_COLUMNS[:2]),
        "Costs at equal work": pd.DataFrame(costs),
        "Settings that differ": settings,
        "Mix and load": display_table(comparison.mix, *_MIX_COLUMNS),
        **{f"Records: {run.label}": records_table(run.requests) for run in sides.runs},
    }
    of_files = {
        run.label: [*reading_caveats(run.requests), *(("log_warning", f"{text}.") for text in run.servers.warnings)]
        for run in sides.runs
    }
    headline = f"{names.outcome(comparison)}."
    if comparison.overall.deciding:
        headline += f" {capitalised(names.cause(comparison.split))}."
    if names.because_of_hits(comparison):
        headline = f"{names.outcome(comparison)}, because {names.because_of_hits(comparison)}."
    if names.trade_off(comparison):
        overall = names.outcome(comparison)
        headline = f"{names.trade_off(comparison)}. Over all requests, {overall[0].lower()}{overall[1:]}."
    return Findings.of(
        headline,
        context=context(comparison),
        tables=tables,
        details=details,
        caveats=[*_caveats(comparison, sides), *merged_caveats(of_files)],
        numbers=comparison.to_dict(),
    )


def context(comparison: Comparison) -> str:
    """Return the line that names both sides and their sizes."""
    sizes = [f"n = {count:,}" if count else "summary only" for count in comparison.mix["requests"]]
    line = "; ".join(map("{}: {}, {}".format, ("Baseline", "candidate"), comparison.names, sizes))
    return f"{line}; {comparison.paired:,} paired by {comparison.paired_by}" if comparison.paired else line


def ratio_text(ratio: Estimate) -> str:
    """Return a ratio with its interval, or nothing if it is unknown."""
    return with_interval(ratio, times) if ratio.value >= 0 else ""


def first_rows(title: str, table: pd.DataFrame, count: int) -> dict[str, pd.DataFrame]:
    """Return a long table's first rows, under a title that says so."""
    if len(table) > count:
        title += f" ({count} of {len(table)}; the details have all)"
    return {title: table.head(count)}


def _changes_table(changes: pd.DataFrame, *more: Column) -> pd.DataFrame:
    rows = [
        row
        | {side: names.value_text(row, side) for side in SIDES}
        | {"measure": names.measure_name(row), "verdict": names.standing(row)}
        for row in changes.to_dict("records")
    ]
    return display_table(
        pd.DataFrame(rows),
        *(Column(name, name) for name in ("group", "measure", *SIDES)),
        Column("ratio", "ratio", times, ("ratio_low", "ratio_high")),
        Column("verdict", "verdict"),
        *more,
    )


def _cohort_table(cohorts: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each cohort, with each measure from the baseline to the candidate."""
    rows: dict[str, dict[str, str]] = {}
    for row in cohorts.to_dict("records"):
        mark = " *" if row["verdict"] in ("better", "worse") else ""
        cells = rows.setdefault(row["cohort"], {"cohort": row["cohort"], "n": number(row["requests"])})
        cells[names.measure_name(row)] = " → ".join(names.value_text(row, side) for side in SIDES) + mark
    return pd.DataFrame(list(rows.values()))


def _differences_table(comparison: Comparison) -> pd.DataFrame:
    """Return the measured differences. One that has no values is named in the headline or in a caveat."""
    rows = []
    for each in comparison.split.differences:
        if each.baseline >= 0 or each.candidate >= 0:
            unit = names.DIFFERENCES[each.what][1]
            values = [unit(value) if value >= 0 else "not reached" for value in (each.baseline, each.candidate)]
            rows.append([each.kind, names.difference_name(each), *values, ratio_text(each.ratio)])
    return pd.DataFrame(rows, columns=["kind", "quantity", *SIDES, "ratio"])


def _caveats(comparison: Comparison, sides: Sides) -> Iterator[tuple[str, str]]:
    changes = comparison.changes
    moved = set(changes.query("verdict in ('better', 'worse')")["metric"])
    medians = changes.query("metric in ('ttft', 'kv', 'tpot', 'e2e') and stat == 'p50'")
    for side, runs in zip(SIDES, (sides.baseline, sides.candidate), strict=True):
        if any(run.has_answers for run in sides.runs) and any(len(run.rows) and not run.has_answers for run in runs):
            yield "no_answers", f"The {side} has no responses, so its requests count as failed. Is it only a workload?"
    if comparison.warmer is not None:
        yield "warm_cache", f"The {SIDES[comparison.warmer]} had a warmer prefix cache. Reset it before each run."
    if any(each.what == "hit_rate" for each in comparison.split.differences):
        yield "same_prompts", "The prompts match in length, so they are taken to be the same text in both runs."
    rerouted = any(each.what == "offloaded_share" and each.kind == "system" for each in comparison.split.differences)
    if rerouted and comparison.cohorts.empty:
        yield "no_cohorts", "The routes differ, but neither ids nor a threshold say which requests to compare."
    if comparison.cut_short is not None:
        yield "cut_short", f"The {SIDES[comparison.cut_short]} is the same workload, cut short."
    if comparison.prompts_grew_by:
        tokens = f"{comparison.prompts_grew_by:+,}"
        yield "prompts_grew", f"Every prompt changed by {tokens} tokens, which can cross a padding or chunk size."
    if comparison.verdict == "better":
        for row in medians[medians["inconclusive"] & (medians["ratio"] > MAY_BE_WORSE)].to_dict("records")[:1]:
            yield "may_be_worse", f"{names.measure_name(row)} may have got worse, but the runs cannot tell."
    baseline_rate, candidate_rate = comparison.mix["arrivals_per_s"]
    ttft_fell = not medians.query("metric == 'ttft' and ratio < 1").empty
    if candidate_rate < LIGHTER_LOAD * baseline_rate and ttft_fell and comparison.changed != ["workload"]:
        yield "lighter_load", "The arrival rate fell, as it does when clients wait longer. That alone lowers TTFT."
    if "failed" in moved:
        yield "survivors", "Latencies are of successful requests only, which flatters the side that failed more."
    if "frozen" in moved:
        baseline, candidate = map(seconds, comparison.mix["longest_gap_s"])
        yield "freezes", f"The longest gap between tokens went from {baseline} to {candidate}."
    if len(comparison.changed) == 2 and comparison.split.amounts.empty:
        yield "no_split", "A run cannot be simulated, so the change cannot be split between workload and system."
    parts = comparison.parts
    if parts["moved"].any() and parts.loc["unexplained", :"candidate_s"].max() > parts["change_s"].abs().max():
        yield "parts_uncertain", "More time is unexplained than any part moved, so the parts are uncertain."
    logged = [{name for servers in side for name in servers.started_with} for side in comparison.servers]
    if logged[0] != logged[1]:
        yield "logs_differ", "Some servers' settings are logged on one side only, and are not compared."
    for row in comparison.overall.deciding[:1]:
        if row["longer_by"] > 0:
            yield "too_short", f"To tell, the runs would have to be about {number(row['longer_by'])} times as long."
        if comparison.mix["repeats"].min() == 1:
            yield "single_run", "Run-to-run noise is not measured, since a side has only one run."


def merged_caveats(caveats: Mapping[str, Caveats]) -> Iterable[tuple[str, str]]:
    """Yield each caveat of several runs once. One that does not hold for all of them names its runs."""
    holders: dict[tuple[str, str], list[str]] = {}
    for name, own in caveats.items():
        for caveat in own:
            holders.setdefault(caveat, []).append(name)
    for (code, text), runs in holders.items():
        yield code, text if len(runs) >= len(caveats) else f"{and_more(runs)}: {text}"

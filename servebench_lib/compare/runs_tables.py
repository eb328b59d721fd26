"""The headline, tables and caveats for many runs."""

from collections.abc import Iterator, Sequence

import pandas as pd

from ..capacity.sustained import Slo
from ..core.display import Column, display_table
from ..core.results import Findings
from ..core.words import counted, in_words, percent, seconds
from ..pipeline.causes import CAUSE_NAMES
from .findings import first_rows
from .names import VERDICTS
from .result import Comparison
from .sweep import Sweep, load_text, sweep_of
from .trend import ranked_changes, series_of, trend_headline

MAX_CHANGES = 6  # in the default output
MAX_RUNS = 12
MAX_POINTS = 24

_RATES = [Column("steady req/s", "throughput"), Column("output tok/s", "output_tokens_per_s")]
_FAILED = Column("failed", "failed_share", lambda share: percent(share) if share else "")
_LABEL = Column("run", "label")
_RUN_COLUMNS = [
    _LABEL,
    Column("n", "requests"),
    _FAILED,
    *_RATES,
    Column("TTFT p50", "ttft_p50_s", seconds),
    Column("TTFT p90", "ttft_p90_s", seconds),
    Column("TPOT p50", "tpot_p50_s", seconds),
]
_CHANGE_COLUMNS = [
    _LABEL,
    Column("latency", "verdict", VERDICTS),
    Column("changed", "changed"),
    Column("what", "headline"),
]
_FIT_COLUMNS = [
    Column("prefill per 1k tokens", "prefill_s_per_1k", seconds),
    Column("KV transfer per 1k tokens", "copy_s_per_1k", seconds),
    Column("cause of KV time", "cause", CAUSE_NAMES),
]


def runs_findings(runs: pd.DataFrame) -> Findings:
    """Return the headline, tables and caveats for a table from `summarise_runs`."""
    return findings_of(runs, sweep_of(runs, Slo(None, None, 0.9)) if "load" in runs else None)


def findings_of(runs: pd.DataFrame, sweep: Sweep | None, comparisons: Sequence[Comparison] = ()) -> Findings:
    """Return the findings of a sweep, or of a series with the `comparisons` across its changes."""
    read = runs[runs["error"].isna()]
    placed = runs.dropna(subset="load") if sweep else series_of(runs)
    changes = ranked_changes(runs)
    run_table = display_table(read.convert_dtypes(), *_RUN_COLUMNS)
    unread = display_table(runs.dropna(subset="error"), _LABEL, Column("error", "error"))
    details = {"Runs": run_table, "Fitted costs": display_table(read, _LABEL, *_FIT_COLUMNS)}
    if sweep:
        details["Sweep"] = _sweep_table(sweep)
        details["No curve"] = pd.DataFrame(sweep.declined.items(), columns=["configuration", "reason"])
        knees = details["Sweep"][sweep.points["knee"] & (sweep.points["knee"].sum() > 1)]
        tables = first_rows("Knees", knees, MAX_CHANGES) | first_rows("Sweep", details["Sweep"], MAX_POINTS)
    else:
        details["Changes"] = display_table(changes.assign(changed=changes["changed"].map(in_words)), *_CHANGE_COLUMNS)
        tables = first_rows("Changes", details["Changes"], MAX_CHANGES)
        tables |= first_rows("Runs, latest first", run_table[::-1], MAX_RUNS)
    details["Not read"] = unread
    details["Warnings"] = display_table(read.dropna(subset="warnings"), _LABEL, Column("warning", "warnings"))

    synthetic = int(runs["synthetic"].sum())
    counts = {"given": len(runs), "read": len(read), "synthetic": synthetic, "not_in_trend": len(read) - len(placed)}
    headline = sweep.headline if sweep else trend_headline(runs)
    return Findings.of(
        f"{headline}.",
        context=runs_label(runs),
        tables=tables,
        details=details,
        caveats=_caveats(runs, placed, sweep),
        numbers={
            "runs": runs,
            "counts": counts,
            "causes": runs["cause"].value_counts().to_dict(),
            "changes": changes.sort_index(),
            "comparisons": [each.to_dict() for each in comparisons],
            "sweep": sweep and sweep.to_dict(),
        },
    )


def runs_label(runs: pd.DataFrame) -> str:
    """Return the number of runs that were read, and whether any is synthetic."""
    return counted(runs["error"].isna().sum(), "run") + (" (synthetic)" if runs["synthetic"].any() else "")


def _sweep_table(sweep: Sweep) -> pd.DataFrame:
    stat = f"p{100 * sweep.slo.q:g}"
    points = sweep.points.assign(load=sweep.points.apply(load_text, axis="columns"))
    if points["configuration"].nunique() == 1:
        del points["configuration"]
    return display_table(
        points,
        Column("configuration", "configuration"),
        Column("load", "load"),
        *_RATES,
        Column("goodput", "goodput_per_s"),
        Column(f"TTFT {stat}", "ttft_s", seconds),
        Column(f"TPOT {stat}", "tpot_s", seconds),
        _FAILED,
        Column("SLO", "meets_slo", {True: "met", False: "missed"}),
        Column("settled", "steady", {True: "yes", False: "no"}),
        Column("knee", "knee", {True: "yes", False: ""}),
    )


def _caveats(runs: pd.DataFrame, placed: pd.DataFrame, sweep: Sweep | None) -> Iterator[tuple[str, str]]:
    errors = runs["error"].dropna()
    if len(errors):
        yield "unread", f"{len(errors)} of {len(runs)} runs could not be read. The first: {errors.iloc[0]}"
    if 0 < len(placed) < len(runs) - len(errors):
        yield "left_out", "Some runs measure something else or have no place in the sweep, and are left out of it."
    if runs["warnings"].notna().any():
        yield "input_warning", "Some files have warnings, which the details list."
    if sweep is None and 0 < placed["started"].count() < len(placed):
        yield "undated", "Some runs have no date, and are placed by name."
    if sweep and not sweep.points["steady"].all():
        yield "not_steady", "Where a run shows no steady state, its throughput is a lower bound."
    if sweep and sweep.declined:
        yield "no_curve", "A configuration cannot be simulated, so it has no curve. The details say why."

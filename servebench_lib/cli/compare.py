"""The commands `compare` and `runs`."""

import itertools
import sys
from argparse import Namespace

import pandas as pd

import servebench_lib as sb

from ..compare import names
from ..compare.changes import ratio_in
from ..compare.findings import merged_caveats, ratio_text
from ..compare.gate import Failure, Gate
from ..compare.result import Comparison
from ..core.display import Column, display_table
from ..core.results import Findings
from ..core.words import percent, with_interval
from .common import LINK, LOGS, SEVERAL, SLOS, given, print_findings, reading, write_figure

GATES = ["fail_if_worse", "fail_if_system_worse", "fail_if_unsure"]


def compare(args: Namespace) -> int:
    """Print the comparison, and return 1 if a gate fails."""
    from ..compare.plots import plot_comparison

    options = reading(args)
    where = options.pop("where", None)
    requests = [sb.load_requests(dump, **options) for dump in args.dumps]
    comparisons = sb.compare.compare_all(requests, where=where, **given(args, *SEVERAL, "min_change"))
    gates = [Gate.of(comparison, args.only) for comparison in comparisons]
    worst = min(comparisons, key=_concern)
    write_figure(args, lambda: plot_comparison(worst))

    findings = _of_candidates(comparisons) if len(comparisons) > 1 else worst.findings
    paths = args.dumps[args.baseline_runs or 1 :]
    numbers = worst.to_dict() | {
        "changes": pd.concat(each.changes.assign(run=path) for each, path in zip(comparisons, paths, strict=False)),
        "mix": pd.concat(each.mix for each in comparisons),
        "comparisons": [each.to_dict() for each in comparisons],
    }
    vars(findings.numbers).update(numbers)
    if given(args, *LINK):
        _add_link_rates(findings, comparisons, args)
    print_findings(args, findings)

    return _exit_status(gates, args)


def _concern(comparison: Comparison) -> tuple[bool, ...]:
    """Return a key that sorts the worse candidates first, then the inconclusive ones, and the better ones last."""
    return comparison.verdict != "worse", not comparison.inconclusive, comparison.verdict == "better"


def _exit_status(gates: list[Gate], args: Namespace) -> int:
    """Print the first failure of a gate that was asked for, and return 1 if there is one."""
    asked = [flag for flag in GATES if getattr(args, flag)]
    for gate, flag in itertools.product(gates, asked):
        failure = getattr(gate, flag)
        if failure:
            measures = f" ({', '.join(gate.worse)})" if failure is Failure.WORSE else ""
            print(f"servebench: the gate fails: {failure}{measures}", file=sys.stderr)
            return 1
    return 0


def _of_candidates(comparisons: list[Comparison]) -> Findings:
    """Return a row for each candidate. Its own tables go to the details."""
    labels = [each.mix["runs"][1] for each in comparisons]
    rows = []
    details: dict[str, pd.DataFrame] = {}
    for label, each in zip(labels, comparisons, strict=True):
        verdict = "cannot tell" if each.inconclusive else names.VERDICTS.get(each.verdict, each.verdict)
        row = {"candidate": label, "verdict": verdict}
        for median in each.changes.query("metric in ('ttft', 'tpot') and stat == 'p50'").to_dict("records"):
            row[names.measure_name(median)] = ratio_text(ratio_in(median))
        rows.append(row | {"what changed": "; ".join(names.causes(each.split).values())})
        for title, table in (each.tables | each.details).items():
            details[f"{label}: {title or 'Main measures'}"] = table
    verdicts = [each.verdict for each in comparisons]
    counts = {"candidates": len(verdicts), "worse": verdicts.count("worse"), "better": verdicts.count("better")}
    caveats = {label: each.findings.coded() for label, each in zip(labels, comparisons, strict=True)}
    return Findings.of(
        f"Of {len(verdicts)} candidates, the verdict is worse for {counts['worse']} and better for {counts['better']}.",
        context=f"Baseline: {comparisons[0].names[0]}",
        tables={"Ratios to the baseline": pd.DataFrame(rows)},
        details=details,
        caveats=merged_caveats(caveats),
        numbers={"counts": counts},
    )


def _add_link_rates(findings: Findings, comparisons: list[Comparison], args: Namespace) -> None:
    """Add each run's KV transfer rate in GB/s."""
    budgets = [*comparisons[0].budgets[0], *(budget for each in comparisons for budget in each.budgets[1])]
    logged = [*comparisons[0].servers[0], *(servers for each in comparisons for servers in each.servers[1])]
    rates = {}
    rows = []
    for dump, budget, servers in zip(args.dumps, budgets, logged, strict=True):
        analysis = sb.kv.analyse(budget, **given(servers, "kv_value_bytes") | given(args, *LINK))
        rates[dump] = {"gb_per_s": analysis.gb_per_s, "facts": analysis.facts}
        rows.append(analysis.facts | {"run": budget.label, "gb_per_s": analysis.gb_per_s})
    findings.numbers.rates = rates
    if any(row["faster_than_link"] for row in rows):
        findings["faster_than_link"] = "A rate above the link's is a measuring error. Check the KV bytes per token."
    if any(pd.isna(row["median_gb_per_s"]) for row in rows):
        findings["no_rate"] = "A rate in GB/s needs KV transfers, and --model or --kv-bytes-per-token."
    findings.tables["KV transfer rate"] = display_table(
        pd.DataFrame(rows),
        Column("run", "run"),
        Column("p50 (GB/s)", "median_gb_per_s"),
        Column("uncontended (GB/s)", "gb_per_s", with_interval),
        Column("share of the link", "link_share", percent),
    )


def runs(args: Namespace) -> None:
    """Print where a series of runs changed, or their sweep over load."""
    from ..compare.runs_plots import plot_runs

    paths = args.paths[0] if len(args.paths) == 1 else args.paths
    analysis = sb.compare.analyse_runs(paths, **given(args, "labels", *SLOS, *LOGS), **reading(args))
    write_figure(args, lambda: plot_runs(analysis))
    print_findings(args, analysis.findings)

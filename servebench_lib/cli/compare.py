"""The commands `compare` and `runs`."""

import sys
from argparse import Namespace

import pandas as pd

import servebench_lib as sb

from ..compare.gate import Gate
from ..core.findings import Findings
from .common import (
    LINK,
    LOGS,
    SEVERAL,
    SLOS,
    given,
    reading,
    write,
    write_figure,
)


def compare(args: Namespace) -> int:
    from ..summary.slide import plot_answer

    runs = [sb.load_requests(dump, **reading(args)) for dump in args.dumps]
    comparisons = sb.compare.compare_all(runs, **given(args, *SEVERAL, "min_change"))
    names = args.dumps[args.baseline_runs or 1 :]
    changes = pd.concat([c.changes.assign(run=name) for c, name in zip(comparisons, names, strict=False)])
    sentences = {f"{i}_{k}": text for i, c in enumerate(comparisons) for k, text in c.findings.items()}
    found = Findings.of({"comparisons": [vars(c.findings.numbers) for c in comparisons]}, **sentences)
    if link := given(args, *LINK):
        budgets = [*comparisons[0].budgets[0], *(budget for c in comparisons for budget in c.budgets[1])]
        logged = [*comparisons[0].servers[0], *(servers for c in comparisons for servers in c.servers[1])]
        analyses = {
            dump: sb.kv.analyse(budget, **given(servers, "kv_value_bytes") | link)
            for dump, budget, servers in zip(args.dumps, budgets, logged, strict=True)
        }
        rates = {dump: {"gb_per_s": each.gb_per_s, "facts": each.facts} for dump, each in analyses.items()}
        worded = {dump: each.findings["rate"] for dump, each in analyses.items() if "rate" in each.findings}
        found |= Findings.of({"rates": rates}, **{f"rate_{dump}": f"{dump}: {rate}" for dump, rate in worded.items()})
    gate = Gate.of(comparisons, args.only)
    tables = {f"Changes in {name}": c.shown()[1] for c, name in zip(comparisons, names, strict=False)}
    mix = pd.concat([c.mix for c in comparisons])
    worst = min(comparisons, key=lambda c: (c.verdict != "worse", not c.inconclusive, c.verdict == "better"))
    write_figure(args, lambda: plot_answer(sb.summarise(worst)))
    write(args.json, worst.to_dict() | {"changes": changes, "mix": mix}, found, tables | {"Mix and load": mix})
    reason = gate.fails if args.fail_if_worse or args.fail_if_unsure else ""
    reason = reason or (gate.system_fails if args.fail_if_system_worse else "")
    if reason := reason or ("the runs cannot tell" if args.fail_if_unsure and gate.unsure else ""):
        print(f"servebench: the gate fails: {reason}", file=sys.stderr)
    return int(bool(reason))


def runs(args: Namespace) -> None:
    paths = args.paths[0] if len(args.paths) == 1 else args.paths
    found = sb.compare.analyse_runs(paths, **given(args, "labels", *SLOS, *LOGS), **reading(args))
    write_figure(args, lambda: (sb.compare.plot_sweep if found.sweep else sb.compare.plot_trend)(found))
    write(args.json, {"runs": found.runs}, found.findings, {"Runs": found.shown()[1]})
